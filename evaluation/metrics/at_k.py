"""Pass@k, UCC@k and Maj@k of one problem. Each is the exact mean over all the ways to draw k of its n samples."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from evaluation.metrics.names import REWARD

Votes = Sequence[tuple[int, int]]  # For each different answer: how many samples give it, and how many are correct.


def problem_score(row: dict[str, Any], metric: str) -> float:
    """Compute a metric from one row of problems.jsonl. For NLL, the row is an SFT example and the score is its sum."""
    kind, _, k = metric.partition("@")
    if kind == REWARD:
        return row["reward"]
    if kind == "Pass":
        return 100 * pass_at_k(row["samples"], row["correct"], int(k))
    if kind == "Maj":
        return 100 * row["majority"][k]
    if kind == "UCC":
        return ucc_at_k(row["samples"], row["cluster_sizes"], int(k))
    return math.nan if row["nll_sum"] is None else row["nll_sum"]


def pass_at_k(n: int, correct: int, k: int) -> float:
    """Return the chance that k of n samples, drawn without replacement, include one of the `correct` ones."""
    if not (1 <= k <= n and 0 <= correct <= n):
        raise ValueError(f"Pass@k needs 1 <= k <= n and 0 <= correct <= n, not n={n}, correct={correct}, k={k}")
    draws = math.comb(n, k)
    return (draws - math.comb(n - correct, k)) / draws  # Only the division rounds, so this is exact for any n.


def ucc_at_k(n: int, cluster_sizes: Sequence[int], k: int) -> float:
    """Return the expected number of clusters that k of n samples fall in. The chance for each is its own Pass@k."""
    if not 1 <= k <= n or sum(cluster_sizes) > n:
        raise ValueError(f"UCC@k needs 1 <= k <= n and sizes that sum to n or less, not {n=}, {cluster_sizes=}, {k=}")
    return float(sum(count * pass_at_k(n, size, k) for size, count in Counter(cluster_sizes).items()))


def maj_at_k(n: int, votes: Votes, k: int) -> float:
    """Return the chance that the commonest answer among k of n samples is correct.

    Answers that tie share the win. A sample that is in none of the `votes` has no answer, and abstains.
    """
    sizes = Counter(size for size, _ in votes)
    if not 1 <= k <= n or sum(sizes.elements()) > n or not all(0 <= correct <= size > 0 for size, correct in votes):
        raise ValueError(f"Maj@k needs 1 <= k <= n and votes that sum to n or less, not {n=}, {votes=}, {k=}")
    counts = tuple(sorted(sizes.items()))
    return round(sum((correct / size * _wins(n, k, size, counts) for size, correct in votes if correct), 0.0), 12)


@lru_cache(maxsize=4096)
def _wins(n: int, k: int, size: int, counts: tuple[tuple[int, int], ...]) -> float:
    """Return the chance that an answer of `size` samples wins. `counts` pairs each size with its number of answers.

    Take each sample with probability k/n, so that the answers' votes are independent, and condition on k in all. The
    distribution of that total is a convolution, done by FFT. To share ties, our answer draws a lot from U(0, 1),
    which is its chance against each rival with as many votes; Gauss-Legendre integrates the lot out exactly.
    """
    rivals = Counter(dict(counts)) - Counter([size])
    own, chance = _binomial(size, k / n), 0.0
    for ours in range(1, min(size, k) + 1):
        # With `ours` votes for our answer, only a strong rival can tie with it or beat it.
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
    """Return the Gauss-Legendre points and weights on [0, 1]."""
    from scipy.special import roots_sh_legendre

    return roots_sh_legendre(points)
