"""Call the C++ kernels in place of torch's, and give autograd their backward passes."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.kernels.cpu.cache import NativeCache
from trainer.kernels.cpu.library import Library, empty, load_library
from trainer.kernels.cpu.products import NativeProducts, with_recipe
from trainer.kernels.packing import Layout
from trainer.kernels.torch.decoder import Decoder
from trainer.kernels.torch.matmul import Products
from trainer.kernels.torch.pairs import Pair, Pairs
from trainer.kernels.torch.softmax import Softmax
from trainer.system.hardware import Hardware

NORM_PARTS = 16  # The gradient of a norm's gain is summed in this many parts, in a fixed order.
MOST_PARTS = 8  # At most this many threads share a key head. Each needs its own copy of the gradients.


class NativeDecoder(Decoder):
    cache_type = NativeCache

    def __init__(self, model: Any, hardware: Hardware) -> None:
        super().__init__(model, hardware)
        self.library = load_library(self.dtype, self.heads, self.kv_heads, self.head_size)
        self.softmax = NativeSoftmax(self.library)
        paired = model.config.hidden_size % 2 == model.config.intermediate_size % 2 == 0  # Numbers are packed in twos.
        if paired and self.library.functions.has_products():
            self.products = NativeProducts(self.library)
        self.pairs = NativePairs(self.library, self.eps, self.products)

    def embed(self, table: nn.Embedding, ids: Tensor, tied: bool) -> Tensor:
        # A sparse gradient is added into the head's dense one, which saves a second table of that size.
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
        if x.dtype != self.dtype:  # Qwen3's normed queries and keys stay in fp32 until they are rotated.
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
    """Adds to the residual stream. torch would first copy `y` to fp32."""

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
    """Returns the norm, and also its input rounded to the compute type, which is all that the backward pass needs."""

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


class NativeSoftmax(Softmax):
    def __init__(self, library: Library) -> None:
        self.library = library

    def distribution(self, logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.library.dense(logits, torch.float32)
        logp, probabilities, entropy = map(logits.new_empty, (logits.shape, logits.shape, logits.shape[:1]))
        self.library("distribution", logits, logp, probabilities, entropy, *logits.shape, float(temperature))
        return logp, probabilities, entropy

    def summary(self, logits: Tensor, temperature: float) -> Tensor:
        return self._summarise(logits, temperature, None, None)

    def unnormalised(self, logits: Tensor, temperature: float, floor: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = torch.empty(logits.shape, dtype=self.library.dtype)
        summary = self._summarise(logits, temperature, self.library.dense(floor, torch.float32), probabilities)
        return summary, probabilities

    def _summarise(
        self, logits: Tensor, temperature: float, floor: Tensor | None, probabilities: Tensor | None
    ) -> Tensor:
        logits, summaries = self.library.dense(logits, torch.float32), logits.new_empty(len(logits), 3)
        self.library("summarise", logits, floor, summaries, probabilities, *logits.shape, float(temperature))
        return summaries.T

    def gradient(
        self, logits: Tensor, temperature: float, normaliser: Tensor, scale: Tensor, columns: Tensor, extra: Tensor
    ) -> Tensor:
        dense, result = self.library.dense, torch.empty(logits.shape, dtype=self.library.dtype)
        rows = dense(normaliser, torch.float32), dense(scale, torch.float32)
        picks = dense(columns, torch.long), dense(extra, torch.float32)
        sizes = *logits.shape, columns.shape[1]
        self.library("logit_gradient", dense(logits, torch.float32), *rows, *picks, result, *sizes, float(temperature))
        return result


class NativePairs(Pairs):
    def __init__(self, library: Library, eps: float, products: Products) -> None:
        super().__init__(library.dtype, eps, products)
        self.library = library

    def add_norm(self, x: Pair, pending: Pair | None, gain: Tensor, earlier_gain: Tensor) -> Pair:
        assert all(part.is_contiguous() and part.dtype == torch.float32 for part in x)
        added = [self.library.dense(part) for part in pending] if pending else [None, None]
        gains = [self.library.dense(one, torch.float32) for one in (gain, earlier_gain)]
        y = self._empty(*x.value.shape)
        self.library("pair_add_norm", *x, *added, *gains, *y, *x.value.shape, float(self.eps))
        return y

    def gate(self, gate_up: Pair) -> Pair:
        rows, both = gate_up.value.shape
        y = self._empty(rows, both // 2)
        self.library("pair_gate", *map(self.library.dense, gate_up), *y, rows, both // 2)
        return y

    def _subtract(self, now: Tensor, then: Tensor, out: Tensor) -> None:
        weights = [self.library.dense(weight.float(), torch.float32) for weight in (now, then)]
        self.library("subtract", *weights, out, out.numel())

    def _attend_fp32(self, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return NativeAttention.apply(load_library(torch.float32, q.shape[1], *k.shape[1:]), layout, q, k, v)

    def _empty(self, rows: int, width: int) -> Pair:
        return Pair(empty((rows, width), self.dtype), empty((rows, width), self.dtype))


class NativeAttention(torch.autograd.Function):
    """Attention over packed completions. The backward pass recomputes the scores."""

    @staticmethod
    def forward(ctx: Any, library: Library, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output, log_mass = empty(q.shape, q.dtype), empty(q.shape[:2], torch.float32)
        library("attend", *_inputs(library, layout, q, k, v), _parts(k), output, log_mass)
        ctx.library, ctx.layout = library, layout
        ctx.save_for_backward(q, k, v.contiguous(), output, log_mass)  # As a view, v would keep all of qkv.
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        library, (q, k, v, output, log_mass) = ctx.library, ctx.saved_tensors
        grad_q, grad_kv = empty(q.shape, q.dtype), log_mass.new_zeros(_parts(k), len(k), 2, *k.shape[1:])
        inputs = _inputs(library, ctx.layout, q, k, v)
        library("attend_backward", *inputs, len(grad_kv), output, log_mass, library.dense(gradient), grad_q, grad_kv)
        return None, None, grad_q, *grad_kv.sum(0).to(k.dtype).unbind(1)


def _inputs(library: Library, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | int, ...]:
    stretches = layout.keys, layout.cu_seqlens_q, layout.cu_seqlens_k, len(layout.query_sizes)
    return *library.strided(q), *library.strided(k), *library.strided(v), *stretches


def _parts(k: Tensor) -> int:
    """Count the parts into which a key head's work is split, so that each thread gets about two of them."""
    return min(math.ceil(2 * torch.get_num_threads() / k.shape[1]), MOST_PARTS)
