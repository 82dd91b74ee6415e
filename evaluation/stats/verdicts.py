"""The one engine for verdicts: whether a difference would hold for other problems and seeds, among many pairs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from evaluation.stats.looks import Looks

RISK = 0.05  # This is the chance of any false winner in a family of pairs, and also that of any false "equal".
POWER = 0.8
MOST_SEEDS = 200
WIN, EQUAL, IDENTICAL, OPEN, DISPUTED = "win", "equal", "identical", "open", "disputed"


@dataclass(frozen=True)
class Gap:
    """A mean difference, whose variance is `between_seeds / seeds + between_problems / problems`."""

    value: float
    seeds: int
    problems: int
    between_seeds: float  # This variance includes the sampling noise. With one seed it is unknown, and is zero here.
    between_problems: float
    within: float  # This is the variance of one problem under one seed, beyond what the problem and the seed explain.
    limit: float = math.inf  # No difference in this metric can be larger.
    risk: float = RISK  # This is the pair's share of its family's risk.
    looks: Looks | None = None  # The looks divide `risk` among them. If this is None, a single look has all of it.
    freedom: float | None = None  # If the seeds are not paired, these degrees of freedom replace `seeds` − 1.

    @classmethod
    def of(cls, differences: np.ndarray, limit: float = math.inf) -> "Gap":
        """Analyse differences [seeds, problems] by a two-way analysis of variance, with both factors random."""
        return cls.each(differences[None], limit)[0]

    @classmethod
    def each(cls, tables: np.ndarray, limit: float = math.inf) -> list["Gap"]:
        """Do the same for each of many tables [tables, seeds, problems]."""
        _, seeds, problems = tables.shape
        means = tables.mean((1, 2), keepdims=True)
        by_seed, by_problem = tables.mean(2, keepdims=True) - means, tables.mean(1, keepdims=True) - means
        # A factor with one level has no variance. So it is with one seed, or with a metric of training such as entropy.
        across, along = max(seeds - 1, 1), max(problems - 1, 1)
        within = np.square(tables - means - by_seed - by_problem).sum((1, 2)) / (across * along)
        # A few seeds may agree by luck more closely than sampling noise allows.
        between_seeds = np.maximum(np.square(by_seed).sum((1, 2)) / across, within / problems)
        between_problems = np.maximum(np.square(by_problem).sum((1, 2)) / along - within / seeds, 0.0)
        rows = np.stack([means.ravel(), between_seeds, between_problems, within], 1).tolist()
        return [cls(mean, seeds, problems, first, second, rest, limit) for mean, first, second, rest in rows]

    @classmethod
    def unpaired(cls, first: np.ndarray, second: np.ndarray, limit: float = math.inf) -> "Gap":
        """Subtract tables [seeds, problems] whose seeds differ, by Welch's rule. A side with one seed is fixed."""
        both = cls.of(first.mean(0, keepdims=True) - second.mean(0), limit)
        if not (sides := [cls.of(side) for side in (first, second) if len(side) > 1]):
            return both
        seeds, parts = max(side.seeds for side in sides), [side.between_seeds / side.seeds for side in sides]
        spread = sum(part**2 / (side.seeds - 1) for part, side in zip(parts, sides, strict=True))
        noise = min(sum(side.within / side.seeds for side in sides), both.between_problems)
        both = replace(both, between_problems=both.between_problems - noise, within=seeds * noise)
        freedom = sum(parts) ** 2 / spread if spread > 0 else None
        return replace(both, seeds=seeds, between_seeds=seeds * sum(parts), freedom=freedom)

    def interval(self) -> tuple[float, float]:
        """Give the interval over both problems and seeds."""
        return self._around(self._margin())

    def seed_interval(self) -> tuple[float, float] | None:
        """Give the 95% interval over seeds, with the problems held fixed."""
        return self._around(_margin(self.between_seeds, self.seeds, RISK, self.freedom)) if self.seeds > 1 else None

    def problem_interval(self) -> tuple[float, float] | None:
        """Give the 95% interval over problems, with the seeds held fixed."""
        variance = self.between_problems + self.within / self.seeds
        return self._around(_margin(variance, self.problems, RISK)) if self.problems > 1 else None

    def sign(self) -> int:
        """Return 1 or -1 if the interval leaves out zero, and 0 if it does not."""
        return (1 if self.value > 0 else -1) if abs(self.value) - self._margin() > 1e-9 else 0

    def is_within(self, margin: float) -> bool:
        return abs(self.value) + self._margin() < margin

    def seeds_to_settle(self) -> int | None:
        """Count the seeds that would give a verdict four times in five, if the gap and its spread are as they seem.

        Return None if even `MOST_SEEDS` would not be enough.
        """
        for seeds in range(self.seeds + 1, MOST_SEEDS + 1):
            error = math.sqrt(self.between_seeds / seeds + self.between_problems / self.problems)
            if replace(self, seeds=seeds, freedom=None)._margin() + _t(math.inf, POWER) * error < abs(self.value):
                return seeds
        return None

    def _margin(self) -> float:
        """Seeds and problems each keep their own t. Pooled degrees of freedom would be too many if few seeds agree."""
        risk = self.looks.risk(self.seeds, self.risk) if self.looks else self.risk
        over_seeds = _margin(self.between_seeds, self.seeds, risk, self.freedom)
        return math.hypot(over_seeds, _margin(self.between_problems, self.problems, risk))

    def _around(self, margin: float) -> tuple[float, float]:
        return max(self.value - margin, -self.limit), min(self.value + margin, self.limit)


@dataclass(frozen=True)
class Rules:
    """How a family of pairs is judged."""

    looks: Looks | None = None  # None stands for a single look, which may use all of the risk.
    margin: float | None = None  # Two arms that surely differ by less than this are equal.
    step_down: bool = True  # By Holm's rule, a decided pair leaves its share of the risk to the others.
    risk: float = RISK

    def read(self, gap: Gap, pairs: int, decided: Sequence[str]) -> tuple[Gap, str]:
        """Judge one of so many pairs, given the others' verdicts. The gap comes back with the risk that it bears."""

        def at_risk(verdict: str) -> Gap:
            return replace(gap, risk=self.risk / (pairs - self.step_down * decided.count(verdict)), looks=self.looks)

        if self.margin and (close := at_risk(EQUAL)).is_within(self.margin):
            return close, EQUAL
        apart = at_risk(WIN)
        return apart, WIN if apart.sign() else OPEN


@dataclass(frozen=True)
class Standing:
    """Where a pair stands after the looks so far.

    Arms that chose different settings may differ, or agree, by luck in tuning. Their first result therefore only
    starts a rematch, in which both train at the setting of the one that scored more. A verdict needs both.
    """

    gap: Gap | None = None
    verdict: str = OPEN
    side: int = 0  # In the rematch, 1 is the first arm's setting and -1 the second's. It is 0 if there is no rematch.
    rematch: Gap | None = None


# Given a pair's number and a side as above, this gives the pair's gap, or None if it is not known at this look.
Gaps = Callable[[int, int], Gap | None]


def look(rules: Rules, before: Sequence[Standing], gaps: Gaps, rematched: Sequence[bool] = ()) -> list[Standing]:
    """Judge the open pairs of a family. `rematched` marks the pairs whose verdict needs a rematch."""

    def judge(pair: int, old: Standing) -> Standing:
        if old.verdict != OPEN or (gap := gaps(pair, old.side)) is None:
            return old
        gap, verdict = rules.read(gap, len(before), decided)
        if old.side:
            assert old.gap
            is_disputed = verdict == WIN and gap.sign() != old.gap.sign()
            return replace(old, rematch=gap, verdict=DISPUTED if is_disputed else verdict)
        if verdict != OPEN and rematched and rematched[pair]:
            return judge(pair, Standing(gap, side=1 if gap.value >= 0 else -1))
        return Standing(gap, verdict)

    now = list(before)
    while True:
        decided = [one.verdict for one in now]
        now = [judge(pair, one) for pair, one in enumerate(now)]
        if decided == [one.verdict for one in now]:
            return now


def judge_once(rules: Rules, gaps: Sequence[Gap]) -> list[tuple[Gap, str]]:
    """Judge a family whose seeds are all in. Give each gap at the risk that it bears, with its verdict."""
    found = look(rules, [Standing()] * len(gaps), lambda pair, _: gaps[pair])
    return [(one.gap or gap, one.verdict) for one, gap in zip(found, gaps, strict=True)]


def detectable(rules: Rules, seeds: int, pairs: int) -> float:
    """Give the lead that so many seeds find four times in five, in standard deviations of one run's score.

    This is an estimate. It takes the arms' luck to be independent, and leaves out tuning and the earlier looks.
    """
    gap, _ = rules.read(Gap(0.0, seeds, 1, 2.0, 0.0, 0.0), pairs, [])
    return gap.interval()[1] + _t(seeds - 1, POWER) * math.sqrt(2 / seeds)


def largest_difference(metric: str) -> float:
    kind, _, k = metric.partition("@")
    return float(k) if kind == "UCC" else 100.0 if k else math.inf


def _margin(variance: float, count: int, risk: float, freedom: float | None = None) -> float:
    return _t(freedom or count - 1, 1 - risk / 2) * math.sqrt(variance / count) if count > 1 else 0.0


@cache
def _t(freedom: float, below: float) -> float:
    from scipy.special import stdtrit  # SciPy is slow to import, and most commands judge nothing.

    return float(stdtrit(freedom, below))
