"""The plain policy gradient, weighted by p/q at each token. It has no trust region."""

from dataclasses import dataclass
from typing import ClassVar

from trainer.methods.advantages import centred
from trainer.methods.arguments import check_choice
from trainer.methods.protocol import AVERAGES
from trainer.methods.ratios import capped_exp, kl_terms
from trainer.types import Batch, Scores, Tensor


@dataclass(frozen=True)
class ImportanceSampling:
    average: str = "token"

    support_size: ClassVar[int] = 0
    uses_old: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_choice("average", self.average, AVERAGES)

    def advantages(self, rewards: Tensor) -> Tensor:
        return centred(rewards)

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        return -batch.token_advantages * capped_exp(scores.logp - batch.sampler_logp)

    def can_skip(self, on_policy: bool) -> bool:
        return True

    def loss_metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        return {"kl": kl_terms(scores.logp - batch.sampler_logp)}
