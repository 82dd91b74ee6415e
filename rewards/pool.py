"""Worker processes for the comparisons that need SymPy, each fed by one thread. A stuck one is replaced."""

import json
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

from rewards.errors import UserError

CACHE_SIZE = 20_000
START_SECONDS = 300  # importing SymPy from a cold network disk is slow
WALL_FACTOR = 3  # a worker times itself in CPU seconds; this bounds the wait when it is starved of them

Pair = tuple[str, str]


class WorkerPool:
    def __init__(self, workers: int, timeout: float) -> None:
        self._workers, self._timeout = workers, timeout
        self._jobs: queue.SimpleQueue[tuple[Pair, Future[bool | None]] | None] = queue.SimpleQueue()
        self._cache: OrderedDict[Pair, Future[bool | None]] = OrderedDict()
        self._threads: list[threading.Thread] = []
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._unfinished = 0
        self._closed = False

    def submit(self, pair: Pair) -> Future[bool | None]:
        """Whether the two are equivalent, or None on a time-out. A repeated pair shares the first one's future."""
        with self._lock:
            if self._closed:
                raise RuntimeError("the grader is closed")
            if pair in self._cache:
                self._cache.move_to_end(pair)
                return self._cache[pair]
            future = self._cache[pair] = Future()
            if len(self._cache) > CACHE_SIZE:
                self._cache.popitem(last=False)
            self._jobs.put((pair, future))
            self._unfinished += 1
            if len(self._threads) < min(self._workers, self._unfinished):
                self._threads.append(threading.Thread(target=self._feed, name="grader", daemon=True))
                self._threads[-1].start()
            return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes:
                process.kill()
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _feed(self) -> None:
        process = None
        while job := self._jobs.get():
            pair, future = job
            reply, failure = b"", None
            try:
                for _ in range(2):  # a worker that something else killed does not cost the completion its verdict
                    process = process or self._start()
                    with suppress(BrokenPipeError):
                        assert process.stdin
                        process.stdin.write(json.dumps(pair).encode() + b"\n")
                        process.stdin.flush()
                    line = _read_line(process, WALL_FACTOR * self._timeout)
                    if line:
                        reply = line
                        break
                    code, process = self._stop(process), None
                    if line is None or code == -signal.SIGPROF:
                        break
                if self._closed and not reply:
                    raise RuntimeError("the grader is closed")
            except Exception as error:
                failure = error
            with self._lock:
                self._unfinished -= 1
                if failure:
                    self._cache.pop(pair, None)
            if failure:
                future.set_exception(failure)
            else:
                future.set_result(json.loads(reply) if reply else None)
        if process:
            self._stop(process)

    def _start(self) -> subprocess.Popen[bytes]:
        # -P keeps the script's folder off the path. A session of its own keeps the terminal's Ctrl-C away.
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(self._timeout)]
        with self._lock:
            if self._closed:
                raise RuntimeError("the grader is closed")
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
            self._processes.add(process)
        if _read_line(process, START_SECONDS) != b"ready\n":
            self._stop(process)
            raise UserError("the grader's worker did not start; check `pip install 'math-verify[antlr4-9-3]'`")
        return process

    def _stop(self, process: subprocess.Popen[bytes]) -> int:
        with suppress(BrokenPipeError), process:
            process.kill()
        with self._lock:
            self._processes.discard(process)
        return process.wait()


def _read_line(process: subprocess.Popen[bytes], seconds: float) -> bytes | None:
    """The worker's next line, which is empty if it has died; None if it stays silent."""
    assert process.stdout
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        return process.stdout.readline() if selector.select(seconds) else None
