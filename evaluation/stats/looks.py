"""Share the risk of a false verdict among the looks that a contest takes at a pair, one after each seed."""

from dataclasses import dataclass
from functools import cache

import numpy as np

RESERVE = 0.1  # This share of the risk is kept for the seeds that are added after the planned ones.
CELLS = 100  # The distribution of the t statistic is held in this many cells.


@dataclass(frozen=True)
class Looks:
    """The looks come after `first` seeds, and after every further seed. There need be no last one."""

    first: int
    planned: int

    def spent(self, seeds: int) -> float:
        """Give the share of the risk that the looks up to this one may use. An early look can show little."""
        if seeds < self.first:
            return 0.0
        if seeds <= self.planned:
            return (1 - RESERVE) * (seeds / self.planned) ** 3
        return 1 - RESERVE * self.planned / seeds

    def risk(self, seeds: int, total: float) -> float:
        """Give the level of the two-sided t test at this look, such that all the looks together risk `total`."""
        return _look(self, seeds, total)[0]


@cache
def _look(looks: Looks, seeds: int, total: float) -> tuple[float, np.ndarray, np.ndarray]:
    """Give a look's level, and the cells and chances of the angle in the contests that no look has stopped yet.

    The angle lies between the vector of the seeds' differences and the plane in which their mean is zero, so that
    t = √(seeds − 1) · tan(angle). For normal differences with a mean of zero, each angle depends only on the one
    before it, whatever their variance. Only its size matters, since the test is symmetric.
    """
    from scipy.special import stdtr, stdtrit

    def beyond(angle: np.ndarray, freedom: int) -> np.ndarray:
        return stdtr(freedom, -np.sqrt(freedom) * np.tan(angle))

    freedom, share = seeds - 1, total * (looks.spent(seeds) - looks.spent(seeds - 1))
    if seeds == looks.first:
        edges = np.linspace(0, np.arctan(-stdtrit(freedom, share / 2) / np.sqrt(freedom)), CELLS + 1)
        return share, (edges[1:] + edges[:-1]) / 2, -np.diff(2 * beyond(edges, freedom))

    _, angles, chances = _look(looks, seeds - 1, total)
    # The new seed tilts the vector out of the earlier seeds' space by an angle `tilt`, which is distributed as above.
    # Then sin(new angle) = reach · sin(tilt + lean), where reach and lean follow from the old angle.
    old = np.sqrt(freedom) * np.sin(angles)
    reach, lean = np.sqrt((old**2 + 1) / seeds), np.arctan(old)

    def stopped(limits: np.ndarray) -> np.ndarray:
        """Give the chance of getting to this look, and of an angle beyond each limit there."""
        least = np.arcsin(np.minimum(np.sin(limits)[:, None] / reach, 1))
        above = beyond(least - lean, freedom) - beyond(np.minimum(np.pi - least - lean, np.pi / 2), freedom)
        return (above + beyond(np.minimum(least + lean, np.pi / 2), freedom)) @ chances

    low, high = 0.0, np.pi / 2
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if stopped(np.array([middle]))[0] > share else (low, middle)
    edges = np.linspace(0, high, CELLS + 1)
    return float(2 * beyond(edges[-1], freedom)), (edges[1:] + edges[:-1]) / 2, -np.diff(stopped(edges))
