"""Call reward functions as TRL calls them, and add up their values with weights."""

import inspect
import logging
import math
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from statistics import mean
from types import SimpleNamespace
from typing import Any

from rewards.errors import UserError
from rewards.functions import correctness
from rewards.user_code.blame import blame, describe
from rewards.user_code.calls import BadValues, Call, Values, run_calls
from rewards.user_code.loading import resolve, short_name

log = logging.getLogger(__name__)

# This bounds the search for the row that made a function fail, since the run is saved only afterwards.
SEARCH_SECONDS = 10.0
# A run gives every function these arguments, whatever the columns of its data.
FROM_THE_RUN = {"prompts", "completions", "completion_ids", "gold", "episodes", "truncated", "token_limits"}
FROM_THE_RUN |= {"trainer_state", "log_metric", "log_extra"}
Args = Mapping[str, Mapping[str, Any]]  # These are `reward.args`: each function's arguments, by the function's name.


class RewardMix:
    """A row's reward is the weighted sum of the functions that apply to it, then clamped."""

    def __init__(
        self,
        functions: Sequence[str],
        weights: Sequence[float] | None = None,
        clamp: Sequence[float] | None = None,
        given: Mapping[str, Callable[..., Any]] | None = None,
        args: Args | None = None,
    ) -> None:
        """Each of `functions` is a name to import or a key of `given`. A key may end in #HASH."""
        paths, given = list(functions), given or {}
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
        short = [short_name(path) for path in paths]
        self.names = [name if short.count(name) == 1 else path for name, path in zip(short, paths, strict=True)]
        self._functions = {path: given[path] if path in given else resolve(path) for path in paths}
        self._weights = [1.0] * len(paths) if weights is None else list(weights)
        self._low, self._high = clamp or (-math.inf, math.inf)
        self._warned: set[str] = set()
        self.is_async = False  # This turns true once a function has given something to await.
        self._args = {name: dict(own) for name, own in (args or {}).items()}
        functions_by_name = dict(zip(self.names, self._functions.values(), strict=True))
        for name, own in self._args.items():
            if name not in functions_by_name:
                raise UserError(f"reward.args.{name} names none of reward.functions, which are {', '.join(self.names)}")
            _check_arguments(name, functions_by_name[name], own)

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
        extra: dict[str, list[Any]] | None = None,
        sizes: Sequence[int] = (),
    ) -> tuple[list[float], dict[str, Values]]:
        """Return each row's total, and each function's values by name. `step` counts the finished steps.

        What a function passes to `log_metric` comes back too, as `function/metric`, with its mean on every row.
        The columns that it passes to `log_extra` are put in `extra`, as `function/column`.
        With `sizes`, each function gets one call for each batch of that many rows, and async calls all run together.
        """
        if not completions:
            return [], {name: [] for name in self.names}
        rows = {**columns, "prompts": prompts, "completions": completions}
        if fault := clash(self._args, rows):
            raise UserError(fault)
        state = SimpleNamespace(global_step=step, max_steps=max_steps)
        batches = [_Batch(slice(*ends)) for ends in pairwise([0, *accumulate(sizes or [len(completions)])])]
        for batch in batches:
            own, names = {name: values[batch.rows] for name, values in rows.items()}, row_names[batch.rows]
            batch.calls = {
                name: Call(path, function, own, names, batch.hooks(name, state) | self._args.get(name, {}))
                for name, (path, function) in zip(self.names, self._functions.items(), strict=True)
                if function is not correctness
            }
        self._run([call for batch in batches for call in batch.calls.values()])

        verdicts: Values = [float(verdict) for verdict in correct]
        parts = dict.fromkeys(self.names, verdicts)  # The grader has run already, so `correctness` is not called.
        for name in batches[0].calls:
            parts[name] = [value for batch in batches for value in batch.calls[name].values or []]
        totals = [self._total(name, values) for name, *values in zip(row_names, *parts.values(), strict=True)]
        for batch in batches:
            size = len(row_names[batch.rows])
            for name, values in batch.metrics.items():
                parts.setdefault(name, [None] * len(totals))[batch.rows] = [mean(values)] * size
            for name, cells in batch.extra.items():
                if len(cells) != size:
                    fault = f"has {len(cells)} values for {size} completions, and is not recorded; give one for each"
                    self._warn_once(f"extra/{name}", f"log_extra: {name} {fault}")
                elif extra is not None:
                    extra.setdefault(name, [None] * len(totals))[batch.rows] = cells
        return totals, parts

    def is_scored(self, values: Mapping[str, float | None]) -> bool:
        """Say whether a row with these values has a reward. It has none if a function that always applies gave None."""
        functions = zip(self.names, self._functions.values(), strict=True)
        failed = any(values[name] is None and getattr(one, "always_applies", False) is True for name, one in functions)
        return not failed and any(values[name] is not None for name in self.names)

    def _run(self, calls: list[Call]) -> None:
        run_calls(calls)
        self.is_async |= any(call.is_async for call in calls)
        for call in calls:
            if isinstance(call.error, BadValues):
                raise UserError(str(call.error))
            if call.error is not None:
                cause = describe(call.error)
                where = _failing_row(call, cause) or f"the batch that starts with {call.row_names[0]}"
                raise UserError(f"reward function {call.path} failed on {where}: {cause}") from call.error

    def _total(self, row_name: str, values: Values) -> float:
        if all(value is None for value in values):
            self._warn_once("none", f"every reward function returned None for {row_name}; such rows are left out")
        total = sum(weight * value for weight, value in zip(self._weights, values, strict=True) if value is not None)
        if not math.isfinite(total):
            raise UserError(f"the weighted rewards of {row_name} overflow; scale them down")
        return float(min(max(total, self._low), self._high))

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            log.warning(message)


@dataclass
class _Batch:
    """The rows that go into one call of each function, and what the functions logged about them."""

    rows: slice
    calls: dict[str, Call] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extra: dict[str, list[Any]] = field(default_factory=dict)

    def hooks(self, prefix: str, state: SimpleNamespace) -> dict[str, Any]:
        """Make the arguments that TRL passes beside the columns."""

        def log_metric(name: str, value: float) -> None:
            self.metrics.setdefault(f"{prefix}/{name}", []).append(float(value))

        def log_extra(column: str, values: list[Any]) -> None:
            cells = values if isinstance(values, Iterable) else [values]
            self.extra.setdefault(f"{prefix}/{column}", []).extend(cells)

        return {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}


def clash(args: Args, columns: Container[str]) -> str | None:
    """Describe the first of `reward.args` that has the name of a column, since a function could get only one."""
    for function, own in args.items():
        for name in filter(columns.__contains__, own):
            return f"reward.args.{function}.{name} has the name of a column of the data; rename one of them"
    return None


def _check_arguments(name: str, function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    """The function must name each argument, since its **kwargs would swallow a mistyped one."""
    with blame(f"reward function {name} has no signature"):
        parameters = inspect.signature(function).parameters.values()
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    defaults = {one.name: one.default for one in named if one.name not in FROM_THE_RUN}
    for argument, value in given.items():
        key, kind = f"reward.args.{name}.{argument}", type(defaults.get(argument))
        if argument in FROM_THE_RUN:
            raise UserError(f"{key} is an argument that the run gives; leave it out")
        if argument not in defaults:
            raise UserError(f"unknown key {key}: {name} takes {', '.join(defaults) or 'no arguments of its own'}")
        if kind is bool and not isinstance(value, bool | None):
            raise UserError(f"{key} must be true or false, not {value}")
        if kind in (int, float) and type(value) in (str, bool):
            raise UserError(f"{key} must be a number, not {value}")


def _failing_row(call: Call, cause: str) -> str | None:
    """Find the first row that raises the same error when the function gets that row alone."""
    give_up = time.monotonic() + SEARCH_SECONDS
    for index, row_name in enumerate(call.row_names):
        row = {name: [values[index]] for name, values in call.rows.items()}
        again = replace(call, rows=row, row_names=[row_name], error=None)
        try:
            run_calls([again])
        except KeyboardInterrupt:
            log.warning("reward function %s failed: %s", call.path, cause)
            raise
        if again.error is not None and describe(again.error) == cause:
            return row_name
        if time.monotonic() > give_up:
            break
    return None
