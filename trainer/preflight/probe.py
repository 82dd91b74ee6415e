"""Measure the run's own learner without leaving it changed."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.diagnose.observer import Observer, loss_gradients
from trainer.learn.earlier import EarlierPolicies
from trainer.learn.update import Learner, Outcome
from trainer.methods import Method
from trainer.model.policy import Policy
from trainer.types import Batch, Completion, Scores


@dataclass(frozen=True)
class Tolerance:
    """The largest differences that rounding can explain in one precision."""

    logp: float  # Two paths' log-probabilities may differ by this many nats a token, on average.
    gradient: float  # Two paths' gradients may differ by this share of their norm.
    rerun: float  # Two runs of one path may differ by this share, since a GPU adds in no fixed order.
    loss: float  # A mean loss must change by at least this much for the change to count.


TOLERANCES = {
    "fp32": Tolerance(logp=1e-3, gradient=5e-3, rerun=1e-3, loss=1e-4),
    "fp16": Tolerance(logp=0.02, gradient=0.08, rerun=0.02, loss=5e-3),
    "bf16": Tolerance(logp=0.1, gradient=0.3, rerun=0.08, loss=0.03),
}


def tolerance(learner: Learner) -> Tolerance:
    return TOLERANCES[learner.policy.hardware.precision]


@dataclass(frozen=True)
class Measured:
    """The result of one method's forward and backward pass over a batch."""

    loss: float
    seen: dict[str, Tensor]  # Each of these tensors has one row a token.
    gradient: list[Tensor]  # This holds each weight's gradient, on the CPU.


def variant(learner: Learner, method: Method, policy: Policy | None = None) -> Learner:
    """Return a learner with the same weights, optimiser and loss scale, but another loss and no KL penalty."""
    other = copy.copy(learner)
    other.batcher, other.stepper = copy.copy(learner.batcher), copy.copy(learner.stepper)  # It counts its own faults.
    other.method, other.policy, other.beta = method, policy or learner.policy, 0.0
    other.earlier = EarlierPolicies(other.policy, other.batcher)
    return other


def measure(learner: Learner, method: Method, completions: list[Completion], policy: Policy | None = None) -> Measured:
    def look(scores: Scores, batch: Batch) -> dict[str, Tensor]:
        grad_logp, grad_support = loss_gradients(method, scores, batch)
        gradients = {"to_logp": grad_logp, "to_support": grad_support}
        return {"logp": scores.logp, "support_logp": scores.support_logp, **gradients}

    observer = Observer(method, look)
    while True:
        outcome, scale = variant(learner, observer, policy).gradient(completions), learner.stepper.scaler.get_scale()
        gradient = [torch.zeros(()) if p.grad is None else p.grad.cpu() / scale for p in learner.stepper.parameters]
        learner.policy.zero_grad()
        if scale <= 1 or not math.isfinite(outcome.loss) or math.isfinite(norm(gradient)):
            return Measured(outcome.loss, observer.take(sum(map(len, outcome.logp.values()))), gradient)
        learner.stepper.scaler.update(scale / 2)  # fp16 starts from too high a loss scale on purpose.


def settled_update(learner: Learner, minibatch: list[Completion]) -> Outcome:
    """Make one update at the configured rate. An fp16 overflow halves the loss scale, so the update is tried again."""
    while True:
        outcome = learner.update(minibatch, learner.stepper.config.lr)
        if outcome.finite or learner.stepper.failures:
            return outcome


def norm(tensors: Sequence[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(tensor).item() for tensor in tensors))


def relative_gap(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """Return the gap as a share of the norm of `first`. It is NaN if that is 0, so absent gradients never agree."""
    gap = math.hypot(*(norm([a - b]) for a, b in zip(first, second, strict=True)))
    return gap / (norm(first) or math.nan)


def mean_gap(first: Tensor, second: Tensor) -> float:
    return (first - second).abs().mean().item()


def score(learner: Learner, completions: Sequence[Completion]) -> Tensor:
    return torch.cat(list(learner.log_probabilities(completions).values()))


@contextmanager
def weights_restored(learner: Learner) -> Iterator[list[Tensor]]:
    """Yield a CPU copy of the trainable weights; put it back afterwards, with a fresh optimiser state."""
    before = [parameter.detach().to("cpu", copy=True) for parameter in learner.stepper.parameters]
    try:
        yield before
    finally:
        for parameter, weight in zip(learner.stepper.parameters, before, strict=True):
            parameter.detach().copy_(weight)
        for optimizer in learner.stepper.optimizers:
            optimizer.state.clear()
        learner.policy.zero_grad()
