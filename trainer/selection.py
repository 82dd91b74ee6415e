"""Prompt selectors, which choose each step's problems. `selector.name` names one, and a user's own is one file."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rewards.errors import UserError
from trainer.types import GradedGroup, Problem

__all__ = ["InOrder", "Middling", "Pool", "Selector"]


@dataclass(frozen=True)
class Pool:
    """What a selector chooses from."""

    problems: Sequence[Problem]  # These are the problems of the current stage.
    stage: int
    step: int
    random: random.Random  # This generator follows from the seed and the step, so it needs no saving.
    in_order: Callable[[int], list[Problem]]  # Each call gives the next problems of the shuffled epochs.


class Selector(Protocol):
    """Every rank makes the same calls. All but `select` are optional, as are `state_dict` and `load_state_dict`."""

    def select(self, pool: Pool, count: int) -> Sequence[Problem | dict[str, Any]]:
        """Return `count` items. Each is a problem of the pool, or a group's `stored()` data, which is replayed."""

    def observe(self, groups: list[GradedGroup]) -> None:
        """Learn how the problems went that were just sampled."""

    def check(self, problems: Sequence[Problem]) -> None:
        """Raise an error if the selector cannot work with these training problems. No weights have loaded yet."""


@dataclass(frozen=True)
class InOrder:
    """Go through the problems in epochs, each shuffled anew."""

    def select(self, pool: Pool, count: int) -> list[Problem]:
        return pool.in_order(count)


@dataclass
class Middling:
    """Favour the problems whose pass rate is near a half, and retire those that are solved.

    A problem's pass rate p has a Beta posterior, from a uniform prior and its recent verdicts. The problem is drawn
    with a weight of E[p (1 - p)] to the power of `sharpness`, which is highest where rewards vary the most.
    """

    sharpness: float = 4.0
    memory: float = 0.5  # Each new group multiplies a problem's earlier counts by this.
    retire_after: int = 2  # A problem retires after this many groups in a row in which every answer was correct.

    def __post_init__(self) -> None:
        numbers = all(type(value) in (int, float) for value in (self.sharpness, self.memory, self.retire_after))
        if not (numbers and self.sharpness >= 0 and 0 <= self.memory <= 1 and self.retire_after >= 1):
            raise UserError(
                "in selector.args, sharpness must be 0 or more, memory from 0 to 1, and retire_after 1 or more"
            )
        self.stage = 0
        self.seen: dict[str, tuple[float, float, int]] = {}  # Right answers, wrong answers, and solved groups in a row.

    def check(self, problems: Sequence[Problem]) -> None:
        if not all(problem.verifier for problem in problems):
            raise UserError("selector.name=middling needs a pass rate, but the data has no verifier; set data.verifier")

    def select(self, pool: Pool, count: int) -> list[Problem]:
        if pool.stage != self.stage:  # Another stage may use the same ids for other problems.
            self.stage, self.seen = pool.stage, {}

        def rank(problem: Problem) -> tuple[bool, float]:
            """Sorting by an exponential draw divided by the weight samples without replacement."""
            right, wrong, solved = self.seen.get(problem.id, (0.0, 0.0, 0))
            spread = (right + 1) * (wrong + 1) / ((right + wrong + 2) * (right + wrong + 3))
            draw = math.log(pool.random.expovariate(1) + 1e-300) - self.sharpness * math.log(spread)
            return solved >= self.retire_after, draw  # Retired problems return only when too few others are left.

        ranked = sorted(pool.problems, key=rank)
        return [ranked[index % len(ranked)] for index in range(count)]

    def observe(self, groups: list[GradedGroup]) -> None:
        for group in groups:
            assert group.correct is not None
            right, wrong, solved = self.seen.get(group.problem.id, (0.0, 0.0, 0))
            hits = group.correct.sum().item()
            misses = len(group.correct) - hits
            solved = 0 if misses else solved + 1
            self.seen[group.problem.id] = self.memory * right + hits, self.memory * wrong + misses, solved

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self.stage, "seen": self.seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stage, self.seen = state["stage"], state["seen"]
