"""Pass@k training (arXiv 2508.10751): reward a set of k completions if any one of them is correct.

tether --config-dir examples method=pass_at_k
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.methods import DAPO
from trainer.types import GradedGroup


@dataclass(frozen=True)
class PassAtK(DAPO):
    k: int = 4

    def group_advantages(self, groups: list[GradedGroup]) -> list[Tensor]:
        return [self.advantages_of(group.correct) for group in groups]

    def advantages_of(self, correct: Tensor) -> Tensor:
        """Give each completion the mean z-score of all the sets of k that it belongs to."""
        size, wrong = len(correct), int((correct == 0).sum())
        if size < self.k:
            raise ValueError(f"method.k={self.k} needs groups of at least that size; raise rollout.group_size")
        passing = 1 - math.comb(wrong, self.k) / math.comb(size, self.k)
        if passing in (0, 1):  # Every set gets the same reward.
            return torch.zeros_like(correct)
        # A correct completion passes in every set. A wrong one passes unless its k - 1 partners are all wrong too.
        passing_if_wrong = 1 - math.comb(wrong - 1, self.k - 1) / math.comb(size - 1, self.k - 1)
        return (correct + (1 - correct) * passing_if_wrong - passing) / math.sqrt(passing * (1 - passing))
