"""Count the launches, bytes and arithmetic of the GPU's code by running it on the meta device.

A launch moves each of its inputs and outputs once, so nothing stays in a GPU's L2 cache between launches, and nothing
is read twice within one. Indexing moves only what it picks, and decode attention only the keys that exist.
The trace also counts what holds the host up until the device has done all its work: blocking copies, and reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import KernelInterface

from benchmarks.draws import top_p_reads
from trainer.kernels.packing import Layout
from trainer.kernels.torch.attention import KERNELS
from trainer.kernels.torch.pairs import Pair
from trainer.kernels.triton.pairs import TritonPairs

NO_KERNEL = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "_unsafe_view", "lift_fresh"}
FIRST_UNREAD = {"copy_", "fill_", "zero_", "zeros_like", "full_like", "ones_like", "new_zeros", "new_full"}
GATHERS = {"index", "index_select", "embedding", "gather"}
SCATTERS = {"index_put_", "index_add_", "scatter_", "scatter_add_"}
PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "_grouped_mm", "gemm_4bit"}
# These are assumptions: how many times as long a product takes as it does in FlashAttention.
PAIRED_SLOWNESS = 2  # in the untuned Triton kernel for attention's change
FP32_SLOWNESS = 6  # in fp32 attention, which makes three TF32 products at half the rate
FP32_PRODUCT_SLOWNESS = 989 / 67  # in an fp32 product, which has no tensor cores; these are an H100's TFLOP/s
SDPA_SLOWNESS = 2  # in torch's own attention kernels, which predate Hopper
# The meta device is slow to work out a result's shape, and the layers repeat. This has each call's launch and result.
KNOWN: dict[Any, tuple[Launch, torch.Size, tuple[int, ...], torch.dtype]] = {}


class Lengths(NamedTuple):
    """What a decode step finds in the cache, which meta tensors cannot hold."""

    own: Sequence[int] = ()  # for each row
    prompts: Sequence[tuple[int, int]] = ()  # for each prompt in use: its tokens, and its rows


@dataclass(frozen=True)
class Launch:
    name: str
    fixed_bytes: float
    flops: float = 0.0
    cache_bytes: Callable[[Lengths], float] | None = None

    def bytes(self, lengths: Lengths) -> float:
        return self.fixed_bytes + (self.cache_bytes(lengths) if self.cache_bytes else 0)


@dataclass
class Trace:
    launches: list[Launch] = field(default_factory=list)
    attention_flops: float = 0.0  # of the pass being traced, whose lengths a kernel's meta tensors do not hold
    blocking_copies: int = 0  # to the device
    waits: int = 0  # for a value from the device

    def bytes(self, lengths: Lengths | None = None) -> float:
        return sum(launch.bytes(lengths or Lengths()) for launch in self.launches)


@contextmanager
def tracing() -> Iterator[Trace]:
    """Record torch's operations and Triton's launches. Packed attention is counted as FlashAttention."""
    trace, attend = Trace(), TritonPairs.attend

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: trace.launches.append(triton_launch(kernel, args, kwargs, trace.attention_flops))

    def paired_attention(pairs: Any, layout: Layout, q: Pair, k: Pair, v: Pair) -> Pair:
        trace.attention_flops = _attention_flops(q.value, layout)
        return attend(pairs, layout, q, k, v)

    def attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
        return _FlashAttention.apply(trace, q, k, v, _attention_flops(q, layout))

    def sdpa(q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, is_causal: bool = False, **rest: Any) -> Tensor:
        if has_torch_function((q, k, v)):  # This lets `Autocast` see the call.
            return handle_torch_function(sdpa, (q, k, v), q, k, v, attn_mask, is_causal, **rest)
        flops = 4 * q.numel() * k.shape[-2] / (1 + is_causal)  # Scores that only a mask hides are still computed.
        by_token = [x.transpose(1, 2) for x in (q, k, v)]
        slowness = 1 if q.dtype == torch.float32 else SDPA_SLOWNESS
        return _FlashAttention.apply(trace, *by_token, slowness * flops).transpose(1, 2)

    def fused_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
        return _FusedNorm.apply(trace, x, weight)

    with (
        patch.object(KernelInterface, "__getitem__", launcher),
        patch.object(TritonPairs, "attend", paired_attention),
        patch.dict(KERNELS, sdpa=attention),
        patch("torch.nn.functional.rms_norm", fused_norm),
        patch("torch.nn.functional.scaled_dot_product_attention", sdpa),
        _Operations(trace),
        _FromLists(trace),
    ):
        yield trace


def size(*values: Any) -> int:
    """The bytes of all tensors among `values`, with a broadcast dimension counted once."""
    tensors = [x for x in tree_leaves(values) if isinstance(x, Tensor)]
    return sum(x.itemsize * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step) for x in tensors)


def triton_launch(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], attention_flops: float = 0.0) -> Launch:
    name, given = kernel.fn.__name__, dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    if name in ("_attend_chunk", "_merge_and_store"):
        return _attention_launch(name, given)
    moved: float = size(given)
    if name == "_pair_attend":  # it makes six products where attention makes two
        return Launch(name, moved, PAIRED_SLOWNESS * 3 * attention_flops)
    if name == "_pair_add_norm" and given["pending"] is not None:  # it writes the residual stream back
        moved += size(given["x"], given["dx"])
    elif name == "_race":  # it reads one block of a row, and four of each block's five sums
        moved += len(given["logits"]) * given["BLOCK"] * 4 - size(given["logits"], given["sums"][:, 0])
    elif name == "_raise_floor":  # it makes all the draw's reads but the first
        moved += (top_p_reads().usual - 2) * size(given["logits"])
    elif name == "_summarise" and given["probabilities"] is not None:
        moved += size(given["logits"])
    return Launch(name, moved)


def _attention_launch(name: str, given: dict[str, Any]) -> Launch:
    q, chunk = given["q"], given["CHUNK"]
    token, part = 2 * given["KV_HEADS"] * given["HEAD"] * q.itemsize, q.shape[1] * (given["HEAD"] + 1) * 4

    def own_parts(lengths: Lengths) -> int:
        return sum(-(-tokens // chunk) for tokens in lengths.own)

    def prompt_parts(lengths: Lengths) -> int:
        return sum(-(-tokens // chunk) * rows for tokens, rows in lengths.prompts)

    if name == "_merge_and_store":
        new = size(q, given["result"]) + 2 * size(given["k"], given["v"])
        return Launch(name, new, cache_bytes=lambda at: part * (own_parts(at) + prompt_parts(at)))
    if given["readers"] is None:
        return Launch(f"{name} own", size(q), cache_bytes=lambda at: token * sum(at.own) + part * own_parts(at))
    tiles = -(-given["lane_count"] * given["SHARE"] // given["QUERIES"])
    return Launch(
        f"{name} prompt",
        size(q),
        cache_bytes=lambda at: token * tiles * sum(tokens for tokens, _ in at.prompts) + part * prompt_parts(at),
    )


class Autocast(TorchFunctionMode):
    """Do what CUDA's autocast does to the functions that language models call. The meta device has no autocast."""

    HALF = frozenset(("linear", "matmul", "__matmul__", "bmm", "einsum", "conv1d", "sdpa"))
    FULL = frozenset(("pow", "__pow__", "rsqrt", "exp", "log", "sum", "cumsum", "softmax", "softplus", "layer_norm"))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if dtype := torch.bfloat16 if func.__name__ in self.HALF else func.__name__ in self.FULL and torch.float32:
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
        return func(*args, **(kwargs or {}))


class _FromLists(TorchFunctionMode):
    """A tensor that is made on a GPU from Python's numbers is a blocking copy, which the meta device never makes."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and not isinstance(args[-1], Tensor):
            self.trace.blocking_copies += result.is_meta and result.numel() > 0
        return result


class _Operations(TorchDispatchMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.is_view or name in NO_KERNEL:
            return func(*args, **kwargs)
        call = func, _signature(args), _signature(tuple(kwargs.items()))
        if call in KNOWN:
            launch, shape, stride, dtype = KNOWN[call]
            self.trace.launches.append(launch)
            in_place = func._schema.is_mutable
            return args[0] if in_place else torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        if (read_back := self._read_back(name, args, kwargs)) is not None:
            self.trace.waits += 1
            return read_back
        result = _run(name, func, args, kwargs)
        if not any(isinstance(x, Tensor) and x.is_meta and x.numel() for x in tree_leaves(result)):
            return result
        if name in ("_to_copy", "copy_") and (source := args[name == "copy_"]).is_cpu:
            self.trace.blocking_copies += not kwargs.get("non_blocking", args[-1] is True) and source.numel() > 0
            return result
        self.trace.launches.append(launch := _torch_launch(name, args, result))
        simple = isinstance(result, Tensor) and (result is args[0] or not func._schema.is_mutable)
        if simple and torch.Tag.inplace_view not in func.tags:
            KNOWN[call] = launch, result.shape, result.stride(), result.dtype
        return result

    def _read_back(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """If the host needs a meta tensor's values for this operation, answer as if they were all ones."""
        if name not in ("_local_scalar_dense", "nonzero", "_to_copy") or not args[0].is_meta:
            return None
        if name == "nonzero":
            return args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.long)
        if name == "_local_scalar_dense":
            return torch.ones((), dtype=args[0].dtype).item()
        to_host = kwargs.get("device") == torch.device("cpu")
        return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype) if to_host else None


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _run(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stand in for two products that a GPU has, and the meta device may lack."""
    if name in PRODUCTS and "out" in kwargs:
        return kwargs["out"]
    if name == "_grouped_mm":  # Two matrices give one product for each group, as in a weight's gradient.
        groups = args[2].shape if args[0].ndim == args[1].ndim == 2 else ()
        return args[0].new_empty(*groups, len(args[0]), args[1].shape[-1])
    return func(*args, **kwargs)


def _torch_launch(name: str, args: Any, result: Any) -> Launch:
    read, written, flops = size(args[name in FIRST_UNREAD :]), size(result), 0.0
    if name in GATHERS:
        read = size(args[1:]) + written
    elif name in SCATTERS:
        written = size([x for x in args[1:] if isinstance(x, Tensor) and x.is_floating_point()])
        read = size(args[1:]) + written * (name.endswith("add_") or args[-1] is True)
    elif name in PRODUCTS:
        left = args[name.startswith("add")]
        flops = 2 * left.numel() * result.shape[-1] * (FP32_PRODUCT_SLOWNESS if left.dtype == torch.float32 else 1)
    if name == "gemm_4bit":  # For a pass's many rows, bitsandbytes expands the weight first, and then reads that.
        read += 2 * math.prod(args[2]) * result.itemsize
    return Launch(name, read + written, flops)


def _attention_flops(q: Tensor, layout: Layout) -> float:
    pairs = sum(n * (keys - n / 2) for n, keys in zip(layout.query_sizes, layout.key_sizes, strict=True))
    return 4 * math.prod(q.shape[1:]) * pairs


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trace: Trace, q: Tensor, k: Tensor, v: Tensor, flops: float) -> Tensor:
        ctx.trace, ctx.inputs, ctx.flops = trace, (q, k, v), flops
        slowness = FP32_SLOWNESS if q.dtype == torch.float32 else 1
        trace.launches.append(Launch("flash attention", size(q, k, v, q), slowness * ctx.flops))
        return q.new_empty(q.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # The inputs and their gradients; the output and its gradient; fp32 sums, cleared, added to and read.
        moved = 2 * size(ctx.inputs) + 2 * size(gradient) + 3 * 4 * sum(x.numel() for x in ctx.inputs)
        ctx.trace.launches.append(Launch("flash attention backward", moved, 2.5 * ctx.flops))
        return None, *(x.new_empty(x.shape) for x in ctx.inputs), None


class _FusedNorm(torch.autograd.Function):
    """torch has one RMSNorm kernel on a GPU, and two for its gradient, where the meta device would show its parts."""

    @staticmethod
    def forward(ctx: Any, trace: Trace, x: Tensor, weight: Tensor | None) -> Tensor:
        ctx.trace, ctx.weight = trace, weight
        trace.launches.append(Launch("rms_norm", size(x, x, weight)))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.trace.launches += [Launch("rms_norm backward", passes * size(gradient)) for passes in (3, 2)]
        return None, torch.empty_like(gradient), None if ctx.weight is None else torch.empty_like(ctx.weight)
