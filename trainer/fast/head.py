"""Log-probabilities and entropy from hidden states, one slice of the vocabulary at a time.

No tokens × vocabulary tensor exists in either direction: the backward pass computes each slice's logits again.
Slicing the vocabulary, not the tokens, writes each row of the weight's gradient once.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trainer.fast.matmul import PRODUCTS, Products
from trainer.fast.softmax import SOFTMAX, Softmax

SLICE_LOGITS = {"cpu": 2**21, "cuda": 2**26}  # what stays in a CPU's cache, and what keeps a GPU busy


def _slices(hidden: Tensor, weight: Tensor) -> list[slice]:
    width = max(1, SLICE_LOGITS[hidden.device.type] // len(hidden) // 128) * 128
    return [slice(start, min(start + width, len(weight))) for start in range(0, len(weight), width)]


def _locate(ids: Tensor, part: slice) -> tuple[Tensor, Tensor]:
    """Each id's column in the slice, and whether it is there at all."""
    return ids.clamp(part.start, part.stop - 1) - part.start, (ids >= part.start) & (ids < part.stop)


class ChunkedHead(torch.autograd.Function):
    """(hidden [T, H], weight [V, H], ids [T, K], temperature) → log p of the ids [T, K], entropy [T]."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        ids: Tensor,
        temperature: float,
        softmax: Softmax = SOFTMAX,
        products: Products = PRODUCTS,
    ) -> tuple[Tensor, Tensor]:
        picked = hidden.new_zeros(ids.shape, dtype=torch.float32)
        summaries = []
        for part in _slices(hidden, weight):
            logits = products.product_fp32(hidden, weight[part].to(hidden.dtype))
            columns, inside = _locate(ids, part)
            picked = torch.where(inside, logits.gather(1, columns), picked)
            summaries.append(softmax.summary(logits, temperature))
        peaks, masses, moments = torch.stack(summaries, dim=2)
        normaliser = (peaks + masses.log()).logsumexp(1, keepdim=True)
        shifts = peaks - normaliser
        entropy = -(shifts.exp() * (moments + shifts * masses)).sum(1)
        ctx.save_for_backward(hidden, weight, ids, normaliser)
        ctx.temperature, ctx.softmax, ctx.products = temperature, softmax, products
        ctx.mark_non_differentiable(entropy)
        return picked / temperature - normaliser, entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, ids, normaliser = ctx.saved_tensors
        gradient = gradient / ctx.temperature
        pull = -gradient.sum(1, keepdim=True)
        to_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32)
        to_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for part in _slices(hidden, weight):
            rows = weight[part].to(hidden.dtype)
            columns, inside = _locate(ids, part)
            logits = ctx.products.product_fp32(hidden, rows)
            to_logits = ctx.softmax.gradient(logits, ctx.temperature, normaliser, pull, columns, gradient * inside)
            to_logits = to_logits.to(hidden.dtype)
            ctx.products.add_input_gradient(to_hidden, to_logits, rows)
            if to_weight is not None:
                to_weight[part] = ctx.products.weight_gradient(to_logits, hidden)
        return to_hidden.to(hidden.dtype), to_weight, None, None, None, None
