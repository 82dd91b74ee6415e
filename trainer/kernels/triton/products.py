"""Call cuBLAS so that a bias, a LoRA term or an earlier gradient is added inside the product itself.

From an update's second micro-batch on, a weight's gradient is added to its `.grad` here, and autograd is given none.
`backward` works as usual, but a hook on a weight is then called with None, and `torch.autograd.grad` gets nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels.torch.matmul import Products, stacked


class InPlaceProducts(Products):
    def __init__(self, sharded: bool) -> None:
        self.sharded = sharded  # FSDP2 frees a layer's weights and gradients early, so none may be kept.

    def prepack(self, weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return stacked(weights, dtype)

    def affine(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def add_product(self, total: Tensor, x: Tensor, weight: Any) -> None:
        total.addmm_(x, weight.T)

    def add_input_gradient(self, total: Tensor, output_gradient: Tensor, weight: Tensor) -> None:
        _add_fp32(total, output_gradient, weight)

    def add_weight_gradient(self, total: Tensor, output_gradient: Tensor, x: Tensor) -> None:
        _add_fp32(total, output_gradient.T, x)

    def running_gradient(self, weight: Tensor) -> Tensor | None:
        usable = weight.is_leaf and weight.requires_grad and weight.dtype == torch.float32 and not self.sharded
        return weight.grad if usable else None

    def linear(self, x: Tensor, *weights: Tensor) -> Tensor:
        return _TrainedLinear.apply(self, x, None, *weights) if self._keeps(weights) else super().linear(x, *weights)

    def biased_linear(self, x: Tensor, bias: Tensor, *weights: Tensor) -> Tensor:
        if self._keeps(weights):
            return _TrainedLinear.apply(self, x, bias, *weights)
        return self.linear(x, *weights) + bias

    def kept_weight(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight.to(dtype) if self._keeps([weight]) else weight

    def _keeps(self, weights: Sequence[Tensor]) -> bool:
        """Say whether to keep a cast copy for the backward pass, which saves reading the fp32 weights again."""
        return not self.sharded and any(weight.requires_grad for weight in weights)


def _add_fp32(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == torch.float32 or a.is_cpu:  # Only a GPU has products of mixed types.
        total.addmm_(a.float(), b.float())
    else:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


class _TrainedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: InPlaceProducts, x: Tensor, bias: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.products, ctx.weights = products, weights  # Checkpointing would hand back saved tensors without `.grad`.
        cast = stacked(weights, x.dtype)
        ctx.save_for_backward(x, cast)
        return products.affine(x, cast, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        products, (x, cast) = ctx.products, ctx.saved_tensors
        grad_x = gradient @ cast if ctx.needs_input_grad[1] else None
        grad_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
        totals, sizes = list(map(products.running_gradient, ctx.weights)), list(map(len, ctx.weights))
        if any(total is None for total in totals):
            return None, grad_x, grad_bias, *products.weight_gradient(gradient, x).split(sizes)
        for total, part in zip(totals, gradient.split(sizes, dim=1), strict=True):
            products.add_weight_gradient(total, part, x)
        return None, grad_x, grad_bias, *[None] * len(sizes)


class InPlaceEmbedding(torch.autograd.Function):
    """Adds the gradient to the rows that were read, where autograd would make a whole table and add that."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.weight, ctx.ids, ctx.padding = weight, ids, padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.padding is not None:
            gradient = gradient * (ctx.ids != ctx.padding)[:, None]
        if ctx.weight.grad is None:  # The gradient was cleared after the forward pass.
            ctx.weight.grad = torch.zeros_like(ctx.weight)
        ctx.weight.grad.index_put_((ctx.ids,), gradient, accumulate=True)  # Unlike index_add_, its order is fixed.
        return None, None, None
