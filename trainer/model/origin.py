"""Warn when an evaluation would prompt a model differently from the run that trained it."""

import logging
import shlex
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from trainer.config import Config, ModelConfig, override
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
    found, now = find_run(folder), asdict(config)
    overrides = []
    for key, value in trained_format(found[1]).items() if found else ():
        section, name = key.split(".")
        if value != now[section][name] and not (section == "data" and config.curriculum.stages):
            overrides.append(override(key, value))
    if overrides:
        advice = f"To evaluate it as it was trained, add: {shlex.join(overrides)}"
        log.warning("%s was trained with another prompt or answer mode. %s", config.model.name, advice)
