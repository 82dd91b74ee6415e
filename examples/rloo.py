"""A method of your own: `tether --config-dir examples method=rloo`. It inherits nothing and is registered nowhere."""

from dataclasses import dataclass

from torch import Tensor

from trainer.types import Batch, Scores


@dataclass(frozen=True)
class RLOO:
    """REINFORCE with the rest of the group as the baseline, and a capped weight for updates after the first."""

    ratio_cap: float = 2.0
    average: str = "token"  # how the loop reduces the loss
    support_size: int = 0  # it needs none of the sampler's likeliest ids

    def advantages(self, rewards: Tensor) -> Tensor:
        """[groups, N] → [groups, N]. Summing differences gives exactly 0 for equal rewards; a mean may round."""
        return (rewards[:, :, None] - rewards[:, None, :]).sum(2) / (rewards.shape[1] - 1)

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        """One value for each completion token."""
        weight = (scores.logp.detach() - batch.old_logp).exp().clamp(max=self.ratio_cap)
        return -weight * batch.spread(batch.advantages) * scores.logp
