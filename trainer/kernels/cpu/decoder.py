"""The decoder with C++ in place of torch's kernels."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.kernels.cpu.attention import NativeAttention
from trainer.kernels.cpu.cache import NativeCache
from trainer.kernels.cpu.library import Library, load_library
from trainer.kernels.cpu.memory import empty
from trainer.kernels.cpu.pairs import NativePairs
from trainer.kernels.cpu.products import NativeProducts, with_recipe
from trainer.kernels.cpu.softmax import NativeSoftmax
from trainer.kernels.packing import Layout
from trainer.kernels.torch.decoder import Decoder
from trainer.system.hardware import Hardware

NORM_PARTS = 16  # partial sums of the gain's gradient


class NativeDecoder(Decoder):
    native = True
    cache_type = NativeCache

    def __init__(self, model: Any, hardware: Hardware) -> None:
        super().__init__(model, hardware)
        self.library = load_library(self.dtype, self.heads, self.kv_heads, self.head_size)
        self.softmax = NativeSoftmax(self.library)
        paired = model.config.hidden_size % 2 == model.config.intermediate_size % 2 == 0  # a word holds two numbers
        if paired and self.library.functions.has_products():
            self.products = NativeProducts(self.library)
        self.pairs = NativePairs(self.library, self.eps, self.products)

    def embed(self, table: nn.Embedding, ids: Tensor, tied: bool) -> Tensor:
        # A sparse gradient is added into the head's dense one, which spares a second table of that size.
        return F.embedding(ids, table.weight, table.padding_idx, sparse=True) if tied else table(ids)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return _Add.apply(self.library, x, y)

    def attend(self, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.attention != "blocked":
            return super().attend(layout, q, k, v)
        return NativeAttention.apply(self.library, layout, q, k, v)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return _norm(self.library, x, weight, self.eps)
        y, rounded = _Norm.apply(self.library, x, weight, self.eps)
        return with_recipe(y, partial(_norm_again, self.library, eps=self.eps), rounded, weight)

    def rotate(self, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        if x.dtype != self.dtype:  # Qwen3's normed queries and keys stay fp32 until they are turned
            return super().rotate(x, cos, signed_sin)
        return (_Rotate.apply if torch.is_grad_enabled() else _rotate)(self.library, x, cos, signed_sin)

    def gate(self, gate_up: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return _gate(self.library, gate_up)
        return with_recipe(_Gate.apply(self.library, gate_up), partial(_gate, self.library), gate_up)


def _norm(library: Library, x: Tensor, weight: Tensor, eps: float, rounded: Tensor | None = None) -> Tensor:
    x, weight = library.dense(x, torch.float32), library.dense(weight, torch.float32)
    y = empty(x.shape, library.dtype)
    library("norm", x, weight, y, rounded, *x.shape, float(eps))
    return y


def _norm_again(library: Library, rounded: Tensor, weight: Tensor, eps: float) -> Tensor:
    y = empty(rounded.shape, rounded.dtype)
    library("norm_again", rounded, weight.contiguous(), y, *y.shape, float(eps))
    return y


def _rotate(library: Library, x: Tensor, cos: Tensor, signed_sin: Tensor, direction: float = 1.0) -> Tensor:
    y = empty(x.shape, x.dtype)
    angles = library.dense(cos, torch.float32), library.dense(signed_sin, torch.float32)
    library("rotate", *library.strided(x), *angles, y, x.shape[0], x.shape[1], direction)
    return y


def _gate(library: Library, gate_up: Tensor) -> Tensor:
    rows, both = gate_up.shape
    y = empty((rows, both // 2), gate_up.dtype)
    library("gate", library.dense(gate_up), y, rows, both // 2)
    return y


class _Add(torch.autograd.Function):
    """torch would first copy y to fp32."""

    @staticmethod
    def forward(ctx: Any, library: Library, x: Tensor, y: Tensor) -> Tensor:
        assert x.shape == y.shape
        ctx.dtype, total = y.dtype, empty(x.shape, x.dtype)
        library("add", library.dense(x, torch.float32), library.dense(y), total, x.numel())
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, gradient, gradient.to(ctx.dtype)


class _Norm(torch.autograd.Function):
    """Also gives its input in the compute type, which is all that it keeps."""

    @staticmethod
    def forward(ctx: Any, library: Library, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.library, ctx.eps = library, float(eps)
        rounded = empty(x.shape, library.dtype)
        ctx.save_for_backward(rounded, weight)
        ctx.mark_non_differentiable(rounded)
        ctx.set_materialize_grads(False)
        return _norm(library, x, weight, eps, rounded), rounded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, weight = (saved.contiguous() for saved in ctx.saved_tensors)
        grad_x, grad_weight = empty(x.shape, weight.dtype), weight.new_zeros(NORM_PARTS, len(weight))
        gradient = ctx.library.dense(gradient)
        ctx.library("norm_backward", x, weight, gradient, grad_x, grad_weight, *x.shape, NORM_PARTS, ctx.eps)
        return None, grad_x, grad_weight.sum(0), None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        ctx.library, ctx.rotation = library, (cos, signed_sin)
        return _rotate(library, x, cos, signed_sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, signed_sin = ctx.rotation
        return None, _rotate(ctx.library, gradient, cos, signed_sin, direction=-1.0), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, gate_up: Tensor) -> Tensor:
        ctx.library = library
        ctx.save_for_backward(gate_up)
        return _gate(library, gate_up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate_up = ctx.saved_tensors[0].contiguous()
        result = empty(gate_up.shape, gate_up.dtype)
        ctx.library("gate_backward", gate_up, ctx.library.dense(gradient), result, *gradient.shape)
        return None, result
