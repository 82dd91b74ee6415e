"""When a run saves a checkpoint, and which one it resumes from. `checkpoint.py` has the files' format."""

from __future__ import annotations

import logging
import os
import time
from functools import partial
from pathlib import Path

from trainer.config import CheckpointConfig
from trainer.learn.update import Learner
from trainer.runs.checkpoint import Progress, latest_checkpoint, load_checkpoint, save_checkpoint, write_checkpoint
from trainer.runs.last_step import LastStep
from trainer.runs.stopping import Stopper
from trainer.system.ranks import Ranks

log = logging.getLogger(__name__)

DISK_BYTES_A_SECOND = 100e6  # a slow network volume; assumed until a save has been timed
MINUTES = 10.0  # the default of `checkpoint.minutes`


class Checkpointer:
    def __init__(
        self, folder: Path, config: CheckpointConfig, ranks: Ranks, stopper: Stopper, max_nonfinite: int
    ) -> None:
        """It tells `stopper` how long a save takes."""
        self.folder, self.config, self.ranks, self.stopper = folder, config, ranks, stopper
        self.max_nonfinite = max_nonfinite
        self.saved_step = 0
        self.unsaved_since = time.monotonic()
        self.last_step: LastStep | None = None  # None until there is a learner
        self._latest: Path | None = None

    def find_latest(self) -> None:
        """On rank 0, before any weights load, since all checkpoints may prove damaged."""
        self._latest = latest_checkpoint(self.folder)

    def resume(self, learner: Learner, copy_each_step: bool) -> Progress:
        """Load the latest checkpoint into `learner`, if there is one."""
        self.last_step = LastStep(learner, copy_each_step)
        # In fp32: the weights and two moments in a checkpoint, and the weights again in model/.
        size = 16 * sum(parameter.numel() for parameter in learner.stepper.parameters)
        self.stopper.save_seconds = size / DISK_BYTES_A_SECOND
        if os.environ.get("TETHER_UPLOADS"):  # a job copies all that to its bucket once the run has ended
            self.stopper.upload_seconds = self.stopper.save_seconds
        latest = self.ranks.gather(self._latest)[0]
        if latest is None:
            return Progress()
        progress = load_checkpoint(latest, learner)
        self.saved_step = progress.step
        log.info("Resuming after step %d", progress.step)
        return progress

    def overdue(self, evaluation_seconds: float) -> bool:
        """Whether a crash in the next step could cost more than `checkpoint.minutes`. All ranks get one answer."""
        minutes = MINUTES if self.config.minutes is None else self.config.minutes
        at_stake = time.monotonic() - self.unsaved_since + evaluation_seconds + self.stopper.step_seconds
        return minutes > 0 and self.ranks.any(at_stake >= 60 * minutes)

    def save(self, progress: Progress, by_time: bool = False) -> None:
        if self.last_step and progress.step > self.saved_step:
            started = time.monotonic()
            save_checkpoint(self.folder, self.last_step.learner, progress, self.config.keep, by_time)
            self.stopper.save_seconds = 2 * (time.monotonic() - started)  # model/ is still to come
            self.saved_step, self.unsaved_since = progress.step, time.monotonic()

    def rescue(self, progress: Progress, together: bool) -> None:
        """Save the last whole step after a stop or a failure. Unless `together`, other ranks may be gone."""
        last = self.last_step
        if last is None or last.state is None:  # between two steps
            if together:
                self.save(progress)
            return
        # Weights that give nothing finite must not push out the checkpoints before them.
        if progress.step == self.saved_step or last.learner.stepper.failures >= self.max_nonfinite:
            return
        tensors = last.tensors(together)
        if tensors is None:
            log.warning("Step %d broke off half-way; the run goes on after step %d", progress.step + 1, self.saved_step)
            return
        write = partial(write_checkpoint, self.folder, tensors, last.state, self.config.keep)
        if together:
            self.ranks.on_main(write)
        elif self.ranks.main:
            write()
        self.saved_step = progress.step
        log.info("Saved step %d", self.saved_step)
