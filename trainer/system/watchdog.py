"""Break off a user's code that goes on after the run was told to stop.

That code runs in the main thread, since `signal.alarm` works nowhere else, so only a signal can reach it.
"""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

T = TypeVar("T")

GRACE = 2.0  # seconds that a call may go on once it should stop
PATIENCE = 4.0  # and then to let itself be broken off
TICK = 0.25
STOPS = (signal.SIGTERM, signal.SIGINT)


class BrokenOff(KeyboardInterrupt):
    """Raised inside the user's code. `except Exception` lets it pass, and so does asyncio."""


class Watchdog:
    """It acts while entered in the main thread, and only during `call`."""

    def __init__(self, due: Callable[[], bool] = bool) -> None:
        self.due = due
        self.active = self.broke_off = False
        self.signals: int | None = None  # the socket on which signals wait to be read
        self._heard = self._watching = False
        self._due_at: float | None = None
        self._next_try = 0.0
        self._give_up: Callable[[], object] | None = None
        self._turn = threading.Lock()  # whichever thread holds it goes on with the run
        self._undo = ExitStack()

    def __enter__(self) -> Watchdog:
        if threading.current_thread() is threading.main_thread():
            # Python writes each signal here at once, even while C code keeps its handlers from running.
            reader, writer = socket.socketpair()
            reader.settimeout(TICK)
            writer.setblocking(False)
            thread = threading.Thread(target=self._watch, args=(reader,), name="watchdog", daemon=True)
            former_handler = signal.signal(signal.SIGVTALRM, self._tick)
            self._undo.callback(signal.signal, signal.SIGVTALRM, former_handler)
            self._undo.callback(thread.join)
            self._undo.callback(writer.close)
            former_fd = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            self._undo.callback(signal.set_wakeup_fd, former_fd)
            self._undo.callback(_entered.remove, self)
            _entered.append(self)
            self.signals = reader.fileno()
            thread.start()
            self.active = True
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()
        self.active = False

    def call(self, action: Callable[[], T], give_up: Callable[[], object] | None = None) -> T:
        """Afterwards `broke_off` says whether the result is void.

        If `action` cannot be broken off, another thread calls `give_up`, which must end the process.
        """
        if not self.active or self._watching:
            return action()
        handlers = {number: signal.getsignal(number) for number in STOPS}
        alarm, _ = signal.getitimer(signal.ITIMER_REAL)
        self._due_at, self._give_up, self.broke_off = None, give_up, False
        try:
            try:
                # A regular expression or a huge power never lets our thread run, but does notice this timer.
                signal.setitimer(signal.ITIMER_VIRTUAL, TICK, TICK)
                self._watching = True
                return action()
            finally:
                self._watching = False
        finally:
            with self._turn:
                self._watching = False  # again, since BrokenOff may have come just before the first
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            if not alarm:  # one that the code left behind would go off in the middle of an update or a save
                signal.setitimer(signal.ITIMER_REAL, 0)
            for number, handler in handlers.items():
                if signal.getsignal(number) is not handler:
                    signal.signal(number, handler)

    def _overdue(self) -> float:
        """Seconds since the call in hand should have ended. Negative while it may go on."""
        if not (self._watching and (self._heard or self.due())):
            return -1.0
        due_at = self._due_at = self._due_at or time.monotonic()
        return time.monotonic() - due_at - GRACE

    def _tick(self, *_: object) -> None:
        if self._overdue() >= 0 and time.monotonic() >= self._next_try and not self._turn.locked():
            self.broke_off, self._next_try = True, time.monotonic() + 2 * TICK
            raise BrokenOff

    def _watch(self, signals: socket.socket) -> None:
        with signals:
            while True:
                with suppress(TimeoutError):
                    if not (numbers := signals.recv(256)):
                        return
                    if not any(number in STOPS for number in numbers):
                        time.sleep(TICK / 5)  # our own signal comes back this way
                    else:
                        self._heard = True
                with self._turn:
                    if (overdue := self._overdue()) >= PATIENCE and self._give_up:
                        self._give_up()
                if overdue >= 0:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)


_entered: list[Watchdog] = []


def signal_socket() -> int | None:
    """The file descriptor on which another process can see the signals that this one has not yet read."""
    return _entered[-1].signals if _entered else None


def _before_fork() -> None:
    if _entered:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)  # until the child is ready for them


def _after_fork(child: bool) -> None:
    """A reward function that terminates its worker process must end that one, and not the run."""
    if _entered:
        if child:
            _entered.clear()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
)
