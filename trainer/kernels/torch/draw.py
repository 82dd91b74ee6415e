"""Draw a token from logits. No shape varies and nothing is read back, so a CUDA graph can capture all of it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels.protocol import Drawn, DrawSettings
from trainer.kernels.torch.softmax import SOFTMAX, Softmax

BLOCK = 256  # A draw first picks a block of this many ids, and then one id within it.


def draw(logits: Tensor, seeds: Tensor, counts: Tensor, settings: DrawSettings, softmax: Softmax = SOFTMAX) -> Drawn:
    """`counts` holds how many tokens each row has drawn. Top-k and top-p never change the log-probabilities."""
    logp, probabilities, entropy = softmax.distribution(logits, settings.temperature or 1)
    probabilities = probabilities[:, : settings.vocabulary]
    if settings.temperature == 0:
        token = logits[:, : settings.vocabulary].argmax(1)
    else:
        if 0 < settings.top_k < probabilities.shape[1]:
            probabilities = probabilities * (probabilities >= probabilities.topk(settings.top_k).values[:, -1:])
        if settings.top_p < 1:
            probabilities = probabilities * (probabilities >= nucleus_floor(probabilities, settings.top_p))
        token = _race(probabilities, seeds, counts)
    support_logp, support_ids = logp.topk(min(settings.support_size, logp.shape[1]))
    return Drawn(token, logp.gather(1, token[:, None])[:, 0], entropy, support_ids, support_logp)


def _race(probabilities: Tensor, seeds: Tensor, counts: Tensor) -> Tensor:
    """Draw exactly, by a race that the largest p / exponential noise wins: first among blocks, then within one.

    One race among all the ids would need noise for each of them. Inverting the cumulative sum would need less noise,
    but rounding in the logits would then change the token far more often, because it moves every boundary in the tail.
    """
    if probabilities.shape[1] % BLOCK:
        probabilities = F.pad(probabilities, (0, -probabilities.shape[1] % BLOCK))
    blocks = probabilities.unflatten(1, (-1, BLOCK))
    noise = _exponential(seeds, counts, BLOCK + blocks.shape[1])
    block = (blocks.sum(2) / noise[:, BLOCK:]).argmax(1)
    inside = blocks[torch.arange(len(probabilities), device=probabilities.device), block]
    return block * BLOCK + (inside / noise[:, :BLOCK]).argmax(1)


def _exponential(seeds: Tensor, counts: Tensor, width: int) -> Tensor:
    """Make exponential noise that depends only on (seed, count, column), by SplitMix64 in wrapping int64."""
    counter = counts[:, None] * width + torch.arange(1, width + 1, device=seeds.device)
    state = seeds[:, None] + counter * (0x9E3779B97F4A7C15 - 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ _shift_right(state, shift)) * (multiplier - 2**64)
    bits = _shift_right(state ^ _shift_right(state, 31), 12)
    return -((bits.double() + 0.5) * 2.0**-52).log()


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift) & (2 ** (64 - shift) - 1)  # The mask undoes the sign extension.


def nucleus_floor(probabilities: Tensor, top_p: float) -> Tensor:
    """Find the smallest probability that top-p keeps in each row, without sorting.

    Non-negative floats are ordered as their bit patterns are. So three histograms of probability mass find the 31 bits
    of that probability, from the highest to the lowest.
    """
    bits = probabilities.view(torch.int32) & 0x7FFFFFFF
    spare = probabilities.sum(1, keepdim=True) * (1 - top_p)  # The tail is summed, since its rounding error is least.
    floor = bits.new_zeros(len(probabilities), 1)
    for shift, bins in ((20, 2048), (10, 1024), (0, 1024)):
        # The first bin collects the values below the range still in question, and the last bin those above it.
        digits = ((bits - floor) >> shift).clamp_(-1, bins).add_(1).long()
        histogram = probabilities.new_zeros(len(probabilities), bins + 2).scatter_add_(1, digits, probabilities)
        mass_below = histogram.cumsum(1)[:, :bins]
        digit = ((mass_below <= spare).sum(1, keepdim=True) - 1).clamp_(min=0)
        floor = floor + (digit << shift).int()
    return floor.minimum(bits.amax(1, keepdim=True)).view(torch.float32)
