"""Multiply with Tether's own C++ kernel. It packs weights straight from fp32, and sums their gradients in fp32."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels.cpu.library import Library, empty, structs
from trainer.kernels.torch.matmul import Products

AS_REAL, AS_FP32, ADDED = range(3)  # These mirror `Output` in kernels.h.


class Packed(NamedTuple):
    """The right operand of a product, [depth, columns], rearranged into the panels that product.cpp reads."""

    panels: Tensor
    depth: int
    columns: int


class NativeProducts(Products):
    def __init__(self, library: Library) -> None:
        self.library, self.panel_width = library, library.functions.panel_width()
        self.pair = 4 // library.dtype.itemsize  # A 32-bit word holds this many numbers.

    def prepack(self, weights: Sequence[Tensor], dtype: torch.dtype) -> Packed:
        return self.pack(weights, transposed=True)

    def product(self, x: Tensor, weight: Any) -> Tensor:
        return self.multiply(x, self._packed(weight), x.dtype)

    def product_fp32(self, x: Tensor, weight: Any) -> Tensor:
        return self.multiply(x, self._packed(weight), torch.float32)

    def add_input_gradient(self, total: Tensor, output_gradient: Tensor, weight: Tensor) -> None:
        assert total.is_contiguous() and total.dtype == torch.float32
        self._multiply_into(total, ADDED, output_gradient, self.pack([weight]))

    def weight_gradient(self, output_gradient: Tensor, x: Tensor) -> Tensor:
        left, right = self.pack([output_gradient]), self.pack([x])
        assert left.depth == right.depth
        result = empty((left.columns, right.columns), torch.float32)
        self.library("multiply", left.panels, 1, right.panels, result, AS_FP32, *result.shape, right.panels.shape[1])
        return result

    def linear(self, x: Tensor, *weights: Tensor) -> Tensor:
        return _Linear.apply(self, x, *weights)

    def pack(self, matrices: Sequence[Tensor], transposed: bool = False) -> Packed:
        """Stack the matrices into one matrix M, and pack it for x @ M or, if `transposed`, for x @ Mᵀ."""
        fp32 = matrices[0].dtype == torch.float32
        matrices = [self.library.dense(matrix, torch.float32 if fp32 else None) for matrix in matrices]
        rows, (width,) = sum(matrix.shape[0] for matrix in matrices), {matrix.shape[1] for matrix in matrices}
        depth, columns = (width, rows) if transposed else (rows, width)
        panels = empty((-(-columns // self.panel_width), -(-depth // self.pair), self.panel_width), torch.int32)
        table = structs((matrix.data_ptr(), matrix.shape[0]) for matrix in matrices)
        self.library("pack", table, rows, width, int(fp32), int(transposed), panels)
        return Packed(panels, depth, columns)

    def multiply(self, x: Tensor, right: Packed, dtype: torch.dtype) -> Tensor:
        result = empty((x.shape[0], right.columns), dtype)
        self._multiply_into(result, AS_FP32 if dtype == torch.float32 else AS_REAL, x, right)
        return result

    def _multiply_into(self, result: Tensor, output: int, x: Tensor, right: Packed) -> None:
        assert x.shape[1] == right.depth and result.shape == (x.shape[0], right.columns)
        x = self.library.dense(F.pad(x, (0, 1)) if right.depth % self.pair else x)
        self.library("multiply", x, 0, right.panels, result, output, *result.shape, right.panels.shape[1])

    def _packed(self, weight: Tensor | Packed) -> Packed:
        return weight if isinstance(weight, Packed) else self.pack([weight], transposed=True)


def with_recipe(x: Tensor, remake: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Tell `_Linear` not to keep `x`, but to recompute it as `remake(*sources)`. Autograd holds those anyway."""
    vars(x)["recipe"] = remake, *sources
    return x


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: NativeProducts, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.products, ctx.count = products, len(weights)
        ctx.remake, *sources = getattr(x, "recipe", (lambda x: x, x))
        ctx.save_for_backward(*weights, *(sources if any(ctx.needs_input_grad[2:]) else ()))
        return products.multiply(x, products.pack(weights, transposed=True), x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        products, saved = ctx.products, ctx.saved_tensors
        weights, sources = saved[: ctx.count], saved[ctx.count :]
        grad_x = None
        if ctx.needs_input_grad[1]:
            grad_x = products.multiply(gradient, products.pack(weights), gradient.dtype)
        if not sources:
            return None, grad_x, *[None] * len(weights)
        grad_weights = products.weight_gradient(gradient, ctx.remake(*sources))
        return None, grad_x, *grad_weights.split([len(weight) for weight in weights])
