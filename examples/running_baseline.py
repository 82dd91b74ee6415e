"""Learn from groups of one, with each prompt's earlier rewards as its baseline.

tether --config-dir examples method=running_baseline rollout.group_size=1
"""

from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from trainer.methods import GRPO
from trainer.types import GradedGroup


@dataclass(frozen=True)
class RunningBaseline(GRPO):
    rate: float = 0.25  # Each visit moves a prompt's baseline this far towards its new reward.
    first_guess: float = 0.5
    baselines: dict[str, float] = field(default_factory=dict, init=False)

    needs_group: ClassVar[bool] = False

    def group_advantages(self, groups: list[GradedGroup]) -> list[Tensor]:
        advantages = []
        for group in groups:
            # The baseline is read before it is moved, so that it does not depend on the reward that it judges.
            prompt = f"{group.problem.id} {group.problem.text}"  # Two stages of a curriculum may use the same ids.
            baseline = self.baselines.get(prompt, self.first_guess)
            advantages.append(group.rewards - baseline)
            self.baselines[prompt] = baseline + self.rate * (group.rewards.mean().item() - baseline)
        return advantages

    def state_dict(self) -> dict[str, float]:
        return self.baselines

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.baselines.update(state)
