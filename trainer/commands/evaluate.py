"""Sample and score a model, a run's model/, a checkpoint or a served model, without training it."""

import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from evaluation.pages.text import print_table
from rewards.errors import UserError
from trainer.collect.build import build_evaluator, build_group_sampler
from trainer.collect.evaluator import Evaluator
from trainer.collect.served import refuse_begun_replies
from trainer.collect.teacher_kl import with_teacher_kl
from trainer.config import KEYS, Config, check_config, is_hub_id, override
from trainer.data.curriculum import plan_stages
from trainer.data.prompts import Prompter
from trainer.data.shared import refuse_shown
from trainer.data.tasks import tasks_sha256
from trainer.learn.build import load_teacher
from trainer.learn.teacher import Teacher
from trainer.model.origin import fetch_origin, warn_of_another_format
from trainer.objects import NO_OBJECTS, Objects
from trainer.runs.beginning import plan_runtime
from trainer.runs.build import open_run
from trainer.runs.defaults import settle, unchosen_episodes
from trainer.runs.served import plan_served
from trainer.runtime import Runtime
from trainer.sampler import Sampler
from trainer.system.run_config import find_run


def run(config: Config, objects: Objects = NO_OBJECTS) -> None:
    if config.endpoint.url:
        return run_served(config, objects)
    model_folder = fetch_origin(config.model)
    if is_hub_id(config.model.name) and find_run(model_folder):  # A local model's record has been read already.
        settle(config, Path(str(config.output_dir)), model_folder=model_folder)
        check_config(config)
    if trained_with := unchosen_episodes(config, model_folder):
        add = shlex.join(map(override, trained_with, trained_with.values()))
        without = shlex.join(override(key, KEYS[key].default) for key in trained_with)
        raise UserError(
            f"{config.model.name} was trained with your own code, which an evaluation runs only if you name it. "
            f"Add {add}, or in Python pass tools= or env=; to evaluate it without, add {without}"
        )
    runtime = plan_runtime(config, objects)
    if runtime.ranks.main:
        warn_of_another_format(config, model_folder)
    prompter, evaluator = load_sets(runtime, config)

    def load() -> tuple[Sampler, Teacher | None]:
        runtime.sampler.check()
        teacher = load_teacher(runtime)
        return runtime.sampler.start(runtime.model.load_frozen(), runtime.resources), teacher

    evaluate(runtime, prompter, evaluator, load)


def run_served(config: Config, objects: Objects) -> None:
    """Take the samples from `endpoint.url`."""
    runtime = plan_served(config, objects)
    # Only the server can count a prompt's tokens, and it refuses one that is too long.
    prompter, evaluator = load_sets(runtime, replace(config, prompt=replace(config.prompt, max_tokens=sys.maxsize)))
    if config.prompt.style == "chat":
        refuse_begun_replies(task.problem for task in evaluator.tasks)
    with runtime.resources:
        sampler = runtime.connect()
        evaluate(runtime, prompter, evaluator, lambda: (sampler, None))


def load_sets(runtime: Runtime, config: Config) -> tuple[Prompter, Evaluator]:
    info = runtime.model.info
    if config.prompt.style == "few_shot":  # The worked examples are those that training would take from the data.
        _, prompter = plan_stages(config, info, runtime.objects.data)
    else:
        prompter = Prompter(config.prompt, info.tokenizer, tools=info.tools)
    evaluator = build_evaluator(runtime, prompter)
    refuse_shown(prompter.shots, [task.problem for task in evaluator.tasks], config.train.keep_shared)
    return prompter, evaluator


def evaluate(
    runtime: Runtime, prompter: Prompter, evaluator: Evaluator, load: Callable[[], tuple[Sampler, Teacher | None]]
) -> None:
    facts = {"steps": 0, "eval_sha256": tasks_sha256(evaluator.tasks)}
    with open_run(runtime, facts, evaluator.problems, evaluator) as run:
        if not run.finished:
            runtime.start_scorers()
            sampler, teacher = load()
            groups = build_group_sampler(runtime, sampler, prompter, run.stopper.interrupted)
            run.begin(None, with_teacher_kl(evaluator, groups, teacher))
            run.evaluate()
            run.write_results()
        if run.ranks.main:
            print_table(run.folder.results())
