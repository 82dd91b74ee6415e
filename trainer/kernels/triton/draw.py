"""Draw the same token as `torch/draw.py` from one reading of the logits. Top-k and top-p reread a few blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.kernels.protocol import Drawn, DrawSettings
from trainer.kernels.torch.draw import BLOCK
from trainer.kernels.triton.softmax import LOWEST

BLOCKS_A_PROGRAM = 16
SEARCH_TILE = 4  # The search reads this many blocks at a time.
SUMS = tl.constexpr(5)  # `_sum_blocks` stores this many numbers for each block.


@triton.jit
def _rank(x: tl.tensor) -> tl.tensor:
    """Map floats to their *ranks*: unsigned integers that have the same order. -0 has the rank of 0."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _unrank(rank: tl.tensor) -> tl.tensor:
    bits = rank.to(tl.int32, bitcast=True)
    return (bits ^ ((~bits >> 31) | -(2**31))).to(tl.float32, bitcast=True)


@triton.jit
def _read_blocks(
    logits: tl.tensor, chosen_so_far: tl.tensor, start: int, vocabulary: int, BLOCK: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `TILE` of the chosen blocks from the `start`th on, their logits, and which of their ids exist.

    `chosen_so_far` is a running count over all the blocks. Past its last, the blocks lie beyond the vocabulary.
    """
    blocks = tl.sum((chosen_so_far[None, :] <= start + tl.arange(0, TILE)[:, None]).to(tl.int32), 1)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    return blocks, tl.load(logits + ids, ids < vocabulary, -float("inf")), ids < vocabulary


@triton.jit
def _raise_floor(
    logits: tl.tensor,
    floors: tl.tensor,
    sums: tl.tensor,
    width: int,
    vocabulary: int,
    temperature: float,
    keep: float,
    BY_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Raise a row's floor, the lowest rank that may be drawn, for top-k (`BY_COUNT`) or top-p. `keep` is k or p.

    The new floor is the highest rank that has no more than the `spare` count or mass below it. Each turn settles 4 of
    its 32 bits, by trying 16 candidates. The blocks' sums decide most candidates. For the rest, a block is read only if
    its best logit reaches one of them, since any other block lies wholly below. The drawable masses are then updated.
    """
    row, count, in_play = tl.program_id(0).to(tl.int64), (width + BLOCK - 1) // BLOCK, (vocabulary + BLOCK - 1) // BLOCK
    blocks = tl.arange(0, BLOCKS)
    logits += row * width
    sums += row * SUMS * count
    lowest = tl.load(floors + row).to(tl.uint32, bitcast=True)
    peaks = tl.load(sums + blocks, blocks < count, LOWEST)
    bests = tl.load(sums + 4 * count + blocks, blocks < in_play, -float("inf"))
    peak, best_ranks = tl.max(peaks), _rank(bests)
    if BY_COUNT:
        totals = tl.minimum(tl.maximum(vocabulary - blocks * BLOCK, 0), BLOCK).to(tl.float32)
        spare, but_best = vocabulary - keep, tl.maximum(totals - 1, 0.0)
    else:
        totals = tl.load(sums + 3 * count + blocks, blocks < in_play, 0.0) * tl.exp((peaks - peak) / temperature)
        # The best id is taken at a little under its mass, so that rounding cannot make the rest too small.
        but_best = tl.maximum(totals - 0.9999 * tl.exp((bests - peak) / temperature), 0.0)
        spare = tl.sum(totals) * (1 - keep)

    floor, digits = tl.zeros([], tl.uint32), tl.arange(0, 16).to(tl.uint32)
    for turn in range(8):
        candidates = floor + (digits << tl.cast(28 - 4 * turn, tl.uint32))
        # Below a candidate lie all the blocks that do not reach it, and at most `rest` of each block that does.
        reached, rest = best_ranks[None, :] >= candidates[:, None], but_best[None, :]
        if not BY_COUNT:
            full = BLOCK * tl.exp((_unrank(candidates) - peak) / temperature)[:, None]
            rest = tl.where(full < rest, full, rest)
        least = tl.sum(tl.where(reached, 0.0, totals[None, :]), 1)
        fits = (digits == 0) | (tl.sum(tl.where(reached, rest, totals[None, :]), 1) <= spare)
        undecided = (least <= spare) & ~fits
        if tl.max(undecided.to(tl.int32)) > 0:
            chosen = best_ranks >= tl.min(tl.where(undecided, candidates, tl.max(candidates)))
            chosen_so_far, below = tl.cumsum(chosen.to(tl.int32), 0), tl.zeros([16, TILE * BLOCK], tl.float32)
            for start in range(0, tl.max(chosen_so_far), TILE):
                _, x, exists = _read_blocks(logits, chosen_so_far, start, vocabulary, BLOCK, TILE)
                ranks = _rank(x)
                weights = tl.where(exists & (ranks >= lowest), 1.0 if BY_COUNT else tl.exp((x - peak) / temperature), 0)
                under = tl.reshape(ranks, [1, TILE * BLOCK]) < candidates[:, None]
                below += tl.where(under, tl.reshape(weights, [1, TILE * BLOCK]), 0.0)
            fits |= undecided & (tl.sum(below, 1) + tl.sum(tl.where(chosen, 0.0, totals)) <= spare)
        floor = tl.max(tl.where(fits, candidates, floor))
    # Rounding must never leave the row without its likeliest token.
    floor = tl.maximum(lowest, tl.minimum(floor, tl.max(best_ranks)))

    tl.debug_barrier()  # Every thread must have read the floor and the masses before any thread replaces them.
    tl.store(floors + row, floor.to(tl.int32, bitcast=True))
    tl.store(sums + 3 * count + blocks, 0.0, (blocks < in_play) & (best_ranks < floor))
    chosen_so_far = tl.cumsum((best_ranks >= floor).to(tl.int32), 0)
    for start in range(0, tl.max(chosen_so_far), TILE):
        tile, x, _ = _read_blocks(logits, chosen_so_far, start, vocabulary, BLOCK, TILE)
        weights = tl.exp((x - tl.load(sums + tile, tile < in_play, 0.0)[:, None]) / temperature)
        tl.store(sums + 3 * count + tile, tl.sum(tl.where(_rank(x) >= floor, weights, 0.0), 1), tile < in_play)


@triton.jit
def _sum_blocks(
    logits: tl.tensor,
    sums: tl.tensor,
    width: int,
    vocabulary: int,
    temperature: float,
    BEST: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """For each block of ids, store its peak, mass, moment, drawable mass and, if `BEST`, its best drawable logit."""
    row, count = tl.program_id(0).to(tl.int64), (width + BLOCK - 1) // BLOCK
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(logits + row * width + ids, ids < width, -float("inf"))
    peak = tl.maximum(tl.max(x, 1), LOWEST)
    below = (x - peak[:, None]) / temperature
    weights = tl.exp(below)
    sums += row * SUMS * count + blocks
    tl.store(sums, peak, blocks < count)
    tl.store(sums + count, tl.sum(weights, 1), blocks < count)
    tl.store(sums + 2 * count, tl.sum(weights * tl.maximum(below, LOWEST), 1), blocks < count)
    tl.store(sums + 3 * count, tl.sum(tl.where(ids < vocabulary, weights, 0.0), 1), blocks < count)
    if BEST:
        tl.store(sums + 4 * count, tl.max(tl.where(ids < vocabulary, x, -float("inf")), 1), blocks < count)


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
    sums += row * SUMS * count + blocks
    peaks, masses = tl.load(sums, blocks < count, LOWEST), tl.load(sums + count, blocks < count, 0.0)
    peak = tl.max(peaks)
    shifts = tl.maximum((peaks - peak) / temperature, LOWEST)
    shrink = tl.exp(shifts)
    mass = tl.sum(shrink * masses)
    moment = tl.sum(shrink * tl.load(sums + 2 * count, blocks < count, 0.0) + shrink * shifts * masses)

    in_play = (vocabulary + BLOCK - 1) // BLOCK
    seed, counter = tl.load(seeds + row), tl.load(counts + row) * (BLOCK + in_play) + 1
    entries = tl.load(sums + (4 if GREEDY else 3) * count, blocks < in_play, 0.0)
    scores = entries if GREEDY else (entries * shrink).to(tl.float64) / _exponential(seed, counter + BLOCK + blocks)
    block = _winner(scores, blocks < in_play)
    ids = block * BLOCK + offsets
    x = tl.load(logits + ids, ids < vocabulary, -float("inf"))
    within = (
        x if GREEDY else tl.exp((x - tl.max(x)) / temperature).to(tl.float64) / _exponential(seed, counter + offsets)
    )
    drawable = ids < vocabulary
    if floors is not None:
        drawable &= _rank(x) >= tl.load(floors + row).to(tl.uint32, bitcast=True)
    token = block * BLOCK + _winner(within, drawable)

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
    sums = logits.new_empty(rows, SUMS.value, blocks)
    grid, padded = (rows, triton.cdiv(blocks, BLOCKS_A_PROGRAM)), triton.next_power_of_2(blocks)
    _sum_blocks[grid](logits, sums, *sizes, greedy or bool(cuts), BLOCK, BLOCKS_A_PROGRAM, num_warps=8)
    floors = None
    if cuts and not greedy:
        floors, tiling = logits.new_zeros(rows, dtype=torch.int32), (BLOCK, padded, SEARCH_TILE)
        for keep, by_count in cuts:
            _raise_floor[(rows,)](logits, floors, sums, *sizes, float(keep), by_count, *tiling, num_warps=16)
    tokens, results = torch.empty_like(seeds), logits.new_empty(3, rows)
    _race[(rows,)](logits, floors, sums, seeds, counts, tokens, results, *sizes, greedy, BLOCK, padded, num_warps=8)
    logp, entropy, normaliser = results
    if not settings.support_size:
        return Drawn(tokens, logp, entropy, tokens.new_empty(rows, 0), logits.new_empty(rows, 0))
    likeliest, support_ids = logits.topk(min(settings.support_size, width))
    return Drawn(tokens, logp, entropy, support_ids, likeliest / temperature - normaliser[:, None])
