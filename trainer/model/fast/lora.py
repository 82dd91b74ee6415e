"""Read the weights of a linear module that peft may have given a LoRA adapter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def base_of(module: Any) -> Any:
    return getattr(module, "base_layer", module)


def lora_of(module: Any) -> tuple[Tensor, Tensor, float] | None:
    """A, B and the scale of a linear module's adapter."""
    if not hasattr(module, "lora_A"):
        return None
    (name,) = module.active_adapters
    return module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name]


def lora_factors(
    modules: Sequence[Any], read: Callable[[Tensor], Tensor] = lambda weight: weight
) -> tuple[list[Tensor], Tensor]:
    """Each A of a fused projection's adapters, and one scaled, block-diagonal B for them all."""
    downs, ups = [], []
    for module in modules:
        if lora := lora_of(module):
            downs.append(read(lora[0]))
            ups.append(read(lora[1]) * lora[2])
        else:
            ups.append(torch.zeros(module.out_features, 0, device=module.weight.device))
    return downs, torch.block_diag(*ups)
