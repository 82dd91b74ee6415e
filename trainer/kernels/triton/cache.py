"""A paged KV cache, and its decode attention. A row holds and reads only the pages that it has filled.

One kernel attends to a chunk of keys: either a row's own, or a prompt's on behalf of all the rows that share it. A
second kernel merges a row's chunks by their softmax masses, adds the row's new token, and caches that token. Chunks
have a fixed size, so a row's result does not depend on the batch. FlashAttention's paged decoding is not used, because
it would read the prompt again for every row.

The kernels read the address of the pages from device memory, so the pages may move between replays of a CUDA graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.kernels.protocol import Kernels, KVCache, Room, Seats

PAGE = 64  # A page holds this many tokens.
CHUNK = 512  # One program reads this many tokens.
MOST_QUERIES = 128  # At most this many queries read a prompt together.


class PagedCache(KVCache):
    """Page 0 belongs to no one, and padding rows write to it. The prompts' pages come next, and then the rows'."""

    paged = True

    def __init__(self, decoder: Kernels, layers: int, own: Room, prompts: Room, device: torch.device) -> None:
        self.decoder, self.pages, self.page_tokens = decoder, 0, PAGE
        self.table = np.zeros((own[0], triton.cdiv(own[1], PAGE)), np.int32)  # This is the host's copy of `tables.own`.
        self.tables = Pages(
            torch.zeros(1, dtype=torch.long, device=device),
            layers,
            torch.zeros(self.table.shape, dtype=torch.int32, device=device),
            torch.zeros(prompts[0], triton.cdiv(prompts[1], PAGE), dtype=torch.int32, device=device),
        )

    def open(self, tokens: int, prompts: Room) -> None:
        decoder, address = self.decoder, self.tables.address
        slots, width = prompts[0], triton.cdiv(prompts[1], PAGE)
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


class Pages(NamedTuple):
    """Locates a pool of [page, layer, keys or values, head, token, head size], and lists each owner's pages."""

    address: Tensor  # [1]
    layers: int
    own: Tensor  # [rows, pages a row]
    prompts: Tensor  # [slots, pages a slot]


@triton.jit
def _head_in_page(
    address: tl.tensor, like: tl.tensor, layer: int, head: tl.tensor, KV_HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Point at a head's keys, which are `SIZE` numbers, in page 0. Its values lie `KV_HEADS * SIZE` further on."""
    pool = tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)
    return pool + (layer * 2 * KV_HEADS + head) * SIZE


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, INTERPRETED: tl.constexpr) -> tl.tensor:
    if INTERPRETED:  # Triton's interpreter would multiply the bits of bf16 as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, input_precision="ieee")


@triton.jit(do_not_specialize=["layer", "rows", "lane_count", "table_width", "first_part", "parts"])
def _attend_chunk(
    q: tl.tensor,
    address: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    readers: tl.tensor,
    slots: tl.tensor,
    lanes: tl.tensor,
    outputs: tl.tensor,
    masses: tl.tensor,
    q_stride: int,
    layer: int,
    rows: int,
    lane_count: int,
    table_width: int,
    first_part: int,
    parts: int,
    QUERIES: tl.constexpr,
    CHUNK: tl.constexpr,
    PAGE: tl.constexpr,
    LAYERS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """The grid is (row or slot, tile of queries × key head, chunk). Without `readers`, a row reads its own keys."""
    owner, head, chunk = tl.program_id(0), tl.program_id(1) % KV_HEADS, tl.program_id(2)
    end = tl.minimum(tl.load(lengths + owner).to(tl.int32), (chunk + 1) * CHUNK)
    if end <= chunk * CHUNK:
        return
    queries = tl.program_id(1) // KV_HEADS * QUERIES + tl.arange(0, QUERIES)
    lane, query_head = queries // SHARE, head * SHARE + queries % SHARE
    live = lane < lane_count
    if readers is None:
        row = tl.zeros([QUERIES], tl.int64) + owner
    else:
        row = tl.load(readers + owner * lane_count + lane, live, 0)
        live &= row < rows
        live &= (tl.load(slots + row, live, -1) == owner) & (tl.load(lanes + row, live, -1) == lane)
        if tl.sum(live.to(tl.int32)) == 0:
            return
    numbers, offsets = tl.arange(0, PADDED), tl.arange(0, PAGE)
    wanted = live[:, None] & (numbers < HEAD)[None, :]
    query = tl.load(q + (row * q_stride + query_head * HEAD)[:, None] + numbers[None, :], wanted, 0.0)
    keys = _head_in_page(address, q, layer, head, KV_HEADS, PAGE * HEAD) + offsets[:, None] * HEAD + numbers[None, :]

    peak, mass = tl.full([QUERIES], -float("inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, PADDED], tl.float32)
    for start in range(chunk * CHUNK, end, PAGE):
        page = tl.load(table + owner * table_width + start // PAGE).to(tl.int64) * (LAYERS * 2 * KV_HEADS * PAGE * HEAD)
        real = start + offsets < end
        stored = real[:, None] & (numbers < HEAD)[None, :]
        scores = dot(query, tl.trans(tl.load(keys + page, stored, 0.0)), INTERPRETED) * HEAD**-0.5
        scores = tl.where(real[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shrink, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        values = tl.load(keys + page + KV_HEADS * PAGE * HEAD, stored, 0.0)
        total = total * shrink[:, None] + dot(weights.to(values.dtype), values, INTERPRETED)
        mass, peak = mass * shrink + tl.sum(weights, 1), higher
    at = (row * parts + first_part + chunk) * (KV_HEADS * SHARE) + query_head
    tl.store(outputs + at[:, None] * HEAD + numbers[None, :], total / mass[:, None], wanted)
    tl.store(masses + at, peak + tl.log(mass), live)


@triton.jit(do_not_specialize=["layer", "lane_count", "table_width", "own_parts", "parts"])
def _merge_and_store(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    address: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    lanes: tl.tensor,
    readers: tl.tensor,
    prompt_lengths: tl.tensor,
    outputs: tl.tensor,
    masses: tl.tensor,
    result: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    layer: int,
    lane_count: int,
    table_width: int,
    own_parts: int,
    parts: int,
    QUERIES: tl.constexpr,
    CHUNK: tl.constexpr,
    PAGE: tl.constexpr,
    LAYERS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """The grid is (row, key head). The softmax starts from the row's new token, and takes in one chunk at a time."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    numbers, live = tl.arange(0, PADDED), tl.arange(0, QUERIES) < SHARE
    query_head, wanted = head * SHARE + tl.arange(0, QUERIES), live[:, None] & (numbers < HEAD)[None, :]
    key = tl.load(k + row * k_stride + head * HEAD + numbers, numbers < HEAD, 0.0)
    value = tl.load(v + row * v_stride + head * HEAD + numbers, numbers < HEAD, 0.0)
    count, slot = tl.load(counts + row).to(tl.int32), tl.load(slots + row)
    page = tl.load(table + row * table_width + count // PAGE).to(tl.int64) * (LAYERS * 2 * KV_HEADS * PAGE * HEAD)
    place = _head_in_page(address, q, layer, head, KV_HEADS, PAGE * HEAD) + page + count % PAGE * HEAD + numbers
    tl.store(place, key, numbers < HEAD)
    tl.store(place + KV_HEADS * PAGE * HEAD, value, numbers < HEAD)

    query = tl.load(q + row * q_stride + query_head[:, None] * HEAD + numbers[None, :], wanted, 0.0)
    peak = tl.sum(query.to(tl.float32) * key.to(tl.float32)[None, :], 1) * HEAD**-0.5
    mass = tl.full([QUERIES], 1.0, tl.float32)
    total = tl.zeros([QUERIES, PADDED], tl.float32) + value.to(tl.float32)[None, :]
    seated = tl.load(readers + slot * lane_count + tl.load(lanes + row)) == row  # A padding row has no prompt.
    prompt_length = tl.where(seated, tl.load(prompt_lengths + slot).to(tl.int32), 0)
    own = (count + CHUNK - 1) // CHUNK
    for index in range(own + (prompt_length + CHUNK - 1) // CHUNK):
        at = (row * parts + tl.where(index < own, index, index - own + own_parts)) * (KV_HEADS * SHARE) + query_head
        log_mass = tl.load(masses + at, live, 0.0)
        higher = tl.maximum(peak, log_mass)
        shrink, weight = tl.exp(peak - higher), tl.exp(log_mass - higher)
        output = tl.load(outputs + at[:, None] * HEAD + numbers[None, :], wanted, 0.0)
        total, mass, peak = total * shrink[:, None] + output * weight[:, None], mass * shrink + weight, higher
    at_result = (row * KV_HEADS * SHARE + query_head)[:, None] * HEAD + numbers[None, :]
    tl.store(result + at_result, total / mass[:, None], wanted)


def attend(pages: Pages, layer: int, seats: Seats, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in (q, k, v))
    counts, slots, lanes, readers, prompt_lengths = (part.contiguous() for part in seats)
    (rows, heads, size), kv_heads, lane_count = q.shape, k.shape[1], readers.shape[1]
    share, padded = heads // kv_heads, max(16, triton.next_power_of_2(size))
    shape = CHUNK, PAGE, pages.layers, kv_heads, share, size, padded
    own_parts, prompt_parts = (triton.cdiv(table.shape[1] * PAGE, CHUNK) for table in (pages.own, pages.prompts))
    parts = own_parts + prompt_parts
    outputs, masses = (q.new_empty(rows, parts, heads, *last, dtype=torch.float32) for last in ([size], []))

    def chunks(table: Tensor, lengths: Tensor, who: tuple, lanes: int, first: int, count: int) -> None:
        wide = q.itemsize * padded > 256  # Shared memory then fits fewer queries, and one page at a time.
        queries = min(MOST_QUERIES // (4 if wide else 1), max(16, triton.next_power_of_2(lanes * share)))
        _attend_chunk[len(lengths), triton.cdiv(lanes * share, queries) * kv_heads, count](
            *(q, pages.address, table, lengths, *who, outputs, masses, q.stride(0), layer, rows, lanes),
            *(table.shape[1], first, parts, queries, *shape, triton.knobs.runtime.interpret),
            num_warps=8 if queries >= 64 else 4,
            num_stages=1 if wide else 3,
        )

    chunks(pages.own, counts, (None, None, None), 1, 0, own_parts)
    chunks(pages.prompts, prompt_lengths, (readers, slots, lanes), lane_count, own_parts, prompt_parts)
    result = q.new_empty(q.shape)
    _merge_and_store[rows, kv_heads](
        *(q, k, v, pages.address, pages.own, counts, slots, lanes, readers, prompt_lengths, outputs, masses, result),
        *(q.stride(0), k.stride(0), v.stride(0), layer, lane_count, pages.own.shape[1], own_parts, parts),
        *(triton.next_power_of_2(share), *shape),
    )
    return result
