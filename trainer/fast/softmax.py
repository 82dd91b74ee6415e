"""The passes over a block of logits that the head and the sampler make, each at a temperature."""

from __future__ import annotations

import torch
from torch import Tensor


class Softmax:
    def distribution(self, logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """log p, p, and each row's entropy."""
        logp = (logits if temperature == 1 else logits / temperature).log_softmax(1)
        probabilities = logp.exp()
        return logp, probabilities, -(probabilities * logp).nansum(1)

    def summary(self, logits: Tensor, temperature: float) -> Tensor:
        """[3, rows]: the peak, and with d = logit - peak, the sums of exp(d) and d exp(d). It may spoil `logits`."""
        peak = _cooled(logits, temperature).amax(1, keepdim=True)
        odds = logits.sub_(peak).exp()
        return torch.stack([peak[:, 0], odds.sum(1), odds.mul_(logits).sum(1)])

    def gradient(
        self, logits: Tensor, temperature: float, normaliser: Tensor, pull: Tensor, columns: Tensor, extra: Tensor
    ) -> Tensor:
        """pull · p, plus `extra` at `columns`. It may spoil `logits`."""
        return _cooled(logits, temperature).sub_(normaliser).exp_().mul_(pull).scatter_add_(1, columns, extra)


def _cooled(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.div_(temperature)


SOFTMAX = Softmax()
