"""Draw the same token as `torch/draw.py` from one reading of the logits. Top-k and top-p each add a search."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.kernels.protocol import Drawn, DrawSettings
from trainer.kernels.torch.draw import BLOCK
from trainer.kernels.triton.softmax import LOWEST

BLOCKS_A_PROGRAM = 16
SEARCH_BLOCK = 2048


@triton.jit
def _rank(x: tl.tensor) -> tl.tensor:
    """Map floats to their *ranks*: unsigned integers that have the same order. -0 has the rank of 0."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _raise_floor(
    logits: tl.tensor,
    floors: tl.tensor,
    width: int,
    vocabulary: int,
    temperature: float,
    keep: float,
    BY_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Raise a row's floor, the lowest rank that may be drawn, for top-k (`BY_COUNT`) or top-p. `keep` is k or p.

    The new floor is the highest rank that has no more than the `spare` count or mass below it. Each reading of the
    logits settles 4 of its 32 bits.
    """
    row = tl.program_id(0)
    logits += row.to(tl.int64) * width
    lowest = tl.load(floors + row).to(tl.uint32, bitcast=True)
    peak, mass = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    for start in range(0, vocabulary, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < vocabulary, -float("inf"))
        higher = tl.maximum(peak, tl.max(x))
        weights = tl.where(_rank(x) >= lowest, tl.exp((x - higher) / temperature), 0.0)
        mass, peak = mass * tl.exp((peak - higher) / temperature) + tl.sum(weights), higher
    spare = vocabulary - keep if BY_COUNT else mass * (1 - keep)
    floor, digits = tl.zeros([], tl.uint32), tl.arange(0, 16).to(tl.uint32)
    for turn in range(8):
        shift = tl.cast(28 - 4 * turn, tl.uint32)
        candidates, below = floor + (digits << shift), tl.zeros([16, BLOCK], tl.float32)
        for start in range(0, vocabulary, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(logits + columns, columns < vocabulary, -float("inf"))
            ranks = _rank(x)
            if BY_COUNT:
                weights = tl.where(columns < vocabulary, 1.0, 0.0)
            else:
                weights = tl.where(ranks >= lowest, tl.exp((x - peak) / temperature), 0.0)
            below += tl.where(ranks[None, :] < candidates[:, None], weights[None, :], 0.0)
        floor = tl.max(tl.where(tl.sum(below, 1) <= spare, candidates, floor))
    top = _rank(peak)  # Rounding must never leave the row without its likeliest token.
    tl.store(floors + row, tl.maximum(lowest, tl.minimum(floor, top)).to(tl.int32, bitcast=True))


@triton.jit
def _drawable(x: tl.tensor, ids: tl.tensor, vocabulary: int, floors: tl.tensor, row: tl.tensor) -> tl.tensor:
    allowed = ids < vocabulary
    if floors is not None:
        allowed &= _rank(x) >= tl.load(floors + row).to(tl.uint32, bitcast=True)
    return allowed


@triton.jit
def _sum_blocks(
    logits: tl.tensor,
    floors: tl.tensor,
    sums: tl.tensor,
    width: int,
    vocabulary: int,
    temperature: float,
    GREEDY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Store four numbers a block of ids: its peak, mass and moment, and its drawable mass or best drawable logit."""
    row, count = tl.program_id(0).to(tl.int64), (width + BLOCK - 1) // BLOCK
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(logits + row * width + ids, ids < width, -float("inf"))
    peak = tl.maximum(tl.max(x, 1), LOWEST)
    below = (x - peak[:, None]) / temperature
    weights, allowed = tl.exp(below), _drawable(x, ids, vocabulary, floors, row)
    entry = tl.max(tl.where(allowed, x, -float("inf")), 1) if GREEDY else tl.sum(tl.where(allowed, weights, 0.0), 1)
    sums += row * 4 * count + blocks
    tl.store(sums, peak, blocks < count)
    tl.store(sums + count, tl.sum(weights, 1), blocks < count)
    tl.store(sums + 2 * count, tl.sum(weights * tl.maximum(below, LOWEST), 1), blocks < count)
    tl.store(sums + 3 * count, entry, blocks < count)


@triton.jit
def _exponential(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Make the same SplitMix64 noise as `torch/draw.py`."""
    state = seed.to(tl.uint64, bitcast=True) + counter.to(tl.uint64, bitcast=True) * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return -tl.log((((state ^ (state >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52)


@triton.jit
def _winner(scores: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """Return the index of the first best score. That is 0 if all are NaN, so even a broken row gives a valid id."""
    return tl.argmax(tl.where(allowed & (scores == scores), scores, -float("inf")), 0)


@triton.jit
def _race(
    logits: tl.tensor,
    floors: tl.tensor,
    sums: tl.tensor,
    seeds: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    results: tl.tensor,
    width: int,
    vocabulary: int,
    temperature: float,
    GREEDY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Choose a block, and then an id in it. `results` gets the id's log p, the entropy, and the log-sum-exp."""
    row, rows, count = tl.program_id(0).to(tl.int64), tl.num_programs(0), (width + BLOCK - 1) // BLOCK
    blocks, offsets = tl.arange(0, BLOCKS), tl.arange(0, BLOCK)
    logits += row * width
    sums += row * 4 * count + blocks
    peaks, masses = tl.load(sums, blocks < count, LOWEST), tl.load(sums + count, blocks < count, 0.0)
    peak = tl.max(peaks)
    shifts = tl.maximum((peaks - peak) / temperature, LOWEST)
    shrink = tl.exp(shifts)
    mass = tl.sum(shrink * masses)
    moment = tl.sum(shrink * tl.load(sums + 2 * count, blocks < count, 0.0) + shrink * shifts * masses)

    in_play = (vocabulary + BLOCK - 1) // BLOCK
    seed, counter = tl.load(seeds + row), tl.load(counts + row) * (BLOCK + in_play) + 1
    entries = tl.load(sums + 3 * count, blocks < in_play, 0.0)
    scores = entries if GREEDY else (entries * shrink).to(tl.float64) / _exponential(seed, counter + BLOCK + blocks)
    block = _winner(scores, blocks < in_play)
    ids = block * BLOCK + offsets
    x = tl.load(logits + ids, ids < vocabulary, -float("inf"))
    within = (
        x if GREEDY else tl.exp((x - tl.max(x)) / temperature).to(tl.float64) / _exponential(seed, counter + offsets)
    )
    token = block * BLOCK + _winner(within, _drawable(x, ids, vocabulary, floors, row))

    tl.store(tokens + row, token)
    tl.store(results + row, (tl.load(logits + token) - peak) / temperature - tl.log(mass))
    tl.store(results + rows + row, tl.log(mass) - moment / mass)
    tl.store(results + 2 * rows + row, peak / temperature + tl.log(mass))


def draw(logits: Tensor, seeds: Tensor, counts: Tensor, settings: DrawSettings) -> Drawn:
    (rows, width), greedy = logits.shape, settings.temperature == 0
    vocabulary, blocks = min(settings.vocabulary, width), triton.cdiv(width, BLOCK)
    temperature = float(settings.temperature or 1)
    sizes = width, vocabulary, temperature
    cuts: list[tuple[float, bool]] = [(settings.top_k, True)] if 0 < settings.top_k < vocabulary else []
    cuts += [(settings.top_p, False)] if settings.top_p < 1 else []
    floors = None
    if cuts and not greedy:
        floors = logits.new_zeros(rows, dtype=torch.int32)
        for keep, by_count in cuts:
            _raise_floor[(rows,)](logits, floors, *sizes, float(keep), by_count, SEARCH_BLOCK, num_warps=16)
    sums, tokens, results = logits.new_empty(rows, 4, blocks), torch.empty_like(seeds), logits.new_empty(3, rows)
    grid = rows, triton.cdiv(blocks, BLOCKS_A_PROGRAM)
    _sum_blocks[grid](logits, floors, sums, *sizes, greedy, BLOCK, BLOCKS_A_PROGRAM, num_warps=8)
    padded = triton.next_power_of_2(blocks)
    _race[(rows,)](logits, floors, sums, seeds, counts, tokens, results, *sizes, greedy, BLOCK, padded, num_warps=8)
    logp, entropy, normaliser = results
    if not settings.support_size:
        return Drawn(tokens, logp, entropy, tokens.new_empty(rows, 0), logits.new_empty(rows, 0))
    likeliest, support_ids = logits.topk(min(settings.support_size, width))
    return Drawn(tokens, logp, entropy, support_ids, likeliest / temperature - normaliser[:, None])
