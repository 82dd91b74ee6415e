"""Check the objects that `train` and `evaluate` take, and put their names in the config."""

import inspect
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from evaluation.files.keys import matches_any
from rewards.errors import UserError
from rewards.verifiers import Verifier
from trainer.api.names import function_name, method_section, rows_name
from trainer.config import Config, EvalConfig, SourceConfig, warn_of_unread
from trainer.config.training import SELECTORS
from trainer.envs import Environment
from trainer.methods import Method
from trainer.objects import Objects, OnStep

log = logging.getLogger(__name__)

Reward = Callable[..., Any]
Rewards = Reward | Sequence[Reward | str] | Mapping[str, Reward]
Data = Iterable[Mapping[str, Any]]
Rows = list[dict[str, Any]]
EvalData = Data | Mapping[str, Data]
Tools = Sequence[Callable[..., Any] | str]
MakeEnv = Callable[[], Environment]

# A user may give a function the name that config.yaml has for it, to resume a run after changing the function.
RECORDED_NAME = re.compile(r"[\w.]+\.\w+#[0-9a-f]{8}")
# Each argument takes the place of these keys. The object is read whenever the first of them would be.
REPLACES = {
    "rewards": ["reward.functions"],
    "method": ["method._target_", "method.*"],
    "selector": ["selector.name", "selector.args*"],
    "data": ["data.name", "data.path", "data.subset", "data.split"],
    "eval_data": ["eval.name", "eval.path", "eval.subset", "eval.split"],
}


def adopt_objects(
    config: Config,
    rewards: Rewards | None = None,
    data: Data | None = None,
    eval_data: EvalData | None = None,
    method: Method | None = None,
    on_step: OnStep | None = None,
    tools: Tools | None = None,
    env: MakeEnv | None = None,
    verifier: Verifier | str | None = None,
    selector: Any = None,
) -> Objects:
    """Check the objects, and write their names into `config`, which must be the call's own copy."""
    functions: dict[str, Reward] = {}
    if rewards is not None:
        config.reward.functions, functions = _name_rewards(rewards)
    if method is not None:
        if isinstance(method, str):
            raise UserError(f"method= takes an instance; choose one by name with load_config('method={method}')")
        if inspect.isclass(method):
            raise UserError(f"method= takes an instance, and not the class; write method={method.__name__}()")
        config.method = method_section(method)
    if selector is not None:
        if isinstance(selector, str) or inspect.isclass(selector):
            raise UserError("selector= takes an instance; to choose one by name, set selector.name")
        config.selector.args = method_section(selector)
        target = config.selector.args.pop("_target_")
        config.selector.name = next((name for name, path in SELECTORS.items() if path == target), target)
    rows = None if data is None else _adopt_rows(config.data, data, "data")
    eval_rows, eval_sets = (None, {}) if eval_data is None else _adopt_eval(config.eval, eval_data)
    if eval_rows and config.command == "sft":
        config.sft.evaluate = True  # Naming a set turns this on too.
    if on_step is not None and (not callable(on_step) or inspect.iscoroutinefunction(on_step)):
        raise UserError(f"on_step= must be a plain function that takes a step's metrics, not {on_step!r:.60}")
    for key, given in {"rollout.tools": tools, "rollout.env": env, "reward.verifier": verifier}.items():
        if given is not None and attrgetter(key)(config):
            log.warning("%s has no effect: %s= is given", key, key.partition(".")[2])

    world: dict[str, Any] = {}
    verifiers: dict[str, Verifier] = {}
    if tools is not None:
        for tool in (tools := _listed(tools)):
            if not (isinstance(tool, str) or inspect.isroutine(tool)):
                raise UserError(f"tools=: {tool!r:.60} is not a function; give a list of typed functions")
        config.rollout.tools = [_enter(tool, world) for tool in tools]
    if env is not None:
        if not (isinstance(env, str) or callable(env)):
            raise UserError(f"env= takes the class, as each episode needs an instance; write env={type(env).__name__}")
        config.rollout.env = _enter(env, world)
    if verifier is not None:
        config.reward.verifier = (
            verifier if isinstance(verifier, str) else _enter(_checked(verifier, "verifier"), verifiers)
        )
    return Objects(
        functions,
        method,
        rows,
        eval_rows,
        on_step,
        owns_process=False,
        eval_sets=eval_sets,
        world=world,
        verifiers=verifiers,
        selector=selector,
    )


def warn_of_unused(config: Config, objects: Objects, user_keys: Mapping[str, str]) -> None:
    """Warn of keys that an object replaces, and of keys and objects that the command does not read."""
    if os.environ.get("RANK", "0") != "0":
        return
    keys = dict(user_keys)
    for argument, patterns in REPLACES.items():
        if getattr(objects, argument) in (None, {}):
            continue
        replaced = [keys.pop(key) for key in list(keys) if matches_any(key, patterns)]
        if replaced := [written for written in replaced if written != "eval=none"]:
            verb = "has" if len(replaced) == 1 else "have"
            log.warning("%s %s no effect: %s= is given", ", ".join(replaced), verb, argument)
        keys[patterns[0]] = f"{argument}="
    warn_of_unread([(config, keys)])
    if objects.on_step and config.command == "evaluate":
        log.warning("on_step= has no effect: an evaluation takes no steps")


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def _enter(item: Any, by_name: dict[str, Any]) -> str:
    """Enter an object under its name, and return that name. Text is a name already."""
    if isinstance(item, str):
        return item
    if by_name.setdefault(name := "".join(function_name(item)), item) != item:
        raise UserError(f"tools= has two functions named {item.__name__}; rename one")
    return name


def _name_rewards(rewards: Rewards) -> tuple[list[str], dict[str, Reward]]:
    """Give the entries of `reward.functions`, and the function behind each entry that is not to be imported."""
    if isinstance(rewards, Mapping):
        named = {_chosen_name(name): _checked(function) for name, function in rewards.items()}
        return list(named), named

    items = _listed(rewards)
    names = [(item, "") if isinstance(item, str) else function_name(_checked(item)) for item in items]
    totals = Counter(path for path, _ in names)
    so_far: Counter[str] = Counter()
    entries, functions = [], {}
    for item, (path, digest) in zip(items, names, strict=True):
        so_far[path] += 1
        number = f"_{so_far[path]}" if digest and totals[path] > 1 else ""  # This gives lambda_1, lambda_2 and so on.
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


def _checked(function: Any, argument: str = "rewards") -> Callable[..., Any]:
    if not callable(function) or inspect.isclass(function):
        raise UserError(f"{argument}=: {function!r:.60} is not a function; give one, or an instance that is callable")
    return function


def _adopt_eval(settings: EvalConfig, data: Any) -> tuple[Rows, dict[str, Rows]]:
    """Give the rows of the first set, and those of any others by label. A dict of tables replaces every set."""
    if not _is_several(data):
        settings.label = "eval_data" if settings.sets else None
        return _adopt_rows(settings, data, "eval_data"), {}
    (first, table), *others = data.items()
    sets: dict[str, Rows] = {label: _read_rows(rows, f"eval_data[{label!r}]") for label, rows in others}
    if dropped := [label for label in settings.sets if label not in sets]:
        log.warning("eval.sets %s are left out: eval_data= names the sets", ", ".join(dropped))
    settings.label = first if sets else None
    earlier, settings.sets = settings.sets, {}
    for label, rows in sets.items():
        own = {key: value for key, value in earlier.get(label, {}).items() if key not in ("path", "subset", "split")}
        settings.sets[label] = own | {"name": rows_name(rows)}
    return _adopt_rows(settings, table, "eval_data"), sets


def _is_several(data: Any) -> bool:
    """Tell whether `data` is a plain dict of tables. A DatasetDict is not, since it holds a training split too."""

    def is_table(one: Any) -> bool:
        rows = isinstance(one, list | tuple) and all(isinstance(row, Mapping) for row in one)
        return rows or hasattr(one, "with_format") or hasattr(one, "columns")

    return type(data) is dict and bool(data) and all(map(is_table, data.values()))


def _adopt_rows(source: SourceConfig, data: Any, argument: str) -> Rows:
    rows = _read_rows(data, argument)
    source.name, source.path, source.subset, source.split = rows_name(rows), None, None, type(source).split
    if source.limit is not None and 0 < source.limit < len(rows):  # The user may not know of a limit that a preset set.
        key = argument.removesuffix("_data")
        log.info("%s.limit keeps %d of the %d rows of %s=", key, source.limit, len(rows), argument)
    return rows


def _read_rows(data: Any, argument: str) -> Rows:
    from evaluation.files.tables import dataset_rows

    wanted = f"{argument}= takes a datasets.Dataset or a list of dicts"
    if isinstance(data, str | os.PathLike):
        key = argument.removesuffix("_data")
        raise UserError(f"{wanted}; name a file in {key}.path, or a Hub set in {key}.name")
    if isinstance(data, Mapping):
        raise UserError(f"{wanted}; take one split of a DatasetDict, or pass columns through Dataset.from_dict")
    if hasattr(data, "with_format"):
        data = dataset_rows(data)
    elif hasattr(data, "iloc") and hasattr(data, "columns"):  # A pandas frame marks an empty cell with NaN.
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
    """Turn numpy's numbers and arrays into what a file would give."""
    return cell.tolist() if type(cell).__module__ == "numpy" else cell
