"""The facts of every key by its dotted name, and what the rest of Tether derives from them."""

import re
import textwrap
from dataclasses import MISSING, asdict, fields, is_dataclass, replace
from typing import Any, get_args, get_origin

from evaluation.files.keys import flatten, matches_any
from trainer import methods
from trainer.config.data import DataConfig, EvalConfig, PromptConfig, StageConfig
from trainer.config.facts import LAUNCH, RESUME, SEEDS, Key, Where
from trainer.config.root import Config

STAGE = "curriculum.stages.*."
# The mapping on the left holds keys of the section on the right, and they have the same facts there.
BORROWED = {f"{STAGE}data.": "data.", "eval.sets.*.": "eval."}
# These names may differ too, although they are no keys. Two are parts of a record, and `hardware` chooses a preset.
ALSO_FREE = {RESUME: ["run.*"], SEEDS: ["run.*", "format_version"], LAUNCH: ["hardware"]}


def _list_keys(section: Any, prefix: str = "") -> dict[str, Key]:
    keys = {}
    for item in fields(section):
        name, default = prefix + item.name, getattr(section, item.name)
        if "key" not in item.metadata:
            raise ValueError(f"declare {name} as `key(default, description)`, so that docs/config.md can describe it")
        keys[name] = replace(item.metadata["key"], default=default, type=item.type)
        if is_dataclass(default):
            keys |= _list_keys(default, f"{name}.")
    return keys


KEYS = _list_keys(Config()) | _list_keys(StageConfig(), STAGE)  # Each section is an entry too, before its keys.
CHOICES = {name: key.choices for name, key in KEYS.items() if key.choices}


def find_key(name: str) -> Key | None:
    """Give the facts of a dotted key, which may be one of a stage or of a further evaluation set."""
    name = re.sub(r"^(curriculum\.stages|eval\.sets)\.[^.]+\.", r"\1.*.", name)
    for mapping, section in BORROWED.items():
        name = name.replace(mapping, section, 1)
    return KEYS.get(name)


def is_path(name: str) -> bool:
    """Tell whether a key may name a local file or folder to read."""
    key = find_key(name)
    return key is not None and key.input is not None


def is_text(name: str) -> bool:
    key = find_key(name)
    kinds = [key.type, *get_args(key.type)] if key and get_origin(key.type) not in (list, dict) else []
    return any(getattr(kind, "__origin__", kind) is str for kind in kinds)  # `__origin__` sheds a range.


def is_open(name: str) -> bool:
    """Tell whether a key is, or lies in, a mapping whose keys the user invents, such as `data.filter`."""
    parts = name.split(".")
    keys = [find_key(".".join(parts[:end])) for end in range(2, len(parts) + 1)]
    return any(key and get_origin(key.type) is dict for key in keys)


def free_keys(where: Where) -> list[str]:
    """List patterns for the keys that may differ in this place."""
    patterns = list(ALSO_FREE[where])
    for name, key in KEYS.items():
        if key.may_differ and where in key.may_differ and not matches_any(name, patterns):
            patterns.append(f"{name}.*" if is_dataclass(key.type) or get_origin(key.type) is dict else name)
    for mapping, section in BORROWED.items():
        own = [mapping + name.removeprefix(section) for name in patterns if name.startswith(section)]
        patterns += [name for name in own if not matches_any(name, patterns) and ".sets.*.sets." not in name]
    return patterns


def defaults_of(settings: dict[str, Any]) -> dict[str, Any]:
    """Give the default of each of these dotted keys, or None. A run from before a key behaved as its default says."""
    defaults = {name: key.default for name, key in KEYS.items()}
    module, _, name = str(settings.get("method._target_")).rpartition(".")
    if module == methods.__name__ and is_dataclass(kind := getattr(methods, name, None)):
        defaults |= {f"method.{item.name}": item.default for item in fields(kind) if item.default is not MISSING}
    return {name: defaults.get(name) for name in settings}


def comparison_facts(config: Config) -> dict[str, Any]:
    """Give `run.comparison` of a run's record. `evaluation` reads this, as it may not import the fields."""
    settings = flatten(asdict(config))
    free = free_keys(SEEDS)
    changed = {name: default for name, default in defaults_of(settings).items() if default != settings[name]}
    return {"may_differ": free, "defaults": {name: changed[name] for name in changed if not matches_any(name, free)}}


def schema() -> dict[str, Any]:
    """Give every key as it is before any preset is chosen, so that no preset inherits from the default one."""
    values = asdict(Config(method={}, data=DataConfig(), eval=EvalConfig(), prompt=PromptConfig()))
    values["optim"]["lr"] = None  # This shows whether a file has chosen a rate.
    return values


def keys_help() -> str:
    """List the keys of each section, for --help."""
    sections = {f"{name}.": list(keys) for name, keys in asdict(Config()).items() if isinstance(keys, dict)}
    sections["method."] = ["each method has its own; see method=NAME --cfg"]
    single = [item.name for item in fields(Config) if f"{item.name}." not in sections]
    return "\n".join(
        textwrap.fill(", ".join(names), 100, initial_indent=f"  {section:<18}", subsequent_indent=" " * 20)
        for section, names in ({"": single} | sections).items()
    )
