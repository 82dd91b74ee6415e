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


def bootstrap_interval(
    values: ArrayLike, problems: ArrayLike | None = None, sets: ArrayLike | None = None
) -> np.ndarray:
    """The 95% interval of the mean over rows: [2] for values [rows], [2, m] for values [rows, m].

    `problems` names each row's problem. Copies of one are drawn together, since they are no new evidence on others.
    `sets` names each row's set. The interval is then that of the mean of the sets, each resampled on its own.
    """
    values = np.asarray(values, dtype=np.float64)
    labels = np.zeros(len(values)) if sets is None else np.asarray(sets)
    draw = np.random.default_rng(0)  # the same samples always give the same results
    means = []
    for rows in (labels == label for label in np.unique(labels)):
        names = None if problems is None else np.asarray(problems)[rows]
        sums, copies = by_problem(values[rows], names), by_problem(np.ones(rows.sum()), names)
        resamples = (draw.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
        means.append([sums[drawn].sum(axis=0) / copies[drawn].sum() for drawn in resamples])
    return np.percentile(np.mean(means, axis=0), [2.5, 97.5], axis=0)


def by_problem(values: np.ndarray, problems: ArrayLike | None) -> np.ndarray:
    """The sum of each distinct problem's rows."""
    if problems is None:
        return values
    names, places = np.unique(np.asarray(problems), return_inverse=True)
    sums = np.zeros((len(names), *values.shape[1:]))
    np.add.at(sums, places, values)
    return sums
