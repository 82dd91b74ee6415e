"""The unbiased estimate of Pass@k, and its interval over problems."""

from math import comb

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000


def pass_at_k(n: int, correct: int, k: int) -> float:
    """The chance that k of n samples, drawn without replacement, hold one of the `correct`."""
    if not (1 <= k <= n and 0 <= correct <= n):
        raise ValueError(f"Pass@k needs 1 <= k <= n and 0 <= correct <= n, not n={n}, correct={correct}, k={k}")
    draws = comb(n, k)
    return (draws - comb(n - correct, k)) / draws  # integers until the division, so exact for any n


def reported_ks(n: int) -> list[int]:
    """1, 2, 4 and so on, then n itself."""
    return sorted({1 << power for power in range(n.bit_length())} | {n})


def bootstrap_interval(values: ArrayLike) -> np.ndarray:
    """The 95% interval of the mean over problems: [2] for values [problems], [2, m] for values [problems, m]."""
    values = np.asarray(values, dtype=np.float64)
    draw = np.random.default_rng(0)  # the same samples always give the same results
    means = [values[draw.integers(len(values), size=len(values))].mean(axis=0) for _ in range(RESAMPLES)]
    return np.percentile(means, [2.5, 97.5], axis=0)
