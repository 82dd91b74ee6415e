"""Plan which problems each step sees. A run without a curriculum has one stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from rewards.errors import UserError
from trainer.config import Config, StageConfig
from trainer.data import load_problems
from trainer.data.prompts import Prompter, split_shots
from trainer.data.shared import leave_out
from trainer.data.sources import Records
from trainer.data.tasks import Task, encode_tasks
from trainer.data.verifying import check_reward_columns, check_rewards
from trainer.model import ModelInfo
from trainer.system.seeds import derive_seed

T = TypeVar("T")
# A stage that names another set does not inherit these.
SET_KEYS = ("path", "subset", "problem_column", "answer_column", "verifier", "task")


@dataclass(frozen=True)
class Stage:
    """This is a stage of the curriculum, with its data loaded and every key given a value."""

    number: int  # The first stage is number 1.
    first_step: int
    last_step: int
    tasks: list[Task]
    too_long: int  # This many problems were skipped for the length of their prompt.
    prompts: int
    group_size: int
    max_new_tokens: int
    run_steps: int = 0  # All the stages together have this many steps.


def plan_stages(config: Config, info: ModelInfo, records: Records | None = None) -> tuple[list[Stage], Prompter]:
    """Load every stage's data now, so that a fault in the last stage shows before the first is paid for."""
    stages: list[Stage] = []
    prompter: Prompter | None = None
    for number, settings in enumerate(config.curriculum.stages or [StageConfig()], start=1):
        cleared: dict[str, Any] = dict.fromkeys(SET_KEYS) if "name" in settings.data else {}
        if {"name", "task"} & settings.data.keys():
            cleared["args"] = {}
        source = replace(config.data, **(cleared | settings.data))
        key = f"curriculum.stages.{number - 1}.data" if settings.data or settings.filter else "data"
        source = replace(source, filter={**source.filter, **settings.filter})
        problems = load_problems(source, key, records, config.reward)
        check_rewards(problems[0], config.reward, key)
        if config.command != "evaluate":  # An evaluation takes only worked examples from the data.
            check_reward_columns(problems, config, key)
        if prompter is None:  # One set of worked examples serves the whole run and its evaluations.
            shots, problems = split_shots(config.prompt, problems)
            prompter = Prompter(config.prompt, info.tokenizer, shots, info.tools)
        else:
            problems = [problem for problem in problems if all(problem.text != shot.text for shot in shots)]
        if not problems:
            raise UserError(f"{key} has no problems left after the worked examples; lower prompt.shots")
        prompts = settings.prompts or config.rollout.prompts
        new_tokens = settings.max_new_tokens or config.rollout.max_new_tokens
        max_tokens = settings.max_prompt_tokens or config.prompt.max_tokens
        tasks = encode_tasks(problems, prompter, info, max_tokens, new_tokens, "rollout")
        steps = settings.steps or config.train.steps or math.ceil(len(tasks) / prompts)
        done = stages[-1].last_step if stages else 0
        group_size = settings.group_size or config.rollout.group_size
        skipped = len(problems) - len(tasks)
        stages.append(Stage(number, done + 1, done + steps, tasks, skipped, prompts, group_size, new_tokens))
    assert prompter is not None
    return [replace(stage, run_steps=stages[-1].last_step) for stage in stages], prompter


def without_shared(stages: list[Stage], held_out: Sequence[Task], config: Config) -> tuple[list[Stage], int]:
    """Leave the evaluation's problems out of every stage, and count those that any stage had."""
    problems, shared, kept = [task.problem for task in held_out], set[int](), []
    for stage in stages:
        train = [task.problem for task in stage.tasks]
        unwanted, found = leave_out(train, problems, config.train.keep_shared, bool(config.rollout.env))
        shared |= found
        kept.append(replace(stage, tasks=[task for index, task in enumerate(stage.tasks) if index not in unwanted]))
    if not (config.curriculum.stages or config.train.steps):  # The run takes each remaining problem once.
        steps = math.ceil(len(kept[0].tasks) / kept[0].prompts)
        kept = [replace(kept[0], last_step=steps, run_steps=steps)]
    return kept, len(shared)


def take(items: Sequence[T], position: int, count: int, *stream: int) -> list[T]:
    """Take `count` items from an endless run of shuffled epochs. The position is the only state."""
    taken = []
    for index in range(position, position + count):
        epoch, offset = divmod(index, len(items))
        order = _shuffle(len(items), derive_seed("order", *stream, epoch))
        taken.append(items[order[offset]])
    return taken


@lru_cache(maxsize=2)
def _shuffle(size: int, seed: int) -> np.ndarray:
    # numpy promises that a bit generator's raw stream never changes, which it does not for `permutation`.
    return np.random.PCG64(seed).random_raw(size).argsort(kind="stable")
