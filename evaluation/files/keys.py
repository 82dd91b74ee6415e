"""Work with the dotted keys of a config, and decide which of them two seeds of one recipe must share."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

Settings = dict[str, Any]  # These are values by dotted key.
DEFAULT_OF = "run.comparison.defaults."


def flatten(tree: Any, prefix: str = "", *, deep: bool = False) -> Settings:
    """Turn {"a": {"b": 1}} into {"a.b": 1}.

    `deep` gives every key that an override can name: it enters lists of mappings by index, and keeps empty mappings.
    """
    if deep and isinstance(tree, list) and tree and all(isinstance(item, dict) for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict) or (deep and not tree):
        return {prefix.removesuffix("."): tree}
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.", deep=deep))
    return flat


def matches_any(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def recipes(records: Sequence[Settings]) -> list[Settings]:
    """Reduce each flattened config.yaml to the settings that must be equal for runs to be seeds of one recipe.

    A record's `run.comparison` lists the keys that may differ, and the default of each key that is not at its default.
    A run that lacks a key of another run began before that key existed, and so behaved as the key's default says.
    """
    free = {pattern for record in records for pattern in record.get("run.comparison.may_differ", ())}
    compared = {key for key in set().union(*records) if not matches_any(key, free)}
    found = [{key: value for key, value in record.items() if key in compared} for record in records]
    for recipe in filter(None, found):  # A folder of scored samples has no config, and is given none.
        for other in records:
            same_method = other.get("method._target_") == recipe.get("method._target_")
            for key in sorted(compared.intersection(other) - recipe.keys()):
                default = other.get(DEFAULT_OF + key, other[key])
                # A record also gives null for a method's argument whose default it does not know.
                if not key.startswith("method.") or (same_method and (default is not None or other[key] is None)):
                    recipe[key] = default
    return found
