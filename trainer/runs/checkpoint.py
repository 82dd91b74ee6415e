"""Checkpoints: written whole or not at all, checked when read, and free of pickles and of the number of ranks."""

from __future__ import annotations

import hashlib
import json
import logging
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rewards.errors import UserError
from trainer.learn.update import Learner
from trainer.model.policy import trainable
from trainer.optim import load_optimizer_tensors, optimizer_tensors
from trainer.system.disk import file_sha256, numbered, sync
from trainer.system.shards import shard_like, whole

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
TENSOR_FILES = ("weights.safetensors", "optimizer.safetensors")
Tensors = tuple[dict[str, Tensor], ...]  # what those files hold


@dataclass
class Progress:
    """Where a run stands. The learning rate and every random draw are functions of this and the config."""

    step: int = 0
    position: int = 0  # problems or examples drawn in the current stage


def trained_weights(model: nn.Module, keep: bool = True) -> dict[str, Tensor]:
    """With sharded weights every rank must call this, but only the one that writes need `keep` them."""
    gathered = ((name, whole(parameter)) for name, parameter in trainable(model))
    return {name: weight.cpu().contiguous() for name, weight in gathered if keep}


def save_checkpoint(parent: Path, learner: Learner, progress: Progress, keep: int, by_time: bool = False) -> None:
    tensors, state = checkpoint_tensors(learner), checkpoint_state(learner, progress)
    state |= {"by_time": True} if by_time else {}
    learner.ranks.on_main(lambda: write_checkpoint(parent, tensors, state, keep))


def checkpoint_tensors(learner: Learner) -> Tensors:
    model, main = learner.policy.model, learner.ranks.main
    return trained_weights(model, main), optimizer_tensors(learner.stepper.optimizers, model, main)


def checkpoint_state(learner: Learner, progress: Progress) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        **asdict(progress),
        "kl_beta": learner.beta,
        "nonfinite_in_a_row": learner.stepper.failures,
        "scaler": learner.stepper.scaler.state_dict(),
    }


def write_checkpoint(parent: Path, tensors: Tensors, state: dict[str, Any], keep: int) -> None:
    _write(parent / f"step-{state['step']}", tensors, state, keep)


def _write(folder: Path, tensors: Tensors, state: dict[str, Any], keep: int) -> None:
    draft = folder.with_name(".draft")
    try:
        shutil.rmtree(draft, ignore_errors=True)
        _prune(folder.parent, max(keep - 1, 1))  # first, so that the disk need not hold one more than is kept
        draft.mkdir(parents=True)
        for name, content in zip(TENSOR_FILES, tensors, strict=True):
            save_file(content, draft / name)
        state["sha256"] = {name: file_sha256(draft / name) for name in TENSOR_FILES}
        (draft / "state.json").write_text(json.dumps({**state, "state_sha256": _state_sha256(state)}, indent=2))
        sync(*draft.iterdir(), draft)
        draft.rename(folder)
        sync(folder.parent)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise UserError(
            f"cannot write {folder} ({error}); earlier checkpoints are intact, so free some space and run again"
        ) from error
    _prune(folder.parent, keep)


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
    shutil.rmtree(folder.rename(folder.with_name(".draft")))  # renamed first, so that a kill cannot leave half of one


def _is_scheduled(folder: Path) -> bool:
    try:
        return "by_time" not in read_state(folder)
    except (OSError, ValueError):  # a damaged one is the first to go
        return False


def latest_checkpoint(parent: Path) -> Path | None:
    """The newest whole checkpoint. Damaged ones after it are named and set aside."""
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
    """What is wrong with a checkpoint, or None."""
    try:
        state = read_state(folder)
        if state["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {state['format_version']}; upgrade Tether to read it")
        if state.pop("state_sha256") != _state_sha256(state):
            return "state.json fails its checksum"
        wrong = [name for name in TENSOR_FILES if file_sha256(folder / name) != state["sha256"][name]]
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        return f"{type(error).__name__}: {error}"
    return f"{wrong[0]} fails its checksum" if wrong else None


def read_state(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "state.json").read_text())


def load_checkpoint(folder: Path, learner: Learner) -> Progress:
    state, model = read_state(folder), learner.policy.model
    load_weights(folder, model)
    load_optimizer_tensors(learner.stepper.optimizers, model, load_file(folder / TENSOR_FILES[1]))
    learner.beta, learner.stepper.failures = state["kl_beta"], state["nonfinite_in_a_row"]
    if state["scaler"]:
        learner.stepper.scaler.load_state_dict(state["scaler"])
    return Progress(state["step"], state["position"])


@torch.no_grad()
def load_weights(folder: Path, model: nn.Module) -> None:
    stored, parameters = load_file(folder / TENSOR_FILES[0]), dict(trainable(model))
    if {name: tensor.shape for name, tensor in stored.items()} != {name: p.shape for name, p in parameters.items()}:
        raise UserError(f"{folder} holds other weights than this model trains; use its run's model and adapter keys")
    for name, parameter in parameters.items():
        parameter.copy_(shard_like(stored[name], parameter))


def _state_sha256(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()
