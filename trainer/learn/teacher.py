"""The teacher: a frozen model that scores the student's tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.learn.micro_batches import MicroBatcher
from trainer.model.policy import Policy
from trainer.types import Batch, Completion


@dataclass
class Teacher:
    policy: Policy
    batcher: MicroBatcher

    def score(self, completions: Sequence[Completion], temperature: float) -> None:
        """Give each completion the teacher's log-probabilities of its tokens and of the sampler's top ids."""
        self.policy.temperature = temperature
        trained = [completion for completion in completions if completion.trained_tokens]
        for completion, logp in self.batcher.token_values(trained, self.policy, self._forward).items():
            completion.teacher_logp, completion.teacher_support_logp = logp[:, 0], logp[:, 1:]

    def _forward(self, completions: list[Completion], batch: Batch) -> Tensor:
        width = self.policy.base.config.vocab_size  # Models that share a tokenizer may pad it to different widths.
        ids = torch.cat([batch.tokens[:, None], batch.support_ids], dim=1)
        logp, _ = self.policy(completions, ids.clamp(max=width - 1))
        return logp.masked_fill(ids >= width, -math.inf)
