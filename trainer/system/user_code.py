"""Call a user's code so that a stop can break it off, and so that every rank stops or fails together."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate.utils import set_seed

from rewards.errors import UserError
from rewards.user_code.blame import place
from trainer.config import Config
from trainer.errors import Interrupted, StepFailed
from trainer.system.ranks import Ranks
from trainer.system.stopping import Stopper
from trainer.system.watchdog import Watchdog

log = logging.getLogger(__name__)
T = TypeVar("T")


def load_in_time(config: Config, load: Callable[[], T]) -> T:
    """Import a user's code, unless that hangs until `train.deadline`. Signals still have their usual effect."""
    with Watchdog(Stopper(config.train).interrupted) as watchdog:
        try:
            return watchdog.call(load)
        except KeyboardInterrupt as error:
            if not watchdog.broke_off:
                raise
            raise UserError(f"your code was still loading at train.deadline{place(error)}") from None


class UserCode:
    def __init__(self, ranks: Ranks, watchdog: Watchdog) -> None:
        self.ranks, self.watchdog = ranks, watchdog
        self.fault: Exception | None = None  # A fault on this rank waits here until `agree` tells the others.
        self.shared = random.Random(0)  # Each rollout seeds this in the same way on every rank.
        # If the code hangs and cannot be broken off, this function saves the run and ends the process. Its argument
        # says whether the other ranks take part.
        self.abandon: Callable[[bool], object] | None = None

    def together(self, action: Callable[[], T]) -> T:
        """Every rank calls this at the same point. All raise if the action failed or was broken off on any."""
        result = self.alone(action, together=True)
        self.agree()
        return result

    @contextmanager
    def same_draws(self) -> Iterator[None]:
        """Give every rank the same random numbers, for code whose result must be the same on all of them."""
        python, numpy = random.getstate(), np.random.get_state()
        with torch.random.fork_rng([self.ranks.device] if self.ranks.device.type == "cuda" else []):
            set_seed(self.shared.getrandbits(32))
            try:
                yield
            finally:
                random.setstate(python)
                np.random.set_state(numpy)

    def alone(self, action: Callable[[], Any], together: bool = False) -> Any:
        """Return the action's result, or None after a fault. This rank keeps step with the others until `agree`."""
        if self.fault:
            return None
        try:
            result = self.watchdog.call(action, partial(self._give_up, together) if self.abandon else None)
        except UserError as error:
            self.fault = StepFailed(str(error))
            self.fault.__cause__ = error.__cause__
        except KeyboardInterrupt as error:
            if self.watchdog.broke_off:
                log.warning("Broke off %s, which was still running", _culprit(error))
            elif self.watchdog.active and not self.watchdog.due():
                self.fault = StepFailed(f"{_culprit(error)} raised KeyboardInterrupt")
            else:
                raise
        if self.watchdog.broke_off:  # Code that caught the interruption may have gone on to any result or error.
            self.fault = Interrupted()
        return None if self.fault else result

    def callback(self, function: Callable[[Any], object], argument: Any) -> Exception | None:
        """Call a user's function on rank 0. If it raises, rank 0 returns that error, and the others one of ours."""

        def call() -> Exception | None:
            try:
                if self.ranks.main:
                    function(argument)
            except Exception as error:
                return error
            return None

        error = self.together(call)
        if self.ranks.any(error is not None):
            return error or StepFailed("on_step failed on rank 0")
        return None

    def agree(self) -> None:
        """Raise on every rank if a user's code has failed on any."""
        own, self.fault = self.fault, None
        if faults := [fault for fault in self.ranks.gather(own) if fault]:
            failures = [fault for fault in faults if not isinstance(fault, Interrupted)]
            raise (failures or faults)[0]  # A failure tells the user more than a stop does.

    def _give_up(self, together: bool) -> None:
        assert self.abandon
        log.warning("A reward function or the method hangs, and cannot be broken off; leaving without it")
        if self.ranks.device.type == "cuda":
            torch.cuda.set_device(self.ranks.device.index or 0)  # Each thread has its own current device.
        if together:
            self.ranks.gather(Interrupted())  # The other ranks are waiting in `agree`.
        self.abandon(together or self.ranks.size == 1)


def _culprit(error: BaseException) -> str:
    return getattr(error, "__notes__", ["a reward function or the method"])[0] + place(error)
