"""Turn a block of logits [rows, ids] into probabilities or gradients, at a temperature."""

import torch
from torch import Tensor


class Softmax:
    """The head sees the vocabulary one slice at a time, so it gathers a *summary* of each and combines them later."""

    def distribution(self, logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return log p, p, and each row's entropy."""
        logp = (logits if temperature == 1 else logits / temperature).log_softmax(1)
        probabilities = logp.exp()
        return logp, probabilities, -(probabilities * logp).nansum(1)

    def summary(self, logits: Tensor, temperature: float) -> Tensor:
        """Return [3, rows]: the peak, Σ exp(d) and Σ d exp(d), where d = logit - peak. It may overwrite `logits`."""
        return _summarise(logits, _at_temperature(logits, temperature).amax(1, keepdim=True))[0]

    def unnormalised(self, logits: Tensor, temperature: float, floor: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summary and exp(d), with each row's peak raised to at least its `floor`."""
        return _summarise(logits, _at_temperature(logits, temperature).amax(1).maximum(floor)[:, None])

    def gradient(
        self, logits: Tensor, temperature: float, normaliser: Tensor, scale: Tensor, columns: Tensor, extra: Tensor
    ) -> Tensor:
        """Return scale · p, with `extra` added at `columns`. It may overwrite `logits`."""
        return _at_temperature(logits, temperature).sub_(normaliser).exp_().mul_(scale).scatter_add_(1, columns, extra)


def _summarise(logits: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
    probabilities = logits.sub_(peak).exp()
    return torch.stack([peak[:, 0], probabilities.sum(1), logits.mul_(probabilities).sum(1)]), probabilities


def _at_temperature(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.div_(temperature)


SOFTMAX = Softmax()
