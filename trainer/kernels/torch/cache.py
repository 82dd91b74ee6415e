"""A preallocated KV cache that holds each prompt once, and the decode attention that reads it.

A row attends to its own tokens and to its prompt separately, and the two results are merged by their log-sum-exps. All
the rows of a prompt query it together, so the prompt's keys are read once for the whole group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.kernels.protocol import Kernels, KVCache, Room, Seats

HIDDEN = -1e30  # The mask is finite, so that an empty prompt gets a weight of 0 and not NaN.


class DecodeMetadata(NamedTuple):
    """Where one decode step writes, and what it may read. The biases are masks, and `Seats` explains the rest."""

    rows: Tensor  # This counts 0, 1, 2 and so on.
    counts: Tensor
    own_bias: Tensor  # [rows, 1, 1, tokens]
    prompt_bias: Tensor  # [slots, 1, 1, prompt tokens]
    readers: Tensor
    slots: Tensor
    lanes: Tensor


def bias(lengths: Tensor, width: int) -> Tensor:
    """Make an additive mask that hides every position from each length up to `width`."""
    return torch.where(torch.arange(width, device=lengths.device) < lengths[:, None, None, None], 0.0, HIDDEN)


class Cache(KVCache):
    """A cache that allocates room for every row at its full length as soon as it is made."""

    paged = False

    def __init__(self, decoder: Kernels, layers: int, own: Room, prompts: Room, device: torch.device) -> None:
        self.decoder, self.dtype = decoder, self.number_type(decoder.dtype, device)
        self.pages, self.page_tokens = own
        # The axes are [layer, keys or values, row or slot, head, token, head size]. The cache starts as zeros, because
        # a NaN would spread even from a masked position.
        self.own, self.prompts = (
            torch.zeros(layers, 2, count, decoder.kv_heads, tokens, decoder.head_size, dtype=self.dtype, device=device)
            for count, tokens in (own, prompts)
        )

    @classmethod
    def number_type(cls, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        """Qwen2's scores overflow fp16, and only on a GPU can torch get fp32 scores from half-precision keys."""
        return torch.float32 if device.type == "cpu" else dtype

    def open(self, tokens: int, prompts: Room) -> None:
        """The constructor has already allocated the memory."""

    def close(self) -> None:
        del self.own, self.prompts

    def reserve(self, lengths: Sequence[int]) -> None:
        """Every row already has room for its full length."""

    def store_prompt(self, layer: int, slots: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
        for store, new in zip(self.prompts[layer], (k, v), strict=True):
            store[slots, :, positions] = new.to(self.dtype)

    def store_row(self, layer: int, row: int, k: Tensor, v: Tensor) -> None:
        self.own[layer, :, row, :, : len(k)] = torch.stack([k, v]).transpose(1, 2)

    def move_row(self, source: int, target: int, tokens: int) -> None:
        self.own[:, :, target, :, :tokens] = self.own[:, :, source, :, :tokens]

    def locate(self, seats: Seats, tokens: int) -> DecodeMetadata:
        rows = torch.arange(len(seats.counts), device=seats.counts.device)
        biases = bias(seats.counts + 1, tokens), bias(seats.prompt_lengths, self.prompts.shape[4])
        return DecodeMetadata(rows, seats.counts, *biases, seats.readers, seats.slots, seats.lanes)

    def attend(self, layer: int, metadata: DecodeMetadata, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, kv_heads, size = k.shape
        slots, lanes = metadata.readers.shape
        own = self.own[layer, :, :rows, :, : metadata.own_bias.shape[-1]]
        own[0][metadata.rows, :, metadata.counts] = k.to(self.dtype)
        own[1][metadata.rows, :, metadata.counts] = v.to(self.dtype)
        queries = q.to(self.dtype).unflatten(1, (kv_heads, -1))  # The heads that share a key head query it together.
        output, mass = _attend(queries, own, metadata.own_bias)

        together = queries[metadata.readers].transpose(1, 2).reshape(slots, kv_heads, -1, size)
        prompt_output, prompt_mass = (
            part.unflatten(2, (lanes, -1))[metadata.slots, :, metadata.lanes]
            for part in _attend(together, self.prompts[layer, :, :slots], metadata.prompt_bias)
        )
        return output.lerp(prompt_output, (prompt_mass - mass).sigmoid()).flatten(1, 2).to(q.dtype)


def _attend(queries: Tensor, keys_values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Attend to some of the keys. Return the output, and the log of those keys' softmax mass, both in fp32."""
    return (_attend_fused if queries.is_cpu else _attend_by_products)(queries, keys_values, mask)


def _attend_fused(queries: Tensor, keys_values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Make one call in place of eight. That matters on a CPU, where no CUDA graph hides the cost of a call."""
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
