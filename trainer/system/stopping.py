"""Decide when to stop before the last step: on a signal, after `train.max_seconds`, or ahead of `train.deadline`."""

import logging
import signal
import threading
import time
from typing import Any

from trainer.config import TrainConfig
from trainer.system.watchdog import Watchdog

log = logging.getLogger(__name__)

LAST_CALL = 20.0  # This many seconds before the deadline, the run drops its work, saves and leaves.
SAME_PRESS = 1.0  # A second Ctrl-C within this many seconds is a launcher passing on the first.


class Stopper:
    """While entered, SIGTERM and Ctrl-C only raise a flag, which the loop reads where it is safe to stop."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.signalled_at: float | None = None
        self._signal: int | None = None
        self.training_since = time.monotonic()
        self.step_seconds = 0.0  # This is the longest step so far.
        self.evaluation_seconds = 0.0
        self.save_seconds = 0.0
        self.upload_seconds = 0.0  # A job whose disk ends with it needs this long to upload the run.
        self.watchdog = Watchdog(self.interrupted)
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "Stopper":
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        self.watchdog.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.watchdog.__exit__()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if self.signalled_at is None:
            self.signalled_at, self._signal = time.monotonic(), number
            log.warning("Stopping at the next safe point. Ctrl-C again quits without saving")
        elif number == signal.SIGINT and time.monotonic() - self.signalled_at > SAME_PRESS:
            raise KeyboardInterrupt

    def pass_signal_on(self) -> None:
        """Once all is saved, give the signal to the program around the run, so that Ctrl-C ends its loop too."""
        if self._signal is not None:
            signal.raise_signal(self._signal)

    def interrupted(self) -> bool:
        """Say whether the work in hand should be dropped."""
        return self.signalled_at is not None or self._deadline_within(LAST_CALL + self.save_seconds)

    def out_of_time(self) -> bool:
        """Say whether there is too little time for another step, with the closing evaluation and saves after it."""
        limit = self.config.max_seconds
        if limit is not None and time.monotonic() - self.training_since >= limit:
            return True
        # Allow half as much again, because completions may have grown since these were timed.
        return self._deadline_within(
            1.5 * (self.step_seconds + self.evaluation_seconds + self.save_seconds) + LAST_CALL
        )

    def _deadline_within(self, seconds: float) -> bool:
        return self.config.deadline is not None and time.time() + seconds + self.upload_seconds >= self.config.deadline
