"""Break off a user's code that goes on after the run was told to stop.

That code runs in the main thread, because it may use `signal.alarm`, which works nowhere else. Only a signal can
interrupt the main thread, so the watchdog raises `BrokenOff` from a handler of SIGVTALRM.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self, TypeVar

T = TypeVar("T")

GRACE = 2.0  # A call may go on for this many seconds after it should stop.
PATIENCE = 4.0  # If it then ignores `BrokenOff` for this many more, the watchdog gives up on it.
TICK = 0.25
STOPS = (signal.SIGTERM, signal.SIGINT)


class BrokenOff(KeyboardInterrupt):
    """Is raised inside the user's code. Neither `except Exception` nor asyncio swallows it."""


class Watchdog:
    """Interrupts `call` once `due()` is true or a stop signal has come. It must be entered in the main thread."""

    def __init__(self, due: Callable[[], bool] = bool) -> None:
        self.due = due
        self.active = self.broke_off = False
        self.signals: int | None = None  # Signals wait on this socket until they are read.
        self._heard = self._watching = False
        self._due_at: float | None = None
        self._next_try = 0.0
        self._give_up: Callable[[], object] | None = None
        self._turn = threading.Lock()  # Whichever thread holds this lock goes on with the run.
        self._undo = ExitStack()

    def __enter__(self) -> Self:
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
        """Run `action` under watch. Afterwards, `broke_off` says whether it was interrupted, which voids its result.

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
                self._watching = False  # BrokenOff may have come just before the first reset.
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            if not alarm:  # An alarm that the code left behind would go off in the middle of an update or a save.
                signal.setitimer(signal.ITIMER_REAL, 0)
            for number, handler in handlers.items():
                if signal.getsignal(number) is not handler:
                    signal.signal(number, handler)

    def _overdue(self) -> float:
        """Return the seconds since the current call should have ended, or a negative number while it may go on."""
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
                        time.sleep(TICK / 5)  # Our own SIGVTALRM arrives here too, so avoid a busy loop.
                    else:
                        self._heard = True
                with self._turn:
                    if (overdue := self._overdue()) >= PATIENCE and self._give_up:
                        self._give_up()
                if overdue >= 0:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)


_entered: list[Watchdog] = []


def signal_socket() -> int | None:
    """Return the file descriptor on which another process can see the signals that this one has not yet read."""
    return _entered[-1].signals if _entered else None


def _before_fork() -> None:
    if _entered:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)  # They stay blocked until the child has reset its handlers.


def _after_fork(child: bool) -> None:
    """Reset a child's signals, so that a reward function that terminates its worker does not stop the run too."""
    if _entered:
        if child:
            _entered.clear()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
)
