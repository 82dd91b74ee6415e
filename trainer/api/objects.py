"""Check the objects that `train` and `evaluate` take, and put their names in the config."""

from __future__ import annotations

import inspect
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from rewards.errors import UserError
from rewards.verifiers import Verifier
from trainer.api.names import function_name, method_section, rows_name
from trainer.config import Config, EvalConfig, SourceConfig
from trainer.methods import Method
from trainer.runs.objects import Objects, OnStep
from trainer.unread import warn_of_unread

log = logging.getLogger(__name__)

Reward = Callable[..., Any]
Rewards = Reward | Sequence[Reward | str] | Mapping[str, Reward]
Data = Iterable[Mapping[str, Any]]
Rows = list[dict[str, Any]]
EvalData = Data | Mapping[str, Data]

RECORDED_NAME = re.compile(r"[\w.]+\.\w+#[0-9a-f]{8}")  # as config.yaml has it, to resume with a changed function
# An argument, and the keys that it takes the place of. The first is read whenever the object is.
REPLACES = {
    "rewards": ["reward.functions"],
    "method": ["method._target_", "method.*"],
    "data": ["data.name", "data.path", "data.subset", "data.split"],
    "eval_data": ["eval.name", "eval.path", "eval.subset", "eval.split"],
}


def adopt_objects(
    config: Config,
    rewards: Rewards | None,
    data: Data | None,
    eval_data: EvalData | None,
    method: Method | None,
    on_step: OnStep | None,
) -> Objects:
    """This changes `config`, which must be the call's own copy."""
    functions: dict[str, Reward] = {}
    if rewards is not None:
        config.reward.functions, functions = _name_rewards(rewards)
    if method is not None:
        if isinstance(method, str):
            raise UserError(f"method= takes an instance; choose one by name with load_config('method={method}')")
        if inspect.isclass(method):
            raise UserError(f"method= takes an instance, and not the class; write method={method.__name__}()")
        config.method = method_section(method)
    rows = None if data is None else _adopt_rows(config.data, data, "data")
    eval_rows, eval_sets = (None, {}) if eval_data is None else _adopt_eval(config.eval, eval_data)
    if eval_rows and config.command == "sft":
        config.sft.evaluate = True  # as naming a set does
    if on_step is not None and (not callable(on_step) or inspect.iscoroutinefunction(on_step)):
        raise UserError(f"on_step= must be a plain function that takes a step's metrics, not {on_step!r:.60}")
    return Objects(functions, method, rows, eval_rows, on_step, owns_process=False, eval_sets=eval_sets)


def adopt_verifier(config: Config, verifier: Verifier | str | None) -> dict[str, Verifier]:
    """The function by the name that `reward.verifier` now has."""
    if verifier is None:
        return {}
    if not isinstance(verifier, str) and (not callable(verifier) or inspect.isclass(verifier)):
        raise UserError(f"verifier=: {verifier!r:.60} is not a function; give one, or an instance that is callable")
    if config.reward.verifier:
        log.warning("reward.verifier has no effect: verifier= is given")
    name = config.reward.verifier = verifier if isinstance(verifier, str) else "".join(function_name(verifier))
    return {} if isinstance(verifier, str) else {name: verifier}


def warn_of_unused(config: Config, objects: Objects, user_keys: Mapping[str, str]) -> None:
    """Of keys that an object replaces, and of keys and objects that the command does not read."""
    if os.environ.get("RANK", "0") != "0":
        return
    keys = dict(user_keys)
    for argument, patterns in REPLACES.items():
        if getattr(objects, argument) in (None, {}):
            continue
        replaced = [keys.pop(key) for key in list(keys) if any(fnmatchcase(key, pattern) for pattern in patterns)]
        if replaced := [written for written in replaced if written != "eval=none"]:
            verb = "has" if len(replaced) == 1 else "have"
            log.warning("%s %s no effect: %s= is given", ", ".join(replaced), verb, argument)
        keys[patterns[0]] = f"{argument}="
    warn_of_unread([(config, keys)])
    if objects.on_step and config.command == "evaluate":
        log.warning("on_step= has no effect: an evaluation takes no steps")


def _name_rewards(rewards: Rewards) -> tuple[list[str], dict[str, Reward]]:
    """The entries of `reward.functions`, and the function of each that is not to be imported."""
    if isinstance(rewards, Mapping):
        named = {_chosen_name(name): _checked(function) for name, function in rewards.items()}
        return list(named), named

    items = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
    names = [(item, "") if isinstance(item, str) else function_name(_checked(item)) for item in items]
    totals = Counter(path for path, _ in names)
    so_far: Counter[str] = Counter()
    entries, functions = [], {}
    for item, (path, digest) in zip(items, names, strict=True):
        so_far[path] += 1
        number = f"_{so_far[path]}" if digest and totals[path] > 1 else ""  # lambda_1, lambda_2
        entries.append(path + number + digest)
        if callable(item):
            functions[entries[-1]] = item
    return entries, functions


def _chosen_name(name: object) -> str:
    if isinstance(name, str) and RECORDED_NAME.fullmatch(name):
        return name
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
        raise UserError(f"rewards=: the name {name!r:.60} must be made of letters, digits, _ and -")
    return f"__main__.{name}"


def _checked(function: Any) -> Reward:
    if not callable(function) or inspect.isclass(function):
        raise UserError(f"rewards=: {function!r:.60} is not a function; give functions, or instances that are callable")
    return function


def _adopt_eval(settings: EvalConfig, data: Any) -> tuple[Rows, dict[str, Rows]]:
    """The rows of the first set, and those of any others by label. A dict of tables takes the place of every set."""
    if not _is_several(data):
        settings.label = "eval_data" if settings.sets else None
        return _adopt_rows(settings, data, "eval_data"), {}
    (first, table), *others = data.items()
    sets: dict[str, Rows] = {label: _read_rows(rows, f"eval_data[{label!r}]") for label, rows in others}
    if dropped := [label for label in settings.sets if label not in sets]:
        log.warning("eval.sets %s are left out: eval_data= names the sets", ", ".join(dropped))
    settings.label = first if sets else None
    settings.sets = {
        label: {
            key: value for key, value in settings.sets.get(label, {}).items() if key not in ("path", "subset", "split")
        }
        | {"name": rows_name(rows)}
        for label, rows in sets.items()
    }
    return _adopt_rows(settings, table, "eval_data"), sets


def _is_several(data: Any) -> bool:
    """A plain dict of tables. A DatasetDict also holds its training split, and a dict of columns is one table."""

    def is_table(one: Any) -> bool:
        rows = isinstance(one, list | tuple) and all(isinstance(row, Mapping) for row in one)
        return rows or hasattr(one, "with_format") or hasattr(one, "columns")

    return type(data) is dict and bool(data) and all(map(is_table, data.values()))


def _adopt_rows(source: SourceConfig, data: Any, argument: str) -> list[dict[str, Any]]:
    rows = _read_rows(data, argument)
    source.name, source.path, source.subset, source.split = rows_name(rows), None, None, type(source).split
    if source.limit is not None and 0 < source.limit < len(rows):  # a preset may have set it
        key = argument.removesuffix("_data")
        log.info("%s.limit keeps %d of the %d rows of %s=", key, source.limit, len(rows), argument)
    return rows


def _read_rows(data: Any, argument: str) -> list[dict[str, Any]]:
    from evaluation.files.tables import dataset_rows

    wanted = f"{argument}= takes a datasets.Dataset or a list of dicts"
    if isinstance(data, str | os.PathLike):
        key = argument.removesuffix("_data")
        raise UserError(f"{wanted}; name a file in {key}.path, or a Hub set in {key}.name")
    if isinstance(data, Mapping):
        raise UserError(f"{wanted}; take one split of a DatasetDict, or pass columns through Dataset.from_dict")
    if hasattr(data, "with_format"):
        data = dataset_rows(data)
    elif hasattr(data, "iloc") and hasattr(data, "columns"):  # pandas, which marks an empty cell with NaN
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    elif not isinstance(data, Iterable):
        raise UserError(f"{wanted}, not {data!r:.60}")

    rows = []
    for number, row in enumerate(data, start=1):
        if not isinstance(row, Mapping) or not all(isinstance(column, str) for column in row):
            raise UserError(f'{argument}=, row {number}: expected named columns, such as {{"problem": "..."}}')
        rows.append({column: _plain_cell(cell) for column, cell in row.items()})
    if not rows:
        raise UserError(f"{argument}= has no rows")
    return rows


def _plain_cell(cell: Any) -> Any:
    """numpy's numbers and arrays, as a file would give them."""
    return cell.tolist() if type(cell).__module__ == "numpy" else cell
