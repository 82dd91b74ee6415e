"""A method that trains exactly as the one it wraps, and keeps what each micro-batch of the update saw."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainer.errors import Interrupted
from trainer.methods.protocol import Method, loss_metrics
from trainer.types import Batch, Scores

Look = Callable[[Scores, Batch], dict[str, Tensor]]  # Each tensor has one row for each token.


class Observer:
    """An observer has no `can_skip` and no `uses_old`, so every completion is scored and has its `old`."""

    is_wrapper = True

    def __init__(self, method: Method, look: Look, support_size: int = 0, interrupted: Callable[[], bool] = bool):
        self.method, self.look, self.interrupted = method, look, interrupted
        self.average, self.support_size = method.average, max(method.support_size, support_size)
        self._seen: list[dict[str, Tensor]] = []

    def __getattr__(self, name: str) -> Any:
        """Every other member is the method's own."""
        if name in ("can_skip", "uses_old", "reward_metrics", "method"):
            raise AttributeError(name)
        return getattr(self.method, name)

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        if self.interrupted():
            raise Interrupted
        seen = {name: values.detach().cpu() for name, values in self.look(scores, batch).items()}
        seen["gradient"] = torch.zeros(len(batch.tokens))
        # This hook sees the update's own gradient, with its token weights, KL penalty and loss scale.
        scores.logp.register_hook(lambda gradient: seen.update(gradient=gradient.to("cpu", copy=True)))
        self._seen.append(seen)
        return self.method.loss(*narrow(self.method, scores, batch))

    def loss_metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        return loss_metrics(self.method, *narrow(self.method, scores, batch))

    def take(self, tokens: int) -> dict[str, Tensor]:
        """Return the last `tokens` rows. Earlier ones come from an attempt that ran out of memory and began again."""
        parts, self._seen = self._seen, []
        return {name: torch.cat([seen[name] for seen in parts])[-tokens:] for name in parts[0]} if parts else {}


def narrow(method: Method, scores: Scores, batch: Batch) -> tuple[Scores, Batch]:
    """Keep only the top k ids that the method asked the sampler for. A frozen batch holds more."""
    k = method.support_size
    if batch.teacher_support_logp is not None:
        batch = replace(batch, teacher_support_logp=batch.teacher_support_logp[:, :k])
    return (
        replace(scores, support_logp=scores.support_logp[:, :k]),
        replace(batch, support_ids=batch.support_ids[:, :k], support_logp=batch.support_logp[:, :k]),
    )


def loss_gradients(method: Method, scores: Scores, batch: Batch) -> tuple[Tensor, ...]:
    """Return the summed loss's gradient by log p of the sampled tokens [T], and of the top k ids [T, k]."""
    logp, support = (values.detach().requires_grad_() for values in (scores.logp, scores.support_logp))
    loss = method.loss(*narrow(method, replace(scores, logp=logp, support_logp=support), batch)).sum()
    return torch.autograd.grad(loss, (logp, support), materialize_grads=True)
