"""Metrics and paired differences for one or more seeds, with 95% intervals over problems and over seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evaluation.files.runs import Evaluation, Row
from evaluation.metrics.pass_at_k import bootstrap_interval, by_problem, pass_at_k
from evaluation.metrics.results import PERCENT, REWARD
from evaluation.metrics.ucc import ucc_at_k

# With fewer differing problems than this, even one that wins them all is not significant by the sign test
# (2 / 2**5 > 0.05). The bootstrap cannot see that.
MIN_DIFFERING = 6


@dataclass(frozen=True)
class Scores:
    """A metric is its totals over its weights: 1 a problem, or an example's tokens for NLL."""

    metric: str
    totals: np.ndarray  # [seeds, problems]
    weights: np.ndarray  # [problems]
    keys: np.ndarray | None = None  # [problems]; copies of a problem share theirs
    sets: np.ndarray | None = None  # [problems]; in a mean of sets, each one's label. A set's weights sum to 1

    @property
    def by_seed(self) -> np.ndarray:
        return self.totals.sum(1) / self.weights.sum()

    @property
    def value(self) -> float:
        return float(self.by_seed.mean())

    @property
    def spread(self) -> float | None:
        """The standard deviation between seeds."""
        return float(self.by_seed.std(ddof=1)) if len(self.totals) > 1 else None


@dataclass(frozen=True)
class Difference:
    metric: str
    value: float
    interval: tuple[float, float]  # over problems
    seed_interval: tuple[float, float] | None  # over seeds; None with one seed on each side
    direction: str  # "better", "worse" or "within noise"
    reason: str  # a qualification, or ""

    @property
    def verdict(self) -> str:
        return f"{self.direction} ({self.reason})" if self.reason else self.direction


def scores(evaluations: Sequence[Evaluation], metrics: Sequence[str]) -> dict[str, Scores]:
    """The metrics of evaluations on the same problems, in an order that depends on the problems alone."""
    keys = sorted(evaluations[0].items)
    weights = np.array([evaluations[0].items[key]["tokens"] if evaluations[0].is_nll else 1 for key in keys])
    shared, sets, scale = np.array([key for key, _ in keys]), None, np.ones(len(keys))
    if evaluations[0].parts:
        sets = np.array([evaluations[0].items[key]["set"] for key in keys])
        weights = scale = np.array([1 / len(evaluations[0].parts[label].items) for label in sets])

    def totals(metric: str) -> np.ndarray:
        """[evaluations, problems]"""
        return np.array([[_total(one.items[key], metric) for key in keys] for one in evaluations], dtype=float)

    return {metric: Scores(metric, totals(metric) * scale, weights, shared, sets) for metric in metrics}


def intervals(table: dict[str, Scores]) -> dict[str, tuple[float, float]]:
    """Each metric's bootstrap interval over problems.

    NLL is a ratio of sums, so its linearisation is resampled; with weights of 1 that is the values themselves.
    """
    first = next(iter(table.values()))
    if first.sets is None:
        columns = [
            one.value + (one.totals.mean(0) - one.value * one.weights) / one.weights.mean() for one in table.values()
        ]
    else:
        columns = [one.totals.mean(0) / one.weights for one in table.values()]
    lows, highs = bootstrap_interval(np.stack(columns, axis=1), first.keys, first.sets).round(9).tolist()
    return dict(zip(table, zip(lows, highs, strict=True), strict=True))


def differences(first: dict[str, Scores], second: dict[str, Scores]) -> dict[str, Difference]:
    """`first` minus `second`, for each metric of `second`. It is beyond noise only if both intervals leave out zero."""
    gaps = {
        # Rounded, so that equal means over different seeds are equal.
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
    """Welch's interval for the difference of two means. A side with one seed is taken as fixed."""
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


def number(metric: str, value: float, signed: bool = False) -> str:
    """A metric's value, to the digits that suit it."""
    digits = {"Pass": 1, "Maj": 1, "UCC": 2}.get(metric.partition("@")[0], 4)
    return f"{value:{'+' if signed else ''}z.{digits}f}"


def span(metric: str, interval: Sequence[float] | None, signed: bool = False) -> str:
    return " to ".join(number(metric, end, signed) for end in interval) if interval else "–"


def unit(metric: str, difference: bool = False) -> str:
    if metric.startswith(PERCENT):
        return "points" if difference else "%"
    if metric == REWARD:
        return "reward"
    return "solutions" if metric.startswith("UCC@") else "nats"


def change(metric: str, gap: float | Sequence[float] | None) -> str:
    """A difference or its interval. One between percentages is in points, and says so."""
    text = number(metric, gap, signed=True) if isinstance(gap, float | int) else span(metric, gap, signed=True)
    return f"{text} points" if gap is not None and metric.startswith(PERCENT) else text


def headline(metrics: Sequence[str]) -> list[str]:
    """Pass@1, and each kind of metric at the largest k. At k = 1 the others are only Pass@1 again."""
    largest = {metric.partition("@")[0]: metric for metric in metrics if metric not in ("Maj@1", "UCC@1")}
    return list(dict.fromkeys([metrics[0], *largest.values()]))


def _total(row: Row, metric: str) -> float:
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
