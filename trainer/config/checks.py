"""Check a config without torch, so that a mistake costs a second and no GPU time."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, fields
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from evaluation.files.keys import flatten
from evaluation.files.shards import matches
from rewards.errors import UserError
from rewards.user_code.secrets import is_credential
from trainer.config.data import StageConfig
from trainer.config.facts import Section
from trainer.config.model import CHATML_TOOLS
from trainer.config.root import Config
from trainer.config.table import KEYS, find_key, is_path
from trainer.config.text import suggest

# The first word of the type of a pydantic error, or the whole of it, says what the value must be.
WANTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "finite": "finite",
    "string": "text",
    "list": "a list in brackets",
    "dict": "a mapping, such as {{name:value}}",
    "greater_than": "above {gt:.10g}",
    "greater_than_equal": "{ge:.10g} or more",
    "less_than": "below {lt:.10g}",
    "less_than_equal": "at most {le:.10g}",
    "value_error": "{error}",
}


def check_config(config: Config, awaits_objects: bool = False) -> None:
    """Raise UserError for the first fault.

    With `awaits_objects`, a Python call may still bring what the config lacks, and checks it again then.
    """
    typed_config(config)
    _refuse_credentials(config)
    sections = [value for value in vars(config).values() if isinstance(value, Section)]
    faults = [section.faults(config) for section in (*sections, config)]
    for fault in chain(*faults, () if awaits_objects else config.lacks()):
        raise UserError(fault)


def typed_config(values: Config | Mapping[str, Any]) -> Config:
    """Make a new config in which each value has its key's type and lies in its range.

    A mapping comes from files and the command line, so text in it may stand for a number, and a number for text.
    """
    return _typed_section(Config, values, "", strict=isinstance(values, Config))


def check_value(name: str, value: Any, strict: bool = True) -> Any:
    """Return the value with the type of this dotted key, or raise UserError if the key cannot hold it."""
    if (key := find_key(name)) is None:
        raise UserError(unknown_key(name))
    if isinstance(key.default, Section):
        if strict and not isinstance(value, key.type):
            raise UserError(f"{name} must be a {key.type.__name__}, not {value!r:.60}; set its keys one by one")
        return _typed_section(key.type, value, f"{name}.", strict)
    if name == "curriculum.stages":
        if not isinstance(value, list | tuple):
            raise UserError(f"{name} must be a list in brackets, of stages such as {{steps:10}}, not {value!r:.60}")
        return [_typed_section(StageConfig, stage, f"{name}.{index}.", strict) for index, stage in enumerate(value)]

    value = _plain(value, name)
    try:
        # Pydantic's lax mode would take true for the number 1.
        has_bool = any(isinstance(item, bool) for item in (value if isinstance(value, list) else [value]))
        value = _adapter(key.type).validate_python(value, strict=strict or has_bool)
    except ValidationError as error:
        raise UserError(_describe(name, error.errors()[0])) from None
    if key.choices and value is not None and value not in key.choices:
        hint = suggest(value, key.choices)
        raise UserError(f"unknown choice {name}={value}{hint} (choose from {', '.join(key.choices)})")
    # Two mappings hold keys of a section. Their entries are checked as those keys, and are stored as they were given.
    if name == "eval.sets":
        for label, own_keys in value.items():
            for leaf, own in own_keys.items():
                check_value(f"{name}.{label}.{leaf}", own)
    if re.fullmatch(r"curriculum\.stages\.\d+\.data", name):
        for leaf, own in value.items():
            if own is not None or not find_key(f"{name}.{leaf}"):  # A stage may clear any key of `data`.
                check_value(f"{name}.{leaf}", own)
    return value


def unknown_key(name: str, values: Mapping[str, Any] | None = None) -> str:
    """Word the error for a key that does not exist. `values` is the config so far, which has the method's keys."""
    section, _, leaf = name.rpartition(".")
    arguments = [argument for argument in (values or {}).get("method", ()) if argument != "_target_"]
    if section == "method":
        listed = ", ".join(arguments) or "no keys"
        return f"unknown key {name}{suggest(leaf, arguments, 'method.')} (this method has {listed})"
    known = [*(key for key in KEYS if "*" not in key), *(f"method.{argument}" for argument in arguments)]
    if "." in section:  # It lies in a stage or a further evaluation set.
        leaves = {key.rpartition(".")[2] for key in KEYS}
        hint = suggest(leaf, [other for other in leaves if find_key(f"{section}.{other}")], f"{section}.")
    elif elsewhere := [key for key in known if key.endswith(f".{leaf}")]:
        hint = f"; did you mean {' or '.join(elsewhere)}?"
    else:
        hint = suggest(name, [*known, "experiment"])
    return f"unknown key {name}{hint or '; --cfg lists every key'}"


def input_paths(config: Config) -> dict[str, Path]:
    """Give the local files and folders that a config names, by key."""
    paths = {}
    for name, value in flatten(asdict(config), deep=True).items():
        if (key := find_key(name)) and key.input and value:
            is_built_in = name == "model.chat_template" and value == CHATML_TOOLS
            is_served = name == "model.name" and config.endpoint.url
            if not (is_built_in or is_served) and not (key.input == "model" and is_hub_id(value)):
                paths[name] = Path(value)
    return paths


def check_files(config: Config) -> None:
    for name, path in input_paths(config).items():
        if name == "train.fork" and any(Path(config.output_dir or path).glob("checkpoints/step-*")):
            continue  # The fork has a checkpoint of its own by now, and the other run may have removed this one.
        wants_folder = (key := find_key(name)) and key.input != "file"
        if not (path.exists() if wants_folder else matches(path)):
            raise UserError(f"{name}: there is no {'folder' if wants_folder else 'file'} {path}")
        if wants_folder and not path.is_dir():
            raise UserError(f"{name}: {path} is a file; name a folder")


def is_hub_id(name: str) -> bool:
    return not Path(name).is_dir() and bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name))


def _refuse_credentials(config: Config) -> None:
    """Arguments of users' code are stored with the run, sent to trackers and pushed with the model."""
    for name, value in flatten(asdict(config), deep=True).items():
        if re.match(r"(reward|selector)\.args\.|.*\.env_args\.", name) and is_credential(name, value):
            raise UserError(
                f"{name} looks like a credential, which the run would store and publish with its config; put it in an "
                "environment variable, and read that in your code"
            )


def _typed_section(kind: type, values: Any, prefix: str, strict: bool) -> Any:
    values = vars(values) if isinstance(values, kind) else values  # `vars` also shows a mistyped attribute.
    if not isinstance(values, Mapping):
        names = ", ".join(item.name for item in fields(kind))
        raise UserError(f"{prefix[:-1]} is a section; set one of its keys: {names}")
    return kind(**{name: check_value(f"{prefix}{name}", value, strict) for name, value in values.items()})


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True))


def _plain(value: Any, name: str) -> Any:
    """Turn paths, tuples and numpy's numbers into what YAML can hold, and refuse any other object."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {leaf: _plain(item, f"{name}.{leaf}") for leaf, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, name) for item in value]
    if isinstance(value, str | os.PathLike):  # A shell may leave the ~ in `data.path=~/rows.csv`.
        return os.path.expanduser(value) if is_path(name) else os.fspath(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{name} must be finite, not {value}")
    if not isinstance(value, int | float | None):
        raise UserError(
            f"{name} cannot hold {value!r:.60}; pass objects to the call, as in rewards=, method=, tools= and env="
        )
    return value


def _describe(name: str, error: Any) -> str:
    kind, place = error["type"], error["loc"]
    wanted = WANTED.get(kind) or WANTED.get(kind.partition("_")[0], "another value")
    wanted = wanted.format(**error.get("ctx", {}))
    if place and isinstance(place[-1], int):
        wanted += " in every entry"
    hint = "; write eval.sets.mine.path=a.csv, or list presets as eval=[a,b]" if name == "eval.sets" else ""
    name = ".".join([name, *(part for part in place if isinstance(part, str))])
    return f"{name} must be {wanted}, not {json.dumps(error['input'], default=str)}{hint}"
