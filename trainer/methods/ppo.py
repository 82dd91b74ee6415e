"""PPO (arXiv 1707.06347), with a value head on the policy's last hidden state, and GAE (arXiv 1506.02438)."""

from dataclasses import dataclass
from typing import Any, ClassVar

from trainer.methods.arguments import check_clip, check_flag, check_number
from trainer.methods.protocol import Measure
from trainer.methods.ratios import capped_exp, clipped, clipped_loss
from trainer.types import Batch, Scores, Tensor


@dataclass
class PPO:
    clip_low: float = 0.2
    clip_high: float = 0.2
    gamma: float = 1.0
    gae_lambda: float = 1.0
    whiten: bool = True
    value_weight: float = 0.1
    value_clip: float = 0.2
    learning_rate: float = 3e-3  # This is the value head's.

    average: ClassVar[str] = "token"
    support_size: ClassVar[int] = 0
    needs_group: ClassVar[bool] = False
    uses_hidden: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_clip(self.clip_low, self.clip_high)
        check_flag("whiten", self.whiten)
        for name in ("gamma", "gae_lambda"):
            check_number(name, getattr(self, name), "from 0 to 1", lambda x: 0 <= x <= 1)
        for name in ("value_weight", "value_clip", "learning_rate"):
            check_number(name, getattr(self, name), "above 0", lambda x: x > 0)

    def start(self, hidden_size: int) -> None:
        import torch

        self.head = torch.nn.Linear(hidden_size, 1)
        for parameter in self.head.parameters():
            torch.nn.init.zeros_(parameter)

    def parameters(self) -> Any:
        return self.head.parameters()

    def values(self, scores: Scores, _: Batch) -> Tensor:
        """Predict the return [T] before each token. The states get unit length, so one rate suits every model."""
        assert scores.hidden is not None
        return self.head(scores.hidden / scores.hidden.norm(dim=1, keepdim=True))[:, 0]

    def advantages(self, rewards: Tensor) -> Tensor:
        """Hand the rewards on unchanged. `prepare_rollout` subtracts the baseline."""
        return rewards

    def prepare_rollout(self, batch: Batch, measure: Measure) -> dict[str, Tensor]:
        values = measure(self.values)
        advantages = generalised_advantages(batch, values, self.gamma, self.gae_lambda)
        returns = advantages + values
        if self.whiten and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.var() + 1e-8).sqrt()
        return {"advantage": advantages, "return": returns, "old_value": values}

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        ratio, extra, values = capped_exp(scores.logp - batch.old_logp), batch.extra, self.values(scores, batch)
        near = values.clamp(extra["old_value"] - self.value_clip, extra["old_value"] + self.value_clip)
        value_loss = (values - extra["return"]).square().maximum((near - extra["return"]).square()) / 2
        return clipped_loss(ratio, extra["advantage"], self.clip_low, self.clip_high) + self.value_weight * value_loss

    def loss_metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        ratio, extra = capped_exp(scores.logp - batch.old_logp), batch.extra
        return {
            "clipped": clipped(ratio, extra["advantage"], self.clip_low, self.clip_high).float(),
            "value": extra["old_value"],
            "value_error": (extra["old_value"] - extra["return"]).square(),
        }


def generalised_advantages(batch: Batch, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Return GAE [T]. Each completion's reward, which `batch.advantages` holds, comes with its last token."""
    last = batch.lengths.cumsum(0) - 1
    following = gamma * values.double().roll(-1)
    following[last] = batch.advantages.double()
    advantages = following - values
    # Walk back from the ends of all the completions at once.
    for distance in range(1, int(batch.lengths.max())):
        places = last[batch.lengths > distance] - distance
        advantages[places] += gamma * gae_lambda * advantages[places + 1]
    return advantages.to(values.dtype)
