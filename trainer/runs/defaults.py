"""Give their values to the defaults that follow other keys, or the run that a model came from. This imports no torch.

A key is open while nobody has chosen its value. `settle` gives each open key its value, and may be called again after
the config has changed. A run, a sweep or a contest that has begun keeps the values that it began with.
"""

import copy
import copyreg
import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from evaluation.files.keys import Settings
from evaluation.files.runs import CONTEST_FILE, read_contest
from rewards.errors import UserError
from trainer.config import KEYS, Config, check_config, override, typed_config
from trainer.config.data import SEED_ROWS
from trainer.runs.folder import begun_record, has_progress
from trainer.system.run_config import EPISODE_KEYS, FORMAT_KEYS, find_run, trained_format

log = logging.getLogger(__name__)

LR, NEW_TOKENS, REWARDS = "optim.lr", "eval.max_new_tokens", "reward.functions"
STICKY = [name for name, key in KEYS.items() if key.sticky]
DATA_KEYS = [name for name in KEYS if name.startswith("data.") and name not in STICKY]
ENV_ARGS, SET_NAMES = "rollout.env_args", ("data.name", "eval.name")
MAY_BE_OPEN = (*STICKY, NEW_TOKENS, REWARDS, "prompt.max_tokens", "eval.name", *FORMAT_KEYS, *EPISODE_KEYS, *DATA_KEYS)
# A model's folder may come from anybody, so its record may name only Tether's own tools for the model to call.
SHIPPED = re.compile(r"trainer\.envs\.\w+")

# It takes new values by dotted key, and gives all the values with interpolations resolved, and the sweep's folder.
Resolve = Callable[[Settings], tuple[dict[str, Any], Path | None]]


class OpenKey(NamedTuple):
    plain: Any  # The files gave the key this value, before any rule.
    placed: Any  # This very object is in the config, so even assigning an equal value closes the key.
    value: Any  # A copy of that object shows whether a list has been changed in place.


@dataclass
class History:
    """Who chose the values of a config. It is stored in the config's `history` slot."""

    open: dict[str, OpenKey]
    kept: Settings = field(default_factory=dict)  # A run began with these values, in place of today's defaults.
    given: Mapping[str, str] = field(default_factory=dict)  # The user set these keys, and wrote each in this way.
    loaded: dict[str, Any] | None = None  # These values from `build_config` show what has been edited since.


def build_config(
    written: dict[str, Any],
    given: Mapping[str, str],
    resolve: Resolve,
    whole: bool = False,
    awaits_objects: bool = False,
) -> Config:
    """Turn what the files and the command line hold into a typed, settled and checked config.

    `written` still has its interpolations. A `whole` config, such as a run's .hydra/config.yaml, leaves no key open.
    """
    values = _settings(written)
    chosen = {*given, *(key for key in MAY_BE_OPEN if "${" in str(values.get(key)))}
    # A preset's rate and rewards count as chosen. Its other values are only where the rules start from.
    chosen |= {key for key, blank in ((LR, None), (REWARDS, KEYS[REWARDS].default)) if values.get(key, blank) != blank}
    config = typed_config(resolve({} if LR in chosen else {LR: KEYS[LR].default})[0])
    config.history = History({key: _opened(config, key) for key in MAY_BE_OPEN if not whole and key not in chosen})

    def resolve_again(before: Config, changes: Settings) -> tuple[Config, Path | None]:
        """Let the interpolations see the settled values. The name of the folder may depend on them."""
        resolved, sweep = resolve({key: one.value for key, one in open_keys(before).items()} | changes)
        return carry_open(before, typed_config(resolved)), sweep

    settle(config)
    names_a_set = config.command == "sft" and "sft.evaluate" not in given and {"eval.name", "eval.path"} & given.keys()
    changes = {"sft.evaluate": bool(config.eval.name or config.eval.path)} if names_a_set else {}
    config, sweep = resolve_again(config, changes)
    if folder := config.output_dir:
        preset = {} if whole else _former_preset(config, Path(folder), given)
        if kept := settle(config, Path(folder), sweep) | preset:
            config = resolve_again(config, preset)[0]
            config.output_dir, config.history.kept = folder, kept
    check_config(config, awaits_objects)
    config.history.given, config.history.loaded = dict(given), asdict(config)
    return config


def history(config: Config) -> History:
    """Give the config's history. In a config that was built by hand, the keys that have their defaults are open."""
    if hasattr(config, "history"):
        return config.history
    values, defaults = _settings(vars(config)), _settings(vars(Config()))
    untouched = [
        key for key in MAY_BE_OPEN if values[key] is defaults[key] or (key != LR and values[key] == defaults[key])
    ]
    return History({key: _opened(config, key) for key in untouched})


def open_keys(config: Config) -> dict[str, OpenKey]:
    """Give the keys that are still open, which leaves out those that have been set by hand."""
    keys = history(config).open
    return {key: one for key, one in keys.items() if attrgetter(key)(config) is one.placed and one.placed == one.value}


def carry_open(source: Config, target: Config) -> Config:
    """Give `target`, which is a copy of `source`, the same history and so the same open keys."""
    return _with_history(target, replace(history(source), open=open_keys(source)))


def _with_history(config: Config, past: History) -> Config:
    keys = {key: one._replace(placed=attrgetter(key)(config)) for key, one in past.open.items()}
    config.history = replace(past, open=keys)
    return config


def _unpickled(values: dict[str, Any], past: History) -> Config:
    config = Config()
    vars(config).update(values)
    return _with_history(config, past)


# Pickle does not keep the identity of a number, so the open keys of a copy must be placed again.
copyreg.pickle(Config, lambda config: (_unpickled, (vars(config), replace(history(config), open=open_keys(config)))))


def with_command(config: Config, command: str) -> Config:
    """Give the config that the same command line would give under another command."""
    other = copy.deepcopy(config)
    other.command = command
    settle(other)
    return other


def follows_default(config: Config, key: str) -> bool:
    return key in open_keys(config) and key not in kept_values(config)


def kept_values(config: Config) -> Settings:
    return history(config).kept


def warn_of_kept(config: Config) -> None:
    if kept := [override(key, value) for key, value in kept_values(config).items() if key == LR or key not in STICKY]:
        log.warning("%s keeps the values it began with: %s", config.output_dir, " ".join(kept))


def default_rate(optim: str, adapter: str, command: str) -> float:
    """LoRA takes ten times the rate of full tuning, and SFT ten times that of RL. Dimuon trains only LoRA factors."""
    if optim == "dimuon":
        return 3e-3 if command == "sft" else 3e-4
    return (1e-6, 1e-5, 1e-4)[(adapter != "none") + (command == "sft")]


def settle(
    config: Config, folder: Path | None = None, sweep: Path | None = None, model_folder: Path | None = None
) -> Settings:
    """Give the open keys their values, and return those that `folder`, or the `sweep` around it, keeps as they were.

    `model_folder` is where a model from the Hub has been fetched to.
    """
    keys = open_keys(config)
    plain = _settings(vars(config)) | {key: one.plain for key, one in keys.items()}
    derived = _derive(plain) | _seeds_by_default(plain, keys)
    values = plain | derived | _from_origin(plain, keys, model_folder or Path(config.model.name).resolve())
    if folder and (begun := _begun(folder)):
        earlier = {
            key: begun[key]
            for key in keys.keys() & begun.keys()
            if begun[key] == plain[key] or (key in STICKY and begun[key] is not None)
        }
        # A contest whose design has a rate centres every arm on it, even where that equals today's default.
        kept = {key: was for key, was in earlier.items() if was != values[key] or (key == LR and CONTEST_FILE in begun)}
    else:
        earlier = _like_older_jobs(plain, derived, _jobs(sweep, folder)) if sweep and folder else {}
        kept = {key: was for key, was in earlier.items() if key in keys and was != values[key]}

    for key in keys:
        section, name = key.split(".")
        setattr(getattr(config, section), name, copy.deepcopy(kept.get(key, values[key])))
        keys[key] = _opened(config, key)._replace(plain=plain[key])
    config.history = replace(history(config), open=keys, kept={key: kept[key] for key in keys if key in kept})
    return config.history.kept


def unchosen_episodes(config: Config, model_folder: Path) -> Settings:
    """Give the tools and the environment that the evaluated model was trained with, where the config says nothing."""
    trained = trained_format(found[1]) if (found := find_run(model_folder)) else {}
    unchosen = [key for key in EPISODE_KEYS if follows_default(config, key) and not attrgetter(key)(config)]
    if "rollout.env" not in unchosen and config.rollout.env != trained.get("rollout.env"):
        trained.pop(ENV_ARGS, None)  # They were the arguments of another environment.
    return {key: trained[key] for key in unchosen if trained.get(key)}


def _derive(settings: Settings) -> Settings:
    """Give the defaults that follow from a config's other keys."""
    command, functions = settings["command"], settings[REWARDS]
    derived = {key: settings[key] for key in STICKY if key in settings}
    derived[LR] = default_rate(settings["optim.name"], settings["adapter.name"], command)
    if command in ("train", "preflight", "contest"):
        derived[NEW_TOKENS] = max(settings[NEW_TOKENS], _longest_completion(settings))
    if settings["rollout.env"] and settings["reward.weights"] is None and "rewards.environment" not in functions:
        derived[REWARDS] = [*functions, "rewards.environment"]
    return derived


def _seeds_by_default(settings: Settings, open_keys: Collection[str]) -> Settings:
    """Give an environment seeds in place of MATH, and then of MATH-500, unless somebody chose those sets."""

    def is_default(section: str) -> bool:
        name = f"{section}.name"
        return name in open_keys and settings[name] == KEYS[name].default and not settings[f"{section}.path"]

    if not settings["rollout.env"] or not (is_default("data") or settings["data.name"] == SEED_ROWS):
        return {}
    sections = ["eval"] if settings["command"] == "sft" else ["data", "eval"]  # SFT learns from solutions.
    return {f"{section}.name": SEED_ROWS for section in sections if is_default(section)}


def _from_origin(settings: Settings, open_keys: Iterable[str], model_folder: Path) -> Settings:
    """Give the values with which an evaluation asks a run's model as that run did, and gives it as much room."""
    found = find_run(model_folder) if settings["command"] == "evaluate" else None
    if found is None:
        return {}
    record, chosen = _settings(found[1]), set(MAY_BE_OPEN) - set(open_keys) | {ENV_ARGS}
    trained = trained_format(found[1])
    trained["prompt.max_tokens"] = max(record["prompt.max_tokens"], settings["prompt.max_tokens"])
    if record["command"] == "train":
        trained[NEW_TOKENS] = max(settings[NEW_TOKENS], _longest_completion(record))
    if "prompt.style" in chosen:  # A choice of `prompt=` stands as a whole.
        chosen |= {key for key in trained if key.startswith("prompt.")}
    if chosen & {"prompt.shots", *DATA_KEYS}:  # The data serves only to find the run's worked examples.
        chosen |= set(DATA_KEYS)
    code = [*trained.get("rollout.tools", []), *filter(None, [trained.get("rollout.env")])]
    if not all(map(SHIPPED.fullmatch, code)):
        chosen |= set(EPISODE_KEYS)
    return {key: value for key, value in trained.items() if key not in chosen}


def _longest_completion(settings: Settings) -> int:
    stages = [stage if isinstance(stage, dict) else asdict(stage) for stage in settings["curriculum.stages"]]
    return max(stage.get("max_new_tokens") or settings["rollout.max_new_tokens"] for stage in stages or [{}])


def _like_older_jobs(plain: Settings, derived: Settings, jobs: Iterable[Settings]) -> Settings:
    """Give a sweep's waiting job the defaults that its older jobs began with, if they would get the same ones today."""
    earlier: Settings = {}
    for job in jobs:
        if job.get("rollout.env") and job.get("data.name") == plain["data.name"]:  # It began before there were seeds.
            earlier |= {key: plain[key] for key in SET_NAMES if key in derived and job.get(key) == plain[key]}
        for key, value in derived.items() if "run.former_defaults" in job else ():
            former = job["run.former_defaults"].get(key, plain[key])
            if job.get(key) == former and _derive(job | {key: plain[key]}).get(key) == value:
                earlier[key] = former
    return earlier


def _former_preset(config: Config, folder: Path, given: Mapping[str, str]) -> Settings:
    """Give the values that the run in `folder` took from a preset that has changed since, unless the user sets them."""
    stored = _stored(folder) or {}
    changes = [(key, was, now) for key, was, now in stored.get("run.changed_preset", ()) if key not in given]
    if all(stored[key] == was and attrgetter(key)(config) == now for key, was, now in changes):
        return {key: was for key, was, _ in changes}
    return {}


def _begun(folder: Path) -> Settings | None:
    """Give the settings of the run or the contest in `folder`, if it has anything to go on from."""
    if not (folder / CONTEST_FILE).is_file():
        return _stored(folder)
    run = next(filter(None, (_stored(file.parent) for file in folder.glob("*/*/**/config.yaml"))), None)
    return run and {CONTEST_FILE: True, **{key: run.get(key) for key in STICKY}, **read_contest(folder)["design"]}


def _jobs(sweep: Path, job: Path) -> Iterable[Settings]:
    pattern = "*/" * len(job.relative_to(sweep).parts) if job.is_relative_to(sweep) else "*/"
    return filter(None, (_stored(file.parent) for file in sweep.glob(f"{pattern}config.yaml")))


def _stored(folder: Path) -> Settings | None:
    try:
        status = (folder / "config.yaml").stat()
        return _read(folder, status.st_ino, status.st_mtime_ns) if has_progress(folder) else None
    except (OSError, UserError):  # There is no run, or a damaged one, which the run itself reports.
        return None


@lru_cache(maxsize=4096)  # Each job of a sweep looks at all the others.
def _read(folder: Path, *_version: int) -> Settings | None:
    record = begun_record(folder)
    return record and _settings(record)


def _settings(sections: dict[str, Any]) -> Settings:
    """Flatten a record, or the attributes of a config, by one level. The values are not copied."""
    flat = dict(sections)
    for section, keys in sections.items():
        values = keys if isinstance(keys, dict) else getattr(keys, "__dict__", {})
        flat |= {f"{section}.{name}": value for name, value in values.items()}
    return flat


def _opened(config: Config, key: str) -> OpenKey:
    value = attrgetter(key)(config)
    return OpenKey(copy.deepcopy(value), value, copy.deepcopy(value))
