"""Maj@k: how often the commonest answer among k samples is a correct one."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

Votes = Sequence[tuple[int, int]]  # for each different answer, the samples that give it and the correct ones of those


def maj_at_k(n: int, votes: Votes, k: int) -> float:
    """The exact mean over all draws of k of n samples. Answers that tie share the win.

    A sample that is in none of `votes` has no answer, and abstains.
    """
    sizes = Counter(size for size, _ in votes)
    if not 1 <= k <= n or sum(sizes.elements()) > n or not all(0 <= correct <= size > 0 for size, correct in votes):
        raise ValueError(f"Maj@k needs 1 <= k <= n and votes that sum to n or less, not {n=}, {votes=}, {k=}")
    counts = tuple(sorted(sizes.items()))
    return round(sum((correct / size * _wins(n, k, size, counts) for size, correct in votes if correct), 0.0), 12)


@lru_cache(maxsize=4096)
def _wins(n: int, k: int, size: int, counts: tuple[tuple[int, int], ...]) -> float:
    """The chance that an answer of `size` samples wins. `counts` holds each size, and how many answers have it.

    Take each sample with probability k/n, so that the answers' votes are independent, and condition on k in all. The
    distribution of that total is a convolution, done by FFT. To share ties, our answer draws a lot from U(0, 1),
    which is its chance against each rival with as many votes; Gauss-Legendre integrates the lot out exactly.
    """
    rivals = Counter(dict(counts)) - Counter([size])
    own, chance = _binomial(size, k / n), 0.0
    for ours in range(1, min(size, k) + 1):
        strong = {other: count for other, count in rivals.items() if other >= ours and 2 * ours <= k}
        harmless = _binomial(n - size - sum(other * count for other, count in strong.items()), k / n)
        if not strong:
            chance += own[ours] * harmless[k - ours] if k - ours < len(harmless) else 0.0
            continue
        lots, weights = _quadrature(min(sum(strong.values()), k // ours) // 2 + 1)
        total = np.fft.rfft(harmless, n)
        for other, count in strong.items():
            beaten = np.tile(_binomial(other, k / n)[: ours + 1], (len(lots), 1))  # [lots, the rival's votes]
            beaten[:, ours] *= lots
            total = total * np.fft.rfft(beaten, n) ** count
        chance += own[ours] * (weights @ np.fft.irfft(total, n)[:, k - ours])
    return max(0.0, float(chance / _binomial(n, k / n)[k]))


@lru_cache(maxsize=4096)
def _binomial(n: int, p: float) -> np.ndarray:
    from scipy.special import gammaln, xlog1py, xlogy

    k = np.arange(n + 1)
    return np.exp(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1) + xlogy(k, p) + xlog1py(n - k, -p))


@lru_cache(maxsize=256)
def _quadrature(points: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights on [0, 1]."""
    from scipy.special import roots_sh_legendre

    return roots_sh_legendre(points)
