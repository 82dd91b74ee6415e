"""RL: problems → sample → grade → advantages → update → log → checkpoint → evaluate."""

import time
from functools import partial
from typing import Any

from evaluation.pages.text import print_table
from trainer.collect.build import build_group_sampler, build_rewarder, build_selection
from trainer.collect.groups import GroupSampler
from trainer.collect.rollout import Collector, Rollout
from trainer.collect.teacher_kl import with_teacher_kl
from trainer.collect.training_data import TrainingData, load_training_data
from trainer.config import Config
from trainer.data.curriculum import Stage
from trainer.learn.batching import batch_sha256, split_minibatches
from trainer.learn.build import load_learner
from trainer.learn.kl import adapt_beta
from trainer.learn.update import Learner, summarise_updates
from trainer.methods.guarded import guarded, load_method
from trainer.objects import NO_OBJECTS, Objects
from trainer.optim import learning_rate
from trainer.runs.beginning import plan_runtime
from trainer.runs.build import open_run
from trainer.runs.console import Monitor
from trainer.runs.curve import FEWEST, Curve, plan_curve
from trainer.runs.run import Run
from trainer.runs.saving import collector_parts


def run(config: Config, objects: Objects = NO_OBJECTS) -> None:
    # All that can be wrong with the input is found here, before any weights load.
    method = load_method(config, objects.method)
    runtime = plan_runtime(config, objects)
    method, rewarder = guarded(method, runtime.user_code), build_rewarder(runtime)
    data = load_training_data(runtime)
    selection = build_selection(runtime, data.problems["data"])
    last_stage = data.stages[(config.curriculum.stop_after or len(data.stages)) - 1]
    last_step = min(last_stage.last_step, config.train.stop_after or last_stage.last_step)

    with open_run(runtime, data.facts, data.problems, data.evaluator, last_step) as run:
        if run.finished:
            return
        learner, sampler = load_learner(runtime, method, config.rollout.temperature)
        groups = build_group_sampler(runtime, sampler, data.prompter, run.stopper.interrupted)
        collector = Collector(config, method, rewarder, groups, selection, config.rollout.max_lag)
        monitor = Monitor(collector, run.folder, run.trackers)
        measures = evaluations(run, data, groups, learner)
        state = collector_parts(selection.selector, collector.carry, run.ranks)
        run.begin(learner, **measures, parts=state, reward_names=rewarder.mix.names)

        for step in run.steps_left():
            stage = data.stage_at(step)
            rollout = Rollout(stage, step, position=0 if step == stage.first_step else run.progress.position)
            for tasks in collector.rounds(rollout):  # There is one round, unless dynamic sampling asks for more.
                sampled = collector.sample(tasks, rollout)
                collector.grade(sampled, rollout)
            collector.set_advantages(rollout)
            update_metrics = update(learner, rollout, data.stages, config)

            row = run.log({"stage": stage.number, **rollout.metrics, **update_metrics}, rollout)
            monitor.observe(row, rollout)
            run.end_step(row, rollout.position)

        run.finish()
        results = run.write_results()
        if data.evaluator and run.ranks.main:
            print_table(results)


def update(learner: Learner, rollout: Rollout, stages: list[Stage], config: Config) -> dict[str, Any]:
    """Make all of a step's updates, one for each minibatch in each epoch, and return their metrics."""
    started = time.perf_counter()
    minibatches = split_minibatches(rollout.groups, config.train.minibatches) * config.train.epochs
    rates = [
        learning_rate(config.optim, rollout.step, index, len(minibatches), stages[-1].last_step, stages[0].last_step)
        for index in range(len(minibatches))
    ]
    learner.max_new_tokens = rollout.stage.max_new_tokens
    row: dict[str, Any] = summarise_updates(list(learner.learn(minibatches, rates)))
    if learner.beta:
        row["kl_beta"] = learner.beta
        if "kl" in row:
            learner.beta = adapt_beta(learner.beta, row["kl"], config.kl)
    row["lr"] = rates[-1]
    row["batch_sha256"] = batch_sha256(completion for group in rollout.groups for completion in group.completions)
    row["time/update"] = time.perf_counter() - started
    return row


def evaluations(run: Run, data: TrainingData, groups: GroupSampler, learner: Learner) -> dict[str, Any]:
    """Return the whole evaluation, the starting model's without its chat template, and the curve."""
    config, evaluator = run.config, data.evaluator
    if evaluator is None:
        return {}
    # A training completion that must be shorter than an evaluation's counts for that much less work.
    work = sum(
        (stage.last_step - stage.first_step + 1)
        * stage.prompts
        * stage.group_size
        * min(1.0, stage.max_new_tokens / config.eval.max_new_tokens)
        for stage in data.stages
    )
    plan = plan_curve(run.steps, work, FEWEST) if config.eval.every is None else None
    return {
        "evaluate": with_teacher_kl(evaluator, groups, learner.teacher),
        "without_template": evaluator.without_template(groups),
        "curve": plan and Curve(run.path, *plan, lambda size: partial(evaluator.part(size), groups=groups), run.ranks),
    }
