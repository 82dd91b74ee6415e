"""Multiply by weights, with the fastest library for each device. A trained weight is cast only while it is in use."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Products:
    """The matrix products of a back end. Only `linear` and `biased_linear` have a gradient."""

    def prepack(self, weights: Sequence[Tensor], dtype: torch.dtype) -> Any:
        """Join weights that stay fixed for many products, in the layout that `product` reads fastest."""
        weight = stacked(weights, dtype)
        return torch.ops.mkldnn._reorder_linear_weight(weight, 32) if uses_onednn(weight) else weight

    def product(self, x: Tensor, weight: Any) -> Tensor:
        """Return x @ weightᵀ. The weight may come from `prepack`."""
        if uses_onednn(x):
            return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        widens = is_emulated(x) and x.shape[:-1].numel() >= 8  # For fewer rows, widening costs more than it saves.
        return matmul(x, weight.T) if widens else F.linear(x, weight)

    def product_fp32(self, x: Tensor, weight: Any) -> Tensor:
        """Return x @ weightᵀ in fp32. A GPU hands over its fp32 accumulator, which saves a rounding and a cast."""
        if not x.is_cpu and x.dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        return self.product(x, weight).float()

    def affine(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        y = self.product(x, weight)
        return y if bias is None else y.add_(bias)

    def add_product(self, total: Tensor, x: Tensor, weight: Any) -> None:
        total += self.product(x, weight)

    def add_input_gradient(self, total: Tensor, output_gradient: Tensor, weight: Tensor) -> None:
        total += matmul(output_gradient, weight)

    def weight_gradient(self, output_gradient: Tensor, x: Tensor) -> Tensor:
        """Return output_gradientᵀ @ x in fp32."""
        return matmul(output_gradient.T, x).float() if x.is_cpu else self.product_fp32(output_gradient.T, x.T)

    def running_gradient(self, weight: Tensor) -> Tensor | None:
        """Return the gradient of the earlier micro-batches, if this back end adds to it in place, without autograd."""
        return None

    def add_weight_gradient(self, total: Tensor, output_gradient: Tensor, x: Tensor) -> None:
        total += self.weight_gradient(output_gradient, x)

    def linear(self, x: Tensor, *weights: Tensor) -> Tensor:
        """Apply several projections to one input as a single product, and return their outputs side by side."""
        return _FusedLinear.apply(x, *weights)

    def biased_linear(self, x: Tensor, bias: Tensor, *weights: Tensor) -> Tensor:
        return self.linear(x, *weights) + bias

    def kept_weight(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Return what the head keeps for its backward pass: the weight itself, or a copy cast to `dtype`."""
        return weight


PRODUCTS = Products()


def uses_onednn(x: Tensor) -> bool:
    """Prefer oneDNN to torch's default, MKL, which is slow on AMD chips and on the few rows of a decode step."""
    if x.device.type != "cpu" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return torch.backends.mkldnn.is_available() and x.dtype in (torch.float32, torch.bfloat16) and not is_emulated(x)


def is_emulated(x: Tensor) -> bool:
    """Say whether `x` is in bf16 on a CPU that cannot multiply that type, where torch falls back on slow loops."""
    if x.dtype != torch.bfloat16 or not x.is_cpu:
        return False
    return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b. Emulated bf16 is widened, summed in fp32 and rounded once, which is also a GPU's arithmetic."""
    if not is_emulated(a):
        return a @ b
    with torch.autocast("cpu", enabled=False):
        return (a.float() @ b.float()).to(a.dtype)


def stacked(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Cast the weights to `dtype`, and stack them one above the other."""
    if len(weights) == 1:
        return weights[0].to(dtype)
    sizes = [len(weight) for weight in weights]
    stack = weights[0].new_empty(sum(sizes), *weights[0].shape[1:], dtype=dtype)
    for part, weight in zip(stack.split(sizes), weights, strict=True):
        part.copy_(weight)  # One copy both casts and joins.
    return stack


class _FusedLinear(torch.autograd.Function):
    """Casts the weights again in the backward pass. Autocast would keep a cast copy of each until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.trains = any(ctx.needs_input_grad[1:])
        ctx.save_for_backward(x if ctx.trains else None, *weights)
        return PRODUCTS.product(x, stacked(weights, x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        grad_input = matmul(gradient, stacked(weights, gradient.dtype)) if ctx.needs_input_grad[0] else None
        if not ctx.trains:
            return grad_input, *[None] * len(weights)
        return grad_input, *PRODUCTS.weight_gradient(gradient, x).split([len(weight) for weight in weights])
