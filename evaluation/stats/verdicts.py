"""Judge whether a paired difference would hold for other problems and seeds, when it is one of many comparisons."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, stdtrit

RISK = 0.05  # This is the chance of any false verdict in a family of comparisons.
POWER = 0.8
MOST_SEEDS = 200


@dataclass(frozen=True)
class Gap:
    """A mean difference, whose variance is `between_seeds / seeds + between_problems / problems`."""

    value: float
    seeds: int
    problems: int
    between_seeds: float  # This variance includes the sampling noise.
    between_problems: float
    within: float  # This is the variance of one problem under one seed, beyond what the problem and the seed explain.

    @classmethod
    def of(cls, differences: np.ndarray) -> "Gap":
        """Analyse differences [seeds, problems] by a two-way analysis of variance, with both factors random."""
        seeds, problems = differences.shape
        mean, by_seed, by_problem = differences.mean(), differences.mean(1), differences.mean(0)
        if problems == 1:  # A metric of training, such as the entropy, has one value for each seed.
            return cls(float(mean), seeds, 1, float(by_seed.var(ddof=1)), 0.0, 0.0)
        residuals = differences - by_seed[:, None] - by_problem + mean
        within = float(np.square(residuals).sum()) / ((seeds - 1) * (problems - 1))
        # A few seeds may agree by luck more closely than sampling noise allows.
        between_seeds = max(float(by_seed.var(ddof=1)), within / problems)
        between_problems = max(float(by_problem.var(ddof=1)) - within / seeds, 0.0)
        return cls(float(mean), seeds, problems, between_seeds, between_problems, within)

    def interval(self, comparisons: int = 1) -> tuple[float, float]:
        """Give the interval over both problems and seeds. So many `comparisons` all hold together, 95 times in 100."""
        return self._around(self._margin(comparisons))

    def seed_interval(self) -> tuple[float, float]:
        """Give the 95% interval over seeds, with the problems held fixed."""
        return self._around(_margin(self.between_seeds, self.seeds, RISK))

    def problem_interval(self) -> tuple[float, float] | None:
        """Give the 95% interval over problems, with the seeds held fixed."""
        variance = self.between_problems + self.within / self.seeds
        return self._around(_margin(variance, self.problems, RISK)) if self.problems > 1 else None

    def sign(self, comparisons: int = 1) -> int:
        """Return 1 or -1 if the interval leaves out zero, and 0 if it does not."""
        low, high = self.interval(comparisons)
        return 1 if round(low, 9) > 0 else -1 if round(high, 9) < 0 else 0

    def seeds_to_settle(self, comparisons: int = 1) -> int | None:
        """Count the seeds that would give a verdict four times in five, if the gap and its spread are as they seem.

        Return None if even `MOST_SEEDS` would not be enough.
        """
        for seeds in range(self.seeds + 1, MOST_SEEDS + 1):
            error = math.sqrt(self.between_seeds / seeds + self.between_problems / self.problems)
            if replace(self, seeds=seeds)._margin(comparisons) + ndtri(POWER) * error < abs(self.value):
                return seeds
        return None

    def _margin(self, comparisons: int) -> float:
        """Seeds and problems each keep their own t. Pooled degrees of freedom would be too many if few seeds agree."""
        risk = RISK / comparisons
        over_problems = _margin(self.between_problems, self.problems, risk) if self.problems > 1 else 0.0
        return math.hypot(_margin(self.between_seeds, self.seeds, risk), over_problems)

    def _around(self, margin: float) -> tuple[float, float]:
        return self.value - margin, self.value + margin


def standing(gap: Gap, rematch: Gap | None, comparisons: int) -> int:
    """Return the gap's sign if it also holds in the rematch, where both arms train at the leader's setting, and else 0.

    Equal methods that tune to different settings by luck differ under every seed, but not in that rematch. A win needs
    both gaps, so the second adds no risk.
    """
    sign = gap.sign(comparisons)
    return sign if rematch is None or rematch.sign(comparisons) == sign else 0


def _margin(variance: float, count: int, risk: float) -> float:
    return float(stdtrit(count - 1, 1 - risk / 2)) * math.sqrt(variance / count)
