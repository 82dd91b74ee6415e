"""How the settings of an evaluation differ from those of the run that its model came from."""

import logging
import shlex
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from trainer.config import Config, ModelConfig
from trainer.keys import override
from trainer.model.files import locate
from trainer.system.downloads import download
from trainer.system.run_config import find_run, trained_format

log = logging.getLogger(__name__)


def fetch_origin(model: ModelConfig) -> Path:
    """Return the model's folder. If the model is on the Hub and a run pushed it, fetch that run's record too."""
    source = locate(model.name, model.revision)

    def fetch_record() -> None:
        with suppress(EntryNotFoundError):
            hf_hub_download(source.name, "tether/config.yaml", revision=source.revision)

    if source.revision:
        download(fetch_record, "model", source.name)
    return source.folder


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
