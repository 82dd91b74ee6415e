"""An example of a method of your own. A method needs no base class and no registration.

Train with it by running `tether --config-dir examples method=rloo`.
"""

from dataclasses import dataclass

from torch import Tensor

from trainer.types import Batch, Scores


@dataclass(frozen=True)
class RLOO:
    """REINFORCE in which a completion's baseline is the mean reward of the rest of its group.

    A capped importance weight corrects for the updates that were made since the completion was sampled.
    """

    ratio_cap: float = 2.0
    average: str = "token"  # The loop takes the mean of the loss over all tokens.
    support_size: int = 0  # The loss needs the probability of the sampled token only.

    def advantages(self, rewards: Tensor) -> Tensor:
        """Map rewards of shape [groups, N] to advantages of the same shape.

        A sum of differences is exactly 0 when the rewards are equal, whereas subtracting their mean may round.
        """
        return (rewards[:, :, None] - rewards[:, None, :]).sum(2) / (rewards.shape[1] - 1)

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        """Return one loss value for each token of the completions."""
        weight = (scores.logp.detach() - batch.old_logp).exp().clamp(max=self.ratio_cap)
        return -weight * batch.spread(batch.advantages) * scores.logp
