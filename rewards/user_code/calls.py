"""Load and call reward functions. They run in the caller's thread, where signals reach them and alarms work."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import islice
from numbers import Real
from typing import Any

from rewards.errors import UserError
from rewards.user_code.blame import blame
from rewards.user_code.loading import resolve as load_function  # noqa: F401

Values = list[float | None]
_LOOP_IN_USE = threading.Lock()


@dataclass(eq=False)
class Call:
    """One function on some rows. Once it has run, it holds its values or what it raised."""

    path: str
    function: Callable[..., Any]
    rows: Mapping[str, Sequence[Any]]
    row_names: Sequence[str]
    hooks: dict[str, Any]
    values: Values | None = None
    error: BaseException | None = None

    def arguments(self) -> dict[str, Any]:
        """Fresh lists, by keyword. A function without **kwargs gets only the arguments that it names."""
        arguments = {name: list(values) for name, values in self.rows.items()} | self.hooks
        with blame(f"reward function {self.path} has no signature"):
            parameters = inspect.signature(self.function).parameters
        for name, parameter in parameters.items():
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if not variadic and parameter.default is parameter.empty and name not in arguments:
                raise UserError(
                    f"reward function {self.path} needs {name!r}, which is not among {', '.join(sorted(self.rows))}"
                )
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in parameters}

    def fail(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            error.add_note(f"reward function {self.path}")
            raise error
        self.error = error


class BadValues(UserError):
    """A function returned, but not one number a completion."""


def run_calls(calls: Sequence[Call]) -> None:
    """As in TRL: plain functions in turn, then the async ones together. The first failure ends them all."""
    waiting: list[tuple[Call, Any]] = []
    try:
        for call in calls:
            arguments = call.arguments()
            try:
                result = call.function(**arguments)
                if inspect.isawaitable(result) or inspect.isasyncgen(result):
                    waiting.append((call, result))
                else:
                    call.values = _checked(call, result)
            except BaseException as error:
                return call.fail(error)
        if waiting and asyncio._get_running_loop():  # as in a notebook; a thread can run only one loop
            _await_in_thread(waiting)
        elif waiting:
            _await_all(waiting)
    finally:
        for _, result in waiting:
            if inspect.iscoroutine(result) and inspect.getcoroutinestate(result) == inspect.CORO_CREATED:
                result.close()  # else Python warns that it was never awaited


def _await_in_thread(waiting: list[tuple[Call, Any]]) -> None:
    loop, thread = _event_loop(), ThreadPoolExecutor(1)
    done = thread.submit(_await_all, waiting)
    thread.shutdown(wait=False)
    try:
        done.result()
    finally:
        if not done.done():  # a signal reached this thread alone, and the other would wait for ever
            loop.call_soon_threadsafe(lambda: None if done.done() else loop.stop())


def _await_all(waiting: list[tuple[Call, Any]]) -> None:
    left = [call for call, _ in waiting]

    async def finish(call: Call, result: Any) -> None:
        try:
            result = [value async for value in result] if inspect.isasyncgen(result) else await result
            call.values = _checked(call, result)
        except BaseException as error:
            if call not in left:  # cancelled below
                return
            call.error = error
        left.remove(call)
        if call.error is not None or not left:
            loop.stop()

    with _LOOP_IN_USE:
        loop = _event_loop()
        tasks = [loop.create_task(finish(*pair)) for pair in waiting]
        try:
            loop.run_forever()
            if left and all(call.error is None for call, _ in waiting):
                raise RuntimeError("the event loop was stopped")
        except BaseException as error:  # from a task that a function started, or from a signal
            culprit = left[0] if left else waiting[-1][0]
            culprit.error = error
        left.clear()
        for task in tasks:
            task.cancel()
    for call, _ in waiting:
        if call.error is not None:
            call.fail(call.error)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole run, because clients and semaphores bind to the first that they meet."""
    return asyncio.new_event_loop()


def _fits(value: Any) -> bool:
    return abs(value) <= sys.float_info.max  # math.isfinite overflows on a huge integer


def _checked(call: Call, result: Any) -> Values:
    names, who = call.row_names, f"reward function {call.path}"
    result = result.tolist() if hasattr(result, "tolist") else result  # an array or a tensor
    if isinstance(result, str | bytes | Mapping | set) or not hasattr(result, "__iter__"):
        raise BadValues(f"{who} returned {type(result).__name__}; return a list, one value a completion")
    values = [value.tolist() if hasattr(value, "tolist") else value for value in islice(result, len(names) + 1)]
    if len(values) != len(names):
        if hasattr(result, "__len__"):
            count = str(len(result))
        else:  # a generator, which may never end
            count = f"more than {len(names)}" if len(values) > len(names) else str(len(values))
        raise BadValues(
            f"{who} returned {count} values for {len(names)} completions, starting with {names[0]}; return one for each"
        )
    for name, value in zip(names, values, strict=True):
        if value is not None and not (isinstance(value, Real) and _fits(value)):
            huge = isinstance(value, Real) and not isinstance(value, float)
            shown = "a number too large for a float" if huge else f"{value!r:.60}"
            raise BadValues(
                f"{who} returned {shown} for {name}; return a finite number, or None where the function does not apply"
            )
    return [None if value is None else float(value) for value in values]
