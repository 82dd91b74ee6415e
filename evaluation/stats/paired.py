"""Metrics and paired differences for one or more seeds, with 95% intervals over problems and over seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from evaluation.files.runs import Evaluation
from evaluation.metrics.at_k import problem_score

RESAMPLES = 2000
# If fewer problems than this differ, even a side that wins them all is not significant by the sign test
# (2 / 2**5 > 0.05). The bootstrap cannot see that.
MIN_DIFFERING = 6


@dataclass(frozen=True)
class Scores:
    """One metric on every problem. Its value is the sum of the totals over the sum of the weights.

    A problem weighs 1, and an SFT example weighs its number of tokens. In a mean of sets, each set weighs 1 in all.
    """

    metric: str
    totals: np.ndarray  # [seeds, problems]
    weights: np.ndarray  # [problems]
    keys: np.ndarray | None = None  # [problems] The copies of a problem have the same key.
    sets: np.ndarray | None = None  # [problems] In a mean of sets, this is the label of each problem's set.

    @property
    def by_seed(self) -> np.ndarray:
        return self.totals.sum(1) / self.weights.sum()

    @property
    def value(self) -> float:
        return float(self.by_seed.mean())


@dataclass(frozen=True)
class Difference:
    metric: str
    value: float
    interval: tuple[float, float]  # This interval is over problems.
    seed_interval: tuple[float, float] | None  # It is None if each side has only one seed.
    direction: str  # It is "better", "worse", "within noise" or "not finite".
    reason: str  # It qualifies the direction, and may be empty.

    @property
    def verdict(self) -> str:
        return f"{self.direction} ({self.reason})" if self.reason else self.direction


def shared_metrics(evaluations: Sequence[Evaluation]) -> list[str]:
    """List the metrics that all the evaluations have. One with fewer samples lacks the larger values of k."""
    each = [one.metrics for one in evaluations]
    return [metric for metric in each[0] if all(metric in metrics for metrics in each)]


def scores(evaluations: Sequence[Evaluation], metrics: Sequence[str]) -> dict[str, Scores]:
    """Score evaluations of the same problems, one for each seed. The order depends on the problems alone."""
    first = evaluations[0]
    items = sorted(first.items)
    weights = np.array([first.items[item]["tokens"] if first.is_nll else 1 for item in items])
    keys, sets, scale = np.array([key for key, _ in items]), None, np.ones(len(items))
    if first.parts:
        sets = np.array([first.items[item]["set"] for item in items])
        weights = scale = np.array([1 / len(first.parts[label].items) for label in sets])

    def totals(metric: str) -> np.ndarray:
        return scale * [[problem_score(one.items[item], metric) for item in items] for one in evaluations]

    return {metric: Scores(metric, totals(metric), weights, keys, sets) for metric in metrics}


def intervals(table: dict[str, Scores]) -> dict[str, tuple[float, float]]:
    """Give each metric's bootstrap interval over problems."""

    def resampled(one: Scores) -> np.ndarray:
        if one.sets is not None:
            return one.totals.mean(0) / one.weights
        # NLL is a ratio of sums, so its linearisation is resampled. With weights of 1, that is the totals themselves.
        return one.value + (one.totals.mean(0) - one.value * one.weights) / one.weights.mean()

    first, columns = next(iter(table.values())), [resampled(one) for one in table.values()]
    lows, highs = bootstrap_interval(np.stack(columns, axis=1), first.keys, first.sets).round(9).tolist()
    return dict(zip(table, zip(lows, highs, strict=True), strict=True))


def differences(first: dict[str, Scores], second: dict[str, Scores]) -> dict[str, Difference]:
    """Subtract `second` from `first`, for each metric of `second`, and judge whether that is more than noise."""
    gaps = {
        # The gaps are rounded, so that equal means over different seeds are equal.
        metric: replace(one, totals=(first[metric].totals.mean(0) - one.totals.mean(0)).round(9)[None])
        for metric, one in second.items()
    }
    return {name: _judge(first[name], second[name], gaps[name], ends) for name, ends in intervals(gaps).items()}


def _judge(first: Scores, second: Scores, gap: Scores, interval: tuple[float, float]) -> Difference:
    seeds = welch(first.by_seed, second.by_seed)
    if not math.isfinite(gap.value):
        direction, reason = "not finite", ""
    elif interval[0] <= 0 <= interval[1]:
        direction, reason = "within noise", ""
    elif np.count_nonzero(by_problem(gap.totals[0], gap.keys).round(6)) < MIN_DIFFERING:
        direction, reason = "within noise", "too few problems differ"
    elif seeds and seeds[0] <= 0 <= seeds[1]:
        direction, reason = "within noise", "between seeds"
    else:
        direction = "better" if (gap.value > 0) != (gap.metric == "NLL") else "worse"
        reason = "one seed" if min(len(first.totals), len(second.totals)) == 1 else ""
    return Difference(gap.metric, gap.value, interval, seeds, direction, reason)


def welch(first: np.ndarray, second: np.ndarray) -> tuple[float, float] | None:
    """Give Welch's interval for the difference of two means. A side with one seed is taken as fixed."""
    parts = [(side.var(ddof=1) / len(side), len(side) - 1) for side in (first, second) if len(side) > 1]
    if not parts:
        return None
    from scipy.special import stdtrit

    gap, variance = float(first.mean() - second.mean()), sum(part for part, _ in parts)
    if variance == 0:
        return gap, gap
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    half = float(stdtrit(freedom, 0.975) * math.sqrt(variance))
    return gap - half, gap + half


def bootstrap_interval(values: ArrayLike, keys: ArrayLike | None = None, sets: ArrayLike | None = None) -> np.ndarray:
    """Give the 95% interval of the mean over rows. Values [rows] give [2], and values [rows, m] give [2, m].

    `keys` names each row's problem. The copies of a problem are drawn together, since they are not independent.
    `sets` names each row's set. The interval is then for the mean of the sets, and each set is resampled on its own.
    """
    values = np.asarray(values, dtype=np.float64)
    labels = np.zeros(len(values)) if sets is None else np.asarray(sets)
    draw = np.random.default_rng(0)  # The same samples always give the same interval.
    means = []
    for rows in (labels == label for label in np.unique(labels)):
        names = None if keys is None else np.asarray(keys)[rows]
        sums, copies = by_problem(values[rows], names), by_problem(np.ones(rows.sum()), names)
        resamples = (draw.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
        means.append([sums[drawn].sum(axis=0) / copies[drawn].sum() for drawn in resamples])
    return np.percentile(np.mean(means, axis=0), [2.5, 97.5], axis=0)


def by_problem(values: np.ndarray, keys: ArrayLike | None) -> np.ndarray:
    """Sum the rows that have the same key, which are the copies of one problem."""
    if keys is None:
        return values
    names, places = np.unique(np.asarray(keys), return_inverse=True)
    sums = np.zeros((len(names), *values.shape[1:]))
    np.add.at(sums, places, values)
    return sums
