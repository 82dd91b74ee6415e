"""The policy's weights into vLLM's model, with proof that every one arrived.

One update moves a weight by less than bf16 rounds, so no comparison of outputs could tell a layer that is a step
behind. These checks are exact instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainer.model.fast.lora import lora_of
from trainer.model.policy import trainable
from trainer.system.downloads import one_line
from trainer.system.shards import whole

Factors = dict[str, tuple[Tensor, Tensor]]  # LoRA's A and scaled B, by layer


def base_weights(model: Any, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """One whole tensor at a time, named as in a checkpoint. Every rank must read it to the end."""
    for name, parameter in model.named_parameters():
        if ".lora_" not in name:
            kept = torch.float32 if name.endswith(".A_log") else dtype  # vLLM holds Qwen3.5's decay rates in fp32
            yield name.replace(".base_layer.", "."), whole(parameter).to(kept)


def trained_shards(model: Any) -> Iterator[Tensor]:
    """This rank's part of each weight that is trained."""
    return (p.to_local() if isinstance(p, DTensor) else p for _, p in trainable(model))


def lora_weights(model: Any, dtype: torch.dtype) -> Factors:
    """LoRA stays beside the weight. Merged in half precision, most of a small adapter would round away."""
    adapted = ((name, lora) for name, module in model.named_modules() if (lora := lora_of(module)))
    return {name: (whole(a).to(dtype), (whole(b) * scale).to(dtype)) for name, (a, b, scale) in adapted}


@torch.no_grad()
def replace_weights(target: Any, weights: Iterator[tuple[str, Tensor]]) -> str | None:
    """Load `weights` into vLLM's model, and say what went wrong, if anything.

    All parameters are first set to NaN. A layer that still gives numbers then works from a copy, which no load
    reaches; and a NaN that is left afterwards marks a weight, or part of one, that was not loaded.
    """
    for parameter in target.parameters():
        parameter.fill_(torch.nan)
    copies = _flagged(
        {
            name: ~layer.quant_method.apply(layer, layer.weight.new_ones(1, layer.weight.shape[1])).isnan().all()
            for name, layer in target.named_modules()
            if "quant_method" in vars(layer) and getattr(getattr(layer, "weight", None), "ndim", 0) == 2
        }
    )
    fault = copies and f"{copies} computes with a copy that new weights do not reach"
    try:
        target.load_weights(weights)
    except (AssertionError, KeyError, ValueError) as error:  # a name or a shape that vLLM's model does not have
        fault = f"it refused them ({one_line(error)})"
    for _ in weights:  # sharded ranks gather each weight together, so none may stop short
        pass
    missed = _flagged({name: parameter.isnan().any() for name, parameter in target.named_parameters()})
    return fault or (missed and f"{missed} was not loaded whole")


def missing_factors(target: Any, factors: Factors) -> str | None:
    """vLLM skips an adapter's layer that it cannot place, so look for each factor in its buffers."""
    layers = [layer for layer in target.modules() if isinstance(getattr(layer, "lora_a_stacked", None), tuple)]
    held_a = set(_checksums([a for layer in layers for a in layer.lora_a_stacked]))
    held_b = sum(_checksums([b for layer in layers for b in layer.lora_b_stacked]))  # vLLM may split a B
    for name, checksum in zip(factors, _checksums([a for a, _ in factors.values()]), strict=True):
        if checksum not in held_a:
            return f"the adapter of {name} was not loaded"
    return None if held_b == sum(_checksums([b for _, b in factors.values()])) else "the adapter was not loaded whole"


def _checksums(tensors: list[Tensor]) -> list[int]:
    """Sums of bit patterns, which neither the order nor padding with zeros changes."""
    sums = [tensor.contiguous().view(torch.int16).sum() for tensor in tensors]
    return torch.stack(sums).tolist() if sums else []


def _flagged(flags: dict[str, Tensor]) -> str | None:
    return next((name for name, flag in zip(flags, torch.stack([*flags.values()]).tolist(), strict=True) if flag), None)
