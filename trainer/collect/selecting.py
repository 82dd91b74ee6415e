"""Ask the prompt selector for a step's problems, check its answer, and tell it how they went."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rewards.user_code.blame import blame
from trainer.collect.advantages import graded
from trainer.collect.replay import restore_group
from trainer.data.curriculum import Stage, take
from trainer.data.tasks import Task
from trainer.errors import StepFailed
from trainer.selection import InOrder, Pool
from trainer.system.seeds import derive_seed
from trainer.system.user_code import UserCode
from trainer.types import Group, Problem


@dataclass
class Selection:
    selector: Any
    seed: int
    user_code: UserCode

    def choose(self, stage: Stage, step: int, position: int, count: int, drawn: int) -> tuple[list[Task | Group], int]:
        """Return `count` tasks to sample or stored groups to replay, and the new position in the stage's order.

        The step has `drawn` groups from its earlier rounds.
        """
        if type(self.selector) is InOrder:  # This spares the default run a walk over all its problems at each step.
            return [*take(stage.tasks, position, count, self.seed, stage.number)], position + count
        tasks = {(task.problem.id, task.problem.text): task for task in stage.tasks}
        problems = [task.problem for task in stage.tasks]

        def in_order(size: int) -> list[Problem]:
            nonlocal position
            position += size
            return take(problems, position - size, size, self.seed, stage.number)

        def select() -> list[Task | Group]:
            generator = random.Random(derive_seed("select", self.seed, step, drawn))
            chosen = list(self.selector.select(Pool(problems, stage.number, step, generator, in_order), count))
            known = (
                isinstance(one, dict) or isinstance(one, Problem) and (one.id, one.text) in tasks for one in chosen
            )
            if len(chosen) != count or not all(known):
                raise ValueError(f"it must return {count} items, each one of pool.problems or a group's stored()")
            return [tasks[one.id, one.text] if isinstance(one, Problem) else restore_group(one) for one in chosen]

        chosen = self._call("select", select)
        if len(set(self.user_code.ranks.gather((position, *(one.problem.id for one in chosen))))) > 1:
            raise StepFailed(
                f"selector {type(self.selector).__name__}: select() chose differently on different ranks; draw from "
                "pool.random, and do not rely on the order of a set"
            )
        return chosen, position

    def observe(self, groups: Sequence[Group]) -> None:
        if hasattr(self.selector, "observe"):
            self._call("observe", lambda: self.selector.observe([graded(group) for group in groups if group.scored]))

    def _call(self, name: str, action: Any) -> Any:
        def blamed() -> Any:
            with blame(f"selector {type(self.selector).__name__}: {name}() failed"):
                return action()

        with self.user_code.same_draws():
            return self.user_code.together(blamed)
