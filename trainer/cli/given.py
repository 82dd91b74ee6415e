"""Which keys the user set, on the command line or in files of the user's own. A preset's are not among them."""

import re
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from trainer.cli.files import CONF, GROUPS, Files
from trainer.cli.overrides import flatten

CHOICE_KEYS = {"method": "_target_", "prompt": "style", "curriculum": "stages", "hardware": "device"}  # else `name`


def given_keys(tree: DictConfig, overrides: Sequence[Override], files: Files) -> dict[str, str]:
    """Each key, and the way that it was written."""
    choices = tree.hydra.runtime.choices
    chosen = [(folder / group / f"{choices[group]}.yaml", group) for group in choices for folder in files.own_folders]
    values: dict[str, Any] = {}
    waiting, seen = [(files.primary, ""), *chosen], set()
    while waiting:
        file, group = waiting.pop(0)
        if not file.is_file() or file.parent == CONF or file in seen:
            continue
        seen.add(file)
        own: Any = OmegaConf.to_container(OmegaConf.load(file))
        if not group and "defaults" not in own:  # a whole config, such as a run's .hydra/config.yaml
            continue
        for entry in own.pop("defaults", []):
            if isinstance(entry, dict):
                values |= {re.split("[/ ]", name)[-1]: choice for name, choice in entry.items()}
            else:  # a file that this one builds on
                waiting.insert(0, (file.parent / f"{entry}.yaml", group))
        for condition, keys in own.pop("when", {}).items():
            values |= keys if condition in (f"{name}={choice}" for name, choice in choices.items()) else {}
        is_global = not group or re.search(rb"(?m)^# *@package +_global_", file.read_bytes())
        values |= flatten(own, "" if is_global else f"{group}.")
    for item in overrides:
        values |= flatten(item.value(), f"{item.key_or_group}.")
    given = {re.sub(r"\[(\d+)\]", r".\1", key): key for key in values if "." in key and not key.startswith("hydra")}
    return given | {
        f"{group}.{CHOICE_KEYS.get(group, 'name')}": f"{group}={values[group]}"
        for group in GROUPS[1:]
        if isinstance(values.get(group), str | list)
    }
