"""Metrics on each problem for one or more seeds, their intervals, and the differences between two sets of runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from evaluation.files.runs import Evaluation
from evaluation.metrics.at_k import problem_score
from evaluation.stats.looks import RESERVE
from evaluation.stats.verdicts import OPEN, RISK, WIN, Gap, Rules, judge_once, largest_difference

RESAMPLES = 2000
# If fewer problems than this differ, even a side that wins them all is not significant by the sign test
# (2 / 2**5 > 0.05). With one seed, a t interval cannot see that.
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

    @property
    def table(self) -> np.ndarray:
        """A table [seeds, distinct problems], whose mean is the metric and whose spread gives the metric's noise.

        The metric is a ratio of sums, so this is its linearisation. With weights of 1, it is the totals themselves.
        """
        labels = np.zeros(len(self.weights)) if self.sets is None else self.sets
        residuals = self.totals.astype(float)
        for own in (labels == label for label in np.unique(labels)):
            residuals[:, own] -= np.outer(self.totals[:, own].sum(1) / self.weights[own].sum(), self.weights[own])
        merged = by_problem(residuals.T, self.keys).T
        return self.by_seed[:, None] + merged * (merged.shape[1] / self.weights.sum())


@dataclass(frozen=True)
class Difference:
    metric: str
    gap: Gap
    direction: str  # It is "better", "worse", "within noise" or "not finite", or in a contest "equal" or "identical".
    reason: str = ""  # It qualifies the direction.

    @classmethod
    def of(cls, metric: str, gap: Gap, verdict: str) -> "Difference":
        """Put the engine's verdict into a comparison's words."""
        if not math.isfinite(gap.value):
            return cls(metric, gap, "not finite")
        if verdict == WIN:
            return cls(metric, gap, "better" if (gap.value > 0) != (metric == "NLL") else "worse")
        if verdict != OPEN:
            return cls(metric, gap, verdict)
        problems, seeds = (
            not ends or ends[0] - 1e-9 <= 0 <= ends[1] + 1e-9 for ends in (gap.problem_interval(), gap.seed_interval())
        )
        reason = "" if problems else "between seeds" if seeds and gap.seeds > 1 else "once corrected"
        return cls(metric, gap, "within noise", reason)

    @property
    def value(self) -> float:
        return self.gap.value

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval over problems."""
        return self.gap.problem_interval()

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


def differences(first: dict[str, Scores], second: dict[str, Scores], paired: bool = True) -> dict[str, Difference]:
    """Subtract `second` from `first`, for each metric of `second`, and judge whether that is more than noise."""
    return {metric: judge_pairs([(first[metric], one, paired)])[0] for metric, one in second.items()}


def judge_pairs(pairs: Sequence[tuple[Scores, Scores, bool]]) -> list[Difference]:
    """Judge pairs in one metric, as one family. The flag says that both sides have the same seeds in the same order."""
    tables = [(first.table, second.table, paired) for first, second, paired in pairs]
    metric = pairs[0][0].metric if pairs else ""
    limit, found = largest_difference(metric), []
    gaps = [Gap.of(a - b, limit) if paired else Gap.unpaired(a, b, limit) for a, b, paired in tables]
    # Several seeds are judged exactly as a contest of one round would judge them, and that holds some risk back.
    rules = Rules(risk=RISK * (1 - RESERVE)) if any(gap.seeds > 1 for gap in gaps) else Rules()
    for (first, second, _), (gap, verdict) in zip(pairs, judge_once(rules, gaps), strict=True):
        one = Difference.of(metric, gap, verdict)
        if verdict == WIN and min(len(first.totals), len(second.totals)) == 1:
            apart = by_problem(first.totals.mean(0) - second.totals.mean(0), first.keys).round(6)
            is_few = np.count_nonzero(apart) < MIN_DIFFERING
            words = ("within noise", "too few problems differ") if is_few else (one.direction, "one seed")
            one = Difference(metric, gap, *words)
        found.append(one)
    return found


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
