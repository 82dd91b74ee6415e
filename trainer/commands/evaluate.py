"""Sample and score a model, a run's model/ or a checkpoint, without training it."""

from __future__ import annotations

import shlex
from pathlib import Path

from evaluation.metrics.results import print_table
from rewards.errors import UserError
from trainer.checks import check_config, is_hub_id
from trainer.config import Config
from trainer.data.curriculum import plan_phases
from trainer.data.prompts import Prompter
from trainer.data.shared import refuse_shown
from trainer.data.tasks import tasks_sha256
from trainer.keys import override
from trainer.model.origin import fetch_origin, warn_of_another_format
from trainer.runs.defaults import settle, unchosen_episodes
from trainer.runs.objects import NO_OBJECTS, Objects
from trainer.setup import Setup
from trainer.system.run_config import find_run


def run(config: Config, objects: Objects = NO_OBJECTS) -> None:
    model_folder = fetch_origin(config.model)
    if is_hub_id(config.model.name) and find_run(model_folder):  # the record of a local model has been read already
        settle(config, Path(str(config.output_dir)), model_folder=model_folder)
        check_config(config)
    if trained_with := unchosen_episodes(config, model_folder):
        add = shlex.join(map(override, trained_with, trained_with.values()))
        without = shlex.join(override(key, [] if key == "rollout.tools" else None) for key in trained_with)
        raise UserError(
            f"{config.model.name} was trained with your own code, which an evaluation runs only if you name it. "
            f"Add {add}, or in Python pass tools= or env=; to evaluate it without, add {without}"
        )
    setup = Setup(config, objects)
    if setup.ranks.main:
        warn_of_another_format(config, model_folder)
    if config.prompt.style == "few_shot":  # its worked examples are those that training would take from the data
        _, prompter = plan_phases(config, setup.info, objects.data)
    else:
        prompter = Prompter(config.prompt, setup.info.tokenizer, tools=setup.info.tools)
    evaluator = setup.evaluator(prompter)
    if prompter.shots:
        refuse_shown(prompter.shots, [task.problem for task in evaluator.all_tasks], config.train.keep_shared)

    with setup.open_run(0, eval_sha256=tasks_sha256(evaluator.all_tasks)) as run, setup.grader() as grader:
        if not run.finished:
            teacher = setup.load_teacher()
            sampler = setup.sampler_for(setup.load_frozen())
            groups = setup.group_sampler(sampler, grader, prompter)
            run.begin(learner=None, evaluator=setup.evaluation(evaluator, groups, teacher, run.stopper.interrupted))
            run.evaluate()
            run.write_results()
        if setup.ranks.main:
            print_table(run.folder.results())
