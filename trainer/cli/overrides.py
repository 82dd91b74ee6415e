"""The command line's overrides. Hydra's grammar reads them, and they are applied after an experiment's `when`.

Hydra alone would apply them before `when`, and would want a + on exactly those keys that no file has set.
"""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from evaluation.files.keys import flatten
from rewards.errors import UserError
from trainer.cli.files import CONF, GROUPS, Files
from trainer.config import is_open, is_path, is_text, quoted, schema, unknown_key

FOLDER_KEYS = ("output_dir", "hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")

Tree = dict[str, Any]  # A tree is a config as plain nested dicts and lists.


def read_overrides(lines: Iterable[str]) -> list[Override]:
    """Parse overrides inside `composing`. Of two values for one key the later wins, as in Hydra."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    found: dict[tuple[str, bool], Override] = {}
    for line in lines:
        key, equals, text = line.partition("=")
        if not equals and not key.startswith("~"):
            raise UserError(f"{line!r} is not an override: write key=value, with no spaces around the =")
        try:
            (item,) = parser.parse_overrides([line])
        except HydraException:
            if not (key in FOLDER_KEYS or is_path(key)) or text.startswith(("'", '"')):
                remedy = "write a list as 'key=[a,b]', and quote text twice, as 'key=\"a, b\"'"
                raise UserError(f"cannot read the override {line!r}: {remedy}") from None
            # A path means itself, although the grammar has no place for accents or for the = in a job's folder.
            (item,) = parser.parse_overrides([quoted(key, text)])
        if (key_of(item), not item.is_delete()) in found:  # A deletion and a value of one key apply in their order.
            found.pop(slot_of(item), None)
        found[slot_of(item)] = item
    return list(found.values())


def key_of(item: Override) -> str:
    """The key or the group, with its @package if it has one."""
    return item.get_key_element().lstrip("+~")


def slot_of(item: Override) -> tuple[str, bool]:
    """Two overrides with the same slot replace each other. Deleting a key and setting it have different slots."""
    return key_of(item), item.is_delete()


def is_for_hydra(item: Override, files: Files) -> bool:
    """Whether the override bears on the merging of files, because it chooses from a group or sets a key of Hydra's."""
    is_choice = files.is_group(item.key_or_group) and not isinstance(item.value(), dict)
    return item.key_or_group not in FOLDER_KEYS and (is_choice or item.is_hydra_override() or bool(item.package))


def merging_lines(overrides: Iterable[Override], files: Files) -> tuple[str, ...]:
    """The overrides that bear on the merging of files, with a + exactly where Hydra wants one."""
    lines = []
    for item in (item for item in overrides if is_for_hydra(item, files)):
        group, choice = key_of(item), str(item.input_line).partition("=")[2]
        if item.is_hydra_override() or item.is_delete():
            lines.append(str(item.input_line))
        elif group == "experiment" and item.value() in (None, "null"):  # Hydra's command line cannot choose null.
            lines += ["~experiment"] * bool(files.merge().tree.hydra.runtime.choices.get(group))
        else:
            is_usual = group in GROUPS and files.primary == CONF / "config.yaml"
            plus = "" if is_usual or group in files.merge().tree.hydra.runtime.choices else "+"
            if not item.is_sweep_override() and isinstance(item.value(), str | int | float):
                choice = f"'{item.value()}'"
            lines.append(f"{plus}{group}=" + re.sub(r"(?<![^,(])null(?![^,)])", "'null'", choice))
    return tuple(lines)


def job_tree(merged: DictConfig, overrides: Iterable[Override], files: Files) -> Tree:
    """Put a job's values together. The command line beats `when`, which beats the files, which beat the defaults."""
    tree: Any = OmegaConf.to_container(merged)
    _fill_defaults(tree, schema())
    if not isinstance(tree.get("when") or {}, dict):
        raise UserError("when must hold choices, such as method=quatro, each with keys under it")
    if not isinstance(tree["optim"], dict):
        raise UserError("optim is a section; set one of its keys, or remove it")
    for condition, values in (tree.get("when") or {}).items():  # These values apply only together with one choice.
        group, _, choice = condition.partition("=")
        holds = merged.hydra.runtime.choices.get(group) == choice
        if not (holds or (group and choice in files.choices(group))) or not isinstance(values, dict):
            raise UserError(f"when: {condition!r} must be a choice, such as method=quatro, with keys under it")
        for key, value in values.items() if holds else ():
            _set_value(tree, key, value)
    for item in overrides:
        if not is_for_hydra(item, files):
            _apply_override(tree, item)
    return tree


def _apply_override(tree: Tree, item: Override) -> None:
    """Set or delete a key. A key that is deleted takes its default, if it has one."""
    key, value = item.key_or_group, item.value()
    if key.partition(".")[0] == "when":
        raise UserError(f"unknown key {key}: `when` belongs in an experiment's file; set the key itself here")
    if item.is_delete():
        holder, name = _locate(tree, key)
        if isinstance(holder, dict) and name not in holder:
            raise UserError(f"{item.input_line}: {unknown_key(key, tree)}")
        if value is not None and value != holder[name]:
            raise UserError(f"{item.input_line}: {key} is {holder[name]}; write ~{key} to delete any value")
        del holder[name]
        _fill_defaults(tree, schema())
    elif isinstance(value, int | float) and (key in FOLDER_KEYS or is_text(key)):
        _set_value(tree, key, str(item.input_line).partition("=")[2])  # The folder 2024_01 is not the number 202401.
    else:
        _set_value(tree, key, value, may_add=item.is_add() or item.is_force_add())


def _set_value(tree: Tree, key: str, value: Any, *, may_add: bool = False) -> None:
    """Set a dotted key. The config refuses unknown keys later, but only a method's file knows the method's keys."""
    holder, name = _locate(tree, key)
    before = holder[name] if isinstance(holder, list) else holder.get(name)
    if isinstance(before, dict) and isinstance(value, dict) and not is_open(key):
        for inner, item in value.items():
            _set_value(tree, f"{key}.{inner}", item, may_add=may_add)
        return
    if key.startswith("method.") and isinstance(holder, dict) and name not in holder and not may_add:
        raise UserError(unknown_key(key, tree))
    if key.startswith("method.") and value is not None and "${" not in str(value):
        if isinstance(before, bool) and not isinstance(value, bool):
            raise UserError(f"{key} must be true or false, not {value}")
        if type(before) in (int, float) and type(value) not in (int, float):
            raise UserError(f"{key} must be a number, not {value}")
    holder[name] = value


def _fill_defaults(tree: Tree, defaults: Tree) -> None:
    for name, default in defaults.items():
        if isinstance(tree.setdefault(name, default), dict) and isinstance(default, dict):
            _fill_defaults(tree[name], default)


def check_own_keys(tree: Tree, written: str) -> None:
    """A key of the user's own, such as +lr=1e-5, is a typing mistake unless an interpolation in `written` reads it."""
    known = {*schema(), "hydra", "when"}
    own = {name: value for name, value in tree.items() if name not in known}
    for key in flatten(own, deep=True) if own else ():
        if not refers_to(written, key):
            raise UserError(unknown_key(key, tree))


def refers_to(text: str, key: str) -> bool:
    """Whether an interpolation in the text reads the key, or the section that holds it, or a part of its value."""
    names = re.findall(r"(?:\$\{|oc\.[\w.]+:)['\" .]*([\w.-]+)", text)
    return any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in names)


def _locate(tree: Tree, key: str) -> tuple[Any, Any]:
    """Return the dict or the list that holds a dotted key, and the key's name or index there."""
    holder: Any = tree
    *parents, last = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
    with contextlib.suppress(AttributeError, IndexError, ValueError):
        for name in parents:
            holder = holder[int(name)] if isinstance(holder, list) else holder.setdefault(name, {})
        if isinstance(holder, dict):
            return holder, last
        if isinstance(holder, list) and int(last) in range(len(holder)):
            return holder, int(last)
    raise UserError(unknown_key(key, tree))
