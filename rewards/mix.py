"""A weighted sum of reward functions, each called as TRL calls it."""

import asyncio
import importlib
import inspect
import logging
import math
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache
from numbers import Real
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from rewards.errors import UserError
from rewards.functions import correctness

log = logging.getLogger(__name__)

Values = list[float | None]


class RewardMix:
    """`functions` are dotted paths. A row's reward is the weighted sum of those that apply to it, then clamped."""

    def __init__(
        self, functions: Sequence[str], weights: Sequence[float] | None = None, clamp: Sequence[float] | None = None
    ) -> None:
        paths = list(functions)
        if not paths:
            raise UserError("reward.functions is empty; name at least one, such as rewards.correctness")
        if twice := [path for path in paths if paths.count(path) > 1]:
            raise UserError(f"reward.functions lists {twice[0]} twice; list it once and raise its weight")
        if weights is not None and len(weights) != len(paths):
            raise UserError(f"reward.weights has {len(weights)} values for {len(paths)} functions; give one for each")
        if weights is not None and not all(map(math.isfinite, weights)):
            raise UserError(f"reward.weights must be finite numbers, not {list(weights)}")
        if clamp is not None and not (len(clamp) == 2 and clamp[0] < clamp[1]):
            raise UserError(f"reward.clamp must be [low, high] with low below high, not {list(clamp)}")
        short = [path.rpartition(".")[2] for path in paths]
        self.names = [name if short.count(name) == 1 else path for name, path in zip(short, paths, strict=True)]
        self._functions = {path: _load(path) for path in paths}
        self._weights = [1.0] * len(paths) if weights is None else list(weights)
        self._low, self._high = clamp or (-math.inf, math.inf)
        self._warned: set[str] = set()

    def __call__(
        self,
        *,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        correct: Sequence[bool],
        row_names: Sequence[str],
        columns: Mapping[str, Sequence[Any]],
        step: int = 0,
        max_steps: int = 0,
    ) -> tuple[list[float], dict[str, Values]]:
        """Each row's total, and each function's values by name. `step` counts the steps that are already done.

        What a function passes to `log_metric` comes back too, as `function/metric`, with its mean on every row.
        """
        if not completions:
            return [], {name: [] for name in self.names}
        rows = {**columns, "prompts": prompts, "completions": completions}
        state = SimpleNamespace(global_step=step, max_steps=max_steps)
        metrics: dict[str, list[float]] = {}
        # All are started before any is awaited, so that async functions overlap.
        started = [
            _start(path, function, rows, self._hooks(name, state, metrics)) if function is not correctness else None
            for name, (path, function) in zip(self.names, self._functions.items(), strict=True)
        ]
        parts: dict[str, Values] = {}
        for name, (path, function), future in zip(self.names, self._functions.items(), started, strict=True):
            if future is None:
                parts[name] = [float(verdict) for verdict in correct]
            elif error := future.exception():
                row = _failing_row(path, function, rows, self._hooks(name, state, {}), error)
                where = f"the batch that starts with {row_names[0]}" if row is None else row_names[row]
                raise UserError(f"reward function {path} failed on {where}: {_describe(error)}") from error
            else:
                parts[name] = _checked(path, future.result(), row_names)
        totals = [self._total(name, values) for name, *values in zip(row_names, *parts.values(), strict=True)]
        return totals, parts | {name: [fmean(values)] * len(totals) for name, values in metrics.items()}

    def _total(self, row_name: str, values: Values) -> float:
        if all(value is None for value in values):
            self._warn_once("none", f"every reward function returned None for {row_name}; such rows get a reward of 0")
        total = sum(weight * value for weight, value in zip(self._weights, values, strict=True) if value is not None)
        if not math.isfinite(total):
            raise UserError(f"the weighted rewards of {row_name} overflow; scale them down")
        return float(min(max(total, self._low), self._high))

    def _hooks(self, name: str, state: SimpleNamespace, metrics: dict[str, list[float]]) -> dict[str, Any]:
        """The arguments that TRL passes beside the columns."""
        prefix = name

        def log_metric(name: str, value: float) -> None:
            metrics.setdefault(f"{prefix}/{name}", []).append(float(value))

        def log_extra(column: str, values: list[Any]) -> None:
            self._warn_once(f"extra/{column}", f"{prefix}: log_extra({column!r}) is not recorded; log_metric is")

        return {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            log.warning(message)


def _load(path: str) -> Callable[..., Any]:
    module_name, _, name = path.rpartition(".")
    if not module_name or name == "py" or not all(part.isidentifier() for part in path.split(".")):
        raise UserError(f"reward.functions: {path!r} is not a dotted path; write my_file.my_function")
    if os.getcwd() not in sys.path and "" not in sys.path:  # a console script does not put it there
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UserError(
            f"reward.functions: cannot import {module_name} for {path}, from {os.getcwd()}: {_describe(error)}"
        ) from error
    if not hasattr(module, name):
        mine = Path(f"{module_name}.py")
        if mine.exists() and str(mine.resolve()) != os.path.realpath(module.__file__ or ""):
            raise UserError(f"reward.functions: your {mine} has the name of an installed package; rename it")
        raise UserError(f"reward.functions: {module_name} has no {name!r}; check the spelling of {path}")
    function = getattr(module, name)
    if not callable(function) or inspect.isclass(function):
        raise UserError(f"reward.functions: {path} is not a function; name a function, or an instance that is callable")
    return function


def _start(
    path: str, function: Callable[..., Any], rows: Mapping[str, Sequence[Any]], hooks: dict[str, Any]
) -> Future[Any]:
    """Call by keyword, with fresh lists. A function without **kwargs gets only the arguments that it names."""
    arguments = {name: list(values) for name, values in rows.items()} | hooks
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if not variadic and parameter.default is parameter.empty and name not in arguments:
            raise UserError(f"reward function {path} needs {name!r}, which is not among {', '.join(sorted(rows))}")
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    future: Future[Any] = Future()
    try:
        result = function(**arguments)
        if inspect.isawaitable(result):
            return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
        future.set_result(result)
    except Exception as error:
        future.set_exception(error)
    return future


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole run, because clients and semaphores bind to the first that they meet."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _failing_row(
    path: str,
    function: Callable[..., Any],
    rows: Mapping[str, Sequence[Any]],
    hooks: dict[str, Any],
    error: BaseException,
) -> int | None:
    """The first row that raises the same error on its own."""
    for index in range(len(rows["completions"])):
        again = _start(path, function, {name: [values[index]] for name, values in rows.items()}, hooks).exception()
        if again and _describe(again) == _describe(error):
            return index
    return None


def _describe(error: BaseException) -> str:
    """One line, with the place in the user's own file."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    frames = [frame for frame in frames if "importlib" not in frame.filename]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}{place}"


def _checked(path: str, result: Any, row_names: Sequence[str]) -> Values:
    result = result.tolist() if hasattr(result, "tolist") else result  # an array or a tensor
    if isinstance(result, str | bytes | Mapping | set) or not hasattr(result, "__iter__"):
        raise UserError(
            f"reward function {path} returned {type(result).__name__}; return a list, one value a completion"
        )
    values = [value.tolist() if hasattr(value, "tolist") else value for value in result]
    if len(values) != len(row_names):
        raise UserError(
            f"reward function {path} returned {len(values)} values for {len(row_names)} completions, "
            f"starting with {row_names[0]}; return one for each"
        )
    for name, value in zip(row_names, values, strict=True):
        if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
            raise UserError(
                f"reward function {path} returned {value!r:.60} for {name}; "
                "return a finite number, or None where the function does not apply"
            )
    return [None if value is None else float(value) for value in values]
