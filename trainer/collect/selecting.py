"""Ask the prompt selector for a step's problems, check its answer, and tell it how they went."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rewards.errors import UserError
from rewards.user_code.blame import blame
from trainer.collect.advantages import graded
from trainer.collect.replay import restore_group
from trainer.data.curriculum import Stage, take
from trainer.data.tasks import Task
from trainer.selection import InOrder, Pool
from trainer.system.seeds import derive_seed
from trainer.system.user_code import UserCode
from trainer.types import Group, Problem


@dataclass
class Selection:
    selector: Any
    seed: int
    user_code: UserCode

    def choose(self, stage: Stage, step: int, position: int, count: int) -> list[Task | Group]:
        """Return `count` tasks to sample or stored groups to replay. The stage has drawn `position` so far."""
        if type(self.selector) is InOrder:  # This spares the default run a walk over all its problems at each step.
            return [*take(stage.tasks, position, count, self.seed, stage.number)]
        tasks = {id(task.problem): task for task in stage.tasks}
        problems, generator = [task.problem for task in stage.tasks], random.Random()
        generator.seed(derive_seed("select", self.seed, step, position))
        stream = self.seed, stage.number
        pool = Pool(problems, stage.number, step, generator, lambda size: take(problems, position, size, *stream))

        def select() -> list[Task | Group]:
            chosen = list(self.selector.select(pool, count))
            if len(chosen) != count or not all(isinstance(one, dict) or id(one) in tasks for one in chosen):
                raise UserError(f"it must return {count} items, each one of pool.problems or a group's stored()")
            return [tasks[id(one)] if isinstance(one, Problem) else restore_group(one) for one in chosen]

        return self._call("select", select)

    def observe(self, groups: Sequence[Group]) -> None:
        if hasattr(self.selector, "observe"):
            self._call("observe", lambda: self.selector.observe([graded(group) for group in groups if group.scored]))

    def _call(self, name: str, action: Any) -> Any:
        def blamed() -> Any:
            with blame(f"selector {type(self.selector).__name__}: {name}() failed"):
                return action()

        return self.user_code.together(blamed)
