"""The sampling copy: fused, in the compute type, with LoRA merged into the copy and never into the model."""

from __future__ import annotations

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
        weight = prepacked(stacked([_merged(module) for module in modules], self.dtype))
        if base_of(modules[0]).bias is None:
            return lambda x: product(x, weight)
        bias = stacked([whole(base_of(module).bias) for module in modules], self.dtype)
        return lambda x: product(x, weight).add_(bias)


def _vector(weight: Tensor) -> Tensor:
    return whole(weight).float()


def _merged(module: Any) -> Tensor:
    weight = whole(base_of(module).weight)
    if (lora := lora_of(module)) is None:
        return weight
    a, b, scale = lora
    return torch.addmm(weight.float(), whole(b), whole(a), alpha=scale)
