"""Copy the policy's weights for the built-in sampler, with projections fused and cast to the compute type.

Under QLoRA the copy holds the values that the trainer's 4-bit weights stand for. Where that copy would take too much
of the device's memory, the sampler calls the trainer's own 4-bit layers instead, which is slower.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import psutil
import torch
from torch import Tensor

from trainer.kernels.protocol import Layer, Linear
from trainer.kernels.torch.matmul import PRODUCTS, Products, stacked
from trainer.model.adapters import base_of, lora_factors, lora_of
from trainer.model.fast.four_bit import expanded
from trainer.system.shards import whole

EXPANDED_SHARE = 0.25  # 4-bit weights are expanded for a rollout if they then take at most this share of the memory.


@dataclass(frozen=True)
class Projection:
    products: Products
    weight: Any  # It comes from `products.prepack`, or is None if `quantised` takes its place and the bias's.
    bias: Tensor | None
    factors: tuple[Any, Any] | None  # These are LoRA's A and B, prepacked too.
    quantised: tuple[Linear, ...] = ()  # These are the trainer's 4-bit layers.

    def __call__(self, x: Tensor) -> Tensor:
        if self.quantised:
            y = torch.cat([layer(x) for layer in self.quantised], dim=1)
        else:
            y = self.products.affine(x, self.weight, self.bias)
        if self.factors:
            self.products.add_product(y, self.products.product(x, self.factors[0]), self.factors[1])
        return y


class SamplingWeights:
    @torch.no_grad()
    def __init__(self, model: Any, dtype: torch.dtype, products: Products = PRODUCTS) -> None:
        self.dtype, self.products = dtype, products
        self.in_4_bits = stays_in_4_bits(model, dtype)
        body = model.model
        self.embeddings = whole(body.embed_tokens.weight).to(dtype)
        self.layers = [Layer.of(module, self._projection, lambda gain: whole(gain).float()) for module in body.layers]
        self.norm = whole(body.norm.weight).float()
        tied = model.lm_head.weight is body.embed_tokens.weight
        self.head = products.prepack([self.embeddings if tied else whole(model.lm_head.weight)], dtype)

    def take(self, fresh: Self) -> Self:
        """Copy in the values of `fresh`, so that the weights stay at the addresses that CUDA graphs have captured."""
        for own, new in zip(self._tensors(), fresh._tensors(), strict=True):
            if own is not None and not own.is_set_to(new):  # A weight that needed no cast is the model's own tensor.
                own.copy_(new)
        return self

    def _tensors(self) -> Iterator[Any]:
        yield from (self.embeddings, self.norm, self.head)
        for part in (part for layer in self.layers for part in vars(layer).values()):
            yield from (part.weight, part.bias, *(part.factors or ())) if isinstance(part, Projection) else [part]

    def _projection(self, *modules: Any) -> Linear:
        bases, prepack = [base_of(module) for module in modules], self.products.prepack
        # LoRA stays beside the weight. Merged in half precision, most of a small adapter would round away.
        factors = None
        if any(map(lora_of, modules)):
            downs, up = lora_factors(modules, whole)
            factors = prepack(downs, self.dtype), prepack([up], self.dtype)
        if self.in_4_bits:
            return Projection(self.products, None, None, factors, tuple(bases))
        weight = prepack([values(base.weight) for base in bases], self.dtype)
        bias = None if bases[0].bias is None else stacked([whole(base.bias) for base in bases], self.dtype)
        return Projection(self.products, weight, bias, factors)


def values(weight: Any) -> Tensor:
    """Return all of a weight as the trainer multiplies by it, which expands a 4-bit one. Every rank must call this."""
    return whole(expanded(weight))


def copy_bytes(model: Any, dtype: torch.dtype) -> int:
    """Return the size of a copy of the model's `values`."""
    return sum(getattr(weight, "quant_state", weight).shape.numel() for weight in model.parameters()) * dtype.itemsize


def stays_in_4_bits(model: Any, dtype: torch.dtype) -> bool:
    """Go by the device's whole memory and not by what is free, so that every step and every resume chooses alike."""
    if not getattr(model, "is_loaded_in_4bit", False):
        return False
    on_gpu = model.device.type == "cuda"
    memory = torch.cuda.get_device_properties(model.device).total_memory if on_gpu else psutil.virtual_memory().total
    return copy_bytes(model, dtype) > EXPANDED_SHARE * memory
