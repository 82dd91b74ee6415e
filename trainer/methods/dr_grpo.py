"""Dr. GRPO (arXiv 2503.20783): GRPO without the divisions by a group's deviation and a completion's length."""

from dataclasses import dataclass

from trainer.methods.advantages import centred
from trainer.methods.grpo import GRPO
from trainer.types import Tensor


@dataclass(frozen=True)
class DrGRPO(GRPO):
    average: str = "budget"

    def advantages(self, rewards: Tensor) -> Tensor:
        return centred(rewards)
