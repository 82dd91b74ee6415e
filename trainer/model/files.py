"""Where a model's files are. Everything is fetched first and then read from disk, because transformers takes an
optional file that it failed to download, such as the chat template, for one that does not exist."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from rewards.errors import UserError
from trainer.config import ModelConfig
from trainer.disk import file_sha256
from trainer.downloads import download

ADAPTER_CONFIG = "adapter_config.json"
SMALL_FILES = [
    *("config.json", "generation_config.json", ADAPTER_CONFIG, "chat_template.jinja"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
]
SAFETENSORS = ["model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"]
PICKLES = ["pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin"]


@dataclass(frozen=True)
class Source:
    """A folder, with the name and revision by which it is found again from anywhere."""

    folder: Path
    name: str
    revision: str | None  # a commit, for a Hub model

    def identity(self) -> str:
        """What changes when the weights do: the commit, or a hash of a folder's weight files."""
        if self.revision:
            return self.revision
        files = sorted(file for pattern in (*SAFETENSORS, *PICKLES) for file in self.folder.glob(pattern))
        return hashlib.sha256("".join(map(file_sha256, files)).encode()).hexdigest()


def find_sources(config: ModelConfig) -> list[Source]:
    """The full model first, then any adapters on top of it, ending with `config.name`. Fetches no weights."""
    sources = [locate(config.name, config.revision)]
    while (file := sources[0].folder / ADAPTER_CONFIG).is_file():
        adapter = read_json(file)
        name = adapter.get("base_model_name_or_path") or ""
        if not name or (Path(name).is_absolute() and not Path(name).is_dir()):
            raise UserError(f"{file}: its base model {name!r} is not there; correct base_model_name_or_path")
        base = locate(name, adapter.get("revision"))
        if base in sources:
            raise UserError(f"{file}: the adapter is its own base; correct base_model_name_or_path")
        sources.insert(0, base)
    folder = sources[0].folder
    if not (folder / "config.json").is_file():
        remedy = f"use {folder / 'model'}" if (folder / "model").is_dir() else "name a model that transformers saved"
        raise UserError(f"model.name={config.name} holds no config.json; {remedy}")
    return sources


def locate(name: str, revision: str | None) -> Source:
    path = Path(name).expanduser()
    if path.is_dir():
        return Source(path.resolve(), str(path.resolve()), None)
    if path.exists() or path.is_absolute() or name.startswith("."):
        raise UserError(f"model.name={name} is not a folder; name a model's folder or a Hub id")
    folder = fetch(name, revision, SMALL_FILES)
    return Source(folder, name, folder.name)


def fetch_weights(source: Source) -> None:
    if source.revision is not None:
        fetch(source.name, source.revision, SAFETENSORS)
        if not any(source.folder.glob("*.safetensors")):
            fetch(source.name, source.revision, PICKLES)


def fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    def call() -> Any:
        return snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")

    return Path(download(call, "model", name))


def read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON ({error}); save or download the model again") from error
