"""DPPO (arXiv 2602.04879): mask a token by how far its distribution has moved from the sampler's."""

from dataclasses import dataclass
from typing import Any, ClassVar

from rewards.errors import UserError
from trainer.methods.advantages import centred
from trainer.methods.arguments import check_choice, check_count, check_number
from trainer.methods.protocol import AVERAGES
from trainer.types import Batch, Scores, Tensor

DEFAULT_DELTAS = {"binary_tv": 0.15, "binary_kl": 0.05, "topk_tv": 0.15, "topk_kl": 0.05}
DEFAULT_TOP_K = 20
MIN_REST = 1e-7  # fp32 cannot tell a smaller remainder from 0, which would make the KL infinite.
BY_DIVERGENCE: Any = None  # `__post_init__` replaces this default with the one that suits the divergence.


@dataclass(frozen=True)
class DPPO:
    divergence: str = "binary_tv"
    delta: float = BY_DIVERGENCE
    ratio_cap: float = 10.0
    support_size: int = BY_DIVERGENCE
    average: str = "token"

    uses_old: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_choice("divergence", self.divergence, list(DEFAULT_DELTAS))
        top_k = self.divergence.startswith("topk")
        if self.delta is None:
            object.__setattr__(self, "delta", DEFAULT_DELTAS[self.divergence])
        if self.support_size is None:
            object.__setattr__(self, "support_size", DEFAULT_TOP_K if top_k else 0)
        check_number("delta", self.delta, "above 0", lambda x: x > 0)
        check_number("ratio_cap", self.ratio_cap, "of 1 or more", lambda x: x >= 1)
        check_choice("average", self.average, AVERAGES)
        if top_k:
            check_count("support_size", self.support_size)
        elif type(self.support_size) is not int or self.support_size != 0:
            raise UserError(
                f"method.support_size has no effect on {self.divergence}: "
                "leave it null, or set method.divergence to topk_tv or topk_kl"
            )

    def advantages(self, rewards: Tensor) -> Tensor:
        return centred(rewards)

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        weight = (scores.logp.detach() - batch.sampler_logp).exp().clamp(max=self.ratio_cap)
        return -weight.masked_fill(self.removed(scores, batch), 0.0) * batch.token_advantages * scores.logp

    def removed(self, scores: Scores, batch: Batch) -> Tensor:
        """Mark the tokens that have moved beyond δ, and whose advantage would push them further."""
        outward = batch.token_advantages.sign() * (scores.logp - batch.sampler_logp) > 0
        return outward & (self.distance(scores, batch) > self.delta)

    def distance(self, scores: Scores, batch: Batch) -> Tensor:
        """Return TV or KL(q ‖ p) at each token, over the sampled token, the top k, and one bucket for the rest.

        The binary forms are the case k = 0.
        """
        k = self.support_size
        logp, top_logp = scores.logp.detach().double(), scores.support_logp.detach()[:, :k].double()
        logq, top_logq = batch.sampler_logp.double(), batch.support_logp[:, :k].double()
        other = batch.support_ids[:, :k] != batch.tokens[:, None]  # The sampled token must count only once.
        p, top_p, q, top_q = logp.exp(), top_logp.exp() * other, logq.exp(), top_logq.exp() * other
        rest_p, rest_q = 1 - p - top_p.sum(1), 1 - q - top_q.sum(1)
        if self.divergence.endswith("tv"):
            return ((p - q).abs() + (top_p - top_q).abs().sum(1) + (rest_p - rest_q).abs()) / 2
        top = (top_q * (top_logq - top_logp)).masked_fill(top_q == 0, 0.0).sum(1)
        rest_p, rest_q = rest_p.clamp(min=MIN_REST), rest_q.clamp(min=MIN_REST)
        return q * (logq - logp) + top + rest_q * (rest_q / rest_p).log()

    def can_skip(self, on_policy: bool) -> bool:
        return True

    def loss_metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        return {
            "masked": self.removed(scores, batch).float(),
            "capped": ((scores.logp - batch.sampler_logp).exp() > self.ratio_cap).float(),
        }
