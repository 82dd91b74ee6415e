"""Run a decode step's layers in C++. The cache is in the compute type, and is read only up to each row's length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.kernels.cpu.library import structs
from trainer.kernels.cpu.products import Packed
from trainer.kernels.protocol import Layer, Rotation
from trainer.kernels.torch.cache import Cache, DecodeMetadata


class NativeCache(Cache):
    decoder: Any  # It is a `NativeDecoder`, whose module imports this one.
    table: bytes | None = None  # The addresses of the weights are read once, since a cache serves one copy of them.

    @classmethod
    def number_type(cls, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        return dtype

    def attend(self, layer: int, metadata: DecodeMetadata, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        library, output = self.decoder.library, q.new_empty(q.shape)
        library(
            "decode",
            *(*library.strided(q), *library.strided(k), *library.strided(v)),
            *(self.own[layer], *_room(self.own), self.prompts[layer], *_room(self.prompts)),
            *(*_places(metadata), len(q), output),
        )
        return output

    def decode(self, layers: Sequence[Layer], x: Tensor, rotation: Rotation, metadata: DecodeMetadata) -> Tensor:
        if not isinstance(getattr(layers[0].qkv, "weight", None), Packed):  # This CPU uses torch's products.
            return super().decode(layers, x, rotation, metadata)
        if self.table is None:
            self.table = structs(map(_describe, layers, self.own, self.prompts))
            packs = [pack for layer in layers for one in _projections(layer) for pack in _packs(one) if pack]
            self.widest = max(max(pack.columns, pack.depth) for pack in packs) + 1  # An odd LoRA rank is padded by one.
        library = self.decoder.library
        scratch = x.new_empty(len(x), self.widest), *torch.empty(3, len(x), self.widest, dtype=self.dtype)
        x, cos, signed_sin = (library.dense(part, torch.float32) for part in (x.clone(), *rotation))
        library(
            "decode_layers",
            *(self.table, len(layers), x, *x.shape, float(self.decoder.eps), cos, signed_sin, *scratch),
            *(*_room(self.own), *_room(self.prompts), *_places(metadata)),
        )
        return x


def _places(metadata: DecodeMetadata) -> tuple[Tensor, Tensor, Tensor]:
    """Return each slot's prompt length, and each row's slot and count."""
    lengths = (metadata.prompt_bias == 0).sum((1, 2, 3))
    return lengths, metadata.slots.contiguous(), metadata.counts.contiguous()


def _room(store: Tensor) -> tuple[int, int]:
    """Return how many rows or slots a store has, and how many tokens each of them holds."""
    return store.shape[2], store.shape[4]


def _describe(layer: Layer, own: Tensor, prompts: Tensor) -> list[int]:
    """List the fields of the struct `Layer` in layers.cpp."""
    fields = list(map(_address, (layer.attention_norm, layer.q_norm, layer.k_norm, layer.mlp_norm)))
    for projection in _projections(layer):
        for pack in _packs(projection):
            fields += (_address(pack.panels), pack.columns, pack.panels.shape[1]) if pack else (0, 0, 0)
        fields.append(_address(projection.bias))
    return [*fields, _address(own), _address(prompts)]


def _projections(layer: Layer) -> tuple[Any, ...]:
    return layer.qkv, layer.out, layer.gate_up, layer.down


def _packs(projection: Any) -> tuple[Packed | None, ...]:
    return projection.weight, *(projection.factors or (None, None))


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
