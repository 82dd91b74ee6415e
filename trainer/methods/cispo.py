"""CISPO (arXiv 2506.13585): cap the importance weight and keep every token's gradient."""

from dataclasses import dataclass
from typing import ClassVar

from trainer.methods.advantages import z_score
from trainer.methods.arguments import check_choice, check_number
from trainer.methods.protocol import AVERAGES
from trainer.types import Batch, Scores, Tensor


@dataclass(frozen=True)
class CISPO:
    ratio_cap: float = 5.0
    average: str = "token"

    support_size: ClassVar[int] = 0

    def __post_init__(self) -> None:
        check_number("ratio_cap", self.ratio_cap, "of 1 or more", lambda x: x >= 1)
        check_choice("average", self.average, AVERAGES)

    def advantages(self, rewards: Tensor) -> Tensor:
        return z_score(rewards)

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        weight = (scores.logp.detach() - batch.old_logp).exp().clamp(max=self.ratio_cap)
        return -weight * batch.token_advantages * scores.logp

    def removed(self, scores: Scores, batch: Batch) -> Tensor:
        """Mark no token, since the cap shrinks a gradient and never removes it."""
        return batch.tokens.new_zeros(len(batch.tokens)).bool()

    def can_skip(self, on_policy: bool) -> bool:
        return True

    def loss_metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        return {"capped": ((scores.logp - batch.old_logp).exp() > self.ratio_cap).float()}
