"""The sampling copy of the weights: fused, and in the compute type."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.fast.forward import base_of, lora_factors, lora_of
from trainer.kernels.torch.decoder import Layer
from trainer.kernels.torch.matmul import PRODUCTS, Linear, Products, stacked
from trainer.shards import whole


@dataclass(frozen=True)
class Projection:
    products: Products
    weight: Any  # as `products` packed it
    bias: Tensor | None
    factors: tuple[Any, Any] | None  # LoRA's A and B, packed too

    def __call__(self, x: Tensor) -> Tensor:
        product = self.products.product
        y = product(x, self.weight)
        if self.bias is not None:
            y += self.bias
        if self.factors:
            y += product(product(x, self.factors[0]), self.factors[1])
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
