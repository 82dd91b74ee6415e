"""A paged KV cache. A row holds only the pages that it has filled, so far more rows fit than at full length."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from trainer.kernels.protocol import Kernels, KVCache, Room, Seats
from trainer.kernels.triton.attention import PAGE, Pages, attend


class PagedCache(KVCache):
    """Page 0 belongs to no one, and padding rows write to it. The prompts' pages come next, and then the rows'."""

    paged = True

    def __init__(self, decoder: Kernels, layers: int, own: Room, prompts: Room, device: torch.device) -> None:
        self.decoder, self.pages, self.page_tokens = decoder, 0, PAGE
        self.table = np.zeros((own[0], cdiv(own[1], PAGE)), np.int32)  # This is the host's copy of `tables.own`.
        self.tables = Pages(
            torch.zeros(1, dtype=torch.long, device=device),
            layers,
            torch.zeros(self.table.shape, dtype=torch.int32, device=device),
            torch.zeros(prompts[0], cdiv(prompts[1], PAGE), dtype=torch.int32, device=device),
        )

    def open(self, tokens: int, prompts: Room) -> None:
        decoder, address = self.decoder, self.tables.address
        slots, width = prompts[0], cdiv(prompts[1], PAGE)
        first = 1 + slots * width
        self.tables.prompts[:slots, :width] = torch.arange(1, first, device=address.device).view(slots, width)
        self.pages = min(self.table.size, max(self.table.shape[1], tokens // PAGE))
        shape = first + self.pages, self.tables.layers, 2, decoder.kv_heads, PAGE, decoder.head_size
        self.pool = torch.empty(shape, dtype=decoder.dtype, device=address.device)
        self.pool[0].zero_()
        address.fill_(self.pool.data_ptr())
        self.table.fill(0)
        self.free = list(range(first, first + self.pages))

    def close(self) -> None:
        vars(self).pop("pool", None)

    def reserve(self, lengths: Sequence[int]) -> None:
        needed = np.zeros(self.table.shape, bool)
        needed[: len(lengths)] = np.arange(self.table.shape[1]) * PAGE < np.array(lengths)[:, None]
        spare, missing = ~needed & (self.table > 0), needed & (self.table == 0)
        self.free += self.table[spare].tolist()
        self.table[spare] = 0
        self.table[missing] = [self.free.pop() for _ in range(missing.sum())]
        self.tables.own.copy_(torch.from_numpy(self.table))

    def store_prompt(self, layer: int, slots: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
        self._store(layer, self.tables.prompts[slots, positions // PAGE], positions, k, v)

    def store_row(self, layer: int, row: int, k: Tensor, v: Tensor) -> None:
        positions = torch.arange(len(k), device=k.device)
        self._store(layer, self.tables.own[row, positions // PAGE], positions, k, v)

    def move_row(self, source: int, target: int, tokens: int) -> None:
        self.table[[source, target]] = self.table[[target, source]]  # The rows swap pages, so no key is copied.

    def locate(self, seats: Seats, tokens: int) -> Seats:
        return seats

    def attend(self, layer: int, metadata: Seats, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(self.tables, layer, metadata, q, k, v)

    def _store(self, layer: int, pages: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
        self.pool[:, layer][pages, :, :, positions % PAGE] = torch.stack([k, v], dim=1)
