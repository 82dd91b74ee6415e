"""A copy of the trainable weights, against which a later forward pass measures how far the policy has moved."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from trainer.system.shards import whole


class Snapshot:
    """Weights are found by module and name, because FSDP2 gives a module other tensors while it runs."""

    def __init__(self, model: nn.Module, compact: bool = False) -> None:
        """`compact` stores a weight in bf16 where that loses nothing, as is true of most published models."""
        trainable: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        copies = {weight: _copy(weight.detach(), compact) for weight in trainable}
        self._weights = {place: copies[weight] for place, weight in _places(model) if weight in copies}

    def of(self, module: nn.Module) -> dict[Tensor, Tensor]:
        """Map each trainable weight of `module` to its earlier value. Sharded ranks must all make this call."""
        return {weight: whole(self._weights[place]) for place, weight in _places(module) if place in self._weights}


def _places(root: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
    for module in root.modules():
        for name, weight in module.named_parameters(recurse=False):
            yield (module, name), weight


def _copy(weight: Tensor, compact: bool) -> Tensor:
    if compact and whole((weight.to(torch.bfloat16) - weight).abs().max()) == 0:
        return weight.to(torch.bfloat16, copy=True)
    return weight.clone()
