"""Call users' functions. Reward functions run in the caller's thread, where signals reach them and alarms work."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from inspect import Parameter
from itertools import islice
from numbers import Real
from typing import Any

from rewards.errors import UserError
from rewards.user_code.blame import blame

Values = list[float | None]
_LOOP_IN_USE = threading.Lock()


def accepted_arguments(parameters: Collection[Parameter], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Return all that is offered to a function with **kwargs, and otherwise only the arguments that it names."""
    if any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters):
        return dict(offered)
    named = {parameter.name for parameter in parameters if parameter.kind is not Parameter.VAR_POSITIONAL}
    return {name: value for name, value in offered.items() if name in named}


def missing_argument(parameters: Collection[Parameter], offered: Mapping[str, Any]) -> str | None:
    """Return the name of the first parameter that has no default and is not offered."""
    named = (one for one in parameters if one.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL))
    return next((one.name for one in named if one.default is Parameter.empty and one.name not in offered), None)


@dataclass(eq=False)
class Call:
    """A call of one reward function on some rows. Once it has run, it holds its values or what it raised."""

    path: str
    function: Callable[..., Any]
    rows: Mapping[str, Sequence[Any]]
    row_names: Sequence[str]
    hooks: dict[str, Any]  # These arguments are the same for every row.
    values: Values | None = None
    error: BaseException | None = None
    is_async: bool = False

    def arguments(self) -> dict[str, Any]:
        """Make the keyword arguments. The lists are copies, so a function may change them."""
        arguments = {name: list(values) for name, values in self.rows.items()} | self.hooks
        with blame(f"reward function {self.path} has no signature"):
            parameters = list(inspect.signature(self.function).parameters.values())
        if missing := missing_argument(parameters, arguments):
            columns = ", ".join(sorted(self.rows))
            raise UserError(f"reward function {self.path} needs {missing!r}, which is not among {columns}")
        return accepted_arguments(parameters, arguments)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            error.add_note(f"reward function {self.path}")
            raise error
        self.error = error


class BadValues(UserError):
    """A function could not give one number for each completion, and this message says all that there is to say."""


def run_calls(calls: Sequence[Call]) -> None:
    """Run the plain functions in turn and then the async ones together, as TRL does. A failure ends them all."""
    waiting: list[tuple[Call, Any]] = []
    try:
        for call in calls:
            arguments = call.arguments()
            try:
                result = call.function(**arguments)
                if inspect.isawaitable(result) or inspect.isasyncgen(result):
                    call.is_async = True
                    waiting.append((call, result))
                else:
                    call.values = _checked(call, result)
            except BaseException as error:
                return call.fail(error)
        if waiting and asyncio._get_running_loop():  # A notebook already runs a loop, and a thread can run only one.
            _await_in_thread(waiting)
        elif waiting:
            _await_all(waiting)
    finally:
        for _, result in waiting:
            if inspect.iscoroutine(result) and inspect.getcoroutinestate(result) == inspect.CORO_CREATED:
                result.close()  # Otherwise Python warns that it was never awaited.


def _await_in_thread(waiting: list[tuple[Call, Any]]) -> None:
    loop, thread, running = _event_loop(), ThreadPoolExecutor(1), threading.Event()

    def work() -> None:
        running.set()
        try:
            _await_all(waiting)
        finally:
            running.clear()

    try:
        thread.submit(work).result()
    except BaseException:  # A signal reaches only this thread, even inside `submit`. The other would wait for ever.
        loop.call_soon_threadsafe(lambda: loop.stop() if running.is_set() else None)
        raise
    finally:
        thread.shutdown(wait=False)


def _await_all(waiting: list[tuple[Call, Any]]) -> None:
    left = [call for call, _ in waiting]

    async def finish(call: Call, result: Any) -> None:
        try:
            result = [value async for value in result] if inspect.isasyncgen(result) else await result
            call.values = _checked(call, result)
        except BaseException as error:
            if call not in left:  # The task was cancelled, because another call failed.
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
        except BaseException as error:  # This comes from a signal, or from a task that a function started.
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
    """Return the one loop of the whole run, because clients and semaphores bind to the first loop that they meet."""
    return asyncio.new_event_loop()


def _fits_a_float(value: Any) -> bool:
    return abs(value) <= sys.float_info.max  # math.isfinite would overflow on a huge integer.


def _checked(call: Call, result: Any) -> Values:
    names, who = call.row_names, f"reward function {call.path}"
    result = result.tolist() if hasattr(result, "tolist") else result  # This converts an array or a tensor.
    if isinstance(result, str | bytes | Mapping | set) or not hasattr(result, "__iter__"):
        raise BadValues(f"{who} returned {type(result).__name__}; return a list, one value a completion")
    values = [value.tolist() if hasattr(value, "tolist") else value for value in islice(result, len(names) + 1)]
    if len(values) != len(names):
        if hasattr(result, "__len__"):
            count = str(len(result))
        else:  # The result is a generator, which may never end.
            count = f"more than {len(names)}" if len(values) > len(names) else str(len(values))
        raise BadValues(
            f"{who} returned {count} values for {len(names)} completions, starting with {names[0]}; return one for each"
        )
    for name, value in zip(names, values, strict=True):
        if value is not None and not (isinstance(value, Real) and _fits_a_float(value)):
            huge = isinstance(value, Real) and not isinstance(value, float)
            shown = "a number too large for a float" if huge else f"{value!r:.60}"
            raise BadValues(
                f"{who} returned {shown} for {name}; return a finite number, or None where the function does not apply"
            )
    return [None if value is None else float(value) for value in values]
