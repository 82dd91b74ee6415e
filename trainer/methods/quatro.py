"""QUATRO (arXiv 2602.04620): for each prompt, the best policy within KL(π ‖ old) ≤ δ, with no clipping."""

import math
from dataclasses import dataclass
from typing import ClassVar

from trainer.methods.advantages import as_advantages, constant_groups
from trainer.methods.arguments import check_choice, check_flag, check_number
from trainer.methods.ratios import capped_exp, kl_terms
from trainer.types import Batch, Scores, Tensor

LOG_RATIO_CAP = 10.0
LOG_LAMBDA_LIMIT = 700.0  # exp(±700) nearly spans the range of float64.
BISECTIONS = 64


@dataclass(frozen=True)
class Quatro:
    delta: float = 0.001
    min_advantage: float = -5.0
    stabiliser: bool = True
    ratio: str = "sum"

    support_size: ClassVar[int] = 0

    def __post_init__(self) -> None:
        check_number("delta", self.delta, "above 0", lambda x: x > 0)
        check_number("min_advantage", self.min_advantage, "below 0", lambda x: x < 0)
        check_flag("stabiliser", self.stabiliser)
        check_choice("ratio", self.ratio, ("sum", "mean"))

    @property
    def average(self) -> str:
        """Tokens are reduced as the log ratio is, which keeps a KL penalty on the scale of the loss."""
        return "sum" if self.ratio == "sum" else "sequence"

    def advantages(self, rewards: Tensor) -> Tensor:
        constant = constant_groups(rewards)
        advantages, _ = _solve(rewards, self.delta)
        return as_advantages(advantages.clamp(min=self.min_advantage), rewards, constant)

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        log_ratio = self._log_ratio(scores, batch)
        advantages = batch.advantages - log_ratio.detach() if self.stabiliser else batch.advantages
        loss = -capped_exp(log_ratio, LOG_RATIO_CAP) * advantages
        # Spread each completion's loss so that `average` puts it back together.
        return batch.spread(loss / batch.lengths.clamp(min=1) if self.ratio == "sum" else loss)

    def can_skip(self, on_policy: bool) -> bool:
        """Once the weights have moved, the stabiliser gives a gradient to completions with no advantage too."""
        return on_policy or not self.stabiliser

    def loss_metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        return {"kl": kl_terms(self._log_ratio(scores, batch), LOG_RATIO_CAP)}

    def reward_metrics(self, rewards: Tensor) -> dict[str, float]:
        varied = ~constant_groups(rewards)
        advantages, lambdas = _solve(rewards, self.delta)
        return {
            "lambda": lambdas[varied].mean().item() if varied.any() else 0.0,
            "delta": float(self.delta),
            "floored": (advantages < self.min_advantage).any(1).double().mean().item(),
        }

    def _log_ratio(self, scores: Scores, batch: Batch) -> Tensor:
        total = batch.total(scores.logp - batch.old_logp)
        return total if self.ratio == "sum" else total / batch.lengths.clamp(min=1)


def _solve(rewards: Tensor, delta: float) -> tuple[Tensor, Tensor]:
    """Return the advantages log(N · softmax(R/λ*)) before the floor, and λ* [groups, 1] in the rewards' units.

    KL(softmax(R/λ) ‖ uniform) falls as λ rises, and λ* is where it meets δ. Where it stays below δ, the
    bisection ends at its lower limit, which stands for λ* → 0.
    """
    gaps = rewards.double() - rewards.double().amax(1, keepdim=True)
    span = gaps.abs().amax(1, keepdim=True)
    gaps = gaps / span.masked_fill(span == 0, 1.0)

    def tilt(log_lambda: Tensor) -> Tensor:
        return (gaps / log_lambda.exp()).log_softmax(1) + math.log(gaps.shape[1])

    low, high = span.new_full(span.shape, -LOG_LAMBDA_LIMIT), span.new_full(span.shape, LOG_LAMBDA_LIMIT)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        advantages = tilt(middle)
        too_far = (advantages.exp() * advantages).mean(1, keepdim=True) > delta
        low, high = middle.where(too_far, low), high.where(too_far, middle)
    return tilt(high), high.exp() * span
