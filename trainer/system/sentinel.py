"""Kill a run that a tool or an environment has frozen, and say which call did it.

A call into C that keeps the GIL, such as a regular expression that backtracks, stops every other thread and every
signal handler. Only another process can notice that, so this file is also run as a script that listens for a heartbeat.
"""

import itertools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

BEAT = 0.25  # A heartbeat is sent at intervals of this many seconds.
GRACE = 5.0  # The trainer may be silent for this many seconds beyond a call's time limit, or after SIGTERM or Ctrl-C.


class Sentinel:
    """Reports calls to the listening process, which starts with the first call and ends with this object."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._line: socket.socket | None = None

    @contextmanager
    def watching(self, what: str) -> Iterator[None]:
        """`what` names the call that runs inside the block."""
        number = next(self._numbers)
        self._tell([number, what])
        try:
            yield
        finally:
            self._tell([number, None])

    def _tell(self, note: list[object]) -> None:
        with self._lock, suppress(ConnectionError):
            self._line = self._line or self._start()
            self._line.sendall(json.dumps(note).encode() + b"\n")

    def _start(self) -> socket.socket:
        from trainer.system.watchdog import signal_socket  # The script may not find this package.

        ours, theirs = socket.socketpair()
        files = [] if (signals := signal_socket()) is None else [signals]
        command = [sys.executable, "-P", __file__, *map(str, [os.getpid(), self.seconds, GRACE, *files])]
        with theirs:
            process = subprocess.Popen(command, stdin=theirs.fileno(), pass_fds=files, start_new_session=True)
        threading.Thread(target=_beat, args=(weakref.ref(self), ours, process), name="heartbeat", daemon=True).start()
        return ours


def _beat(owner: weakref.ref[Sentinel], line: socket.socket, process: subprocess.Popen[bytes]) -> None:
    with line, suppress(ConnectionError):
        while owner():
            line.sendall(b" ")  # JSON allows a space before a note.
            time.sleep(BEAT)
    process.kill()
    process.wait()


def _listen(trainer: psutil.Process, seconds: float, grace: float, signals: socket.socket | None) -> None:
    """Kill the trainer if its heartbeat stops during a call. Its notes say which calls have begun and ended."""
    calls: dict[int, str] = {}
    unread, silence = b"", 0.0
    while os.getppid() == trainer.pid:
        if select.select([0], [], [], BEAT)[0]:
            if not (received := os.read(0, 1 << 16)):
                return
            *notes, unread = (unread + received).lstrip().split(b"\n")
            calls.update(map(json.loads, notes))
            calls, silence = {number: what for number, what in calls.items() if what}, 0.0
            time.sleep(0.01)  # Waking for every note would slow quick calls.
        elif calls and trainer.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            silence += BEAT
            if silence >= grace + (0 if _told_to_stop(signals) else seconds):
                latest = list(dict.fromkeys(reversed(calls.values())))
                print(
                    f"error: the run is stuck in {' or '.join(latest[:3])}. For {silence:.0f} seconds a call has held "
                    "Python's GIL, as a huge power or a regular expression can, so the run cannot save and is killed. "
                    "Make that call in a subprocess, or in a tool that shares no state (docs/environments.md). "
                    "The same output_dir resumes from the last checkpoint",
                    file=sys.stderr,
                    flush=True,
                )
                return trainer.kill()


def _told_to_stop(signals: socket.socket | None) -> bool:
    """Say whether SIGTERM or SIGINT waits unread on the trainer's signal socket."""
    with suppress(BlockingIOError):
        waiting = signals.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT) if signals else b""
        return signal.SIGTERM in waiting or signal.SIGINT in waiting
    return False


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT):  # A scheduler sends these to every process of a job.
        signal.signal(number, signal.SIG_IGN)
    pid, limit, extra, *inherited = sys.argv[1:]
    with suppress(psutil.NoSuchProcess, ConnectionError):
        wakeups = socket.socket(fileno=int(inherited[0])) if inherited else None
        _listen(psutil.Process(int(pid)), float(limit), float(extra), wakeups)
