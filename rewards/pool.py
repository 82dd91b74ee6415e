"""Grade in the background: one pool of workers compares expressions with SymPy, and another runs a verifier."""

import logging
import os
import pickle
import queue
import re
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache, partial
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from rewards.errors import OutOfTime, UserError
from rewards.processes import Pool, WorkerEnded, search_path, serve, spawn
from rewards.user_code.blame import blame, describe
from rewards.user_code.loading import resolve
from rewards.user_code.reach import Reach
from rewards.user_code.secrets import safe_message
from rewards.verifiers import Verifier, verify

CACHE_SIZE = 20_000
NO_SYMPY = "the grader's worker did not start; check `pip install 'math-verify[antlr4-9-3]'`"
MEMORY_BYTES = 2 << 30
WALL_FACTOR = 3  # A worker's limit is in CPU seconds. This bounds the wait for one that sleeps or is starved.


class _BackgroundPool(Pool):
    """A pool whose jobs give futures. A job that runs out of time gives None.

    The threads are daemons, unlike a ThreadPoolExecutor's, so that unfinished jobs never delay the program's exit.
    """

    def __init__(self, work: Callable[[Connection], None], workers: int, timeout: float) -> None:
        super().__init__(partial(spawn, work), WALL_FACTOR * timeout)
        self._most_threads, self._unfinished = workers, 0
        self._threads: list[threading.Thread] = []
        self._jobs: queue.SimpleQueue[tuple[tuple[Any, ...], Future[Any]] | None] = queue.SimpleQueue()

    def close(self) -> None:
        """Kill the workers. The futures of unfinished jobs fail."""
        with self._lock:
            self._closed = True
            for worker in self._workers:
                worker.kill()
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        while self._workers:
            self._workers.pop().stop()

    def _submit(self, *job: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self._check_open()
            self._jobs.put((job, future))
            self._unfinished += 1
            if len(self._threads) < min(self._most_threads, self._unfinished):
                self._threads.append(threading.Thread(target=self._feed, name="grader", daemon=True))
                self._threads[-1].start()
        return future

    def _feed(self) -> None:
        while queued := self._jobs.get():
            job, future = queued
            try:
                finish = partial(future.set_result, self._run(job))
            except Exception as error:
                finish = partial(future.set_exception, error)
            with self._lock:
                self._unfinished -= 1
            finish()

    def _run(self, job: tuple[Any, ...]) -> Any:
        """Try the job twice, so that a worker which something else killed does not cost a completion its verdict."""
        for is_retry in (False, True):
            try:
                return self.call(job, fresh=is_retry)
            except TimeoutError:
                return None
            except WorkerEnded as ended:
                if (status := ended.args[0]) == -signal.SIGPROF:
                    return None
        return f"it ended its process, with the status {status}"


class WorkerPool(_BackgroundPool):
    """Workers that run SymPy. `timeout` is the CPU seconds that one comparison may take."""

    def __init__(self, workers: int, timeout: float) -> None:
        super().__init__(partial(_serve_algebra, timeout), workers, timeout)
        self._submit_once = lru_cache(CACHE_SIZE)(self._submit)

    def submit(self, pair: tuple[str, str]) -> Future[Any]:
        """Ask whether an answer and a gold in LaTeX mean the same. A repeated pair shares the first one's future.

        With an empty gold, the reply is the answer's sketch, by which Maj@k sorts answers.
        """
        return self._submit_once(*pair)

    def _run(self, job: tuple[Any, ...]) -> Any:
        try:
            reply = super()._run(job)
        except Exception as error:
            self._submit_once.cache_clear()  # The failure is not the pair's fault, so it must not be remembered.
            if not isinstance(error, UserError):
                raise
            raise UserError(NO_SYMPY) from None
        return None if isinstance(reply, str) else reply  # An answer that crashes SymPy counts as a time-out.


class VerifierPool(_BackgroundPool):
    """Workers that run one verifier. They import it by its `name`, unless the `function` itself is given."""

    def __init__(self, workers: int, timeout: float, name: str, function: Verifier | None = None) -> None:
        with blame("a verifier runs in other processes, and this one cannot be pickled"):
            # cloudpickle also takes lambdas, and the functions of a script or notebook.
            pickled = None if function is None else cloudpickle.dumps(function)
        super().__init__(partial(_serve_verifier, timeout, search_path(), name, pickled), workers, timeout)

    def verify(self, completion: str, mode: str, columns: dict[str, Any]) -> Future[Any]:
        """Ask for the completion's answer and whether it is correct. An error comes back as text."""
        with blame("the row's columns cannot be pickled"):
            arguments = pickle.dumps((completion, mode, columns))
        return self._submit(verify, arguments)

    def summarise(self, columns: list[str]) -> Future[Any]:
        """Ask for the verifier's `Reach.summary`, as a list. An error comes back as text."""
        return self._submit(_summarise, pickle.dumps([columns]))


def _serve_algebra(timeout: float, pipe: Connection) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux" and soft == resource.RLIM_INFINITY:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each of its threads would reserve address space.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, hard))
    logging.disable()
    warnings.simplefilter("ignore")
    _forbid_eval()  # This comes first, so that no library imports the real parser by name.

    from rewards.maths.algebra import same_answer
    from rewards.maths.sketch import sketch

    def answer(latex: str, gold: str) -> bool | float | None:
        try:
            return bool(same_answer(latex, gold)) if gold else sketch(latex)
        except Exception:  # The parser raises a plain Exception on whatever is not maths.
            return False

    if not answer("(x+1)^2", "x^2+2(x)+1"):  # This also keeps the slow first call off the clock.
        sys.exit("math-verify cannot parse LaTeX")
    serve(pipe, answer, timeout)


def _forbid_eval() -> None:
    """Let SymPy's `parse_expr` read only numbers. It calls `eval`, and every string given to SymPy reaches it."""
    import sympy.parsing.sympy_parser
    import sympy.physics.units  # `simplify` imports this on first use, and it needs the real parser to load.

    def number_only(text: str, *_: Any, **__: Any) -> Any:
        if re.fullmatch(r"-?\d+", text):
            return sympy.Integer(int(text))
        if re.fullmatch(r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", text):
            return sympy.Float(text)
        raise SyntaxError(f"not a number: {text!r}")

    sympy.parsing.sympy_parser.parse_expr = number_only


def _serve_verifier(timeout: float, path: list[str], name: str, pickled: bytes | None, pipe: Connection) -> None:
    import psutil

    sys.path[:] = path
    try:
        verifier = pickle.loads(pickled) if pickled else resolve(name, "reward.verifier")
        if callable(prepare := getattr(verifier, "prepare", None)):  # Its slow imports must stay off the clock.
            prepare()
    except BaseException as error:
        return pipe.send(UserError(_message(error)))
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and soft == resource.RLIM_INFINITY:  # What the imports took does not count.
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY_BYTES, hard))

    def answer(action: Callable[..., Any], arguments: bytes) -> Any:
        try:
            return action(verifier, *pickle.loads(arguments))
        except (OutOfTime, MemoryError):  # Running out of memory counts as running out of time.
            return None
        except BaseException as error:
            return _message(error)

    serve(pipe, answer, timeout)


def _summarise(verifier: Verifier, columns: list[str]) -> list[Any]:
    return list(Reach(verifier).summary(columns))


def _message(error: BaseException) -> str:
    return safe_message(error) if isinstance(error, UserError) else describe(error)
