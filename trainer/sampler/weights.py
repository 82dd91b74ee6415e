"""The sampling copy of the weights: fused, and in the compute type."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.kernels.protocol import Layer, Linear
from trainer.kernels.torch.matmul import PRODUCTS, Products, stacked
from trainer.model.fast.lora import base_of, lora_factors, lora_of
from trainer.system.shards import whole


@dataclass(frozen=True)
class Projection:
    products: Products
    weight: Any  # as `products` packed it
    bias: Tensor | None
    factors: tuple[Any, Any] | None  # LoRA's A and B, packed too

    def __call__(self, x: Tensor) -> Tensor:
        y = self.products.affine(x, self.weight, self.bias)
        if self.factors:
            self.products.add_product(y, self.products.product(x, self.factors[0]), self.factors[1])
        return y


class SamplingWeights:
    @torch.no_grad()
    def __init__(self, model: Any, dtype: torch.dtype, products: Products = PRODUCTS) -> None:
        self.dtype, self.products = dtype, products
        body = model.model
        self.embeddings = whole(body.embed_tokens.weight).to(dtype)
        self.layers = [Layer.of(module, self._projection, _vector) for module in body.layers]
        self.norm = _vector(body.norm.weight)
        tied = model.lm_head.weight is body.embed_tokens.weight
        self.head = products.prepack([self.embeddings if tied else whole(model.lm_head.weight)], dtype)

    def take(self, fresh: SamplingWeights) -> SamplingWeights:
        """Copy the values of `fresh`, and stay at the addresses that CUDA graphs have captured."""
        for own, new in zip(self._tensors(), fresh._tensors(), strict=True):
            if own is not None and not own.is_set_to(new):  # one that needed no cast is the model's own
                own.copy_(new)
        return self

    def _tensors(self) -> Iterator[Any]:
        yield from (self.embeddings, self.norm, self.head)
        for part in (part for layer in self.layers for part in vars(layer).values()):
            yield from (part.weight, part.bias, *(part.factors or ())) if isinstance(part, Projection) else [part]

    def _projection(self, *modules: Any) -> Linear:
        bases, prepack = [base_of(module) for module in modules], self.products.prepack
        weight = prepack([whole(base.weight) for base in bases], self.dtype)
        bias = None if bases[0].bias is None else stacked([whole(base.bias) for base in bases], self.dtype)
        # LoRA stays beside the weight. Merged in half precision, most of a small adapter would round away.
        factors = None
        if any(map(lora_of, modules)):
            downs, up = lora_factors(modules, whole)
            factors = prepack(downs, self.dtype), prepack([up], self.dtype)
        return Projection(self.products, weight, bias, factors)


def _vector(weight: Tensor) -> Tensor:
    return whole(weight).float()
