"""Run any transformers model, without gradients, as exactly as fp32 would. The plain path's ratios need that."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from trainer.kernels.torch.matmul import PRODUCTS
from trainer.model.fast.four_bit import expanded, is_4_bit

HALF = (torch.bfloat16, torch.float16)


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextmanager
def in_fp32(model: nn.Module) -> Iterator[None]:
    """Widen the half-precision weights of each layer while it runs, so that no fp32 copy of the model exists."""
    layers = decoder_layers(model)
    within = {module for layer in layers for module in layer.modules()}
    outside = [module for module in model.modules() if module not in within and not any(module.children())]
    with ExitStack() as stack:
        for module in [*layers, *outside]:
            if isinstance(module, nn.Embedding):  # Widening only the rows that were read is just as exact.
                stack.enter_context(module.register_forward_hook(lambda _, __, rows: rows.float()))
            else:
                _widen_in_calls(module, stack)
        yield


def _widen_in_calls(unit: nn.Module, stack: ExitStack) -> None:
    restore = stack.enter_context(ExitStack())

    def replace(module: nn.Module, name: str, value: Any) -> None:
        restore.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)

    def widen(_: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
        for module in unit.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.dtype in HALF:
                    replace(module, name, nn.Parameter(weight.float(), requires_grad=False))
                elif is_4_bit(weight):
                    vars(module)["forward"] = partial(_dequantised_linear, module)
                    restore.callback(vars(module).pop, "forward")
        # Some models round a module's input to the type that its weights had before.
        return tuple(x.float() if isinstance(x, Tensor) and x.dtype in HALF else x for x in given)

    # FSDP2's own hooks must gather the weights before these run, and free them afterwards.
    stack.enter_context(unit.register_forward_pre_hook(widen))
    stack.enter_context(unit.register_forward_hook(lambda *_: restore.close(), prepend=True))


def _dequantised_linear(layer: Any, x: Tensor) -> Tensor:
    """Replace a 4-bit layer's own kernel, which would round its input or multiply in fp32 without tensor cores."""
    return F.linear(x, expanded(layer.weight).float(), layer.bias)


class SplitProducts(TorchFunctionMode):
    """Run fp32 linear layers on a GPU's tensor cores, which are many times as fast as its fp32 units.

    Each operand is split into its value rounded to `dtype` and the rounded remainder. Three products of those parts,
    summed in fp32, keep 16 bits of each number in bf16, where a single product keeps 8.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and kwargs and kwargs.get("enable_gqa"):
            # In fp32, the only CUDA kernel that takes grouped heads holds every score at once.
            q, k, v, *rest = args
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
            return func(q, k, v, *rest, **kwargs | {"enable_gqa": False})
        return (self._linear if func is F.linear else func)(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = PRODUCTS.product_fp32(self._split(input.reshape(-1, input.shape[-1]), 0), self._split(weight, 1))
        return (y if bias is None else y.add_(bias)).view(*input.shape[:-1], len(weight))

    def _split(self, x: Tensor, place: int) -> Tensor:
        """Return three matrices side by side: the remainder at `place`, which is 0 or 1, and twice the rounded `x`."""
        parts = x.new_empty(len(x), 3, x.shape[1], dtype=self.dtype)
        rounded = parts[:, 2].copy_(x)
        parts[:, 1 - place].copy_(rounded)
        torch.sub(x, rounded, out=parts[:, place])
        return parts.flatten(1)
