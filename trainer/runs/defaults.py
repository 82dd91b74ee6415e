"""The defaults that depend on other keys, or on the run that a model came from. Nothing here imports torch.

A key is open while nobody has chosen its value. `settle` gives each open key its value, and may be called again after
the config has changed. A run, a sweep or a contest that has begun keeps the values that it began with.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from evaluation.stats.contest import RECORD, read_contest
from rewards.errors import UserError
from trainer.config import Config, DataConfig
from trainer.runs.folder import begun_record, has_progress
from trainer.system.run_config import EPISODE_KEYS, FORMAT_KEYS, find_run, trained_format

Settings = dict[str, Any]  # by `section.key`

OPEN = "_open"  # the attribute of a config that holds its open keys
LR, NEW_TOKENS, REWARDS, KEEP_SHARED = "optim.lr", "eval.max_new_tokens", "reward.functions", "train.keep_shared"
# How a run behaved whose record lacks these switches. Each one's default is the opposite.
FORMER = {
    KEEP_SHARED: True,
    "reward.former_verifiers": True,
    "data.mend_backslashes": False,
    "eval.mend_backslashes": False,
}
DATA_KEYS = tuple(f"data.{item.name}" for item in fields(DataConfig) if item.name != "mend_backslashes")
KEYS = (LR, NEW_TOKENS, REWARDS, *FORMER, "prompt.max_tokens", *FORMAT_KEYS, *EPISODE_KEYS, *DATA_KEYS)
# A model's folder may come from anybody, so its record may name only Tether's own tools for the model to call.
SHIPPED = re.compile(r"trainer\.envs\.\w+")


class OpenKey(NamedTuple):
    plain: Any  # what the files gave it, before any rule
    placed: Any  # the very object that is in the config, so that even an assignment of an equal value closes the key
    value: Any  # a copy of that object, which shows a list that was changed in place
    kept: bool = False  # whether the value is the one that the run began with, in place of today's default


def default_rate(optim: str, adapter: str, command: str) -> float:
    """LoRA takes ten times the rate of full tuning, and SFT ten times that of RL. Dimuon trains only LoRA factors."""
    if optim == "dimuon":
        return 3e-3 if command == "sft" else 3e-4
    return (1e-6, 1e-5, 1e-4)[(adapter != "none") + (command == "sft")]


def leave_open(config: Config, keys: Iterable[str]) -> None:
    values = _settings(vars(config))
    setattr(config, OPEN, {key: _open_key(values[key], values[key]) for key in keys})


def open_keys(config: Config) -> dict[str, OpenKey]:
    """Leave out the keys that were set by hand since. In a config that was built by hand, the defaults are open."""
    if not hasattr(config, OPEN):
        values, defaults = _settings(vars(config)), _settings(vars(Config()))
        untouched = [
            key for key in KEYS if values[key] is defaults[key] or (key != LR and values[key] == defaults[key])
        ]
        return {key: _open_key(values[key], values[key]) for key in untouched}
    values = _settings(vars(config))
    return {
        key: one for key, one in getattr(config, OPEN).items() if values[key] is one.placed and one.placed == one.value
    }


def carry_open(source: Config, target: Config) -> Config:
    """Open those keys in `target`, a copy of `source`, that are open in `source`."""
    values = _settings(vars(target))
    setattr(target, OPEN, {key: one._replace(placed=values[key]) for key, one in open_keys(source).items()})
    return target


def with_command(config: Config, command: str) -> Config:
    """The config as the same command line would give it under another command."""
    other = carry_open(config, replace(copy.deepcopy(config), command=command))
    settle(other)
    return other


def follows_default(config: Config, key: str) -> bool:
    return key in (keys := open_keys(config)) and not keys[key].kept


def settle(
    config: Config, folder: Path | None = None, sweep: Path | None = None, model_folder: Path | None = None
) -> Settings:
    """Give the open keys their values, and return those that `folder`, or the `sweep` around it, keeps as they were.

    `model_folder` is where a model from the Hub has been fetched to.
    """
    keys = open_keys(config)
    plain = _settings(vars(config)) | {key: one.plain for key, one in keys.items()}
    own = _derive(plain)
    derived = own | _from_origin(plain, keys.keys(), model_folder or Path(config.model.name).resolve())
    former = plain | {LR: default_rate(plain["optim.name"], "none", "train")} | FORMER
    begun = _begun(folder) if folder else None
    # Every job that began under the former defaults has kept its shared problems, which tells it from later ones.
    older = [job for job in _jobs(sweep, folder) if job[KEEP_SHARED]] if sweep and folder and not begun else []

    kept = {}
    for key in keys:
        value, alike = derived.get(key, plain[key]), older if key in own else []
        if begun and key in begun and (begun[key] == former[key] or (key == LR and begun[key] is not None)):
            earlier = begun[key]
        elif any(job[key] == former[key] and _derive(job | {key: plain[key]}).get(key) == value for job in alike):
            earlier = former[key]  # a job that would get the same default today began with the former one
        else:
            earlier = value
        # A contest whose design has a rate centres every arm on it, even where it equals today's default.
        if earlier != value or (key == LR and begun and RECORD in begun and begun[LR] is not None):
            kept[key] = value = earlier
        section, name = key.split(".")
        keys[key] = _open_key(plain[key], copy.deepcopy(value), key in kept)
        setattr(getattr(config, section), name, keys[key].placed)
    setattr(config, OPEN, keys)
    return kept


def unchosen_episodes(config: Config, model_folder: Path) -> Settings:
    """The tools and the environment that the evaluated model was trained with, where the config says nothing."""
    found, values, keys = find_run(model_folder), _settings(vars(config)), open_keys(config)
    trained = trained_format(found[1]) if found else {}
    unchosen = [key for key in EPISODE_KEYS if key in keys and not keys[key].kept and not values[key]]
    return {key: trained[key] for key in unchosen if trained.get(key)}


def _derive(settings: Settings) -> Settings:
    """The defaults that follow from a config's other keys."""
    command, functions = settings["command"], settings[REWARDS]
    derived: Settings = {LR: default_rate(settings["optim.name"], settings["adapter.name"], command)}
    derived |= {key: settings[key] for key in FORMER}
    if command in ("train", "preflight", "contest"):
        derived[NEW_TOKENS] = max(settings[NEW_TOKENS], _longest_completion(settings))
    if settings.get("rollout.env") and settings["reward.weights"] is None and "rewards.environment" not in functions:
        derived[REWARDS] = [*functions, "rewards.environment"]
    return derived


def _from_origin(settings: Settings, open_keys: Iterable[str], model_folder: Path) -> Settings:
    """An evaluation asks a run's model as that run did, and gives it as much room."""
    found = find_run(model_folder) if settings["command"] == "evaluate" else None
    if found is None:
        return {}
    record, chosen = _settings(found[1]), set(KEYS) - set(open_keys)
    trained = trained_format(found[1]) | {
        "prompt.max_tokens": max(one["prompt.max_tokens"] for one in (record, settings))
    }
    if record["command"] == "train":
        trained[NEW_TOKENS] = max(settings[NEW_TOKENS], _longest_completion(record))
    if "prompt.style" in chosen:  # a choice of `prompt=` stands as a whole
        chosen |= {key for key in trained if key.startswith("prompt.")}
    if chosen & {"prompt.shots", *DATA_KEYS}:  # the data serves only to find the run's worked examples
        chosen |= set(DATA_KEYS)
    code = [*trained.get("rollout.tools", []), *filter(None, [trained.get("rollout.env")])]
    if not all(map(SHIPPED.fullmatch, code)):
        chosen |= set(EPISODE_KEYS)
    return {key: value for key, value in trained.items() if key not in chosen}


def _longest_completion(settings: Settings) -> int:
    stages = [stage if isinstance(stage, dict) else asdict(stage) for stage in settings["curriculum.stages"]]
    return max(stage.get("max_new_tokens") or settings["rollout.max_new_tokens"] for stage in stages or [{}])


def _begun(folder: Path) -> Settings | None:
    """The settings of the run or the contest in `folder`, if it has anything to go on from."""
    if not (folder / RECORD).is_file():
        return _stored(folder)
    run = next(filter(None, (_stored(file.parent) for file in folder.glob("*/*/**/config.yaml"))), None)
    return run and {RECORD: True, **{key: run[key] for key in FORMER}, **read_contest(folder)["design"]}


def _jobs(sweep: Path, job: Path) -> Iterator[Settings]:
    pattern = "*/" * len(job.relative_to(sweep).parts) if job.is_relative_to(sweep) else "*/"
    return filter(None, (_stored(file.parent) for file in sweep.glob(f"{pattern}config.yaml")))


def _stored(folder: Path) -> Settings | None:
    try:
        status = (folder / "config.yaml").stat()
        return _read(folder, status.st_ino, status.st_mtime_ns) if has_progress(folder) else None
    except (OSError, UserError):  # there is no run, or a damaged one, which the run itself reports
        return None


@lru_cache(maxsize=4096)  # each job of a sweep looks at all the others
def _read(folder: Path, *_: int) -> Settings | None:
    record = begun_record(folder)
    return record and FORMER | _settings(record)


def _settings(sections: dict[str, Any]) -> Settings:
    """Flatten a record, or the attributes of a config, by one level. The values are not copied."""
    flat = dict(sections)
    for section, keys in sections.items():
        values = keys if isinstance(keys, dict) else getattr(keys, "__dict__", {})
        flat |= {f"{section}.{name}": value for name, value in values.items()}
    return flat


def _open_key(plain: Any, placed: Any, kept: bool = False) -> OpenKey:
    return OpenKey(copy.deepcopy(plain), placed, copy.deepcopy(placed), kept)
