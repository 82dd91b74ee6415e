"""Open a run, and close it however it ends: finished, stopped, failed, or hung in a user's code."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from rewards.errors import UserError
from trainer.collect.evaluator import Evaluator
from trainer.config import Config
from trainer.errors import Diverged, Interrupted, StepFailed
from trainer.learn.batching import batch_sha256
from trainer.model import export_model
from trainer.model.build import ModelPlan
from trainer.runs.checkpoint import Weights
from trainer.runs.console import logging_above_bars
from trainer.runs.edits import hash_code
from trainer.runs.folder import RunFolder
from trainer.runs.kept_models import KeptModels, choose_metric
from trainer.runs.nodes import check_nodes
from trainer.runs.publish import check_push
from trainer.runs.rollouts import RolloutWriter
from trainer.runs.run import Run
from trainer.runs.space import check_space
from trainer.runs.trackers import open_trackers
from trainer.runtime import Runtime
from trainer.system.hardware import is_out_of_memory
from trainer.system.process import leave, outlive
from trainer.types import Problem

log = logging.getLogger(__name__)


@contextmanager
def open_run(
    runtime: Runtime,
    facts: dict[str, Any],
    problems: Mapping[str, Sequence[Problem]],
    evaluator: Evaluator | None,
    last_step: int | None = None,
) -> Iterator[Run]:
    """Hold the run's folder. A stop or a failed step inside the block saves the last whole step first.

    `facts` holds the run's `steps` and the hashes of its data, which go into its record and guard a resume. `problems`
    holds what the run reads, by section of the config. With `last_step`, this invocation ends before the run does.
    """
    config, ranks, objects = runtime.config, runtime.ranks, runtime.objects
    folder = RunFolder(config, {**runtime.describe(), **facts, "hashes": hash_code(config, objects, problems)})
    has_held_out = not facts["eval_sha256"].startswith(batch_sha256([]))
    best_by = choose_metric(config, has_held_out, evaluator.rewarded if evaluator else ())
    kept_models = KeptModels(folder.path, config.checkpoint.models == "best", best_by) if best_by else None
    export = partial(_export, runtime.model)
    user_code, stopper = runtime.user_code, runtime.stopper
    run = Run(config, folder, user_code, stopper, kept_models, export, runtime.describe, objects.on_step)
    run.last_step = last_step or run.steps

    disk_remedy = f"any checkpoints in {run.path} are intact, so fix it and run again"
    with explain_faults(disk_remedy, "several GPUs with hardware.strategy=fsdp2"), ExitStack() as stack:
        stack.callback(folder.release)
        stack.push(runtime.resources)
        stack.enter_context(logging_above_bars())
        ranks.on_main(folder.claim)
        run.finished = ranks.on_main(folder.finished)
        if run.finished:
            log.info("%s is finished, and is left as it is", run.path)
            ranks.on_main(run.publish)
        else:
            check_nodes(runtime, folder)
            stack.push(lambda error_type, *_: _close(run, failed=error_type is not None))
            ranks.on_main(partial(_prepare, run, config, runtime.model))
            stack.enter_context(run.stopper)
        if objects.owns_process:
            run.user_code.abandon = partial(_abandon, run)
        stack.enter_context(_saving_on_exit(run, objects.owns_process))
        yield run
    if objects.owns_process:
        ranks.close()
    else:
        run.stopper.pass_signal_on()


def _prepare(run: Run, config: Config, model: ModelPlan) -> None:
    """Make rank 0's last checks before any weights load. A finished run needs none of them, not even the logins."""
    run.checkpoints.find_latest(run.folder.record)
    check_push(config)
    if config.command == "train":
        run.rollouts = RolloutWriter(run.path, config.checkpoint.rollouts_gb)
    run.trackers = open_trackers(config, run.folder.record, run.path)
    log.info("Run folder: %s", run.path)
    if run.steps:
        check_space(config, model.info, model.hardware.optimizer, run.last_step)


def _close(run: Run, failed: bool) -> None:
    run.flush()
    for tracker in run.trackers:
        tracker.close(failed)


def _export(plan: ModelPlan, model: nn.Module, folder: Path) -> None:
    """Every rank helps to gather the weights, and rank 0 writes them to model/ in the folder."""
    weights = Weights(model, plan.ranks.main).state_dict()
    plan.ranks.on_main(lambda: export_model(model, plan.info, plan.adapter, weights, folder))


@contextmanager
def explain_faults(disk_remedy: str, *memory_remedies: str) -> Iterator[None]:
    """Turn a fault of the disk or a lack of memory into one line, with the command's own remedies."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise UserError(f"{error}; {disk_remedy}") from error
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        *others, last = "adapter=lora", "hardware.optimizer=paged_8bit", *memory_remedies
        raise UserError(
            f"out of memory for the weights and the optimiser's state; use {', '.join(others)}, or {last}"
        ) from error


@contextmanager
def _saving_on_exit(run: Run, owns_process: bool) -> Iterator[None]:
    threads_before = set(threading.enumerate())
    try:
        yield
    except Exception as error:
        interrupted = isinstance(error, Interrupted)
        run.flush()
        if owns_process:
            outlive(set(threading.enumerate()) - threads_before, status=0 if interrupted else 1)
        if interrupted:
            _stop(run)
            return
        try:
            if isinstance(error, Diverged) and run.learner and run.ranks.main:
                run.folder.mark_diverged(run.progress.step + 1)
            run.checkpoints.rescue(together=isinstance(error, StepFailed))
        except Exception as second:  # The first error is the one to report.
            log.warning("The run could not be saved: %s", second)
        raise


def _stop(run: Run, together: bool = True) -> None:
    run.flush()
    run.checkpoints.rescue(together)
    log.info("Stopped after step %d. To go on, run again with output_dir=%s", run.checkpoints.saved_step, run.path)


def _abandon(run: Run, together: bool) -> None:
    """Save and end the process from the watchdog's thread, since the user's code never hands back the main thread."""
    status = 1
    try:
        _stop(run, together)
        _close(run, failed=False)
        if together:
            run.ranks.close()
            status = 0
    except (UserError, OSError) as error:
        log.error("%s", error)
    finally:
        leave(status)
