"""GSPO (arXiv 2507.18071): clip one ratio for each completion, the geometric mean of its token ratios."""

from dataclasses import dataclass
from typing import ClassVar

from trainer.methods.advantages import z_score
from trainer.methods.arguments import check_choice, check_clip
from trainer.methods.protocol import AVERAGES
from trainer.methods.ratios import capped_exp, clipped, clipped_loss
from trainer.types import Batch, Scores, Tensor


@dataclass(frozen=True)
class GSPO:
    clip_low: float = 3e-4
    clip_high: float = 4e-4
    average: str = "sequence"  # Any other average would weight a completion by its length.

    support_size: ClassVar[int] = 0

    def __post_init__(self) -> None:
        check_clip(self.clip_low, self.clip_high)
        check_choice("average", self.average, AVERAGES)

    def advantages(self, rewards: Tensor) -> Tensor:
        return z_score(rewards)

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        return batch.spread(clipped_loss(_ratio(scores, batch), batch.advantages, self.clip_low, self.clip_high))

    def removed(self, scores: Scores, batch: Batch) -> Tensor:
        """Mark the tokens whose gradient the clip removes: all of a completion's, or none."""
        return batch.spread(clipped(_ratio(scores, batch), batch.advantages, self.clip_low, self.clip_high))

    def can_skip(self, on_policy: bool) -> bool:
        return True

    def loss_metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        return {"clipped": self.removed(scores, batch).float()}


def _ratio(scores: Scores, batch: Batch) -> Tensor:
    return capped_exp(batch.total(scores.logp - batch.old_logp) / batch.lengths.clamp(min=1))
