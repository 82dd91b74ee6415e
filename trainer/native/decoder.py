"""The decoder with C++ in place of torch's kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trainer.fast.decoder import Decoder
from trainer.fast.packing import Layout
from trainer.hardware import Hardware
from trainer.native.attention import NativeAttention
from trainer.native.library import Library, load_library
from trainer.native.products import NativeProducts
from trainer.native.softmax import NativeSoftmax

NORM_PARTS = 16  # partial sums of the gain's gradient


def build_decoder(model: Any, hardware: Hardware) -> Decoder:
    return (NativeDecoder if hardware.native else Decoder)(model, hardware)


class NativeDecoder(Decoder):
    def __init__(self, model: Any, hardware: Hardware) -> None:
        super().__init__(model, hardware)
        self.library = load_library(self.dtype, self.heads, self.kv_heads, self.head_size)
        self.softmax = NativeSoftmax(self.library)
        if self.library.functions.has_products():
            self.products = NativeProducts(self.library)

    def attend(self, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.attention != "blocked":
            return super().attend(layout, q, k, v)
        return NativeAttention.apply(self.library, layout, q, k, v)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return (_Norm.apply if torch.is_grad_enabled() else _norm)(self.library, x, weight, float(self.eps))

    def rotate(self, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        if x.dtype != self.dtype:  # Qwen3's normed queries and keys stay fp32 until they are turned
            return super().rotate(x, cos, signed_sin)
        return (_Rotate.apply if torch.is_grad_enabled() else _rotate)(self.library, x, cos, signed_sin)

    def gate(self, gate_up: Tensor) -> Tensor:
        return (_Gate.apply if torch.is_grad_enabled() else _gate)(self.library, gate_up)


def _norm(library: Library, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y = torch.empty(x.shape, dtype=library.dtype)
    library("norm", library.dense(x, torch.float32), library.dense(weight, torch.float32), y, *x.shape, eps)
    return y


def _rotate(library: Library, x: Tensor, cos: Tensor, signed_sin: Tensor, direction: float = 1.0) -> Tensor:
    y = x.new_empty(x.shape)
    angles = library.dense(cos, torch.float32), library.dense(signed_sin, torch.float32)
    library("rotate", *library.strided(x), *angles, y, x.shape[0], x.shape[1], direction)
    return y


def _gate(library: Library, gate_up: Tensor) -> Tensor:
    rows, both = gate_up.shape
    y = gate_up.new_empty(rows, both // 2)
    library("gate", library.dense(gate_up), y, rows, both // 2)
    return y


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.library, ctx.eps = library, eps
        ctx.save_for_backward(x, weight)
        return _norm(library, x, weight, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = (saved.contiguous() for saved in ctx.saved_tensors)
        to_x, to_weight = torch.empty_like(x), x.new_zeros(NORM_PARTS, len(weight))
        gradient = ctx.library.dense(gradient)
        ctx.library("norm_backward", x, weight, gradient, to_x, to_weight, *x.shape, NORM_PARTS, ctx.eps)
        return None, to_x, to_weight.sum(0), None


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
        result = torch.empty_like(gate_up)
        ctx.library("gate_backward", gate_up, ctx.library.dense(gradient), result, *gradient.shape)
        return None, result
