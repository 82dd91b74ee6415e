"""Cross-entropy, in the shape of a method, so that SFT and `preflight` run on the update that RL uses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.types import Batch, Scores


@dataclass(frozen=True)
class CrossEntropy:
    average: str = "token"
    support_size: int = 0
    uses_old: bool = False

    def advantages(self, rewards: Tensor) -> Tensor:
        return torch.ones_like(rewards)

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        return -scores.logp
