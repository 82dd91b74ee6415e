"""TensorBoard, MLflow and trackio, each through its tracker in Accelerate."""

import importlib
import logging
import os
import re
import secrets
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import tracking

from evaluation.files.keys import flatten
from rewards.errors import UserError
from rewards.user_code.secrets import redact
from trainer.config import Config
from trainer.runs.tracking import Tracker, WandbTracker

STEP_METRIC = "time/step"  # Every row of training has this metric, and no row of an evaluation has it.


def open_trackers(config: Config, record: dict[str, Any], folder: Path) -> list[Tracker]:
    kinds = {kind.name: kind for kind in (TensorBoard, MLflow, Trackio)}
    others = [kinds[name](config, record, folder) for name in dict.fromkeys(config.track.to)]
    return [WandbTracker(config, record, folder), *others]


class AccelerateTracker(Tracker):
    """It opens once the run knows where it resumes, and is sent only the steps that it does not hold."""

    def __init__(self, config: Config, record: dict[str, Any], folder: Path) -> None:
        super().__init__(config, record, folder)
        self._held = -1  # The tracker had every step up to this one when it was opened.
        try:  # The package is imported here, so that the thread does not race the trainer's own imports.
            self._package: Any = importlib.import_module(self.name)
        except ImportError as error:
            raise UserError(f"track.to needs {self.name} ({error}); run `pip install {self.name}`") from None
        # Accelerate's own logger raises unless there is an Accelerator, whose state is global.
        tracking.logger = logging.getLogger(tracking.__name__)

    def resume(self, step: int, earlier: Sequence[dict[str, Any]]) -> None:
        self._start(partial(self._attempt, self._open, step))
        for row in earlier:
            self._send(partial(self._log, row, False))

    def log(self, row: dict[str, Any]) -> None:
        # An evaluation follows its step's row of training, so the last step that is held may still lack it.
        self._send(partial(self._log, row, STEP_METRIC not in row))

    def _log(self, row: dict[str, Any], adds_to_step: bool, tracker: Any) -> None:
        if row["step"] > self._held - adds_to_step:
            values = {self._key(key): v for key, v in row.items() if key != "step" and isinstance(v, int | float)}
            tracker.log(values, step=row["step"])

    def _open(self, step: int) -> Any:
        raise NotImplementedError

    def _key(self, name: str) -> str:
        return name

    def _settings(self) -> dict[str, Any]:
        plain = flatten(self._record).items()
        return {self._key(key): v if isinstance(v, int | float | None) else redact(str(v)) for key, v in plain}

    def _stored_id(self) -> str | None:
        path = self._folder / f".{self.name}-run"
        return path.read_text() if path.exists() else None

    def _store_id(self, name: str) -> str:
        (self._folder / f".{self.name}-run").write_text(name)
        return name


def _started(tracker: Any) -> Any:
    tracker.main_process_only = False  # Only rank 0 has trackers, and Accelerate would make its global state to ask.
    tracker.start()
    return tracker


class TensorBoard(AccelerateTracker):
    name = "tensorboard"

    def __init__(self, config: Config, record: dict[str, Any], folder: Path) -> None:
        super().__init__(config, record, folder)
        importlib.import_module("torch.utils.tensorboard")
        self._reader = importlib.import_module("tensorboard.backend.event_processing.event_accumulator")

    def _open(self, step: int) -> Any:
        if (self._folder / self.name).exists():
            events = self._reader.EventAccumulator(str(self._folder / self.name)).Reload()
            logged = events.Scalars(STEP_METRIC) if STEP_METRIC in events.Tags()["scalars"] else []
            self._held = max((point.step for point in logged if point.step <= step), default=-1)
            time.sleep(1)  # TensorBoard reads the files in the order of their names, which hold the time in seconds.
        # TensorBoard hides the values that it holds from `purge_step` on, which the run is about to make again.
        tracker = _started(tracking.TensorBoardTracker(self.name, self._folder, purge_step=self._held + 1))
        # The indent makes Markdown show the text as it is. `store_init_configuration` would add a run at each resume.
        text = "\n".join(f"    {key}: {value!r}" for key, value in self._settings().items())
        tracker.log({"config": text}, step=self._held + 1)
        return tracker


class MLflow(AccelerateTracker):
    name = "mlflow"

    def _open(self, step: int) -> Any:
        os.environ.pop("MLFLOW_RUN_ID", None)  # It would send all the jobs of a sweep to one run.
        for _ in range(2):  # The jobs of a sweep race to create the store and the experiment, and only one can win.
            try:
                return self._connect()
            except Exception:
                time.sleep(2)
        return self._connect()

    def _connect(self) -> Any:
        client, run_id = self._package.MlflowClient(), self._stored_id()
        if run_id:
            try:
                client.get_run(run_id)
                self._held = max((point.step for point in client.get_metric_history(run_id, STEP_METRIC)), default=-1)
            except self._package.MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                run_id = None  # The folder has moved to another store, which gets the whole run.
        project, name = self._config.track.project, self._folder.name
        tracker = _started(tracking.MLflowTracker(project, run_id=run_id, run_name=name))
        if not run_id:  # MLflow refuses to change a run's parameters, so they are those of its beginning.
            self._store_id(tracker.tracker.info.run_id)
            self._attempt(tracker.store_init_configuration, self._settings())
        return tracker

    def _finish(self, tracker: Any) -> None:
        self._package.end_run("FAILED" if self._failed else "FINISHED")

    def _key(self, name: str) -> str:
        return re.sub(r"[^/\w.\- ]", "_", name.replace("@", "_at_"))  # MLflow refuses other characters.


class Trackio(AccelerateTracker):
    name = "trackio"

    def _open(self, step: int) -> Any:
        # trackio resumes by name, and the jobs of two sweeps may have folders of the same name.
        name = self._stored_id() or self._store_id(f"{self._folder.name}-{secrets.token_hex(3)}")
        options = {"name": name, "group": self._config.wandb.group, "config": self._settings()}
        tracker = _started(tracking.TrackioTracker(self._config.track.project, resume="allow", embed=False, **options))
        self._held = tracker.tracker._next_step - 1  # trackio has no public name for the last step of a run.
        return tracker
