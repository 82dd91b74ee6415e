"""Supervised tuning on assistant tokens, with the held-out NLL, and Pass@k if asked, before, during and after."""

from __future__ import annotations

import logging
import math
import random
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from evaluation.metrics.results import print_table
from rewards.errors import UserError
from trainer.config import Config
from trainer.data import Example, load_examples, load_problems
from trainer.data.curriculum import take
from trainer.data.prompts import Prompter, split_shots
from trainer.data.shared import leave_out, refuse_shown, shared_facts
from trainer.data.tasks import tasks_sha256
from trainer.learn.batching import batch_sha256
from trainer.learn.update import summarise_updates
from trainer.learn.validation import Split, encode_split, reopen_unscored, score_split
from trainer.methods.supervised import CrossEntropy
from trainer.optim import learning_rate
from trainer.runs.curve import Curve, plan_curve
from trainer.runs.evaluations import Evaluate
from trainer.runs.folder import begun_record
from trainer.runs.objects import NO_OBJECTS, Objects
from trainer.runs.space import check_space
from trainer.setup import Setup

log = logging.getLogger(__name__)

MOST_HELD_OUT = 500


def run(config: Config, objects: Objects = NO_OBJECTS) -> None:
    setup = Setup(config, objects)
    prompter = sft_prompter(setup)
    examples, *others = split_examples(setup, prompter)
    evaluator = setup.evaluator(prompter) if evaluates(setup) else None
    # A test file that is the training file itself was chosen to measure what the model was trained on.
    tested = [
        example.problem for example in others[1] if not config.data.path or config.sft.test_path != config.data.path
    ]
    tested += [task.problem for task in evaluator.all_tasks] if evaluator else []
    refuse_shown(prompter.shots, tested, config.train.keep_shared)
    unwanted, shared = leave_out([example.problem for example in examples], tested, config.train.keep_shared)
    examples = [example for index, example in enumerate(examples) if index not in unwanted]
    train, held_out, test = encode_splits(prompter, config.sft.max_length, examples, *others)
    size = config.sft.batch_size
    steps = config.train.steps or math.ceil(config.train.epochs * len(train.ids) / size)
    facts: dict[str, Any] = {
        "data_sha256": train.sha256,
        "eval_sha256": held_out.sha256 + test.sha256 + (tasks_sha256(evaluator.all_tasks) if evaluator else ""),
        "examples": len(train.ids),
        "examples_cut": train.cut,
        **(shared_facts(len(shared), config.train.keep_shared) if tested else {}),
    }

    with setup.open_run(steps, **facts) as run, ExitStack() as stack:
        if run.finished:
            return
        setup.ranks.on_main(partial(check_space, config, setup.info, setup.hardware.optimizer, steps))
        learner, sampler = setup.load_learner(CrossEntropy(), temperature=1.0, dropout=True)
        score = partial(
            score_split, learner=learner, interrupted=run.stopper.interrupted, batch_size=config.sft.batch_size
        )
        validate: Evaluate | None = None
        if evaluator:
            groups = setup.group_sampler(sampler, stack.enter_context(setup.grader()), prompter)
            validate = partial(evaluator, groups=groups, interrupted=run.stopper.interrupted)
            if bare := evaluator.without_template(setup.info):
                run.without_template = partial(bare, groups=groups, interrupted=run.stopper.interrupted)
        if held_out.ids:
            # Training on an example takes about three times as long as scoring it.
            if config.eval.every is None and (plan := plan_curve(steps, 3 * steps * size, len(held_out.ids))):
                run.curve = Curve(run.path, *plan, lambda _: partial(score, split=held_out), setup.ranks)
            validate = partial(score, split=held_out, sample=validate)
            setup.ranks.on_main(lambda: reopen_unscored(run.path / "eval"))

        run.begin(learner, validate)
        run.evaluate_as_due()  # the baseline, or an evaluation that a stop cut short

        for step in run.steps_left(steps):
            run.stop_if_interrupted()
            if run.out_of_time():
                break

            with run.step(step):
                started = time.perf_counter()
                drawn = take(train.completions, run.progress.position, size, config.seed)
                batch = [replace(example) for example in drawn]  # across two epochs, one may come twice
                rate = learning_rate(config.optim, step, 0, 1, steps, steps)
                outcome = learner.update(batch, rate)
                run.progress.position += size

                row: dict[str, Any] = {"step": step, **summarise_updates([outcome]), "lr": rate}
                row["tokens"] = sum(example.trained_tokens for example in batch)
                row["batch_sha256"] = batch_sha256(batch)
                row["time/update"] = row["time/step"] = time.perf_counter() - started
                run.log(row)
            run.call_on_step(row)

            if step < steps:
                run.after_step()

        run.save_final()
        run.extend_curve()
        run.evaluate()
        extra = {}
        if test.ids and run.progress.step == steps:
            summary = score(run.path / "eval" / "test", test)
            log.info("Test NLL %.4f", summary["NLL"])
            extra["test"] = {**summary, "nll_file": "eval/test/nll.jsonl"}
        results = run.write_results(**extra)
        if held_out.ids:
            log.info("Held-out NLL %.4f before, %.4f after", results["baseline"]["NLL"], results["NLL"])
        if evaluator and setup.ranks.main:
            print_table(results)


def evaluates(setup: Setup) -> bool:
    """Whether to measure Pass@k. A run that began without it has no score to start from, and goes on without."""
    config = setup.config
    begun = setup.ranks.on_main(lambda: begun_record(Path(str(config.output_dir))))
    if config.sft.evaluate and begun and not begun["sft"].get("evaluate"):
        log.warning("%s began without Pass@k and stays so; score its model/ with command=evaluate", config.output_dir)
        config.sft.evaluate = False
    return config.sft.evaluate


def sft_prompter(setup: Setup) -> Prompter:
    config = setup.config
    if config.prompt.style != "few_shot":
        return Prompter(config.prompt, setup.info.tokenizer, tools=setup.info.tools)
    shots, _ = split_shots(config.prompt, load_problems(config.data, "data", setup.objects.data, config.reward))
    return Prompter(config.prompt, setup.info.tokenizer, shots)


def load_splits(setup: Setup, prompter: Prompter | None = None) -> tuple[Split, Split, Split]:
    prompter = prompter or sft_prompter(setup)
    return encode_splits(prompter, setup.config.sft.max_length, *split_examples(setup, prompter))


def encode_splits(prompter: Prompter, max_length: int, *examples: list[Example]) -> tuple[Split, Split, Split]:
    encode = partial(encode_split, prompter=prompter, max_length=max_length)
    return encode("training", examples[0]), encode("held-out", examples[1]), encode("test", examples[2])


def split_examples(setup: Setup, prompter: Prompter) -> tuple[list[Example], list[Example], list[Example]]:
    """Training, held-out and test examples. The last two may be empty."""
    config, sft, positions = setup.config, setup.config.sft, setup.info.max_positions
    if positions is not None and sft.max_length > positions:
        raise UserError(f"sft.max_length={sft.max_length} is more than the model's {positions} positions; lower it")
    examples = load_examples(config.data, "data", setup.objects.data)
    examples = [example for example in examples if all(example.problem.text != shot.text for shot in prompter.shots)]
    if not prompter.tools and any(example.problem.columns.get("tools") for example in examples):
        fault = "the data's `tools` column is not shown to the model; list the functions in rollout.tools"
        calls = any(turn.get("tool_calls") for example in examples for turn in example.turns)
        if calls and prompter.rules.revised:  # a run from before this check goes on
            raise UserError(f"{fault}, or remove the column to teach calls of tools that the model is not told of")
        log.warning(fault)
    random.Random(sft.split_seed).shuffle(examples)
    count = min(len(examples) // 10, MOST_HELD_OUT) if sft.holdout is None else sft.holdout
    if count >= len(examples):
        raise UserError(f"sft.holdout={count} leaves none of the {len(examples)} examples to train on; lower it")

    test = []
    has_splits = not config.data.path and setup.objects.data is None
    if sft.test_path or (sft.test_split and has_splits):
        source = replace(config.data, path=sft.test_path, split=sft.test_split or "test", limit=None)
        test = load_examples(source, "data")
    elif sft.test_split:
        data = "a local data.path" if config.data.path else "data="
        log.warning("No test score: %s has no split %r; name a file in sft.test_path", data, sft.test_split)
    return examples[count:], examples[:count], test
