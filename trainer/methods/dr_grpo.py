"""Dr. GRPO (arXiv 2503.20783): GRPO without the divisions by a group's deviation and a completion's length."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainer.methods.advantages import centred
from trainer.methods.grpo import GRPO

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class DrGRPO(GRPO):
    average: str = "budget"

    def advantages(self, rewards: Tensor) -> Tensor:
        return centred(rewards)
