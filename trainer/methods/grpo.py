"""GRPO (arXiv 2402.03300): PPO's clipped token ratio, with the group's z-score as the advantage."""

from dataclasses import dataclass
from typing import ClassVar

from trainer.methods.advantages import z_score
from trainer.methods.arguments import check_choice, check_clip
from trainer.methods.protocol import AVERAGES
from trainer.methods.ratios import capped_exp, clipped, clipped_loss
from trainer.types import Batch, Scores, Tensor


@dataclass(frozen=True)
class GRPO:
    clip_low: float = 0.2
    clip_high: float = 0.2
    average: str = "sequence"

    support_size: ClassVar[int] = 0

    def __post_init__(self) -> None:
        check_clip(self.clip_low, self.clip_high)
        check_choice("average", self.average, AVERAGES)

    def advantages(self, rewards: Tensor) -> Tensor:
        return z_score(rewards)

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        ratio = capped_exp(scores.logp - batch.old_logp)
        return clipped_loss(ratio, batch.token_advantages, self.clip_low, self.clip_high)

    def removed(self, scores: Scores, batch: Batch) -> Tensor:
        """Mark the tokens whose gradient the clip removes."""
        ratio = capped_exp(scores.logp - batch.old_logp)
        return clipped(ratio, batch.token_advantages, self.clip_low, self.clip_high)

    def can_skip(self, on_policy: bool) -> bool:
        return True

    def loss_metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        return {"clipped": self.removed(scores, batch).float()}
