"""A prompt selector that moves to harder problems once the model solves those of its present level.

tether selector.name=examples/by_difficulty.py:ByDifficulty +selector.args.column=level
"""

from collections.abc import Sequence
from dataclasses import dataclass

from trainer.selection import Pool
from trainer.types import GradedGroup, Problem


@dataclass
class ByDifficulty:
    column: str = "level"  # Its values must sort from easy to hard, as MATH's "Level 1" to "Level 5" do.
    promote_at: float = 0.5  # Move up when this share of the answers is correct,
    window: int = 512  # judged on at least this many answers.

    def __post_init__(self) -> None:
        self.state = {"level": 0, "correct": 0, "answers": 0}

    def check(self, problems: Sequence[Problem]) -> None:
        if not all(problem.verifier and problem.columns.get(self.column) is not None for problem in problems):
            raise ValueError(f"every problem needs a verifier and the column {self.column!r}")

    def select(self, pool: Pool, count: int) -> list[Problem]:
        levels = sorted({problem.columns[self.column] for problem in pool.problems})
        level = levels[min(self.state["level"], len(levels) - 1)]
        problems = [problem for problem in pool.problems if problem.columns[self.column] == level]
        return pool.random.sample(problems, count) if count <= len(problems) else pool.random.choices(problems, k=count)

    def observe(self, groups: list[GradedGroup]) -> None:
        state = self.state
        state["correct"] += sum(int(group.correct.sum()) for group in groups)
        state["answers"] += sum(len(group.correct) for group in groups)
        if state["answers"] >= self.window:
            promoted = state["correct"] >= self.promote_at * state["answers"]
            self.state = {"level": state["level"] + promoted, "correct": 0, "answers": 0}

    def state_dict(self) -> dict[str, int]:
        return self.state

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.state = state
