"""Supervised tuning on assistant tokens, with the held-out NLL, and Pass@k if asked, before, during and after."""

import logging
import math
import random
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from evaluation.pages.text import print_table
from rewards.errors import UserError
from trainer.collect.build import build_evaluator, build_group_sampler
from trainer.collect.evaluator import Evaluate, Evaluator
from trainer.config import Config
from trainer.data import Example, load_examples, load_problems
from trainer.data.curriculum import take
from trainer.data.prompts import Prompter, split_shots
from trainer.data.shared import leave_out, refuse_shown, shared_facts
from trainer.data.tasks import tasks_sha256
from trainer.learn.batching import batch_sha256
from trainer.learn.build import load_learner
from trainer.learn.update import summarise_updates
from trainer.learn.validation import Split, encode_split, reopen_unscored, score_split
from trainer.methods.supervised import CrossEntropy
from trainer.objects import NO_OBJECTS, Objects
from trainer.optim import learning_rate
from trainer.runs.beginning import plan_runtime
from trainer.runs.build import open_run
from trainer.runs.curve import Curve, plan_curve
from trainer.runs.folder import begun_record
from trainer.runtime import Runtime

log = logging.getLogger(__name__)

MOST_HELD_OUT = 500


def run(config: Config, objects: Objects = NO_OBJECTS) -> None:
    runtime = plan_runtime(config, objects)
    data, size = load_supervised_data(runtime), config.sft.batch_size
    evaluator, held_out = data.evaluator, data.held_out

    with open_run(runtime, data.facts, evaluator.problems if evaluator else {}, evaluator) as run:
        if run.finished:
            return
        learner, sampler = load_learner(runtime, CrossEntropy())
        score = partial(score_split, learner=learner, interrupted=run.stopper.interrupted, batch_size=size)
        evaluate: Evaluate | None = None
        without_template = curve = None
        if evaluator:
            groups = build_group_sampler(runtime, sampler, data.prompter, run.stopper.interrupted)
            evaluate, without_template = partial(evaluator, groups=groups), evaluator.without_template(groups)
        if held_out.ids:
            # Training on an example takes about three times as long as scoring it.
            if config.eval.every is None and (plan := plan_curve(run.steps, 3 * run.steps * size, len(held_out.ids))):
                curve = Curve(run.path, *plan, lambda _: partial(score, split=held_out), run.ranks)
            evaluate = partial(score, split=held_out, sample=evaluate)
            run.ranks.on_main(lambda: reopen_unscored(run.path / "eval"))
        run.begin(learner, evaluate, without_template, curve)

        for step in run.steps_left():
            started, position = time.perf_counter(), run.progress.position
            # Each example is copied, since a batch that spans two epochs may hold one example twice.
            batch = [replace(example) for example in take(data.train.completions, position, size, config.seed)]
            rate = learning_rate(config.optim, step, 0, 1, run.steps, run.steps)
            metrics: dict[str, Any] = summarise_updates([learner.update(batch, rate)])

            metrics |= {"lr": rate, "tokens": sum(example.trained_tokens for example in batch)}
            metrics |= {"batch_sha256": batch_sha256(batch), "time/update": time.perf_counter() - started}
            run.end_step(run.log(metrics), position + size)

        run.finish()
        extra: dict[str, Any] = {}
        if data.test.ids and run.progress.step == run.steps:
            summary = score(run.path / "eval" / "test", data.test)
            log.info("Test NLL %.4f", summary["NLL"])
            extra["test"] = {**summary, "nll_file": "eval/test/nll.jsonl"}
        results = run.write_results(**extra)
        if held_out.ids:
            log.info("Held-out NLL %.4f before, %.4f after", results["baseline"]["NLL"], results["NLL"])
        if evaluator and run.ranks.main:
            print_table(results)


@dataclass
class SupervisedData:
    train: Split
    held_out: Split
    test: Split
    prompter: Prompter
    evaluator: Evaluator | None  # This measures Pass@k, if the run is asked to.
    facts: dict[str, Any]  # These go into the run's record, where the hashes guard a resume.


def load_supervised_data(runtime: Runtime) -> SupervisedData:
    config, info, keep_shared = runtime.config, runtime.model.info, runtime.config.train.keep_shared
    if config.prompt.style == "few_shot":
        shots, _ = split_shots(config.prompt, load_problems(config.data, "data", runtime.objects.data, config.reward))
        prompter = Prompter(config.prompt, info.tokenizer, shots)
    else:
        prompter = Prompter(config.prompt, info.tokenizer, tools=info.tools)
    examples, held_out_examples, test_examples = split_examples(runtime, prompter)

    # A run that began without Pass@k has no score to start from.
    begun = runtime.ranks.on_main(lambda: begun_record(Path(str(config.output_dir))))
    if config.sft.evaluate and begun and not begun["sft"]["evaluate"]:
        log.warning("%s began without Pass@k and stays so; score its model/ with command=evaluate", config.output_dir)
        config.sft.evaluate = False
    evaluator = build_evaluator(runtime, prompter) if config.sft.evaluate else None

    # A test file that is the training file itself was chosen to measure what the model was trained on.
    tests_on_training_file = config.data.path and config.sft.test_path == config.data.path
    tested = [] if tests_on_training_file else [example.problem for example in test_examples]
    tested += [task.problem for task in evaluator.tasks] if evaluator else []
    refuse_shown(prompter.shots, tested, keep_shared)
    unwanted, shared = leave_out([example.problem for example in examples], tested, keep_shared)

    encode = partial(encode_split, prompter=prompter, max_length=config.sft.max_length)
    train = encode("training", [example for index, example in enumerate(examples) if index not in unwanted])
    held_out, test = encode("held-out", held_out_examples), encode("test", test_examples)
    facts = {
        "steps": config.train.steps or math.ceil(config.train.epochs * len(train.ids) / config.sft.batch_size),
        "data_sha256": train.sha256,
        "eval_sha256": held_out.sha256 + test.sha256 + (tasks_sha256(evaluator.tasks) if evaluator else ""),
        "examples": len(train.ids),
        "examples_cut": train.cut,
        **(shared_facts(len(shared), keep_shared) if tested else {}),
    }
    return SupervisedData(train, held_out, test, prompter, evaluator, facts)


def split_examples(runtime: Runtime, prompter: Prompter) -> tuple[list[Example], list[Example], list[Example]]:
    """Return the training, held-out and test examples. The last two may be empty."""
    config, sft, positions = runtime.config, runtime.config.sft, runtime.model.info.max_positions
    if positions is not None and sft.max_length > positions:
        raise UserError(f"sft.max_length={sft.max_length} is more than the model's {positions} positions; lower it")
    examples = load_examples(config.data, "data", runtime.objects.data)
    examples = [example for example in examples if all(example.problem.text != shot.text for shot in prompter.shots)]
    if not prompter.tools and any(example.problem.columns.get("tools") for example in examples):
        fault = "the data's `tools` column is not shown to the model; list the functions in rollout.tools"
        calls = any(turn.get("tool_calls") for example in examples for turn in example.turns)
        if calls and prompter.rules.revised:  # A run that began without this check goes on.
            raise UserError(f"{fault}, or remove the column to teach calls of tools that the model is not told of")
        log.warning(fault)
    random.Random(sft.split_seed).shuffle(examples)
    count = min(len(examples) // 10, MOST_HELD_OUT) if sft.holdout is None else sft.holdout
    if count >= len(examples):
        raise UserError(f"sft.holdout={count} leaves none of the {len(examples)} examples to train on; lower it")

    test = []
    has_splits = not config.data.path and runtime.objects.data is None
    if sft.test_path or (sft.test_split and has_splits):
        source = replace(config.data, path=sft.test_path, split=sft.test_split or "test", limit=None)
        test = load_examples(source, "data")
    elif sft.test_split:
        data = "a local data.path" if config.data.path else "data="
        log.warning("No test score: %s has no split %r; name a file in sft.test_path", data, sft.test_split)
    return examples[count:], examples[:count], test
