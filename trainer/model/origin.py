"""How the settings of an evaluation differ from those of the run that its model came from."""

import logging
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainer.config import Config
from trainer.keys import override
from trainer.system.run_config import find_run, trained_format

log = logging.getLogger(__name__)


def warn_of_another_format(config: Config, folder: Path) -> None:
    found = find_run(folder)
    overrides = format_overrides(config, found[1]) if found else []
    if overrides:
        log.warning(
            "%s was trained with another prompt or answer mode. To evaluate it as it was trained, add: %s",
            config.model.name,
            shlex.join(overrides),
        )


def format_overrides(config: Config, record: dict[str, Any]) -> list[str]:
    now = asdict(config)
    return [
        override(key, value)
        for key, value in trained_format(record).items()
        for section, name in [key.split(".")]
        if value != now[section][name] and not (section == "data" and config.curriculum.stages)
    ]
