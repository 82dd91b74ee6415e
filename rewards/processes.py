"""Worker processes that can be killed. SymPy, verifiers, reasoning-gym and tools all run in these.

A worker has a session of its own, so the terminal's Ctrl-C does not reach it, and killing it also kills the programs
that it started. It never imports the user's main script, and it ends when its parent does.
"""

import ctypes
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from rewards.errors import UserError

START_SECONDS = 300  # Importing SymPy from a cold network disk is slow.
PR_SET_PDEATHSIG = 1
# A new interpreter imports this very `rewards` package, without putting the package's neighbours on its path.
PROGRAM = """
import importlib.util, multiprocessing.connection, sys
spec = importlib.util.spec_from_file_location("rewards", sys.argv[1])
sys.modules["rewards"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["rewards"])
from rewards.processes import run_spawned
run_spawned(multiprocessing.connection.Connection(int(sys.argv[2])))
"""


class WorkerEnded(Exception):
    """A worker died before it replied. The argument is its exit status, where that is known."""


@dataclass(eq=False)
class Worker:
    pid: int
    pipe: Connection
    process: subprocess.Popen[bytes] | None = None  # A tool's worker has none, since another process is its parent.

    def kill(self) -> None:
        """Kill the worker and the programs that it started. Until it is waited for, its group's id is not reused."""
        if self.process is None or self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def stop(self) -> int | None:
        """Kill the worker, close its pipe, and return its exit status."""
        self.kill()
        self.pipe.close()
        return self.process.wait() if self.process else None


def spawn(work: Callable[[Connection], None], variables: Mapping[str, str] | None = None) -> Worker:
    """Call `work` in a new interpreter, which has these environment variables too. Its output goes to stderr."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", PROGRAM, Path(__file__).with_name("__init__.py"), str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=[theirs.fileno()],
            env={**os.environ, **(variables or {})},
            start_new_session=True,
        )
    with suppress(ConnectionError):  # A worker that died at once is noticed when its reply is read.
        ours.send(work)
    return Worker(process.pid, ours, process)


class Pool:
    """Gives each job to a free worker, and starts another worker if none is free within `patience` seconds."""

    def __init__(self, launch: Callable[[], Worker], seconds: float, patience: float = 0.0) -> None:
        self._launch, self._seconds, self._patience = launch, seconds, patience
        self._workers: set[Worker] = set()
        self._free: queue.LifoQueue[Worker] = queue.LifoQueue()
        self._lock = threading.Lock()
        self._closed = False

    def call(self, job: tuple[Any, ...], fresh: bool = False) -> Any:
        """Return the reply to the job, from a new worker if `fresh`. Any thread may call this.

        A worker that takes longer than `seconds` or dies is discarded, and this raises TimeoutError or WorkerEnded.
        """
        try:
            worker = self._start() if fresh else self._free.get(timeout=self._patience)
        except queue.Empty:
            worker = self._start()
        with suppress(ConnectionError):  # A worker that has died is noticed when its reply is read.
            worker.pipe.send(job)
        reply = self._receive(worker, self._seconds)
        self._free.put(worker)
        return reply

    def _start(self) -> Worker:
        with self._lock:
            self._check_open()
            self._workers.add(worker := self._launch())
        try:
            self._receive(worker, START_SECONDS)
        except (TimeoutError, WorkerEnded):
            raise UserError("it ended or hung while it was imported") from None
        return worker

    def _receive(self, worker: Worker, seconds: float) -> Any:
        """Return the worker's next message. A worker that sends an exception is discarded, and that is raised."""
        try:
            reply = worker.pipe.recv() if worker.pipe.poll(seconds) else TimeoutError()
        except (EOFError, OSError):
            reply = WorkerEnded()
        if not isinstance(reply, Exception):
            return reply
        with self._lock:
            self._workers.discard(worker)
        status = worker.stop()
        self._check_open()
        raise WorkerEnded(status) if isinstance(reply, WorkerEnded) else reply

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the grader is closed")


def run_spawned(pipe: Connection) -> None:
    """Do the work that `spawn` sends. This is the main function of a spawned worker."""
    follow_parent()
    os.set_inheritable(pipe.fileno(), False)
    sys.stdout = sys.stderr  # Text in stdout's buffer would be lost when the worker is killed.
    with suppress(EOFError, ConnectionError):
        pipe.recv()(pipe)


def follow_parent() -> None:
    """Make this worker end with its parent or at a limit on its CPU time, and not at Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    if sys.platform == "linux":  # Elsewhere an orphan ends when its pipe closes, or at its time limit.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def serve(pipe: Connection, answer: Callable[..., Any], cpu_seconds: float = 0.0) -> None:
    """Tell the pool that this worker is ready, and then answer its jobs. Zero `cpu_seconds` sets no limit."""
    pipe.send("ready")
    while True:
        job = pipe.recv()
        # The signal's default action ends the process, even inside one huge multiplication. The clock is CPU time,
        # so that a busy machine gives the same verdicts as an idle one.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        reply = answer(*job)
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send(reply)


def search_path() -> list[str]:
    """Return `sys.path` for a worker that must find the same modules as this process."""
    return [os.path.abspath(folder) for folder in sys.path]
