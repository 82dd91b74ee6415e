"""Find the folders that make up a model: its base, and any adapters and checkpoints on top of that.

Every file is fetched first and then read from disk. Left to itself, transformers takes an optional file that it failed
to download, such as the chat template, for one that does not exist.
"""

import functools
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.utils import filter_repo_objects

from evaluation.files.writing import FORMAT_VERSION
from rewards.errors import UserError
from trainer.config import ModelConfig
from trainer.system.disk import file_sha256, numbered
from trainer.system.downloads import download
from trainer.system.run_config import find_run

ADAPTER_CONFIG = "adapter_config.json"
CHECKPOINT_WEIGHTS = "weights.safetensors"
COMMIT_LENGTH = 40  # An identity of this length is a Hub commit. The hash of a local folder is longer.
SMALL_FILES = [
    *("config.json", "generation_config.json", ADAPTER_CONFIG, "chat_template.jinja"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
]
SAFETENSORS = ["model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"]
PICKLES = ["pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin"]


@dataclass(frozen=True)
class Source:
    """One folder of a model, with the name and revision by which it can be found again from anywhere."""

    folder: Path
    name: str
    revision: str | None  # For a Hub model this is a commit, and otherwise None.
    run: dict[str, Any] | None = field(default=None, compare=False)  # A checkpoint has its run's config.yaml here.

    @property
    def is_full_checkpoint(self) -> bool:
        return self.run is not None and self.run["adapter"]["name"] == "none"

    def identity(self) -> str:
        """Return a text that changes when the weights do: the commit, or a hash of the folder's weight files."""
        if self.revision:
            return self.revision
        files = list(self.folder.glob(CHECKPOINT_WEIGHTS)) if self.run else _weight_files(self.folder)
        return hashlib.sha256("".join(map(weights_sha256, files)).encode()).hexdigest()


def _weight_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in [*SAFETENSORS, *PICKLES] for file in folder.glob(pattern))


def weights_sha256(file: Path) -> str:
    """Hash a file once for as long as it is unchanged, since a checkpoint is verified whenever it is looked up."""
    status = file.stat()
    return _sha256(file, status.st_size, status.st_ctime_ns)


@functools.cache
def _sha256(file: Path, *_: int) -> str:
    return file_sha256(file)


def find_sources(config: ModelConfig) -> list[Source]:
    """List the base model, then any adapters and checkpoints on it, ending with `config.name`. Fetch no weights."""
    return _with_bases(locate(config.name, config.revision), [])


def _with_bases(source: Source, above: list[Source]) -> list[Source]:
    """List what `source` builds on, and then `source`. `above` holds those that build on it, to detect a loop."""
    folder = source.folder
    if source in above:
        raise UserError(f"{above[-1].folder} is its own base; correct base_model_name_or_path, or its run's model.name")
    if (file := folder / ADAPTER_CONFIG).is_file():
        adapter = read_json(file)
        name = adapter.get("base_model_name_or_path") or ""
        if not name or (Path(name).is_absolute() and not Path(name).is_dir()):
            raise UserError(f"{file}: its base model {name!r} is not there; correct base_model_name_or_path")
        return [*_with_bases(locate(name, adapter.get("revision")), [*above, source]), source]
    if (folder / "config.json").is_file():
        return [source]
    if (folder / CHECKPOINT_WEIGHTS).exists() or (folder / "state.json").exists():
        return _with_run_base(source, above)
    inside = [*folder.glob("model"), *numbered(folder / "checkpoints").values(), *numbered(folder).values()]
    remedy = "use " + " or ".join(map(str, inside)) if inside else "name a model that transformers saved"
    raise UserError(f"model.name={source.name} holds no config.json; {remedy}")


def _with_run_base(source: Source, above: list[Source]) -> list[Source]:
    """A checkpoint holds only the weights that trained. The rest comes from the model that its run began with."""
    folder, where = source.folder, f"model.name={source.name}"
    if not (found := find_run(folder)):
        raise UserError(f"{where} is a checkpoint, which needs its run's config.yaml; put it back in RUN/checkpoints/")
    _check_whole(folder, where)
    run_folder, record = found
    checkpoint = Source(folder, source.name, None, record)
    if checkpoint.is_full_checkpoint and (run_folder / "model" / "config.json").is_file():
        return [locate(str(run_folder / "model"), None), checkpoint]  # The export gives only the config and tokenizer.
    name, identities = record["model"]["name"], record["run"]["weights"]
    # A relative name was typed in some working folder, most likely this one or one above the run.
    places = [Path(name), Path(record["run"].get("model", name)), *(parent / name for parent in run_folder.parents)]
    if len(identities[-1]) == COMMIT_LENGTH:
        bases = [locate(name, identities[-1])]
    else:
        bases = [locate(str(place), None) for place in dict.fromkeys(places) if place.is_dir()]
    for base in bases:
        sources = _with_bases(base, [*above, source])
        if [one.identity() for one in deciding(sources)] == identities:
            return [*sources, checkpoint]
    raise UserError(
        f"{where}: the model that its run began with, {name}, {'has other weights now' if bases else 'is not there'}; "
        f"restore it, or correct model.name in {run_folder / 'config.yaml'}"
    )


def deciding(sources: list[Source]) -> list[Source]:
    """Keep the sources that decide the weights. A checkpoint of all the weights replaces everything below it."""
    return sources[max((index for index, one in enumerate(sources) if one.is_full_checkpoint), default=0) :]


def _check_whole(folder: Path, where: str) -> None:
    """Verify a checkpoint's weights. Its optimiser state is not needed, and may have been deleted to save room."""
    try:
        state = read_json(folder / "state.json")
        if state["format_version"] > FORMAT_VERSION:
            raise UserError(f"{where} has format version {state['format_version']}; upgrade Tether to read it")
        whole = weights_sha256(folder / CHECKPOINT_WEIGHTS) == state["sha256"][CHECKPOINT_WEIGHTS]
    except (OSError, KeyError, TypeError):
        whole = False
    if not whole:
        raise UserError(f"{where} is damaged: {CHECKPOINT_WEIGHTS} or state.json is missing or changed; name another")


def locate(name: str, revision: str | None) -> Source:
    """Resolve a path or a Hub id to a folder. From the Hub, only the small files are fetched."""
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
    def call() -> Path:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
        if not _weight_files(folder) and not constants.HF_HUB_OFFLINE:
            # If its listing fails, snapshot_download returns whatever is cached, even a lone config. These calls raise.
            files = HfApi().list_repo_files(name, revision=folder.name)
            for file in filter_repo_objects(files, allow_patterns=patterns, ignore_patterns="*/*"):
                hf_hub_download(name, file, revision=folder.name)
        return folder

    return download(call, "model", name)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON ({error}); save or download the model again") from error
