"""The state of a method or a prompt selector, as a part of a checkpoint."""

import hashlib
import inspect
import io
import logging
import pickle
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from rewards.errors import UserError
from rewards.user_code.blame import blame
from rewards.user_code.reach import Reach
from rewards.user_code.syntax import nested
from trainer.system.ranks import Ranks

log = logging.getLogger(__name__)


def user_parts(name: str, owner: Any, ranks: Ranks) -> dict[str, Any]:
    """Return the checkpoint's parts for one object: what saves its state, or what notices that state is not saved."""
    saved = {name: SavedState(owner, ranks)} if hasattr(owner, "state_dict") else {}
    # A module's inherited `state_dict` holds its parameters and buffers, but none of its plain attributes.
    saves_all = saved and getattr(type(owner), "state_dict", None) is not nn.Module.state_dict
    return saved if saves_all else saved | {f"{name}_unsaved": UnsavedState(owner, ranks)}


class SavedState:
    """Each rank's `state_dict` is kept, since a loss sees only its own rank's micro-batches.

    It is stored in torch's format, and read back with `weights_only`, which runs no code.
    """

    def __init__(self, owner: Any, ranks: Ranks) -> None:
        self.owner, self.ranks, self.name = owner, ranks, type(owner).__name__

    def state_dict(self) -> dict[str, Tensor]:
        packed = self.ranks.on_every_rank(self._pack)
        return {str(rank): torch.frombuffer(bytearray(data), dtype=torch.uint8) for rank, data in enumerate(packed)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        states = [self._unpack(state[str(rank)].numpy().tobytes()) for rank in range(len(state))]
        if len(states) != self.ranks.size and len({_digest(one) for one in states}) > 1:
            raise UserError(f"{self.name} has a different state on each of {len(states)} ranks; resume on as many")
        with blame(f"{self.name}: load_state_dict() failed"):
            self.owner.load_state_dict(states[self.ranks.rank % len(states)])

    def _pack(self) -> bytes:
        with blame(f"{self.name}: state_dict() failed"):
            torch.save(self.owner.state_dict(), buffer := io.BytesIO())
        buffer.seek(0)
        if others := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
            raise UserError(
                f"{self.name}: state_dict() holds a {others[0]}, which a resume could not read; use only tensors, "
                "numbers, strings, lists, tuples, sets and plain dicts"
            )
        return buffer.getvalue()

    def _unpack(self, data: bytes) -> Any:
        devices = {f"cuda:{index}": str(self.ranks.device) for index in range(64)}
        return torch.load(io.BytesIO(data), map_location=devices, weights_only=True)


class UnsavedState:
    """Notices that an object without `state_dict` changes, and names what changed, so that a resume can refuse."""

    def __init__(self, owner: Any, ranks: Ranks) -> None:
        self.owner, self.ranks, self.warned = owner, ranks, False
        reach = Reach(owner)
        self.functions = reach.functions if reach.changed else []  # Only code that assigns can change a variable.
        self.at_start = self._digests()

    def state_dict(self) -> dict[str, Any]:
        changed = [name for name, digest in self._digests().items() if self.at_start.get(name) != digest]
        names = sorted({name for found in self.ranks.gather(changed) for name in found})
        if not names:
            return {}
        fault = f"{type(self.owner).__name__} changes {', '.join(names)} as it runs, and no state_dict() saves that"
        if not self.warned and self.ranks.main:
            log.warning("%s, so this run cannot be resumed exactly; write state_dict() and load_state_dict()", fault)
        self.warned = True
        return {"unsaved": fault}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is nothing to load. `refuse_lost_state` has already stopped a resume that the user did not accept."""

    def _digests(self) -> dict[str, str]:
        kinds = [kind for kind in reversed(type(self.owner).__mro__) if kind not in nn.Module.__mro__]
        members = {name: value for kind in kinds for name, value in vars(kind).items()}
        slots = [name for name, value in members.items() if inspect.ismemberdescriptor(value)]
        members |= {name: getattr(self.owner, name, None) for name in slots} | getattr(self.owner, "__dict__", {})
        if isinstance(self.owner, nn.Module):
            members = {name: members[name] for name in members.keys() - vars(nn.Module()).keys()}
        for function in self.functions:
            members |= _variables(function)
        return {name: _digest(value) for name, value in members.items() if _is_data(name, value)}


def _variables(function: FunctionType) -> dict[str, Any]:
    """Return the variables outside a function that its code names, also those of the modules that it names."""
    names = {name for code in nested(function.__code__) for name in code.co_names}
    found = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for module in [value for value in found.values() if isinstance(value, ModuleType)]:
        found |= {f"{module.__name__}.{name}": vars(module)[name] for name in names & vars(module).keys()}
    return found | dict(inspect.getclosurevars(function).nonlocals)


def _is_data(name: str, value: Any) -> bool:
    is_code = isinstance(value, ModuleType | type) or inspect.isroutine(value) or hasattr(type(value), "__get__")
    is_plumbing = isinstance(value, logging.Logger | io.IOBase) or name.startswith(("__", "_abc_", "os.", "sys."))
    return not (is_code or is_plumbing)


def refuse_lost_state(record: dict[str, Any]) -> None:
    """`record` is the state.json of the checkpoint that a run is about to resume from."""
    for part in record.values():
        if isinstance(part, dict) and "unsaved" in part:
            raise UserError(
                f"{part['unsaved']}, so a resume would start that state afresh. To go on all the same, set "
                "train.accept_edits=true; for an exact resume, add state_dict() and load_state_dict() and start again"
            )


class _Hasher(cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, nn.Parameter) and value.requires_grad:  # The checkpoint has these as trained weights.
            return "parameter"
        return repr(value.tolist()) if isinstance(value, Tensor) else None


def _digest(value: Any) -> str:
    hasher = _Hasher(buffer := io.BytesIO())
    hasher.fast = True  # Without the memo, equal values give equal bytes, whichever of their parts are shared.
    try:
        hasher.dump(value)
    except (pickle.PicklingError, TypeError, ValueError, RecursionError):  # It is a lock, a file or the like.
        return type(value).__name__
    return hashlib.sha256(buffer.getvalue()).hexdigest()
