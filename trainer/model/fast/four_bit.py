"""Multiply by QLoRA's 4-bit weights. Each is expanded only while a product uses it, so no expanded model exists."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.kernels.torch.matmul import Products, stacked


def is_4_bit(weight: Tensor) -> bool:
    return hasattr(weight, "quant_state")


def expanded(weight: Any) -> Tensor:
    """Return the values that a 4-bit weight stands for. Any other weight is returned as it is."""
    if not is_4_bit(weight):
        return weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state)


class FourBitLinear(torch.autograd.Function):
    """Does what `Products.linear` does, and expands the weights again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, products: Products, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        ctx.products, ctx.weights = products, weights
        return products.product(x, stacked(list(map(expanded, weights)), x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight = stacked(list(map(expanded, ctx.weights)), gradient.dtype)
        return None, ctx.products.product(gradient, weight.T), None
