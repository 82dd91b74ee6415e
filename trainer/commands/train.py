"""RL: problems → sample → grade → advantages → update → log → checkpoint → evaluate."""

from __future__ import annotations

import logging
import time
from functools import partial
from typing import Any

from evaluation.metrics.results import print_table
from trainer.collect.rollout import Rollout
from trainer.config import Config
from trainer.data.curriculum import Phase, without_shared
from trainer.data.shared import refuse_shown, shared_facts
from trainer.data.tasks import Task, tasks_sha256
from trainer.learn.batching import batch_sha256, split_minibatches
from trainer.learn.kl import adapt_beta
from trainer.learn.update import Learner, summarise_updates
from trainer.methods.build import build_method, ignores_rewards
from trainer.optim import learning_rate
from trainer.runs.console import ConstantRewards, EarlyWarnings, sample_rows, show_samples
from trainer.runs.curve import FEWEST, Curve, plan_curve
from trainer.runs.objects import NO_OBJECTS, Objects
from trainer.runs.space import check_space
from trainer.runs.user_code import GuardedMethod, guarded, load_method, load_rewards
from trainer.setup import Setup

log = logging.getLogger(__name__)

SAMPLES_EVERY = 10  # steps


def run(config: Config, objects: Objects = NO_OBJECTS) -> None:
    # All that can be wrong with the input is found here, before any weights load.
    method = load_method(config, partial(build_method, given=objects.method))
    mix = load_rewards(config, objects.rewards)
    setup = Setup(config, objects)
    phases, prompter = setup.phases()
    evaluator = setup.evaluator(prompter) if config.eval.name or config.eval.path else None
    facts: dict[str, Any] = {}
    tested = evaluator.all_tasks if evaluator else []
    refuse_shown(prompter.shots, [task.problem for task in tested], config.train.keep_shared)
    phases, shared = without_shared(phases, tested, config)
    if evaluator and config.train.holdout:
        facts["before_holdout"] = hash_data(phases, evaluator.all_tasks)
        phases, evaluator = setup.hold_out(phases, prompter, evaluator)
    facts |= describe_data(phases, evaluator.all_tasks if evaluator else [])
    if evaluator:
        facts |= shared_facts(shared, config.train.keep_shared and not config.train.holdout)
    last_step = phases[(config.curriculum.stop_after or len(phases)) - 1].last_step
    last_step = min(last_step, config.train.stop_after or last_step)

    with setup.open_run(phases[-1].last_step, **facts) as run, setup.grader() as grader:
        if run.finished:
            return
        setup.ranks.on_main(partial(check_space, config, setup.info, setup.hardware.optimizer, last_step))
        method = guarded(method, run.user_code)
        learner, sampler = setup.load_learner(method, config.rollout.temperature)
        groups = setup.group_sampler(sampler, grader, prompter)
        collector = setup.collector(method, mix, groups, run.stopper.interrupted, run.user_code)
        evaluate = setup.evaluation(evaluator, groups, learner.teacher, run.stopper.interrupted) if evaluator else None
        if evaluator:
            how: dict[str, Any] = {"groups": groups, "interrupted": run.stopper.interrupted}
            run.without_template = partial(bare, **how) if (bare := evaluator.without_template(setup.info)) else None
            if config.eval.every is None and (plan := plan_curve(run.steps, training_work(phases, config), FEWEST)):
                run.curve = Curve(run.path, *plan, lambda samples: partial(evaluator.part(samples), **how), setup.ranks)
        early_warnings, constant_rewards = EarlyWarnings(), ConstantRewards()
        if isinstance(method, GuardedMethod):
            method.hold_back(learner.stepper.optimizers)
        several_updates = config.train.minibatches != 1 or config.train.epochs > 1

        run.begin(learner, evaluate, copy_each_step=isinstance(method, GuardedMethod) and several_updates)
        run.evaluate_as_due()  # the baseline, or an evaluation that a stop cut short

        for step in run.steps_left(last_step):
            run.stop_if_interrupted()
            if run.out_of_time():
                break

            with run.step(step):
                started = time.perf_counter()
                phase = next(phase for phase in phases if step <= phase.last_step)
                position = 0 if step == phase.first_step else run.progress.position
                rollout = collector.collect(phase, step, position)  # sample, grade, and set the advantages
                update_metrics = learn(learner, rollout, phases, phase, step, config)
                run.user_code.agree()  # raises a fault of the method's that no optimiser step followed
                run.progress.position = position + rollout.drawn

                row = {"step": step, "stage": phase.number, **rollout.metrics, **update_metrics}
                row["time/step"] = time.perf_counter() - started
                run.log(row)
                if run.tracker:
                    run.folder.log_extra(step, rollout.extra)
                    early_warnings.check(row)
                    if not ignores_rewards(config):
                        constant_rewards.check(rollout.constant, partial(collector.withheld, rollout.groups))
                    if step == 1 or step % SAMPLES_EVERY == 0:
                        samples = sample_rows(rollout.groups)
                        show_samples(samples)
                        run.tracker.samples(step, samples)
            run.call_on_step(row)

            if step < last_step:
                run.after_step()

        run.save_final(config.train.stop_after)
        run.extend_curve()
        run.evaluate()
        results = run.write_results()
        if evaluator and setup.ranks.main:
            print_table(results)


def hash_data(phases: list[Phase], held_out: list[Task]) -> dict[str, str]:
    tasks = (task for phase in phases for task in phase.tasks)
    return {"data_sha256": tasks_sha256(tasks), "eval_sha256": tasks_sha256(held_out)}


def describe_data(phases: list[Phase], held_out: list[Task]) -> dict[str, Any]:
    """For the run's record, where the hashes guard a resume."""
    tasks = [task for phase in phases for task in phase.tasks]
    return {
        **hash_data(phases, held_out),
        "problems": len(tasks),
        "eval_problems_trained_on": 0,
        "prompts_too_long": sum(phase.too_long for phase in phases),
    }


def training_work(phases: list[Phase], config: Config) -> float:
    """The run's completions, where one that must be shorter than an evaluation's counts for that much less."""
    return sum(
        (phase.last_step - phase.first_step + 1)
        * phase.prompts
        * phase.group_size
        * min(1.0, phase.max_new_tokens / config.eval.max_new_tokens)
        for phase in phases
    )


def learn(
    learner: Learner, rollout: Rollout, phases: list[Phase], phase: Phase, step: int, config: Config
) -> dict[str, Any]:
    """All of a step's updates: epochs × minibatches."""
    started = time.perf_counter()
    minibatches = split_minibatches(rollout.groups, config.train.minibatches) * config.train.epochs
    rates = [
        learning_rate(config.optim, step, update, len(minibatches), phases[-1].last_step, phases[0].last_step)
        for update in range(len(minibatches))
    ]
    learner.max_new_tokens = phase.max_new_tokens
    row: dict[str, Any] = summarise_updates(list(learner.learn(minibatches, rates)))
    if learner.beta:
        row["kl_beta"] = learner.beta
        if config.kl.target is not None and "kl" in row:
            learner.beta = adapt_beta(learner.beta, row["kl"], config.kl)
    row["lr"] = rates[-1]
    row["batch_sha256"] = batch_sha256(completion for group in rollout.groups for completion in group.completions)
    row["time/update"] = time.perf_counter() - started
    return row
