"""The output head: from hidden states to log-probabilities and entropy, one slice of the vocabulary at a time.

The full [tokens, vocabulary] logits never exist. The forward pass keeps a small summary of each slice, and a backward
pass that needs the logits recomputes them. Slicing the vocabulary, and not the tokens, means that each row of the
weight's gradient is written only once.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainer.kernels.torch.matmul import Products
from trainer.kernels.torch.softmax import Softmax

SLICE_LOGITS = {"cpu": 2**21, "cuda": 2**26}  # This many logits fit a CPU's cache, or keep a GPU busy.


def vocabulary_slices(hidden: Tensor, weight: Tensor) -> list[slice]:
    width = max(1, SLICE_LOGITS["cpu" if hidden.is_cpu else "cuda"] // len(hidden) // 128) * 128
    return [slice(start, min(start + width, len(weight))) for start in range(0, len(weight), width)]


def _each_slice(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    products: Products,
    bias: Tensor | None = None,
    cap: float | None = None,
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """Yield each slice, its rows of the weight, its logits, each id's column in it, and whether the id is in it."""
    for part in vocabulary_slices(hidden, weight):
        rows = weight[part].to(hidden.dtype)
        columns, inside = ids.clamp(part.start, part.stop - 1) - part.start, (ids >= part.start) & (ids < part.stop)
        logits = products.product_fp32(hidden, rows)
        if bias is not None:
            logits += bias[part]
        yield part, rows, logits.div_(cap).tanh_().mul_(cap) if cap else logits, columns, inside


def combine(summaries: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Combine the slices' `Softmax.summary` into each row's log-sum-exp [T, 1] and entropy [T]."""
    peaks, masses, moments = torch.stack(summaries, dim=2)
    normaliser = (peaks + masses.log()).logsumexp(1, keepdim=True)
    shifts = peaks - normaliser
    return normaliser, -(shifts.exp() * (moments + shifts * masses)).sum(1)


def choose_head(hidden: Tensor, weight: Tensor, ids: Tensor) -> type[torch.autograd.Function]:
    frozen = hidden.requires_grad and not weight.requires_grad
    # In fp16, small probabilities underflow without the loss scale, which only the backward pass knows.
    return FrozenHead if frozen and ids.shape[1] == 1 and hidden.dtype != torch.float16 else ChunkedHead


class ChunkedHead(torch.autograd.Function):
    """Maps hidden [T, H], weight [V, H] and ids [T, K] to log p of those ids [T, K], and the entropy [T].

    A `bias` [V] is added to the logits, and a soft `cap` then bends each logit z to cap · tanh(z / cap).
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        ids: Tensor,
        temperature: float,
        softmax: Softmax,
        products: Products,
        bias: Tensor | None = None,
        cap: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        picked = hidden.new_zeros(ids.shape, dtype=torch.float32)
        summaries, kept = [], products.kept_weight(weight, hidden.dtype)
        for _, _, logits, columns, inside in _each_slice(hidden, kept, ids, products, bias, cap):
            picked = torch.where(inside, logits.gather(1, columns), picked)
            summaries.append(softmax.summary(logits, temperature))
        normaliser, entropy = combine(summaries)
        ctx.save_for_backward(hidden, weight, kept, ids, normaliser, entropy, bias)
        ctx.temperature, ctx.softmax, ctx.products, ctx.cap = temperature, softmax, products, cap
        ctx.set_materialize_grads(False)  # An output that the loss does not use then costs nothing.
        return picked / temperature - normaliser, entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, kept, ids, normaliser, entropy, bias, *_ = ctx.saved_tensors
        gradient = normaliser.new_zeros(ids.shape) if gradient is None else gradient / ctx.temperature
        scale = -gradient.sum(1, keepdim=True)  # Each logit takes a share p of the normaliser's gradient.
        grad_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32)
        running = ctx.products.running_gradient(weight) if ctx.needs_input_grad[1] else None
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and running is None else None
        grad_bias = torch.empty_like(bias) if bias is not None and ctx.needs_input_grad[6] else None
        for part, rows, logits, columns, inside in _each_slice(hidden, kept, ids, ctx.products, bias, ctx.cap):
            slope = (logits / ctx.cap).square_().neg_().add_(1) if ctx.cap else None  # This is the cap's derivative.
            if of_entropy is not None:  # The entropy H changes with a logit by -p (log p + H) / temperature.
                logp = logits / ctx.temperature - normaliser
                bonus = logp.exp().mul_(logp.add_(entropy[:, None])).mul_(-of_entropy[:, None] / ctx.temperature)
            grad_logits = ctx.softmax.gradient(logits, ctx.temperature, normaliser, scale, columns, gradient * inside)
            grad_logits = grad_logits if of_entropy is None else bonus.add_(grad_logits)
            grad_logits = (grad_logits if slope is None else slope.mul_(grad_logits)).to(hidden.dtype)
            if grad_bias is not None:
                grad_bias[part] = grad_logits.sum(0, dtype=torch.float32)
            ctx.products.add_input_gradient(grad_hidden, grad_logits, rows)
            if running is not None:
                ctx.products.add_weight_gradient(running[part], grad_logits, hidden)
            elif grad_weight is not None:
                grad_weight[part] = ctx.products.weight_gradient(grad_logits, hidden)
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None, None, grad_bias, None


class FrozenHead(torch.autograd.Function):
    """A cheaper head for one id a token and a frozen weight, as under LoRA. It makes two products and not three.

    The gradient of log p(id) with respect to the hidden state is Σ p(v) (weight[id] - weight[v]) / temperature, over
    the other ids v. The forward pass adds that up, so the backward pass needs no logits. Leaving the id itself out of
    the sum avoids a cancellation when the id is nearly certain.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, temperature: float, softmax: Softmax, products: Products
    ) -> tuple[Tensor, Tensor]:
        picked = hidden.new_zeros(ids.shape, dtype=torch.float32)
        others = hidden.new_zeros(hidden.shape, dtype=torch.float32)  # It is Σ exp(logit - peak) weight[v].
        peak, summaries = torch.full_like(picked[:, 0], -torch.inf), []
        for _, rows, logits, columns, inside in _each_slice(hidden, weight, ids, products):
            picked = torch.where(inside, logits.gather(1, columns), picked)
            summary, probabilities = softmax.unnormalised(logits, temperature, floor=peak)
            probabilities.scatter_(1, columns, probabilities.gather(1, columns) * ~inside)
            others *= (peak - summary[0]).exp()[:, None]
            products.add_input_gradient(others, probabilities.to(hidden.dtype), rows)
            peak = summary[0]
            summaries.append(summary)
        normaliser, entropy = combine(summaries)
        logp = picked / temperature - normaliser
        own = weight[ids[:, 0]].to(hidden.dtype) * -logp.expm1()
        slope = own.sub_(others.mul_((peak[:, None] - normaliser).exp())).div_(temperature)
        ctx.save_for_backward(hidden, weight, weight, ids, normaliser, entropy, None, slope)
        ctx.temperature, ctx.softmax, ctx.products, ctx.cap = temperature, softmax, products, None
        ctx.set_materialize_grads(False)
        return logp, entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None or of_entropy is not None:  # The entropy's gradient needs the logits again.
            return ChunkedHead.backward(ctx, gradient, of_entropy)
        hidden, *_, slope = ctx.saved_tensors
        return (gradient * slope).to(hidden.dtype), None, None, None, None, None
