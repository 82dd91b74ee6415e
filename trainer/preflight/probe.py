"""Ways to look at the loop's own learner without training it."""

from __future__ import annotations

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
    """What rounding may do in one precision."""

    logp: float  # the mean gap a token between two paths, in nats
    gradient: float  # between two paths, as a share of the norm
    rerun: float  # between two backward passes of one path; a GPU adds in no fixed order
    loss: float  # the least change of a mean loss that rounding cannot explain


TOLERANCES = {
    "fp32": Tolerance(logp=1e-3, gradient=5e-3, rerun=1e-3, loss=1e-4),
    "fp16": Tolerance(logp=0.02, gradient=0.08, rerun=0.02, loss=5e-3),
    "bf16": Tolerance(logp=0.1, gradient=0.3, rerun=0.08, loss=0.03),
}


def tolerance(learner: Learner) -> Tolerance:
    return TOLERANCES[learner.policy.hardware.precision]


@dataclass(frozen=True)
class Pass:
    """One method's forward and backward over a batch."""

    loss: float
    seen: dict[str, Tensor]  # one row a token
    gradient: list[Tensor]  # of each weight, on the CPU


def variant(learner: Learner, method: Method, policy: Policy | None = None) -> Learner:
    """The same weights, optimiser and loss scale under another loss, with no KL penalty."""
    other = copy.copy(learner)
    other.passes, other.stepper = copy.copy(learner.passes), copy.copy(learner.stepper)  # it counts its own faults
    other.method, other.policy, other.beta = method, policy or learner.policy, 0.0
    other.earlier = EarlierPolicies(other.policy, other.passes)
    return other


def run_pass(learner: Learner, method: Method, completions: list[Completion], policy: Policy | None = None) -> Pass:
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
            return Pass(outcome.loss, observer.take(sum(map(len, outcome.logp.values()))), gradient)
        learner.stepper.scaler.update(scale / 2)  # fp16 starts from too high a scale on purpose


def settled_update(learner: Learner, minibatch: list[Completion]) -> Outcome:
    """Make one update at the configured rate. An fp16 overflow halves the loss scale, so the update is tried again."""
    while True:
        outcome = learner.update(minibatch, learner.stepper.config.lr)
        if outcome.finite or learner.stepper.failures:
            return outcome


def norm(tensors: Sequence[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(tensor).item() for tensor in tensors))


def relative_gap(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """NaN when `first` is zero, so that two absent gradients never count as agreeing."""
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
