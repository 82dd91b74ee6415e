"""A pretend GPU, on which Tether takes its `cuda` branches and a mix of CPU and GPU tensors raises.

Every tensor really is on the CPU. Those "on the GPU" are the ones whose memory is listed in `GPU_MEMORY`.

- `Placement` sees each call that Python makes to torch. It answers questions about devices, performs transfers, and
  decides on which device the call allocates.
- `Operators` sees each operator below that, in the backward pass too. It refuses mixed inputs, and lists new memory.

Both hold only in the thread that entered them. Numerics, memory use, streams and NCCL are not those of a GPU.
"""

import sys
import weakref
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from tests.core import graphs
from trainer.system.hardware import flash_function

aten = torch.ops.aten
GPU = torch.device("cuda", 0)
GPU_MEMORY = weakref.WeakSet()
CAPABILITIES = {"h100": (9, 0), "v100": (7, 0)}
# What a tensor on the GPU says about itself.
PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
# These take indices from the CPU for a tensor on the GPU.
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class WrongDevice(Exception):
    """A real GPU would have refused this. It is no RuntimeError, which Tether may catch."""


class Generator(torch.Generator):
    """The CPU's generator, whichever device is asked for."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


def memory_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def on_gpu(tensor):
    return memory_of(tensor) in GPU_MEMORY


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def names_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def refuse_in_a_graph(what):
    if isinstance(_get_current_dispatch_mode(), graphs.Graph):
        raise WrongDevice(f"{what} cannot be captured in a CUDA graph")


class Operators(TorchDispatchMode):
    allocates_on_gpu = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors_in(args, kwargs)
        if any(map(on_gpu, inputs)) and operator.overloadpacket not in (aten.copy_, aten.is_set_to):
            indices = tensors_in(args[1]) if operator.overloadpacket in INDEXING and on_gpu(args[0]) else []
            for tensor in inputs:
                # A GPU also takes a single number from the CPU.
                if not on_gpu(tensor) and tensor.dim() and not any(tensor is index for index in indices):
                    raise WrongDevice(f"{operator} mixes the GPU with a CPU tensor of shape {list(tensor.shape)}")
        result = run_on_cpu(operator, args, kwargs)
        if self.allocates_on_gpu:
            old = [] if operator is aten.lift_fresh.default else list(map(memory_of, inputs))
            GPU_MEMORY.update(memory for memory in map(memory_of, tensors_in(result)) if memory not in old)
        return result


def run_on_cpu(operator, args, kwargs):
    """Only a GPU has products of half-precision inputs with an fp32 output."""
    if operator in (aten.mm.dtype, aten.bmm.dtype):
        return args[0].float() @ args[1].float()
    if operator in (aten.addmm.dtype, aten.addmm.dtype_out):
        return torch.addmm(*(matrix.float() for matrix in args[:3]), **kwargs)
    return operator(*args, **kwargs)


class Placement(TorchFunctionMode):
    def __init__(self, operators):
        super().__init__()
        self.operators = operators

    @contextmanager
    def allocating(self, gpu):
        before, self.operators.allocates_on_gpu = self.operators.allocates_on_gpu, gpu
        try:
            yield
        finally:
            self.operators.allocates_on_gpu = before

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        gpu = any(map(on_gpu, tensors_in(args, kwargs)))
        if name == "__get__" and gpu and (asked := getattr(function.__self__, "__name__", None)) in PROPERTIES:
            return PROPERTIES[asked]
        if name in ("to", "cpu", "cuda"):
            return self.transfer(args[0], args[1:] if name == "to" else [name], kwargs)
        if name == "pin_memory":
            if gpu:
                raise WrongDevice("only a tensor on the CPU can be pinned")
            name, function = "clone", torch.clone
        if gpu and name in ("numpy", "__array__"):
            raise WrongDevice("NumPy cannot read a tensor on the GPU")
        if gpu and name == "tolist":
            refuse_in_a_graph("A copy to the CPU")
        if kwargs.get("device") is not None and name != "_parse_to":
            gpu = names_gpu(kwargs["device"])
            if gpu:
                kwargs["device"] = "cpu"
                if name in ("tensor", "as_tensor", "new_tensor"):  # These copy from the host.
                    return self.transfer(function(*args, **kwargs), [GPU], {})
        with self.allocating(gpu):
            return function(*args, **kwargs)

    def transfer(self, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if tensor.is_meta or str(device) == "meta":
            return tensor.to(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor):
            gpu = on_gpu(args[0])
        else:
            gpu = on_gpu(tensor) if device is None else names_gpu(device)
        if moves := gpu != on_gpu(tensor):
            refuse_in_a_graph("A transfer")
        with self.allocating(gpu):
            options = {"copy": copy or moves, "memory_format": layout or torch.preserve_format}
            return torch.Tensor.to(tensor, dtype or tensor.dtype, **options)


@contextmanager
def pretend_gpu(name):
    """Run the block as if on one `h100` or `v100`."""
    operators = Operators()
    placement = Placement(operators)
    with pytest.MonkeyPatch.context() as patch:
        describe_device(patch, name)
        autocast_on_the_cpu(patch)
        interpret_kernels(patch)
        graphs.install(patch)
        # A mode is off while it handles a call, and `backward` is one call that runs much Python.
        patch.setattr(torch.autograd, "_engine_run_backward", within(placement, torch.autograd._engine_run_backward))
        # For the same reason, checkpointing would see one device when it saves a tensor and another when it recomputes.
        patch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda x: (x.shape, x.dtype))
        cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        try:
            with operators, placement:
                yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(cudnn)
            flash_function.cache_clear()


def within(mode, function):
    def wrapped(*args, **kwargs):
        with mode:
            return function(*args, **kwargs)

    return wrapped


def describe_device(patch, name):
    major, minor = capability = CAPABILITIES[name]
    answers = {
        "get_device_name": f"pretend {name}",
        "get_device_capability": capability,
        "get_device_properties": SimpleNamespace(major=major, minor=minor, total_memory=2**35),
        "is_bf16_supported": major >= 8,
        "mem_get_info": (2**26, 2**35),
        "current_device": 0,
        "is_current_stream_capturing": False,
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), 2**20),
        **dict.fromkeys(("synchronize", "set_device", "reset_peak_memory_stats")),
    }
    for function, answer in answers.items():
        patch.setattr(torch.cuda, function, lambda *_, answer=answer, **__: answer)

    def is_available():
        """Other libraries would load CUDA's own, and remember the answer after the test."""
        return sys._getframe(1).f_globals["__name__"].startswith(("trainer.", "benchmarks.", "torch.cuda.amp"))

    patch.setattr(torch.cuda, "is_available", is_available)
    patch.setattr(torch, "Generator", Generator)
    patch.setattr(torch.cuda, "get_rng_state", lambda *_: torch.get_rng_state())
    patch.setattr(torch.cuda, "set_rng_state", lambda state, *_: torch.set_rng_state(state))


def autocast_on_the_cpu(patch):
    start, enabled, dtype = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype
    patch.setattr(torch.autocast, "__init__", lambda self, device_type, *a, **k: start(self, "cpu", *a, **k))
    patch.setattr(torch, "is_autocast_enabled", lambda *_: enabled("cpu"))
    patch.setattr(torch, "get_autocast_dtype", lambda _: dtype("cpu"))


def interpret_kernels(patch):
    """Triton's kernels run in its interpreter, and FlashAttention is SDPA. Both insist on the GPU's memory."""
    interpret = InterpretedFunction.run

    def launch(kernel, *args, **kwargs):
        if not all(map(on_gpu, tensors_in(args, kwargs))):
            raise WrongDevice(f"the Triton kernel {kernel.fn.__name__} was given a CPU tensor")
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return interpret(kernel, *args, **kwargs)

    patch.setattr(InterpretedFunction, "run", launch)
    patch.setattr("trainer.kernels.choice._triton_obstacle", lambda _: None)
    module = SimpleNamespace(flash_attn_varlen_func=flash_attention, __spec__=ModuleSpec("flash_attn_interface", None))
    patch.setitem(sys.modules, "flash_attn_interface", module)
    flash_function.cache_clear()


def flash_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
    if not all(map(on_gpu, (q, k, v, cu_seqlens_q, cu_seqlens_k))):
        raise WrongDevice("FlashAttention was given a CPU tensor")
    assert causal and q.dtype == k.dtype == v.dtype != torch.float32 and cu_seqlens_q.dtype == torch.int32
    outputs = []
    for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        heads = [x[start:end].transpose(0, 1) for x, (start, end) in ((q, queries), (k, keys), (v, keys))]
        rows, columns = heads[0].shape[1], heads[1].shape[1]
        visible = torch.ones(rows, columns, dtype=torch.bool, device=q.device).tril(columns - rows)
        outputs.append(F.scaled_dot_product_attention(*heads, visible, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)
