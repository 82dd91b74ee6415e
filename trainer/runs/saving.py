"""What a run saves, when it saves, and where it resumes. `checkpoint.py` has the format of the files."""

import copy
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rewards.errors import UserError
from trainer.collect.carry import Carry
from trainer.config import Config
from trainer.learn.update import Learner
from trainer.methods.guarded import GuardedMethod
from trainer.runs.checkpoint import (
    Attribute,
    OptimizerState,
    Progress,
    Stateful,
    Weights,
    latest_checkpoint,
    load_checkpoint,
    read_state,
    write_checkpoint,
)
from trainer.runs.folder import RunFolder
from trainer.runs.fork import Fork, plan_fork
from trainer.runs.user_state import refuse_lost_state, user_parts
from trainer.selection import InOrder
from trainer.system.ranks import Ranks
from trainer.system.stopping import Stopper

log = logging.getLogger(__name__)

DISK_BYTES_A_SECOND = 100e6  # Until a save has been timed, the disk is taken to be a slow network volume.
MINUTES = 10.0  # This is the default of `checkpoint.minutes`.
LARGE = ("weights", "optimizer")  # These parts are costly to copy, and change only when the optimiser steps.
MOST_COPIED = 2 * 2**30  # To copy more bytes than this would slow every step for the sake of a rare failure.


def stateful_parts(learner: Learner, progress: Progress) -> dict[str, Stateful]:
    """Name what every checkpoint holds. A new part with state needs only an entry here, or in `collector_parts`."""
    model, stepper, main = learner.policy.model, learner.stepper, learner.ranks.main
    method = learner.method.method if isinstance(learner.method, GuardedMethod) else None  # No built-in one has state.
    return {
        "weights": Weights(model, main),
        "optimizer": OptimizerState(stepper.optimizers, model, main),
        "scaler": stepper.scaler,
        "step": Attribute(progress, "step"),
        "position": Attribute(progress, "position"),
        "kl_beta": Attribute(learner, "beta"),
        "nonfinite_in_a_row": Attribute(stepper, "failures"),
        "method_weights": Weights(stepper.own.parameters, main),
        "method_optimizer": OptimizerState(stepper.own.optimizers, stepper.own.parameters, main),
        **({} if method is None else user_parts("method", method, learner.ranks)),
    }


def collector_parts(selector: Any, carry: Carry | None, ranks: Ranks) -> dict[str, Stateful]:
    """Name what a checkpoint of RL holds besides: the prompt selector's state, and the work in flight."""
    parts = {} if type(selector) is InOrder else user_parts("selector", selector, ranks)
    return parts | ({"in_flight": carry} if carry else {})


class Checkpointer:
    def __init__(self, folder: Path, config: Config, progress: Progress, ranks: Ranks, stopper: Stopper) -> None:
        self.folder, self.config, self.progress, self.ranks, self.stopper = folder, config, progress, ranks, stopper
        self.parts: dict[str, Stateful] = {}
        self.saved_step, self.unsaved_since = 0, time.monotonic()
        self._latest: Path | None = None
        self._fork: Fork | None = None
        # While a step is in hand, this holds the state that came before it, which is saved if the step fails.
        self._before_step: dict[str, Any] | None = None
        self._updated = False  # The optimiser has stepped since the step began.

    def find_latest(self, record: dict[str, Any]) -> None:
        """Find where the run goes on from. Rank 0 calls this before any weights load, since that may prove unfit."""
        self._latest = latest_checkpoint(self.folder)
        if self._latest and not self.config.train.accept_edits:
            refuse_lost_state(read_state(self._latest))
        if "forked_at" in record and not self._latest:
            self._fork = plan_fork(record)

    def fork(self, folder: RunFolder) -> None:
        """If the run is a new fork, take over the other run's state, and save it at once as this run's own."""
        if fork := self.ranks.gather(self._fork)[0]:
            if self.ranks.any(not fork.checkpoint.exists()):
                raise UserError(f"train.fork={fork.checkpoint} has just been removed by its run; name a later one")
            load_checkpoint(fork.checkpoint, {k: part for k, part in self.parts.items() if k not in fork.skipped})
            self.progress.position = fork.position
            if fork.draws_again and isinstance(carry := self.parts.get("in_flight"), Carry):
                carry.forget_drafts()
            self.ranks.on_main(lambda: folder.write_metrics(fork.metrics))
            self.save()

    def resume(self, learner: Learner, parts: Mapping[str, Stateful]) -> None:
        """Load the latest checkpoint, if there is one, and tell the stopper how long a save will take."""
        self.parts, self._stepper = {**stateful_parts(learner, self.progress), **parts}, learner.stepper
        size = 4 * sum(parameter.numel() for parameter in learner.stepper.parameters)
        # A checkpoint holds the weights and two moments in fp32, and model/ holds the weights again.
        self.stopper.save_seconds = 4 * size / DISK_BYTES_A_SECOND
        if os.environ.get("TETHER_UPLOADS"):  # A job copies all of that to its bucket once the run has ended.
            self.stopper.upload_seconds = self.stopper.save_seconds

        # A user's method may fail between two updates of a step, and then only a copy has the state before the step.
        train = self.config.train
        fragile = isinstance(learner.method, GuardedMethod) and (train.minibatches != 1 or train.epochs > 1)
        self._copies = fragile and 3 * size <= MOST_COPIED
        if fragile and not self._copies:
            log.info(
                "The model is too large to copy at each step, so if your method fails after a step's first update, "
                "the run goes back to its last checkpoint; see checkpoint.every"
            )
        for optimizer in learner.stepper.optimizers:
            optimizer.register_step_pre_hook(self._before_update)

        if latest := self.ranks.gather(self._latest)[0]:
            load_checkpoint(latest, self.parts)
            self.saved_step = self.progress.step
            log.info("Resuming after step %d", self.saved_step)

    def overdue(self, evaluation_seconds: float) -> bool:
        """Say whether a crash in the next step could cost more than `checkpoint.minutes`. All ranks get one answer."""
        minutes = MINUTES if self.config.checkpoint.minutes is None else self.config.checkpoint.minutes
        at_stake = time.monotonic() - self.unsaved_since + evaluation_seconds + self.stopper.step_seconds
        return minutes > 0 and self.ranks.any(at_stake >= 60 * minutes)

    def save(self, by_time: bool = False) -> None:
        """Save between two steps. `by_time` marks a checkpoint that only guards against a crash."""
        if self.progress.step > self.saved_step:
            started = time.monotonic()
            state = self._state(*self.parts) | ({"by_time": True} if by_time else {})
            self.ranks.on_main(lambda: write_checkpoint(self.folder, state, self.config.checkpoint.keep))
            self.stopper.save_seconds = 2 * (time.monotonic() - started)  # The export of model/ is still to come.
            self.saved_step, self.unsaved_since = self.progress.step, time.monotonic()

    def begin_step(self) -> None:
        small = [name for name in self.parts if name not in LARGE]
        self._before_step, self._updated = copy.deepcopy(self._state(*small)), False

    def end_step(self) -> None:
        self._before_step = None

    def rescue(self, together: bool) -> None:
        """Save the last whole step after a stop or a failure. Unless `together`, the other ranks may be gone."""
        state, step = self._before_step, self.progress.step
        if state is None:  # The run is between two steps.
            if together:
                self.save()
            return
        # Weights that give nothing finite must not push out the checkpoints before them.
        if step == self.saved_step or self._stepper.failures >= self._stepper.max_nonfinite:
            return
        if not self._updated and (together or not self.ranks.sharded):  # Only all the ranks can gather shards.
            state |= self._state(*LARGE)
        if "weights" not in state:
            log.warning("Step %d broke off half-way; the run goes on after step %d", step + 1, self.saved_step)
            return
        if together:
            self.ranks.on_main(lambda: write_checkpoint(self.folder, state, self.config.checkpoint.keep))
        elif self.ranks.main:
            write_checkpoint(self.folder, state, self.config.checkpoint.keep)
        self.saved_step = step
        log.info("Saved step %d", step)

    def _before_update(self, *_: object) -> None:
        if self._copies and self._before_step and self.progress.step and not self._updated:
            self._before_step |= self._state(*LARGE)
            # On a CPU the weights that were just gathered are the live ones. The optimiser's state is a copy already.
            self._before_step["weights"] = copy.deepcopy(self._before_step["weights"])
        self._updated = True

    def _state(self, *names: str) -> dict[str, Any]:
        return {name: self.parts[name].state_dict() for name in names}
