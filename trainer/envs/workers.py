"""Run tools in worker processes, where the time limit holds even for a call that never lets another thread run.

A copy of the trainer is forked before any weights load, and it forks a worker whenever the others are busy. So a
tool finds its modules as the user's program left them, and nothing is imported or pickled again.
"""

import asyncio
import gc
import inspect
import os
import signal
import socket
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from rewards.processes import Pool, Worker, WorkerEnded, follow_parent, serve
from rewards.user_code.reach import Reach
from rewards.user_code.secrets import safe_message
from rewards.user_code.syntax import ALIAS
from trainer.envs.timed import Overdue

GRACE = 1.0  # A call may clean up for this many seconds after its time limit, before its worker is killed.
BUSY = 0.05  # A call waits this many seconds for a free worker, before it asks for a new one.
# These libraries keep threads, devices or connections that a fork does not carry over.
UNFORKABLE = {"torch", "transformers", "sentence_transformers", "jax", "tensorflow", "ray", "grpc", "wandb"}
CHANGES_AN_ARGUMENT = {"heappush", "heappop", "insort", "shuffle", "exec", "inplace", "out", "next"}
CHANGES_THE_PROCESS = {"setattr", "delattr", "globals", "chdir", "putenv"}


class Raised(Exception):
    """A tool failed in a worker. The message is the reply for the model."""


def error_reply(error: BaseException) -> str:
    return str(error) if isinstance(error, Raised) else f"{type(error).__name__}: {safe_message(error)}"


def obstacle(tool: Callable[..., Any], others: list[Any]) -> str | None:
    """Say why the tool must stay in the trainer's process, if it must. `others` are the rest of the user's code."""
    if sys.platform != "linux":
        return "forking is safe only on Linux"
    # Any function beside the tool may change what the tool reads, as a reward function or `on_step` may.
    alone = Reach(tool)
    spaces = {id(function.__globals__): function.__globals__ for function in alone.functions}
    neighbours = [
        value
        for space in spaces.values()
        for value in list(space.values())
        if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == space.get("__name__")
    ]
    reach = Reach(tool, {name for other in (*others, *neighbours) for name in Reach(other).changed})
    shared = [*reach.state, *sorted(reach.libraries & UNFORKABLE), *reach.changed & reach.words & {"environ"}]
    shared += [f"{name}, which it changes" for name in sorted(alone.changed - {ALIAS})]
    shared += sorted(alone.words & CHANGES_THE_PROCESS)
    if ALIAS in alone.changed or alone.words & CHANGES_AN_ARGUMENT:
        shared += [f"the variable {name}, which it may change" for name in reach.tables]
    return f"it uses {shared[0]}" if shared else None


class Workers(Pool):
    """A pool of forked workers for the named tools. They end when this object is collected, or with the process."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], seconds: float) -> None:
        orders, theirs = socket.socketpair()
        if not (pid := _fork()):
            _leave_after(lambda: _make_workers(theirs, functions, seconds))
        theirs.close()
        weakref.finalize(self, _end, os.getpid(), pid, orders)
        super().__init__(partial(_order_worker, orders), seconds + GRACE, patience=BUSY)
        self.names = set(functions)
        self._free.put(self._start())

    def run_tool(self, name: str, arguments: dict[str, Any]) -> str:
        """Return the tool's reply, or raise Overdue or Raised."""
        try:
            succeeded, text = self.call((name, arguments))
        except TimeoutError:
            raise Overdue from None
        except WorkerEnded:
            raise Raised("Error: the tool's process ended, perhaps for lack of memory") from None
        if not succeeded:
            raise Raised(text)
        return text


def _order_worker(orders: socket.socket) -> Worker:
    """Have the trainer's copy fork a worker, and hand that worker its end of a new pipe."""
    ours, theirs = Pipe()
    with theirs:
        socket.send_fds(orders, [b"+"], [theirs.fileno()])
    return Worker(ours.recv(), ours)


def _fork() -> int:
    sys.stdout.flush()  # Otherwise both processes would write what is in the buffers.
    sys.stderr.flush()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Python warns if there are threads.
        return os.fork()


def _leave_after(work: Callable[[], None]) -> NoReturn:
    """Do a forked process's work and exit, since it must never return into the trainer's code or exit handlers."""
    try:
        os.setsid()  # The terminal's Ctrl-C is for the trainer alone.
        follow_parent()
        signal.signal(signal.SIGINT, lambda *_: None)  # Unlike ignoring it, this does not pass to a tool's programs.
        work()
    finally:
        os._exit(0)


def _end(owner: int, pid: int, orders: socket.socket) -> None:
    if os.getpid() == owner:
        orders.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)  # Its workers follow it.
            os.waitpid(pid, 0)


def _make_workers(orders: socket.socket, functions: Mapping[str, Callable[..., Any]], seconds: float) -> None:
    """Fork a worker for each pipe that the trainer sends. This runs in the trainer's copy."""
    gc.freeze()  # A collection would write to every object, and so copy the memory that the processes share.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while files := socket.recv_fds(orders, 1, 1)[1]:
        with Connection(files[0]) as pipe:
            if not _fork():
                _leave_after(lambda: _serve(pipe, functions, seconds))


def _serve(pipe: Connection, functions: Mapping[str, Callable[..., Any]], seconds: float) -> None:
    late, runner = False, asyncio.Runner()

    def overdue(*_: object) -> None:
        nonlocal late
        late = True
        raise Overdue

    def answer(name: str, arguments: dict[str, Any]) -> tuple[bool, str] | TimeoutError:
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                result = functions[name](**arguments)
                reply = True, str(runner.run(_awaited(result)) if inspect.isawaitable(result) else result)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except BaseException as error:
            reply = False, error_reply(error)
        if late:
            runner.close()  # This cancels the coroutine.
        sys.stdout.flush()
        return TimeoutError() if late else reply

    os.set_inheritable(pipe.fileno(), False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, overdue)  # Regular expressions, huge powers and sleeps all notice a signal.
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()  # Otherwise all workers would draw the same numbers. Python reseeds `random` by itself.
    pipe.send(os.getpid())
    serve(pipe, answer)


async def _awaited(result: Any) -> Any:
    return await result
