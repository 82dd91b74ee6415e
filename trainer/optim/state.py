"""Save and load optimiser state as CPU tensors named `<parameter>/<entry>`, which suit any number of ranks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rewards.errors import UserError
from trainer.optim.muon import Dimuon
from trainer.system.shards import shard_like, whole


def optimizer_tensors(optimizers: Sequence[Optimizer], model: nn.Module, keep: bool = True) -> dict[str, Tensor]:
    """Copy the whole state. With sharded parameters every rank must call this, but only one needs to `keep` it."""
    tensors = {}
    for name, parameter in model.named_parameters():
        for optimizer in optimizers:
            # The entries are sorted, because every rank must gather them in the same order.
            for entry, value in sorted(optimizer.state.get(parameter, {}).items()):
                full = whole(torch.as_tensor(value))
                if keep:
                    tensors[f"{name}/{entry}"] = full.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return tensors


def load_optimizer_tensors(optimizers: Sequence[Optimizer], model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Replace the optimisers' state with what `optimizer_tensors` gave. A parameter that had none gets none."""
    saved: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        name, _, entry = key.rpartition("/")
        saved[name][entry] = value

    names = {parameter: name for name, parameter in model.named_parameters()}
    for optimizer in optimizers:
        optimizer.state.clear()
        for group_index, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                if entries := saved.pop(names[parameter], None):
                    state = _empty_state(optimizer, group_index, index)
                    _fill(state, entries, names[parameter])
    if saved:
        raise _mismatch(next(iter(saved)))


def _empty_state(optimizer: Any, group_index: int, index: int) -> dict[str, Any]:
    """Allocate one parameter's state as the optimiser's first step would."""
    group = optimizer.param_groups[group_index]
    parameter = group["params"][index]
    state = optimizer.state[parameter]
    if isinstance(optimizer, torch.optim.AdamW):
        state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
    elif isinstance(optimizer, torch.optim.Muon):
        state["momentum_buffer"] = torch.zeros_like(parameter)
    elif isinstance(optimizer, Dimuon):
        state["momentum"] = torch.zeros_like(parameter)
    else:
        # bitsandbytes pages only the buffers that it allocates itself, and its `load_state_dict` would lose that.
        optimizer.init_state(group, parameter, group_index, index)
    return state


def _fill(state: dict[str, Any], entries: dict[str, Tensor], name: str) -> None:
    if state.keys() != entries.keys():
        raise _mismatch(name)
    for entry, value in entries.items():
        buffer = state[entry]
        if isinstance(buffer, int):  # bitsandbytes keeps its step count as an int.
            state[entry] = int(value)
        elif (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
            buffer.copy_(shard_like(value, buffer))
        else:
            raise _mismatch(name)


def _mismatch(name: str) -> UserError:
    return UserError(
        f"the saved optimiser state of {name} does not fit this run: "
        "resume with the same model, adapter, optim and hardware.optimizer, or choose a new output_dir"
    )
