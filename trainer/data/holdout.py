"""Take validation problems out of the training data, as `train.holdout` asks."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from evaluation.files.json_text import as_json
from rewards.errors import UserError
from trainer.data.curriculum import Stage
from trainer.data.tasks import Task
from trainer.types import Problem

log = logging.getLogger(__name__)


def hold_out(
    stages: list[Stage], count: int, test: Sequence[Task], by_columns: bool = False
) -> tuple[list[Stage], list[Problem]]:
    """Return the stages without the validation problems, and the validation problems. A test problem is in neither.

    A problem is chosen by a hash of its text, so its copies go with it, and neither the seed nor the order matters.
    `by_columns` is for an environment, which makes its problem from the whole row.
    """
    key_of = partial(_key, by_columns=by_columns)
    tested = set(map(key_of, test))
    distinct = {key_of(task): task for stage in reversed(stages) for task in reversed(stage.tasks)}
    if leaked := len(distinct.keys() & tested):
        log.warning("%d problems of the data are also in an eval set, and are left out under train.holdout", leaked)
    chosen = sorted(distinct.keys() - tested)[:count]
    unseen = tested.union(chosen)
    stages = [replace(stage, tasks=[task for task in stage.tasks if key_of(task) not in unseen]) for stage in stages]
    if not all(stage.tasks for stage in stages):
        remedy = ", or add a column that tells equal rows apart" if by_columns else ""
        raise UserError(
            f"holding out {count} of the {len(distinct) - leaked} problems that are in no eval set leaves "
            f"{'a stage ' * (len(stages) > 1)}nothing to train on; lower contest.holdout or train.holdout{remedy}"
        )
    # Stages that read different sets may give two problems one id.
    problems = [distinct[key].problem for key in chosen]
    if len({problem.id for problem in problems}) < len(problems):
        problems = [replace(problem, id=str(number)) for number, problem in enumerate(problems, 1)]
    return stages, problems


def _key(task: Task, by_columns: bool) -> bytes:
    """Hash what a problem asks, whatever its spacing and letter case."""
    problem = task.problem
    asked = [message["content"] for message in problem.messages or () if message["role"] == "user"] or [problem.text]
    asked += [json.dumps(as_json(problem.columns), sort_keys=True)] if by_columns else []
    return hashlib.sha256("".join("".join(asked).casefold().split()).encode(errors="replace")).digest()
