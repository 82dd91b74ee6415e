"""Train only on the tokens of highest entropy, where reasoning forks (arXiv 2506.01939).

tether --config-dir examples method=high_entropy
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.methods import DAPO, Measure
from trainer.types import Batch, Scores


@dataclass(frozen=True)
class HighEntropy(DAPO):
    share: float = 0.2

    def prepare_update(self, batch: Batch, measure: Measure) -> dict[str, Tensor]:
        """Choose the tokens over the whole update, so that the choice does not depend on the micro-batches.

        The sampler's entropies cost nothing. For those of the present weights, at the cost of a forward pass, use
        `measure(lambda scores, batch: scores.entropy)`.
        """
        entropy = batch.sampler_entropy
        threshold = entropy.topk(math.ceil(self.share * len(entropy))).values[-1]
        chosen = (entropy >= threshold).to(torch.float32)
        # The update averages over all its tokens. This weight turns that into the average over the chosen ones.
        return {"weight": chosen / chosen.mean()}

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        return super().loss(scores, batch) * batch.extra["weight"]
