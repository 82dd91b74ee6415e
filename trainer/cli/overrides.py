"""One `key=value` of the command line: read by Hydra's grammar, and set on the config with a plain error."""

import json
import re
from functools import partial
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf, StringNode
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from evaluation.files import runs
from rewards.errors import UserError
from trainer.keys import INPUT_KEY, quoted, suggest

FOLDER_KEYS = ("output_dir", "hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
# Mappings whose keys the user invents, so that a new one is no typing mistake.
OPEN_KEY = re.compile(r"(data\.filter|eval\.sets|(data|eval)\.args|curriculum\.stages\.\d+\.(data|filter))(\..+)?")
flatten = partial(runs.flatten, deep=True)


def parse_override(parser: OverridesParser, line: str) -> Override:
    key, equals, text = line.partition("=")
    if key.startswith("~") and not key.startswith("~hydra"):
        raise UserError(f"{line}: keys cannot be deleted; set {key[1:]}=null")
    if not equals and not key.startswith("~"):
        raise UserError(f"{line!r} is not an override: write key=value, with no spaces around the =")
    try:
        return parser.parse_overrides([line])[0]
    except HydraException:
        # The grammar has no place for the = in a sweep job's folder, or for accents. A path means itself.
        if (key in FOLDER_KEYS or INPUT_KEY.fullmatch(key)) and not text.startswith(("'", '"')):
            return parser.parse_overrides([quoted(key, text)])[0]
        raise UserError(
            f"cannot read the override {line!r}: write a list as 'key=[a,b]', and quote text twice, as 'key=\"a, b\"'"
        ) from None


def set_value(config: DictConfig, key: str, value: Any, *, typed: str | None = None, add: bool = False) -> None:
    """Set a dotted key. `typed` is the value as the user wrote it, and `add` allows a new key under `method`."""
    key = re.sub(r"\[(\d+)\]", r".\1", key)
    is_open = bool(OPEN_KEY.fullmatch(key))
    node = _node(config, key)
    if node is None and not is_open and not (add and key.startswith("method.")):
        raise UserError(unknown_key(config, key))
    if isinstance(node, DictConfig) and not is_open:
        if not isinstance(value, dict):
            raise UserError(f"{key} is a section; set one of its keys: {', '.join(map(str, node))}")
        for name, item in value.items():
            set_value(config, f"{key}.{name}", item, add=add)
        return
    is_text = isinstance(node, StringNode) or INPUT_KEY.fullmatch(key)
    if is_text and typed is not None and isinstance(value, int | float):
        value = typed  # the folder 2024_01 is not the number 202401
    if key.startswith("method.") and node is not None:
        _check_like(key, value, node._value())
    try:
        # Merging replaces a list too, and turns its mappings into stages.
        OmegaConf.update(config, key, value, merge=isinstance(node, ListConfig), force_add=True)
    except (ConfigKeyError, ConfigAttributeError) as error:
        raise UserError(f"{key}: unknown key {error.key}") from None
    except (OmegaConfBaseException, ValueError, TypeError, IndexError):
        if key.startswith("eval.sets"):
            raise UserError(f"{key} must be set as in eval.sets.mine.path=a.csv; list presets as eval=[a,b]") from None
        raise UserError(f"{key} must be {_expected(node)}, not {json.dumps(value, default=str)}") from None


def unknown_key(config: DictConfig, key: str) -> str:
    keys = [
        name for name in flatten(OmegaConf.to_container(config)) if not name.startswith(("hydra.", "when", "former"))
    ]
    section, _, last = key.rpartition(".")
    siblings = [name.rpartition(".")[2] for name in keys if name.rpartition(".")[0] == section]
    if section == "method":
        names = ", ".join(name for name in siblings if name != "_target_")
        return f"unknown key {key}{suggest(last, siblings, 'method.')} (this method has {names or 'no keys'})"
    elsewhere = [name for name in keys if name.endswith(f".{last}")]
    if elsewhere:
        return f"unknown key {key}; did you mean {' or '.join(elsewhere)}?"
    hint = suggest(key, [*keys, *{name.partition(".")[0] for name in keys}, "experiment"])
    return f"unknown key {key}{hint or '; --cfg lists every key'}"


def _node(config: DictConfig, key: str) -> Any:
    """The node at a dotted key, which unlike its value knows its type and exists when it is null."""
    node: Any = config
    for name in key.split("."):
        if isinstance(node, DictConfig):
            node = node._get_node(name, validate_access=False)
        elif isinstance(node, ListConfig) and name.isdecimal() and int(name) < len(node):
            node = node._get_node(int(name))
        else:
            return None
    return node


def _check_like(key: str, value: Any, default: Any) -> None:
    """A method's keys have no schema, so their defaults stand in for one."""
    if value is None or (isinstance(value, str) and "${" in value):
        return
    if isinstance(default, bool) and not isinstance(value, bool):
        raise UserError(f"{key} must be true or false, not {value}")
    if type(default) in (int, float) and type(value) not in (int, float):
        raise UserError(f"{key} must be a number, not {value}")


def _expected(node: Any) -> str:
    kinds = {"IntegerNode": "a whole number", "FloatNode": "a number", "BooleanNode": "true or false"}
    if isinstance(node, ListConfig):
        items = {float: "numbers", str: "texts"}.get(node._metadata.element_type, "stages, each {steps: N, ...}")
        return f"a list in brackets, of {items}"
    if isinstance(node, StringNode):
        return "text"
    return kinds.get(type(node).__name__, "written as in data.filter.level=[1,2]")
