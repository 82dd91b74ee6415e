"""The sampling copy of the weights: fused, and in the compute type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.fast.decoder import Layer
from trainer.fast.forward import base_of, lora_of
from trainer.fast.matmul import Linear, prepacked, product, stacked
from trainer.shards import whole


class SamplingWeights:
    @torch.no_grad()
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.dtype = dtype
        body = model.model
        self.embeddings = whole(body.embed_tokens.weight).to(dtype)
        self.layers = [Layer.of(module, self._projection, _vector) for module in body.layers]
        self.norm = _vector(body.norm.weight)
        tied = model.lm_head.weight is body.embed_tokens.weight
        self.head = prepacked(self.embeddings if tied else whole(model.lm_head.weight).to(dtype))

    def _projection(self, *modules: Any) -> Linear:
        bases = [base_of(module) for module in modules]
        weight = prepacked(stacked([whole(base.weight) for base in bases], self.dtype))
        bias = None if bases[0].bias is None else stacked([whole(base.bias) for base in bases], self.dtype)
        # LoRA stays beside the weight. Merged in half precision, most of a small adapter would round away.
        factors = _stacked_factors(modules, self.dtype)

        def project(x: Tensor) -> Tensor:
            y = product(x, weight)
            if bias is not None:
                y += bias
            if factors:
                y += product(product(x, factors[0]), factors[1])
            return y

        return project


def _vector(weight: Tensor) -> Tensor:
    return whole(weight).float()


def _stacked_factors(modules: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """One A and one block-diagonal B for all of a fused projection's adapters."""
    downs, ups = [], []
    for module in modules:
        if lora := lora_of(module):
            downs.append(whole(lora[0]))
            ups.append(whole(lora[1]) * lora[2])
        else:
            ups.append(torch.zeros(module.out_features, 0, device=module.weight.device))
    return (prepacked(stacked(downs, dtype)), prepacked(torch.block_diag(*ups).to(dtype))) if downs else None
