"""On-policy distillation: the student samples, and the loss is KL(student ‖ teacher) at each of its tokens."""

import math
from dataclasses import dataclass
from typing import ClassVar

from trainer.methods.advantages import centred
from trainer.methods.arguments import check_choice, check_count, check_number
from trainer.methods.protocol import AVERAGES
from trainer.methods.ratios import capped_exp, kl_terms
from trainer.types import Batch, Scores, Tensor


@dataclass(frozen=True)
class Distill:
    reward_weight: float = 0.0
    support_size: int = 16
    average: str = "token"

    uses_old: ClassVar[bool] = False

    @property
    def needs_group(self) -> bool:
        return bool(self.reward_weight)

    def __post_init__(self) -> None:
        check_number("reward_weight", self.reward_weight, "of 0 or more", lambda x: x >= 0)
        check_count("support_size", self.support_size, least=0)
        check_choice("average", self.average, AVERAGES)

    def advantages(self, rewards: Tensor) -> Tensor:
        return self.reward_weight * centred(rewards) if self.reward_weight else (rewards * 0.0).abs()

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        ratio = capped_exp(scores.logp - batch.sampler_logp)
        return reverse_kl(scores, batch) - batch.token_advantages * ratio

    def loss_metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        return {"kl": kl_terms(scores.logp - batch.sampler_logp)}


def reverse_kl(scores: Scores, batch: Batch) -> Tensor:
    """Estimate KL(p ‖ teacher) at each position, unbiased in both value and gradient.

    The sum of p · log(p/teacher) is exact over the sampler's top k ids. The sampled token, weighted by 1/q, stands
    for the other ids. The logarithm is held constant, since its own gradient sums to zero over the vocabulary.
    """
    if batch.teacher_logp is None or batch.teacher_support_logp is None:
        raise ValueError("the KL to the teacher needs `batch.teacher_logp`; set teacher.name")
    top = scores.support_logp.exp() * _log_ratio(scores.support_logp, batch.teacher_support_logp)
    rest = capped_exp(scores.logp - batch.sampler_logp) * _log_ratio(scores.logp, batch.teacher_logp)
    return top.sum(1) + rest.masked_fill((batch.support_ids == batch.tokens[:, None]).any(1), 0.0)


def _log_ratio(logp: Tensor, teacher_logp: Tensor) -> Tensor:
    """The ratio is taken as zero for an id that either model cannot give, such as one that pads its vocabulary."""
    return (logp.detach() - teacher_logp).masked_fill((logp == -math.inf) | (teacher_logp == -math.inf), 0.0)
