"""Among a group's correct completions, favour the shorter ones. Wrong ones gain nothing by giving up early.

tether --config-dir examples method=length_aware
"""

from dataclasses import dataclass

from torch import Tensor

from trainer.methods import DAPO
from trainer.types import GradedGroup


@dataclass(frozen=True)
class LengthAware(DAPO):
    strength: float = 0.2  # The shortest correct completion gains this much over the longest.

    def group_advantages(self, groups: list[GradedGroup]) -> list[Tensor]:
        return [self.advantages_of(group) for group in groups]

    def advantages_of(self, group: GradedGroup) -> Tensor:
        if group.correct is None:
            raise ValueError("this method needs to know which answers are correct; set data.verifier")
        rewards, solved = group.rewards.clone(), (group.correct == 1) & ~group.truncated
        lengths = group.lengths[solved].double()
        if len(lengths) and lengths.max() > lengths.min():
            rewards[solved] += self.strength * (lengths.mean() - lengths) / (lengths.max() - lengths.min())
        # Summing differences gives exactly 0 for equal rewards, where subtracting their mean might round.
        return (rewards[:, None] - rewards[None, :]).mean(1)
