"""Worker processes for SymPy's comparisons and for verifiers, each fed by one thread. A stuck one is replaced."""

import base64
import json
import os
import pickle
import queue
import selectors
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from rewards.errors import UserError
from rewards.user_code.blame import blame

CACHE_SIZE = 20_000
START_SECONDS = 300  # importing SymPy from a cold network disk is slow
WALL_FACTOR = 3  # a worker times itself in CPU seconds; this bounds the wait when it is starved of them

Pair = tuple[str, str]


class WorkerPool:
    _arguments: tuple[str, ...] = ()  # of worker.py, after the time-out

    def __init__(self, workers: int, timeout: float) -> None:
        self._workers, self._timeout = workers, timeout
        self._jobs: queue.SimpleQueue[tuple[Pair | None, bytes, Future[Any]] | None] = queue.SimpleQueue()
        self._cache: OrderedDict[Pair, Future[bool | None]] = OrderedDict()
        self._threads: list[threading.Thread] = []
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._unfinished = 0
        self._closed = False

    def submit(self, pair: Pair) -> Future[bool | None]:
        """Whether the two are equivalent, or None on a time-out. A repeated pair shares the first one's future."""
        return self._send(json.dumps(pair).encode(), pair)

    def _send(self, job: bytes, pair: Pair | None = None) -> Future[Any]:
        """The reply is remembered under `pair`, if there is one."""
        with self._lock:
            if self._closed:
                raise RuntimeError("the grader is closed")
            if pair and pair in self._cache:
                self._cache.move_to_end(pair)
                return self._cache[pair]
            future: Future[Any] = Future()
            if pair:
                self._cache[pair] = future
            if len(self._cache) > CACHE_SIZE:
                self._cache.popitem(last=False)
            self._jobs.put((pair, job, future))
            self._unfinished += 1
            if len(self._threads) < min(self._workers, self._unfinished):
                self._threads.append(threading.Thread(target=self._feed, name="grader", daemon=True))
                self._threads[-1].start()
            return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes:
                _kill(process)
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _feed(self) -> None:
        process = None
        while job := self._jobs.get():
            pair, request, future = job
            reply, failure = b"", None
            try:
                for _ in range(2):  # a worker that something else killed does not cost the completion its verdict
                    process = process or self._start()
                    _write_line(process, request)
                    line = _read_line(process, WALL_FACTOR * self._timeout)
                    if line:
                        reply = line
                        break
                    code, process = self._stop(process), None
                    if line is None or code == -signal.SIGPROF:
                        break
                else:
                    reply = self._died_twice(code)
                if self._closed and not reply:
                    raise RuntimeError("the grader is closed")
            except Exception as error:
                failure = error
            with self._lock:
                self._unfinished -= 1
                if failure and pair:
                    self._cache.pop(pair, None)
            if failure:
                future.set_exception(failure)
            else:
                future.set_result(json.loads(reply) if reply else None)
        if process:
            self._stop(process)

    def _start(self) -> subprocess.Popen[bytes]:
        # -P keeps the script's folder off the path. A session of its own keeps the terminal's Ctrl-C away.
        script = Path(__file__).with_name("worker.py")
        command = [sys.executable, "-P", str(script), str(self._timeout), *self._arguments]
        with self._lock:
            if self._closed:
                raise RuntimeError("the grader is closed")
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
            self._processes.add(process)
        if fault := self._greet(process):
            self._stop(process)
            raise UserError(fault)
        return process

    def _greet(self, process: subprocess.Popen[bytes]) -> str | None:
        """Why a new worker cannot serve."""
        ready = _read_line(process, START_SECONDS) == b"ready\n"
        return None if ready else "the grader's worker did not start; check `pip install 'math-verify[antlr4-9-3]'`"

    def _died_twice(self, code: int) -> bytes:
        """The reply to a job that ends its worker. An answer that crashes SymPy counts as a time-out."""
        return b""

    def _stop(self, process: subprocess.Popen[bytes]) -> int:
        with suppress(BrokenPipeError), process:
            _kill(process)
        with self._lock:
            self._processes.discard(process)
        return process.wait()


class VerifierPool(WorkerPool):
    """Workers that run one verifier: `name` is its dotted path, unless the function itself is given."""

    _arguments = ("rewards.verifier_worker",)

    def __init__(self, workers: int, timeout: float, name: str, function: Any = None) -> None:
        super().__init__(workers, timeout)
        pickled = None
        if function is not None:
            import cloudpickle  # it also takes lambdas, and the functions of a script or notebook

            with blame("a verifier runs in other processes, and this one cannot be pickled"):
                pickled = cloudpickle.dumps(function)
        self._greeting = _packed([os.path.abspath(folder) for folder in sys.path], name, pickled)

    def verify(self, completion: str, mode: str, columns: dict[str, Any]) -> Future[Any]:
        """The answer and the verdict, an error as text, or None on a time-out."""
        with blame("the row's columns cannot be pickled"):
            job = _packed(completion, mode, columns)
        return self._send(job)

    def summarise(self, columns: list[str]) -> Future[Any]:
        """The verifier's `Reach.summary`, or an error as text."""
        return self._send(_packed(columns))

    def _greet(self, process: subprocess.Popen[bytes]) -> str | None:
        _write_line(process, self._greeting)
        line = _read_line(process, START_SECONDS)
        return None if line == b"ready\n" else json.loads(line) if line else "it ended or hung while it was imported"

    def _died_twice(self, code: int) -> bytes:
        return b"" if self._closed else json.dumps(f"it ended its process, with the status {code}").encode()


def _packed(*values: Any) -> bytes:
    return base64.b64encode(pickle.dumps(values))


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With the programs that a verifier started. Until it is waited for, no other group can have its id."""
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def _write_line(process: subprocess.Popen[bytes], line: bytes) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.write(line + b"\n")
        process.stdin.flush()


def _read_line(process: subprocess.Popen[bytes], seconds: float) -> bytes | None:
    """The worker's next line, which is empty if it has died; None if it stays silent."""
    assert process.stdout
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        return process.stdout.readline() if selector.select(seconds) else None
