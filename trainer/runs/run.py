"""The housekeeping around a training loop: resume, log, save, evaluate, stop, and write the results."""

import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate.utils import set_seed
from torch import nn

from evaluation.files.runs import RAW_FOLDER, with_best_start
from evaluation.files.writing import FORMAT_VERSION, is_ours, is_page, write_json
from evaluation.report import write_report
from trainer.collect.evaluator import Evaluate, Summary
from trainer.collect.rollout import Rollout
from trainer.config import Config
from trainer.errors import Interrupted
from trainer.learn.update import Learner
from trainer.methods.guarded import GuardedMethod
from trainer.objects import OnStep
from trainer.runs.checkpoint import Progress, Stateful, read_state, remove_timed
from trainer.runs.console import step_line
from trainer.runs.curve import Curve, curve_results, tracked_points
from trainer.runs.evaluations import Evaluations
from trainer.runs.folder import RunFolder, metrics_lines
from trainer.runs.kept_models import KeptModels
from trainer.runs.publish import push_model
from trainer.runs.rollouts import RolloutWriter
from trainer.runs.saving import Checkpointer
from trainer.runs.tracking import Tracker
from trainer.system.progress import progress_bar
from trainer.system.seeds import derive_seed
from trainer.system.stopping import Stopper
from trainer.system.user_code import UserCode

log = logging.getLogger(__name__)


class Run:
    """Every rank makes the same calls in the same order. `open_run` builds a run and closes it."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        user_code: UserCode,
        stopper: Stopper,
        kept_models: KeptModels | None,
        export: Callable[[nn.Module, Path], None],
        describe: Callable[[], dict[str, Any]],
        on_step: OnStep | None,
    ) -> None:
        self.config, self.folder, self.user_code, self.stopper = config, folder, user_code, stopper
        self.kept_models, self.export, self.describe, self.on_step = kept_models, export, describe, on_step
        self.path, self.ranks = folder.path, user_code.ranks
        self.steps: int = folder.record["run"]["steps"]
        self.last_step = self.steps  # With a `stop_after` key, this invocation ends before the run does.
        self.progress, self.finished = Progress(), False
        self.checkpoints = Checkpointer(self.path / "checkpoints", config, self.progress, self.ranks, stopper)
        self.evaluations = Evaluations(self.path / "eval", self.ranks)
        self.trackers: list[Tracker] = []  # Only rank 0 has trackers, and a writer of rollouts.
        self.rollouts: RolloutWriter | None = None
        self.learner: Learner | None = None
        self._evaluate: Evaluate | None = None
        # `on_step` has yet to get this row and these scores of the last whole step, unless that step is `_told`.
        self._row: dict[str, Any] = {}
        self._scores: dict[str, float] = {}
        self._told = 0

    def begin(
        self,
        learner: Learner | None,
        evaluate: Evaluate | None = None,
        without_template: Evaluate | None = None,
        curve: Curve | None = None,
        parts: Mapping[str, Stateful] | None = None,
        reward_names: Sequence[str] = (),
    ) -> None:
        """Resume from the last checkpoint, if there is one, and write the run's record."""
        self.learner, self._evaluate, self._without_template, self._curve = learner, evaluate, without_template, curve
        self._reward_names = reward_names
        if learner:
            if isinstance(learner.method, GuardedMethod):
                learner.method.hold_back(learner.stepper.optimizers)
            self.checkpoints.resume(learner, parts or {})
        if not (facts := self.describe()).items() <= self.folder.record["run"].items():  # vLLM has failed to start.
            self.folder.record["run"].update(facts)
            for tracker in self.trackers:
                tracker.update_record()
        self.ranks.on_main(lambda: self.folder.rewind(self.progress.step))
        if curve:
            curve.rewind(self.progress.step)
        self.ranks.on_main(lambda: self.rollouts.rewind(self.progress.step) if self.rollouts else None)
        earlier = self._logged() if self.trackers and self.config.track.to else []
        for tracker in self.trackers:
            tracker.resume(self.progress.step, earlier)

    def _logged(self) -> list[dict[str, Any]]:
        """Read back the rows that the trackers have been due so far, in the order of their steps."""
        every = self.config.train.log_every
        rows = [json.loads(line) for line in metrics_lines(self.path)[every - 1 :: every]]
        for by_step in (self.evaluations.tracked(), tracked_points(self.path)):
            rows += [{"step": step, **scores} for step, scores in by_step.items() if scores]
        return sorted(rows, key=lambda row: row["step"])

    def _fork(self) -> None:
        """Take over a parent's state, and its record of the steps up to there. The baseline is the fork's own."""

        def inherit() -> None:
            checkpoint = Path(str(self.config.train.fork))
            parent, step = checkpoint.resolve().parents[1], read_state(checkpoint)["step"]
            if self.rollouts:
                self.rollouts.inherit(parent, step, self._reward_names)
            if self._curve:
                self._curve.inherit(parent, step)

        self.ranks.on_main(inherit)  # This precedes the fork's first checkpoint, so that a kill leaves no gap.
        self.checkpoints.fork(self.folder)
        self._told = self.progress.step
        for row in self._logged() if self.trackers else ():
            for tracker in self.trackers if row["step"] else ():
                tracker.log(row)
        self._evaluate_as_due()

    def steps_left(self) -> Iterator[int]:
        """Make the evaluation that comes before training, and then yield each step for which there is time."""
        self._evaluate_as_due()
        if self.config.train.fork and not self.progress.step:
            self._fork()
        if self.progress.step < self.last_step:  # The run may have been cut off in the evaluation that just ended.
            self._tell()
        if self._evaluate:
            self.stopper.evaluation_seconds = self.evaluations.stored(0).get("seconds", 0.0)
        self.stopper.training_since = self.checkpoints.unsaved_since = time.monotonic()
        steps = range(self.progress.step + 1, self.last_step + 1)
        bar = progress_bar(steps, "Training", "step", self.ranks.main, total=self.last_step, initial=self.progress.step)
        for step in bar:
            if self.ranks.any(self.stopper.interrupted()):
                raise Interrupted
            if self.ranks.any(self.stopper.out_of_time()):
                log.info("Out of time after step %d", self.progress.step)
                return
            set_seed(derive_seed(self.config.seed, step, self.ranks.rank) % 2**32)  # Dropout and users' code need this.
            self._step_began = time.monotonic()
            self.checkpoints.begin_step()
            yield step

    def log(self, metrics: dict[str, Any], rollout: Rollout | None = None) -> dict[str, Any]:
        """Record the metrics and the rollout of the step in hand, and return its whole row."""
        self.user_code.agree()  # This raises a fault of the method's that no optimiser step has followed.
        row = {"step": self.progress.step + 1, **metrics, "time/step": time.monotonic() - self._step_began}
        if self.ranks.main:
            self.folder.log(row)
            if self.rollouts and rollout:
                self.rollouts.add(rollout)
            if row["step"] % self.config.train.log_every == 0:
                log.info(step_line(row, self.steps))
                for tracker in self.trackers:
                    tracker.log(row)
        return row

    def end_step(self, row: dict[str, Any], position: int) -> None:
        """Count the step as done, and then save and evaluate as the schedule and the clock ask."""
        step, every = row["step"], self.config.checkpoint.every
        self.progress.step, self.progress.position = step, position
        self.checkpoints.end_step()
        self.stopper.step_seconds = max(self.stopper.step_seconds, time.monotonic() - self._step_began)
        self._row, self._scores = row, {}
        evaluating = self._evaluation_due()
        if not (evaluating or self._point_due() or (step == self.last_step and self._evaluate)):
            self._tell()  # Otherwise `on_step` waits for the step's scores.
        if step == self.last_step:  # `finish` saves and evaluates the last step.
            return
        # A checkpoint precedes an evaluation, so that an interrupted one goes on with the weights that began it.
        if every and (step % every == 0 or evaluating):
            self.save()
        elif self.checkpoints.overdue(self.stopper.evaluation_seconds if evaluating else 0.0):
            self.save(by_time=True)
        self._evaluate_as_due()
        self._tell()

    def _tell(self, exported: bool = False) -> None:
        """Call `on_step`, once a step. If it raises, leave a run that can be resumed, with a model and a report."""
        step = self.progress.step
        if not self.on_step or step == self._told or not (self._row or self._scores):
            return
        self._told = step
        row = self._row or self.ranks.on_main(lambda: json.loads(metrics_lines(self.path)[-1]))
        if error := self.user_code.callback(self.on_step, row | self._scores):
            self.save()
            if self.learner and self.config.checkpoint.models != "none" and not exported:
                self.export(self.learner.policy.model, self.path)
            if self.evaluations.stored(step):
                self.write_results(stopped=True)
            else:
                self.ranks.on_main(lambda: write_report(self.path))
            raise error

    def save(self, by_time: bool = False) -> None:
        self.flush()
        self.checkpoints.save(by_time)

    def flush(self) -> None:
        """Wait for the rollouts. A checkpoint must never be ahead of them, or a resume would leave a gap."""
        if self.rollouts:
            self.rollouts.wait()

    def finish(self) -> None:
        """Write the closing checkpoint and model/, and make the closing evaluation."""
        assert self.learner
        step, saving = self.progress.step, self.config.checkpoint
        if saving.final or step not in (self.steps, self.config.train.stop_after):
            self.save()
        if saving.models != "none":
            self.export(self.learner.policy.model, self.path)
        if self.checkpoints.saved_step == step:
            self.stopper.save_seconds = 0.0  # Nothing is left to save, so the evaluation may have that time.
        self._extend_curve()
        self.evaluate()
        self._tell(exported=True)

    def evaluate(self) -> None:
        """Evaluate the present weights, and keep them as a model if `checkpoint.models` asks for that."""
        step, models = self.progress.step, self.kept_models
        if self._evaluate is None:
            return
        if not self.evaluations.stored(step):
            metrics, self.stopper.evaluation_seconds = self.evaluations.measure(step, self._evaluate)
            self._track(metrics)
        if models and self.learner:
            if self.ranks.on_main(lambda: models.wants(step)):
                started = time.monotonic()
                self.export(self.learner.policy.model, self.evaluations.folder(step))
                self.stopper.evaluation_seconds += time.monotonic() - started
            self.ranks.on_main(lambda: models.prune(self.checkpoints.saved_step))

    def _evaluation_due(self) -> bool:
        """A stored evaluation also counts as due, since a kill may have come before its model was kept."""
        step, every = self.progress.step, self.config.eval.every
        scheduled = self.config.train.baseline if step == 0 else bool(every and step % every == 0)
        return self._evaluate is not None and (scheduled or bool(self.evaluations.stored(step)))

    def _evaluate_as_due(self) -> None:
        if self._evaluation_due():
            self.evaluate()
            folder, bare = self.path / RAW_FOLDER, self._without_template
            if bare and self.progress.step == 0 and not self.ranks.on_main((folder / "results.json").exists):
                log.info("Step 0, without the chat template: Pass@1 %.4g", bare(folder)["Pass@1"])
        self._extend_curve()

    def _point_due(self) -> bool:
        step = self.progress.step
        return self._curve is not None and (step % self._curve.every == 0 or step == self.steps)

    def _extend_curve(self) -> None:
        if self._curve and self._point_due():
            self._track(self._curve.measure(self.progress.step))

    def _track(self, scores: dict[str, float]) -> None:
        self._scores |= scores
        for tracker in self.trackers if scores else ():
            tracker.log({"step": self.progress.step, **scores})

    def write_results(self, stopped: bool = False, **extra: Any) -> Summary:
        """Write results.json, which marks the run as done, and then the report."""
        step, evaluations = self.progress.step, self.evaluations
        self.finished = step == self.steps and not stopped
        self.flush()

        def write() -> Summary:
            results = {"format_version": FORMAT_VERSION, **evaluations.for_results(step)}
            results |= {"step": step, "finished": self.finished, **extra}
            if self._evaluate and self.learner and (baseline := evaluations.for_results(0)):
                results["baseline"] = baseline
            results = with_best_start(results, self.path) | curve_results(self.path)
            if "shared_problems" in (facts := self.folder.record["run"]):
                results["shared_problems"] = facts["shared_problems"]
                results |= {"shared_trained_on": True} if facts["eval_problems_trained_on"] else {}
            if self.kept_models and (best := self.kept_models.best()):
                results["best"] = best
                log.info("Best by %s: %s", best["metric"], self.path / best["model"])
            if is_ours(self.path / "report.html", is_page):  # `tether report` drew this one while the run went on.
                (self.path / "report.html").unlink()
            write_json(self.path / "results.json", results)
            self.publish()
            return results

        results = self.ranks.on_main(write)
        log.info("Run folder: %s%s", self.path, "" if self.finished else " (not finished; run again on it to go on)")
        return results

    def publish(self) -> None:
        """Tidy up, draw the report and push the model, on rank 0. A finished run does so again, in case of a kill."""
        if self.kept_models and self.finished:
            self.kept_models.prune(self.steps)
        if self.finished and not self.config.checkpoint.final:
            remove_timed(self.checkpoints.folder)
        if not (self.path / "report.html").exists():
            write_report(self.path)
        if self.finished and self.steps:
            push_model(self.config, self.path)
