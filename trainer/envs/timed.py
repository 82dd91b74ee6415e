"""Call a user's function, plain or async, in this process, and stop waiting for it after a time."""

import asyncio
import ctypes
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
SHORT_WAIT = 1.0  # Once any call has blocked a loop, a call waits this many seconds for its turn.

Watch = Callable[[], AbstractContextManager[None]]


class Overdue(BaseException):
    """A call ran out of time. This is no Exception, so the handlers in the code that it ends do not catch it."""


def within(seconds: float, function: Callable[[], Any], watch: Watch = nullcontext) -> Any:
    """Raise Overdue after `seconds`. A coroutine is then cancelled, and Python code ends at its next line.

    Nothing can end a call into C from outside, so that is left to run on in its thread. A `watch` is entered
    for as long as the call really runs.
    """
    outcome: Future[Any] = Future()

    def call() -> None:
        try:
            with watch():
                result = function()
            outcome.set_result(result)
        except BaseException as error:
            if not outcome.done():
                outcome.set_exception(error)

    thread = threading.Thread(target=call, name="tool", daemon=True)
    thread.start()
    if not wait([outcome], seconds).done:
        _interrupt(thread)
        raise Overdue
    return _await(result, seconds, watch) if inspect.isawaitable(result := outcome.result()) else result


class _Loop:
    """All async calls share one loop, since a client that tools share is bound to the loop that first used it."""

    current: "_Loop | None" = None
    replacing = threading.Lock()

    def __init__(self, blocks: bool) -> None:
        self.loop, self.blocks, self.moved_at = asyncio.new_event_loop(), blocks, 0.0
        self.spent = False
        self.thread = threading.Thread(target=self._run, name="async tools", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while not self.spent:
            with suppress(Overdue, SystemExit):  # Either may come from a call, and the other calls must go on.
                self.loop.run_forever()
        self.loop.close()

    def _wind_down(self) -> None:
        """End a loop that was replaced, once it has finished the calls that it began."""
        if asyncio.all_tasks(self.loop):
            self.loop.call_later(SHORT_WAIT, self._wind_down)
        else:
            self.spent = True
            self.loop.stop()

    @classmethod
    def get(cls, blocked: "_Loop | None" = None) -> "_Loop":
        """Return the shared loop, after replacing it if it is the one that is `blocked`."""
        with cls.replacing:
            if cls.current is None or cls.current is blocked:
                if blocked and not blocked.blocks:
                    log.warning("An async tool or environment blocks its event loop, so later calls get a new one")
                cls.current = cls(blocks=blocked is not None)
                if blocked:
                    blocked.loop.call_soon_threadsafe(blocked.loop.call_later, SHORT_WAIT, blocked._wind_down)
            return cls.current


def _await(awaitable: Awaitable[Any], seconds: float, watch: Watch) -> Any:
    """Await on the shared loop. The clock starts when the loop takes the call up, so waiting in line costs nothing."""
    outcome: Future[Any] = Future()
    begun: Future[tuple[_Loop, asyncio.Task[Any] | None]] = Future()
    claim = threading.Lock()

    async def run(home: _Loop) -> None:
        if claim.acquire(blocking=False):  # The call may have been offered to two loops.
            home.moved_at = time.monotonic()
            begun.set_result((home, asyncio.current_task()))
            try:
                with watch():
                    result = await awaitable
                outcome.set_result(result)
            except BaseException as error:
                outcome.set_exception(error)

    home = None
    while not begun.done():
        if home is not (home := _Loop.get()):
            offered_at = time.monotonic()
            asyncio.run_coroutine_threadsafe(run(home), home.loop)
        patience = SHORT_WAIT if home.blocks else max(seconds, SHORT_WAIT)
        if not wait([begun], POLL_SECONDS).done and time.monotonic() - max(offered_at, home.moved_at) > patience:
            _Loop.get(blocked=home)
    if wait([outcome], seconds).done:
        return outcome.result()
    home, task = begun.result()
    assert task
    home.loop.call_soon_threadsafe(task.cancel)
    if asyncio.current_task(home.loop) is task and not wait([outcome], POLL_SECONDS).done:  # The call never awaits.
        _interrupt(home.thread)
    raise Overdue


def _interrupt(thread: threading.Thread) -> None:
    """Raise Overdue in another thread, at its next line of Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Overdue))
