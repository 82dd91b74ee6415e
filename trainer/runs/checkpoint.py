"""A checkpoint is a dict of the `state_dict`s of a run's parts, by name.

A part's tensors go in NAME.safetensors, and its other values in state.json under NAME. A checkpoint is written whole or
not at all, and is checked when it is read. It holds no pickle, and does not depend on the number of ranks.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rewards.errors import UserError
from trainer.model.policy import trainable
from trainer.optim import load_optimizer_tensors, optimizer_tensors
from trainer.system.disk import file_sha256, numbered, sync
from trainer.system.shards import shard_like, whole

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Stateful(Protocol):
    def state_dict(self) -> Any:
        """Return a value that JSON can hold, or a dict of tensors and such values."""

    def load_state_dict(self, state: Any, /) -> None:
        """Take back what `state_dict` returned."""


@dataclass
class Progress:
    """Where a run stands. The learning rate and every random draw are functions of this and the config."""

    step: int = 0
    position: int = 0  # The current stage has drawn this many problems or examples.


@dataclass
class Attribute:
    """A single value of some object, as a part of a checkpoint."""

    owner: object
    name: str

    def state_dict(self) -> Any:
        return getattr(self.owner, self.name)

    def load_state_dict(self, state: Any) -> None:
        setattr(self.owner, self.name, state)


@dataclass
class Weights:
    """The weights that are trained. Every rank must help to gather sharded ones, but only rank 0 need `keep` them."""

    model: nn.Module
    keep: bool = True

    def state_dict(self) -> dict[str, Tensor]:
        gathered = ((name, whole(parameter)) for name, parameter in trainable(self.model))
        return {name: weight.cpu().contiguous() for name, weight in gathered if self.keep}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        parameters = dict(trainable(self.model))
        if {name: tensor.shape for name, tensor in state.items()} != {name: p.shape for name, p in parameters.items()}:
            raise UserError("it holds other weights than this model trains; use its run's model and adapter keys")
        for name, parameter in parameters.items():
            parameter.copy_(shard_like(state[name], parameter))


@dataclass
class OptimizerState:
    optimizers: Sequence[torch.optim.Optimizer]
    model: nn.Module
    keep: bool

    def state_dict(self) -> dict[str, Tensor]:
        return optimizer_tensors(self.optimizers, self.model, self.keep)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        load_optimizer_tensors(self.optimizers, self.model, state)


def write_checkpoint(parent: Path, states: Mapping[str, Any], keep: int) -> None:
    """Write the folder step-N, and remove all but `keep` of the checkpoints in `parent`."""
    folder, draft = parent / f"step-{states['step']}", parent / ".draft"
    record: dict[str, Any] = {"format_version": FORMAT_VERSION, "sha256": {}}
    try:
        shutil.rmtree(draft, ignore_errors=True)
        _prune(parent, max(keep - 1, 1))  # This comes first, so that the disk need not hold one more than is kept.
        draft.mkdir(parents=True)
        for name, state in states.items():
            if isinstance(state, dict) and (tensors := {k: v for k, v in state.items() if isinstance(v, Tensor)}):
                save_file(tensors, file := draft / f"{name}.safetensors")
                record["sha256"][file.name] = file_sha256(file)
                state = {key: value for key, value in state.items() if key not in tensors}
            if state != {}:
                record[name] = state
        (draft / "state.json").write_text(json.dumps({**record, "state_sha256": _state_sha256(record)}, indent=2))
        sync(*draft.iterdir(), draft)
        draft.rename(folder)
        sync(parent)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise UserError(
            f"cannot write {folder} ({error}); earlier checkpoints are intact, so free some space and run again"
        ) from error
    _prune(parent, keep)


def load_checkpoint(folder: Path, parts: Mapping[str, Stateful]) -> None:
    """Give each part its state. A part that had none when the checkpoint was written stays as it is."""
    record = read_state(folder)
    for name, part in parts.items():
        state = record.get(name, {})
        if (file := f"{name}.safetensors") in record["sha256"]:
            state |= load_file(folder / file)
        if state != {}:
            try:
                part.load_state_dict(state)
            except UserError as error:
                raise UserError(f"{folder}: {error}") from error


def _prune(parent: Path, keep: int) -> None:
    """The newest checkpoint always stays. Those that the clock asked for go before those of the schedule."""
    older = list(numbered(parent).values())[:-1]
    timed = sum(not _is_scheduled(folder) for folder in older)  # One of these is enough beside the newest.
    for old in sorted(older, key=_is_scheduled)[: max(len(older) + 1 - keep, timed - 1, 0)]:
        _remove(old)


def remove_timed(parent: Path) -> None:
    """Remove the checkpoints that only guarded against a crash."""
    for folder in numbered(parent).values():
        if not _is_scheduled(folder):
            _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder.rename(folder.with_name(".draft")))  # After the renaming, a kill cannot leave half of it.


def _is_scheduled(folder: Path) -> bool:
    try:
        return "by_time" not in read_state(folder)
    except (OSError, ValueError):  # A damaged checkpoint is the first to go.
        return False


def latest_checkpoint(parent: Path) -> Path | None:
    """Return the newest whole checkpoint. Any damaged ones after it are named in the log and set aside."""
    damaged: list[Path] = []
    for folder in reversed(numbered(parent).values()):
        if fault := damage(folder):
            log.warning("Checkpoint %s is damaged: %s", folder, fault)
            damaged.append(folder)
            continue
        for path in damaged:
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
        return folder
    if damaged:
        raise UserError(f"every checkpoint in {parent} is damaged; restore one, or delete them to start again")
    return None


def damage(folder: Path) -> str | None:
    """Say what is wrong with a checkpoint, or return None if it is whole."""
    try:
        state = read_state(folder)
        if state["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {state['format_version']}; upgrade Tether to read it")
        if state.pop("state_sha256") != _state_sha256(state):
            return "state.json fails its checksum"
        wrong = [name for name, sha256 in state["sha256"].items() if file_sha256(folder / name) != sha256]
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        return f"{type(error).__name__}: {error}"
    return f"{wrong[0]} fails its checksum" if wrong else None


def read_state(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "state.json").read_text())


def _state_sha256(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()
