"""The one update behind RL, SFT, `diagnose` and `preflight`.

Every rank holds every completion and works on its share of each minibatch. A token's weight is fixed over the
whole minibatch before anything is split, so the gradient depends on neither the micro-batch size nor the ranks.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trainer.learn.earlier import EarlierPolicies
from trainer.learn.fp16 import within_range
from trainer.learn.kl import kl_estimate, kl_penalty
from trainer.learn.micro_batches import IDLE, MicroBatcher, TokenValues
from trainer.learn.preparing import prepare
from trainer.learn.stale import as_if_fresh, gap_metrics
from trainer.learn.stepper import OptimStepper
from trainer.learn.teacher import Teacher
from trainer.methods.averages import token_weights
from trainer.methods.distill import reverse_kl
from trainer.methods.protocol import Method, can_skip, loss_metrics, uses_hidden, uses_old
from trainer.model.collate import trained_rows
from trainer.model.policy import Policy
from trainer.system.transfers import to_device
from trainer.types import Batch, Completion, Scores, trained_only

Totals = dict[str, tuple[float, int]]  # This maps a metric's name to its sum and its count.


@dataclass
class Outcome:
    """What one update saw, over all ranks."""

    loss: float = 0.0
    grad_norm: float = 0.0
    stepped: bool = False
    metrics: Totals = field(default_factory=dict)
    logp: dict[Completion, Tensor] = field(default_factory=dict)  # Completions that were skipped have no entry.

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Learner:
    """A learner makes gradients. Its batcher fits the work to memory and ranks, and its stepper moves the weights."""

    def __init__(
        self,
        policy: Policy,
        method: Method,
        batcher: MicroBatcher,
        stepper: OptimStepper,
        *,
        max_new_tokens: int,
        beta: float = 0.0,
        reference: Policy | None = None,
        supervised: bool = False,
        teacher: Teacher | None = None,
        entropy_bonus: float = 0.0,
    ) -> None:
        self.policy, self.method, self.batcher, self.stepper = policy, method, batcher, stepper
        self.device, self.ranks = policy.hardware.device, batcher.ranks
        self.max_new_tokens = max_new_tokens  # The `budget` average divides by this.
        self.beta = beta  # This is the weight of the KL penalty.
        self.earlier = EarlierPolicies(policy, batcher, bool(beta), reference)
        self.supervised = supervised  # In supervised tuning, no sampler drew the completions.
        self.teacher, self.entropy_bonus = teacher, entropy_bonus

    def learn(self, minibatches: Sequence[list[Completion]], rates: Sequence[float]) -> Iterator[Outcome]:
        """Make one update for each minibatch in turn, all from one rollout. A minibatch may recur."""
        completions = [completion for minibatch in minibatches for completion in minibatch]
        if self.beta:
            self.earlier.keep_reference(completions)
        if self.teacher:
            self.teacher.score(completions, self.policy.temperature)
        self._prepare("prepare_rollout", completions)
        needs_old = uses_old(self.method) or bool(self.beta)
        on_policy = True  # Until the weights move, `old` is p itself and needs no forward pass of its own.
        try:
            for index, (minibatch, rate) in enumerate(zip(minibatches, rates, strict=True)):
                active = set(self._with_gradient(minibatch, on_policy))
                keep_old = needs_old and on_policy and bool(active)
                if keep_old:  # This is the last chance to see the weights that began the step.
                    later = [c for part in minibatches[index + 1 :] for c in self._with_gradient(part, on_policy=False)]
                    self.earlier.keep_old(later, in_next_update=active)
                outcome = self.update(minibatch, rate, on_policy)
                if keep_old:
                    self.earlier.keep_updated(outcome.logp)
                on_policy = on_policy and not outcome.stepped
                yield outcome
        finally:
            self.earlier.forget_rollout()

    def update(self, minibatch: list[Completion], rate: float, on_policy: bool = True) -> Outcome:
        """Make one optimiser step. A gradient that is zero or not finite leaves the weights and optimiser alone."""
        outcome = self.gradient(minibatch, on_policy)
        if outcome.logp:
            outcome.grad_norm, outcome.stepped = self.stepper.step(outcome.loss, rate)
            self.zero_grad()
        return outcome

    def gradient(self, minibatch: list[Completion], on_policy: bool = True) -> Outcome:
        """Leave the minibatch's gradient, times the loss scale, in the parameters' `.grad`."""
        self._prepare("prepare_update", minibatch)
        counts = [completion.trained_tokens for completion in minibatch]
        weights = dict(zip(minibatch, token_weights(self.method.average, counts, self.max_new_tokens), strict=True))
        active = self._with_gradient(minibatch, on_policy)
        shares = self.batcher.run(lambda: self._backward(active, weights, on_policy))
        if not self.ranks.sharded:  # Sharded weights sum their gradients during the backward pass.
            self.ranks.sum_gradients(self.stepper.parameters)
        if self.stepper.own.optimizers:
            self.ranks.sum_gradients(list(self.stepper.own.parameters))
        metrics = add_metrics([totals for totals, _ in shares])
        loss, _ = metrics.pop("loss", (0.0, 0))
        logps = dict(zip(active, (logp for _, rows in shares for logp in rows), strict=True))
        if on_policy and logps and not self.supervised:
            metrics |= gap_metrics(logps)
        return Outcome(loss=loss, metrics=metrics, logp=logps)

    def log_probabilities(
        self, completions: Sequence[Completion], policy: Policy | None = None, *, exact: bool = False
    ) -> dict[Completion, Tensor]:
        """Score completions without training on them. `exact` leaves out half precision's rounding."""
        policy = policy or self.policy
        return self.batcher.log_probabilities(completions, policy, exact and policy.hardware.precision != "fp32")

    def zero_grad(self) -> None:
        self.policy.zero_grad()
        self.stepper.own.parameters.zero_grad()

    def _prepare(self, hook: str, completions: Sequence[Completion]) -> None:
        if hasattr(self.method, hook):
            prepare(self.method, hook, completions, self.policy, self.batcher)

    def _with_gradient(self, minibatch: list[Completion], on_policy: bool) -> list[Completion]:
        """Leave out the completions whose gradient is provably zero, which then cost nothing."""
        trained = [completion for completion in minibatch if completion.trained_tokens]
        if not (self.beta or self.entropy_bonus) and can_skip(self.method, on_policy):
            return [completion for completion in trained if completion.advantage != 0]
        return trained

    def _backward(
        self, active: list[Completion], weights: dict[Completion, float], on_policy: bool
    ) -> tuple[Totals, list[Tensor]]:
        """Run this rank's micro-batches forward and backward. Return its metrics, and log p of its completions."""
        self.zero_grad()
        scale = self.stepper.scaler.scale
        seen: dict[str, list[Tensor]] = defaultdict(list)
        logps = TokenValues()
        for completions in self.batcher.split(active, self.policy):
            scores, batch = self.earlier.score(completions, on_policy, uses_hidden(self.method))
            logp = scores.logp
            with self._within_range(scores) as scores:
                if completions[0] is IDLE:  # A sharded rank must still take part in the backward pass.
                    scale(scores.logp.sum() * 0).backward()
                    continue
                scores, batch = trained_only(scores, batch, trained_rows(completions, self.device))
                loss = self._loss(scores, batch, to_device([weights[c] for c in completions], self.device))
                scale(loss).backward()
            metrics = {"loss": loss.detach(), **self._metrics(scores, batch)}
            for name, values in metrics.items():
                seen[name].append(values.float().flatten())
            logps.add(logp, completions)
        joined = {name: torch.cat(parts) for name, parts in seen.items()}
        return {name: (values.sum().item(), len(values)) for name, values in joined.items()}, logps.by_completion()

    def _within_range(self, scores: Scores) -> AbstractContextManager[Scores]:
        fp16 = self.policy.hardware.precision == "fp16"
        return within_range(scores, self.stepper.parameters, self.ranks) if fp16 else nullcontext(scores)

    def _loss(self, scores: Scores, batch: Batch, weights: Tensor) -> Tensor:
        # A method that does not use `old` compares p with q, and so corrects for stale tokens by itself.
        losses = self.method.loss(*as_if_fresh(scores, batch) if uses_old(self.method) else (scores, batch))
        if self.beta:
            losses = losses + self.beta * kl_penalty(*as_if_fresh(scores, batch))
        if self.entropy_bonus:
            losses = losses - self.entropy_bonus * scores.entropy
        return (losses * batch.spread(weights)).sum()

    @torch.no_grad()
    def _metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        metrics = {f"trust/{name}": values for name, values in loss_metrics(self.method, scores, batch).items()}
        if self.supervised:
            metrics["entropy"] = scores.entropy  # RL takes it from the sampler, which also sees skipped groups.
        if self.beta:
            metrics["kl"] = kl_estimate(scores, batch)
        if batch.teacher_logp is not None:
            metrics["teacher_kl"] = reverse_kl(scores, batch)
        return metrics


def add_metrics(parts: Sequence[Totals]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for name, (value, count) in part.items():
            total, seen = totals.get(name, (0.0, 0))
            totals[name] = (total + value, seen + count)
    return totals


def summarise_updates(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Return the updates' part of a step's metrics. Non-finite updates are counted, and left out of the means."""
    good = [outcome for outcome in outcomes if outcome.finite]
    metrics = add_metrics([outcome.metrics for outcome in good])
    return {
        "loss": sum(outcome.loss for outcome in good) / len(good) if good else math.nan,
        "grad_norm": sum(outcome.grad_norm for outcome in good) / len(good) if good else math.nan,
        "updates": sum(outcome.stepped for outcome in outcomes),
        "nonfinite": len(outcomes) - len(good),
        **{name: total / count for name, (total, count) in metrics.items() if count},
    }
