"""Call reward functions as TRL calls them, and add up their values with weights."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import mean
from types import SimpleNamespace
from typing import Any

from rewards.errors import UserError
from rewards.functions import correctness
from rewards.user_code.blame import describe
from rewards.user_code.calls import BadValues, Call, Values, run_calls
from rewards.user_code.loading import resolve, short_name

log = logging.getLogger(__name__)

# This bounds the search for the row that made a function fail, since the run is saved only afterwards.
SEARCH_SECONDS = 10.0


class RewardMix:
    """A row's reward is the weighted sum of the functions that apply to it, then clamped."""

    def __init__(
        self,
        functions: Sequence[str],
        weights: Sequence[float] | None = None,
        clamp: Sequence[float] | None = None,
        given: Mapping[str, Callable[..., Any]] | None = None,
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
    ) -> tuple[list[float], dict[str, Values]]:
        """Return each row's total, and each function's values by name. `step` counts the finished steps.

        What a function passes to `log_metric` comes back too, as `function/metric`, with its mean on every row.
        The columns that it passes to `log_extra` are put in `extra`, as `function/column`.
        """
        if not completions:
            return [], {name: [] for name in self.names}
        rows = {**columns, "prompts": prompts, "completions": completions}
        state = SimpleNamespace(global_step=step, max_steps=max_steps)
        metrics: dict[str, list[float]] = {}
        logged: dict[str, list[Any]] = {}
        calls = {
            name: Call(path, function, rows, row_names, self._hooks(name, state, metrics, logged))
            for name, (path, function) in zip(self.names, self._functions.items(), strict=True)
            if function is not correctness
        }
        run_calls(list(calls.values()))
        for call in calls.values():
            if isinstance(call.error, BadValues):
                raise UserError(str(call.error))
            if call.error is not None:
                cause = describe(call.error)
                where = _failing_row(call, cause) or f"the batch that starts with {row_names[0]}"
                raise UserError(f"reward function {call.path} failed on {where}: {cause}") from call.error
        for name, cells in logged.items():
            if len(cells) != len(completions):
                fault = f"has {len(cells)} values for {len(completions)} completions"
                self._warn_once(f"extra/{name}", f"log_extra: {name} {fault}, and is not recorded; give one for each")
            elif extra is not None:
                extra[name] = cells
        verdicts: Values = [float(verdict) for verdict in correct]
        parts = dict.fromkeys(self.names, verdicts)  # The grader has run already, so `correctness` is not called.
        parts |= {name: call.values or [] for name, call in calls.items()}
        totals = [self._total(name, values) for name, *values in zip(row_names, *parts.values(), strict=True)]
        return totals, parts | {name: [mean(values)] * len(totals) for name, values in metrics.items()}

    def _total(self, row_name: str, values: Values) -> float:
        if all(value is None for value in values):
            self._warn_once("none", f"every reward function returned None for {row_name}; such rows are left out")
        total = sum(weight * value for weight, value in zip(self._weights, values, strict=True) if value is not None)
        if not math.isfinite(total):
            raise UserError(f"the weighted rewards of {row_name} overflow; scale them down")
        return float(min(max(total, self._low), self._high))

    def _hooks(
        self, name: str, state: SimpleNamespace, metrics: dict[str, list[float]], extra: dict[str, list[Any]]
    ) -> dict[str, Any]:
        """Make the arguments that TRL passes beside the columns."""
        prefix = name

        def log_metric(name: str, value: float) -> None:
            metrics.setdefault(f"{prefix}/{name}", []).append(float(value))

        def log_extra(column: str, values: list[Any]) -> None:
            extra.setdefault(f"{prefix}/{column}", []).extend(values if isinstance(values, Iterable) else [values])

        return {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            log.warning(message)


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
