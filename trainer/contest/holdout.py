"""`train.holdout`: validation problems, taken out of the training data."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from evaluation.files.json_text import as_json
from rewards.errors import UserError
from trainer.data.curriculum import Phase
from trainer.data.tasks import Task
from trainer.types import Problem

log = logging.getLogger(__name__)


def hold_out(
    phases: list[Phase], count: int, test: Sequence[Task], by_columns: bool = False
) -> tuple[list[Phase], list[Problem]]:
    """The phases without the validation problems, and those. A test problem is in neither.

    A hash of its text chooses a problem, so that its copies go with it and no seed or order of rows matters.
    `by_columns` is for an environment, which makes its problem from the whole row.
    """
    key_of = partial(_key, by_columns=by_columns)
    tested = set(map(key_of, test))
    distinct = {key_of(task): task for phase in reversed(phases) for task in reversed(phase.tasks)}
    if leaked := len(distinct.keys() & tested):
        log.warning("%d problems of the data are also in an eval set, and are left out under train.holdout", leaked)
    chosen = sorted(distinct.keys() - tested)[:count]
    unseen = tested.union(chosen)
    phases = [replace(phase, tasks=[task for task in phase.tasks if key_of(task) not in unseen]) for phase in phases]
    if not all(phase.tasks for phase in phases):
        raise UserError(
            f"holding out {count} of the {len(distinct) - leaked} problems that are in no eval set leaves "
            f"{'a stage ' * (len(phases) > 1)}nothing to train on; lower contest.holdout or train.holdout"
            + ", or add a column that tells equal rows apart"
            * by_columns
        )
    # Stages that read different sets may give two problems one id.
    problems = [distinct[key].problem for key in chosen]
    if len({problem.id for problem in problems}) < len(problems):
        problems = [replace(problem, id=str(number)) for number, problem in enumerate(problems, 1)]
    return phases, problems


def _key(task: Task, by_columns: bool) -> bytes:
    """Whatever the spacing and the letter case."""
    problem = task.problem
    asked = [message["content"] for message in problem.messages or () if message["role"] == "user"] or [problem.text]
    asked += [json.dumps(as_json(problem.columns), sort_keys=True)] if by_columns else []
    return hashlib.sha256("".join("".join(asked).casefold().split()).encode(errors="replace")).digest()
