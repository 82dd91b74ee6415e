"""The steps that the RL and SFT loops share: begin, log, save, evaluate, export and write the results."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate.utils import set_seed
from torch import nn

from evaluation.files.ownership import is_ours, is_page
from evaluation.files.runs import RAW_FOLDER, Evaluation, read_curve, with_best_start
from evaluation.metrics.results import FORMAT_VERSION, write_json
from evaluation.report import write_report
from trainer.errors import Interrupted
from trainer.learn.update import Learner
from trainer.runs.checkpoint import Progress, remove_timed
from trainer.runs.console import progress_bar, step_line
from trainer.runs.curve import Curve
from trainer.runs.evaluations import Evaluate, Evaluations, Summary
from trainer.runs.folder import RunFolder
from trainer.runs.objects import OnStep
from trainer.runs.saving import Checkpointer
from trainer.runs.stopping import Stopper
from trainer.runs.tracking import Tracker
from trainer.runs.user_code import UserCode
from trainer.system.ranks import Ranks
from trainer.system.seeds import derive_seed

log = logging.getLogger(__name__)


@dataclass
class RunManager:
    """Every rank makes the same calls in the same order. `lifecycle.hold` opens and closes it."""

    folder: RunFolder
    steps: int
    seed: int
    log_every: int
    ranks: Ranks
    stopper: Stopper
    user_code: UserCode
    checkpoints: Checkpointer
    evaluations: Evaluations
    export: Callable[[nn.Module, Path], None]  # writes model/ into a folder
    push: Callable[[Path], None] | None = None  # sends a run folder's model to the Hub
    on_step: OnStep | None = None

    progress: Progress = field(default_factory=Progress, init=False)
    finished: bool = field(default=False, init=False)
    tracker: Tracker | None = field(default=None, init=False)  # on rank 0 alone
    learner: Learner | None = field(default=None, init=False)
    evaluator: Evaluate | None = field(default=None, init=False)
    curve: Curve | None = field(default=None, init=False)  # a command sets these two before `begin`
    without_template: Evaluate | None = field(default=None, init=False)

    @property
    def path(self) -> Path:
        return self.folder.path

    def begin(self, learner: Learner | None, evaluator: Evaluate | None, copy_each_step: bool = False) -> None:
        """Resume from the last checkpoint, if any. `copy_each_step` is for a step that may fail between updates."""
        self.learner, self.evaluator = learner, evaluator
        if learner:
            self.progress = self.checkpoints.resume(learner, copy_each_step)
        self.ranks.on_main(lambda: self.folder.rewind(self.progress.step))
        if self.curve:
            self.curve.rewind(self.progress.step)

    def steps_left(self, last: int) -> Iterable[int]:
        """The numbers of the steps up to `last`, with a progress bar. `train.max_seconds` counts from here."""
        if self.evaluator:
            self.stopper.evaluation_seconds = self.evaluations.stored(0).get("seconds", 0.0)
        self.stopper.training_since = self.checkpoints.unsaved_since = time.monotonic()
        done = self.progress.step
        return progress_bar(range(done + 1, last + 1), "Training", "step", self.ranks.main, total=last, initial=done)

    def stop_if_interrupted(self) -> None:
        """After a signal, or just before `train.deadline`, leave the loop by `Interrupted`, which saves."""
        if self.ranks.any(self.stopper.interrupted()):
            raise Interrupted

    def out_of_time(self) -> bool:
        """Whether to skip the remaining steps, and go on to the closing save and evaluation."""
        late = self.ranks.any(self.stopper.out_of_time())
        if late:
            log.info("Out of time after step %d", self.progress.step)
        return late

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        """Seed and time one step. If the block raises, the step before is the one that can still be saved."""
        last_step = self.checkpoints.last_step
        set_seed(derive_seed(self.seed, step, self.ranks.rank) % 2**32)  # for dropout and users' code
        started = time.monotonic()
        if last_step:
            last_step.begin_step(self.progress)
        yield
        if last_step:
            last_step.end_step()
        self.stopper.step_seconds = max(self.stopper.step_seconds, time.monotonic() - started)
        self.progress.step = step

    def log(self, row: dict[str, Any]) -> None:
        if self.tracker:
            self.folder.log(row)
            if row["step"] % self.log_every == 0:
                log.info(step_line(row, self.steps))
                self.tracker.log(row)

    def call_on_step(self, row: dict[str, Any]) -> None:
        """What the caller's function raises passes on unchanged, once the step is saved."""
        if self.on_step and (error := self.user_code.callback(self.on_step, dict(row))):
            self.save()
            raise error

    def checkpoint_due(self) -> bool:
        """Also before an evaluation, so that one which is interrupted goes on with the weights that began it."""
        every = self.checkpoints.config.every
        return every > 0 and (self.progress.step % every == 0 or self.evaluation_due())

    def save(self) -> None:
        self.checkpoints.save(self.progress)

    def after_step(self) -> None:
        """Save and evaluate as the schedule and the clock ask. The last step has the closing calls instead."""
        if self.checkpoint_due():
            self.save()
        elif self.checkpoints.overdue(self.stopper.evaluation_seconds if self.evaluation_due() else 0.0):
            self.checkpoints.save(self.progress, by_time=True)
        self.evaluate_as_due()

    def evaluate_as_due(self) -> None:
        """Make what is due at this step, and what a stop cut short."""
        if self.evaluation_due():
            self.evaluate()
            folder = self.path / RAW_FOLDER
            bare = self.without_template if self.progress.step == 0 else None
            if bare and not self.ranks.on_main((folder / "results.json").exists):
                log.info("Step 0, without the chat template: Pass@1 %.4g", bare(folder)["Pass@1"])
        self.extend_curve()

    def extend_curve(self) -> None:
        step = self.progress.step
        if self.curve is None or (step % self.curve.every and step != self.steps):
            return
        if (metrics := self.curve.measure(step)) and self.tracker:
            self.tracker.log({"step": step, **metrics})

    def evaluation_due(self) -> bool:
        """Also when one is stored for this step, since a kill may have come before its model was kept."""
        step = self.progress.step
        return self.evaluator is not None and (self.evaluations.scheduled(step) or bool(self.evaluations.stored(step)))

    def evaluate(self) -> None:
        """Evaluate the present weights if the run has an evaluator, and keep them if `checkpoint.models` asks."""
        step, models = self.progress.step, self.evaluations.models
        if self.evaluator is None:
            return
        if not self.evaluations.stored(step):
            metrics, self.stopper.evaluation_seconds = self.evaluations.measure(step, self.evaluator)
            if self.tracker:
                self.tracker.log({"step": step, **{f"eval/{name}": value for name, value in metrics.items()}})
        if models and self.learner:
            if self.ranks.on_main(lambda: models.wants(step)):
                started = time.monotonic()
                self.export(self.learner.policy.model, self.evaluations.folder(step))
                self.stopper.evaluation_seconds += time.monotonic() - started
            self.ranks.on_main(lambda: models.prune(self.checkpoints.saved_step))

    def save_final(self, stop_after: int | None = None) -> None:
        """Write the closing checkpoint and model/."""
        assert self.learner
        if self.checkpoints.config.final or self.progress.step not in (self.steps, stop_after):
            self.save()
        if self.checkpoints.config.models != "none":
            self.export(self.learner.policy.model, self.path)
        if self.checkpoints.saved_step == self.progress.step:
            self.stopper.save_seconds = 0.0  # nothing is left to save, so the evaluation may have that time

    def write_results(self, **extra: Any) -> Summary:
        """Write results.json, which marks the run as done, and then the report."""
        step, evaluations = self.progress.step, self.evaluations
        self.finished = step == self.steps

        def write() -> Summary:
            results = {"format_version": FORMAT_VERSION, **evaluations.for_results(step)}
            results |= {"step": step, "finished": self.finished, **extra}
            if self.evaluator and self.learner and (baseline := evaluations.for_results(0)):
                results["baseline"] = baseline
            results = with_best_start(results, self.path) | _curve(self.path)
            if "shared_problems" in (facts := self.folder.record["run"]):
                results["shared_problems"] = facts["shared_problems"]
                results |= {"shared_trained_on": True} if facts["eval_problems_trained_on"] else {}
            if evaluations.models and (best := evaluations.models.best()):
                results["best"] = best
                log.info("Best by %s: %s", best["metric"], self.path / best["model"])
            if is_ours(self.path / "report.html", is_page):  # drawn by `evaluation report` while the run went on
                (self.path / "report.html").unlink()
            write_json(self.path / "results.json", results)
            self.publish()
            return results

        results = self.ranks.on_main(write)
        log.info("Run folder: %s%s", self.path, "" if self.finished else " (not finished; run again on it to go on)")
        return results

    def publish(self) -> None:
        """What follows results.json, on rank 0. A finished run comes here again, in case a kill fell in between."""
        if self.evaluations.models and self.finished:
            self.evaluations.models.prune(self.steps)
        if self.finished and not self.checkpoints.config.final:
            remove_timed(self.checkpoints.folder)
        if not (self.path / "report.html").exists():
            write_report(self.path)
        if self.push and self.finished:
            self.push(self.path)


def _curve(folder: Path) -> Summary:
    """The default curve as results.json holds it."""
    if not (points := read_curve(folder)):
        return {}
    first = next(iter(points.values()))
    metric = Evaluation(folder, first).metrics[0]
    size = {key: first[key] for key in ("problems", "samples", "examples") if key in first}
    return {
        "curve": {"metric": metric, **size, "steps": list(points), "values": [one[metric] for one in points.values()]}
    }
