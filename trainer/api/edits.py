"""A config as a user may have changed it by hand: its types, and which of its keys the user set."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from evaluation.files.runs import flatten
from rewards.errors import UserError
from trainer.config import Config
from trainer.keys import INPUT_KEY, suggest

LOADED = "_loaded"  # an attribute and no field, so that neither records nor `==` see it
WANTED = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a dict",
}


def remember_overrides(config: Config, given: Mapping[str, str]) -> None:
    """`given` holds the keys that the overrides set, each as it was written."""
    setattr(config, LOADED, (dict(given), _values(config)))


def keys_set_by_user(original: Config, typed: Config) -> dict[str, str]:
    """Those of `load_config`'s overrides, and those changed since. `typed` is `typed_copy(original)`."""
    given, before = getattr(original, LOADED, None) or ({}, _values(Config()))
    changed = [key for key, value in _values(typed).items() if "." in key and before.get(key) != value]
    return given | {key: key for key in changed}


def typed_copy(config: Config) -> Config:
    """A copy with the types that the dataclasses declare. Paths, tuples and numpy's numbers become plain values."""
    if not isinstance(config, Config):
        raise UserError(f"config must come from trainer.load_config(...), and not be a {type(config).__name__}")
    return _typed(config, Config, "")


def _values(config: Config) -> dict[str, Any]:
    return flatten(asdict(config), deep=True)


def _typed(value: Any, hint: Any, key: str) -> Any:
    if isinstance(hint, UnionType):  # every union in the config is `X | None`
        (hint,) = set(get_args(hint)) - {NoneType}
        if value is None:
            return None
    if isinstance(hint, type) and is_dataclass(hint):
        return _section(value, hint, key)

    value = _plain(value, key)
    kind = get_origin(hint) or hint
    if kind is Any:
        kind = type(value)
        if kind not in (NoneType, *WANTED):
            raise UserError(f"{key} must be a number, text, or a list or dict of them, not {value!r:.60}")
    if kind is float and type(value) is int:
        return float(value)
    if type(value) is not kind:
        raise UserError(f"{key} must be {WANTED[kind]}, not {value!r:.60}{_hint(key, value)}")
    item_hint = (get_args(hint) or (Any,))[-1]
    if kind is list:
        return [_typed(item, item_hint, f"{key}.{index}") for index, item in enumerate(value)]
    if kind is dict:
        return {name: _typed(item, item_hint, f"{key}.{name}") for name, item in value.items()}
    return value


def _section(section: Any, kind: type, key: str) -> Any:
    prefix = f"{key}." if key else ""
    if isinstance(section, kind):
        values = {name: value for name, value in vars(section).items() if name != LOADED}
    elif isinstance(section, Mapping) and key.startswith("curriculum.stages."):
        values = dict(section)
    else:
        raise UserError(f"{key} must be a {kind.__name__}, not {section!r:.60}; set its keys one by one")
    known = [field.name for field in fields(kind)]
    for name in values.keys() - set(known):  # Python lets a mistyped attribute be set
        raise UserError(f"unknown key {prefix}{name}{suggest(name, known, prefix)}")
    hints = get_type_hints(kind)
    return kind(**{name: _typed(value, hints[name], prefix + name) for name, value in values.items()})


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and INPUT_KEY.fullmatch(key):
        return os.path.expanduser(value)
    if isinstance(value, tuple | range):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _hint(key: str, value: Any) -> str:
    if key.startswith("reward.functions") and not isinstance(value, str):
        return "; pass functions as rewards="
    if key.startswith(("rollout.tools", "rollout.env")) and not isinstance(value, str):
        return "; pass objects as tools= and env="
    if key == "method":
        return "; choose one with load_config('method=NAME'), or pass an instance as method="
    return ""
