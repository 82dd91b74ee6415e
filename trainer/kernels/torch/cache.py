"""A preallocated KV cache that holds each prompt once, and the decode attention that reads it.

A row attends in two parts, merged by their log-sum-exps: to its own tokens, and to its prompt's *slot*. The rows
of a slot take one *lane* each and query it together, so the prompt's keys are read once for all of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.kernels.torch.decoder import Decoder, Layer, Rotation

HIDDEN = -1e30  # finite, so that an empty prompt slot gets weight 0 and not NaN


class Reach(NamedTuple):
    """Where one decode step writes and what it may read; the same for every layer."""

    rows: Tensor  # 0, 1, 2, ...
    counts: Tensor  # [rows] where each row's new key goes
    own_bias: Tensor  # [rows, 1, 1, tokens]
    prompt_bias: Tensor  # [slots, 1, 1, prompt tokens]
    readers: Tensor  # [slots, lanes] the row in each lane; any row will do for an empty lane
    slots: Tensor  # [rows]
    lanes: Tensor  # [rows]


def cache_dtype(dtype: torch.dtype, device: torch.device, native: bool = False) -> torch.dtype:
    """Scores need fp32 (Qwen2's overflow fp16), which torch gives from half-precision keys only on a GPU."""
    return dtype if device.type == "cuda" or native else torch.float32


def bias(lengths: Tensor, width: int) -> Tensor:
    return torch.where(torch.arange(width, device=lengths.device) < lengths[:, None, None, None], 0.0, HIDDEN)


class Cache:
    def __init__(
        self, decoder: Decoder, layers: int, own: tuple[int, int], prompts: tuple[int, int], device: torch.device
    ) -> None:
        """`own` is (rows, tokens a row), and `prompts` is (slots, tokens a slot)."""
        self.decoder, self.dtype = decoder, cache_dtype(decoder.dtype, device, decoder.native)
        # [layer, keys or values, row or slot, head, token, head size]. Zeros, as a hidden NaN would still spread.
        self.own, self.prompts = (
            torch.zeros(layers, 2, count, decoder.kv_heads, tokens, decoder.head_size, dtype=self.dtype, device=device)
            for count, tokens in (own, prompts)
        )

    def store_prompt(self, layer: int, slots: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
        for store, new in zip(self.prompts[layer], (k, v), strict=True):
            store[slots, :, positions] = new.to(self.dtype)

    def move_row(self, source: int, target: int, tokens: int) -> None:
        self.own[:, :, target, :, :tokens] = self.own[:, :, source, :, :tokens]

    def decode(self, layers: Sequence[Layer], x: Tensor, rotation: Rotation, reach: Reach) -> Tensor:
        """Take one token of each row through the layers."""
        for index, layer in enumerate(layers):
            x = self.decoder.layer(layer, x, rotation, partial(self.attend, index, reach))
        return x

    def attend(self, layer: int, reach: Reach, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, kv_heads, size = k.shape
        slots, lanes = reach.readers.shape
        own = self.own[layer, :, :rows, :, : reach.own_bias.shape[-1]]
        own[0][reach.rows, :, reach.counts] = k.to(self.dtype)
        own[1][reach.rows, :, reach.counts] = v.to(self.dtype)
        queries = q.to(self.dtype).unflatten(1, (kv_heads, -1))  # the heads that share a key query it together
        output, mass = _attend(queries, own, reach.own_bias)

        together = queries[reach.readers].transpose(1, 2).reshape(slots, kv_heads, -1, size)
        prompt_output, prompt_mass = (
            part.unflatten(2, (lanes, -1))[reach.slots, :, reach.lanes]
            for part in _attend(together, self.prompts[layer, :, :slots], reach.prompt_bias)
        )
        return output.lerp(prompt_output, (prompt_mass - mass).sigmoid()).flatten(1, 2).to(q.dtype)


def _attend(queries: Tensor, keys_values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over part of the keys, and the log of that part's softmax mass, both in fp32."""
    return (_attend_by_products if queries.is_cuda else _attend_fused)(queries, keys_values, mask)


def _attend_fused(queries: Tensor, keys_values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """One call in place of eight, for the CPU, where no graph hides their overhead."""
    keys, values = keys_values
    output, mass = torch._scaled_dot_product_flash_attention_for_cpu(queries, keys, values, attn_mask=mask)
    return output, mass[..., None]


def _attend_by_products(queries: Tensor, keys_values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    keys, values = keys_values
    scores = torch.add(mask, _batched(queries, keys.mT), alpha=queries.shape[-1] ** -0.5)
    weights = scores.softmax(-1)
    mass = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return _batched(weights.to(values.dtype), values), mass


def _batched(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.float32:
        return a @ b
    return torch.bmm(a.flatten(0, 1), b.flatten(0, 1), out_dtype=torch.float32).unflatten(0, a.shape[:2])
