"""Score centering (arXiv 2609.20807): subtract the expected score, which a mismatched sampler makes non-zero."""

from dataclasses import dataclass
from typing import ClassVar

from trainer.methods.advantages import centred
from trainer.methods.arguments import check_choice, check_count, check_flag
from trainer.methods.protocol import AVERAGES
from trainer.methods.ratios import capped_exp, kl_terms
from trainer.types import Batch, Scores, Tensor

WEIGHTINGS = ("none", "truncated", "masked", "ratio")
TRUNCATE_AT = 2.0
MASK_LOW, MASK_HIGH = 0.5, 5.0
MIN_TAIL = 1e-6


@dataclass(frozen=True)
class ScoreCentering:
    weighting: str = "none"
    center: bool = True
    support_size: int = 128
    average: str = "token"

    uses_old: ClassVar[bool] = False
    allows_truncated_draws: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_choice("weighting", self.weighting, WEIGHTINGS)
        check_flag("center", self.center)
        check_count("support_size", self.support_size)
        check_choice("average", self.average, AVERAGES)

    def advantages(self, rewards: Tensor) -> Tensor:
        return centred(rewards)

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        logp = scores.logp
        ratio = capped_exp(logp.detach() - batch.sampler_logp)
        score = self._weighted(ratio, ratio.new_ones(ratio.shape)) * (logp - logp.detach()).exp()
        if self.center:
            score = score - self._expected_score(scores, batch)
        return -batch.token_advantages * score

    def can_skip(self, on_policy: bool) -> bool:
        return True

    def loss_metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        log_ratio = scores.logp.detach() - batch.sampler_logp
        ratio, metrics = log_ratio.exp(), {"kl": kl_terms(log_ratio)}
        if self.weighting == "truncated":
            metrics["capped"] = (ratio > TRUNCATE_AT).float()
        if self.weighting == "masked":
            metrics["masked"] = ((ratio < MASK_LOW) | (ratio > MASK_HIGH)).float()
        return metrics

    def _expected_score(self, scores: Scores, batch: Batch) -> Tensor:
        """Return a term whose gradient is the weighted score's mean under q, taking q as ρ·p outside the support."""
        p, q = scores.support_logp.detach().exp(), batch.support_logp.exp()
        rho = (1 - q.sum(1, keepdim=True)).clamp(min=MIN_TAIL) / (1 - p.sum(1, keepdim=True)).clamp(min=MIN_TAIL)
        alpha = self._weighted(rho.new_ones(rho.shape), rho)
        coefficients = self._weighted(p, q) - alpha * p
        # An id that neither policy can draw has a log-probability of −inf.
        return (coefficients * scores.support_logp.masked_fill(coefficients == 0, 0.0)).sum(1)

    def _weighted(self, p: Tensor, q: Tensor) -> Tensor:
        """Return q · w(p/q) without dividing, so that q = 0 is safe and the centering under `ratio` is zero."""
        if self.weighting == "truncated":
            return p.minimum(TRUNCATE_AT * q)
        if self.weighting == "masked":
            return p.masked_fill((p < MASK_LOW * q) | (p > MASK_HIGH * q), 0.0)
        return p if self.weighting == "ratio" else q
