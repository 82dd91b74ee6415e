"""Compute the norm, the gate and the attention of a value and its change, each in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.kernels.packing import Layout
from trainer.kernels.torch.pairs import Pair, Pairs
from trainer.kernels.triton.cache import dot
from trainer.kernels.triton.norm import row_settings

GATE_BLOCK = 1024
QUERIES, KEYS = 64, 32  # A tile of attention has this many of each.


@triton.jit
def _pair_add_norm(
    x: tl.tensor,
    dx: tl.tensor,
    pending: tl.tensor,
    d_pending: tl.tensor,
    gain: tl.tensor,
    earlier_gain: tl.tensor,
    y: tl.tensor,
    dy: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    then, change = tl.load(x + at, inside, 0.0), tl.load(dx + at, inside, 0.0)
    if pending is not None:
        then += tl.load(pending + at, inside, 0.0).to(tl.float32)
        change += tl.load(d_pending + at, inside, 0.0).to(tl.float32)
        tl.store(x + at, then, inside)
        tl.store(dx + at, change, inside)
    now = then + change
    then *= tl.rsqrt(tl.sum(then * then) / WIDTH + eps) * tl.load(earlier_gain + columns, inside, 0.0)
    now *= tl.rsqrt(tl.sum(now * now) / WIDTH + eps) * tl.load(gain + columns, inside, 0.0)
    tl.store(y + at, then, inside)
    tl.store(dy + at, now - then, inside)


@triton.jit
def _pair_gate(
    gate_up: tl.tensor, d_gate_up: tl.tensor, y: tl.tensor, dy: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, 2 * row * WIDTH + columns
    gate = tl.load(gate_up + at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + at + WIDTH, inside, 0.0).to(tl.float32)
    then = gate * tl.sigmoid(gate) * up
    gate += tl.load(d_gate_up + at, inside, 0.0).to(tl.float32)
    up += tl.load(d_gate_up + at + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(y + row * WIDTH + columns, then, inside)
    tl.store(dy + row * WIDTH + columns, gate * tl.sigmoid(gate) * up - then, inside)


@triton.jit
def _pair_attend(
    q: tl.tensor,
    dq: tl.tensor,
    k: tl.tensor,
    dk: tl.tensor,
    v: tl.tensor,
    dv: tl.tensor,
    y: tl.tensor,
    dy: tl.tensor,
    query_starts: tl.tensor,
    key_starts: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """Run two online softmaxes side by side: one over the earlier scores, and one over the present scores.

    The second keeps in `extra` only what its weighted sum has beyond the first one's. The two sets of weights are
    subtracted in fp32 before they are rounded for a product. The grid is (tile of queries, head, stretch).
    """
    tile, head, stretch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_query, first_key = tl.load(query_starts + stretch), tl.load(key_starts + stretch)
    query_count = tl.load(query_starts + stretch + 1) - first_query
    key_count = tl.load(key_starts + stretch + 1) - first_key
    if tile * QUERIES >= query_count:
        return
    rows, numbers = tile * QUERIES + tl.arange(0, QUERIES), tl.arange(0, PADDED)
    wanted = (rows < query_count)[:, None] & (numbers < HEAD)[None, :]
    at = ((first_query + rows).to(tl.int64) * HEADS + head)[:, None] * HEAD + numbers[None, :]
    query, d_query = tl.load(q + at, wanted, 0.0), tl.load(dq + at, wanted, 0.0)
    new_query = (query.to(tl.float32) + d_query.to(tl.float32)).to(query.dtype)
    shared = key_count - query_count  # This many keys come before the stretch's first query.

    peak, mass = tl.full([QUERIES], -float("inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    new_peak, new_mass = tl.full([QUERIES], -float("inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    total, extra = tl.zeros([QUERIES, PADDED], tl.float32), tl.zeros([QUERIES, PADDED], tl.float32)
    for start in range(0, tl.minimum(key_count, shared + (tile + 1) * QUERIES), KEYS):
        columns = start + tl.arange(0, KEYS)
        stored = (columns < key_count)[:, None] & (numbers < HEAD)[None, :]
        place = ((first_key + columns).to(tl.int64) * KV_HEADS + head // (HEADS // KV_HEADS))[:, None] * HEAD
        place += numbers[None, :]
        keys, d_keys = tl.trans(tl.load(k + place, stored, 0.0)), tl.trans(tl.load(dk + place, stored, 0.0))
        scores = dot(query, keys, INTERPRETED) * HEAD**-0.5
        scores = tl.where(columns[None, :] <= shared + rows[:, None], scores, -float("inf"))
        new_scores = scores + (dot(d_query, keys, INTERPRETED) + dot(new_query, d_keys, INTERPRETED)) * HEAD**-0.5

        higher, new_higher = tl.maximum(peak, tl.max(scores, 1)), tl.maximum(new_peak, tl.max(new_scores, 1))
        shrink, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        new_shrink, new_weights = tl.exp(new_peak - new_higher), tl.exp(new_scores - new_higher[:, None])
        values, d_values = tl.load(v + place, stored, 0.0), tl.load(dv + place, stored, 0.0)
        extra = extra * new_shrink[:, None] + total * (new_shrink - shrink)[:, None]
        extra += dot((new_weights - weights).to(values.dtype), values, INTERPRETED)
        extra += dot(new_weights.to(values.dtype), d_values, INTERPRETED)
        total = total * shrink[:, None] + dot(weights.to(values.dtype), values, INTERPRETED)
        mass, new_mass = mass * shrink + tl.sum(weights, 1), new_mass * new_shrink + tl.sum(new_weights, 1)
        peak, new_peak = higher, new_higher
    output = total / mass[:, None]
    tl.store(y + at, output, wanted)
    tl.store(dy + at, (extra - output * (new_mass - mass)[:, None]) / new_mass[:, None], wanted)


class TritonPairs(Pairs):
    def add_norm(self, x: Pair, pending: Pair | None, gain: Tensor, earlier_gain: Tensor) -> Pair:
        assert all(part.is_contiguous() for part in x)
        added, y = _contiguous(pending) if pending else (None, None), self._empty(x.value, *x.value.shape)
        gains, (rows, width) = (gain.contiguous(), earlier_gain.contiguous()), x.value.shape
        _pair_add_norm[(rows,)](*x, *added, *gains, *y, float(self.eps), **row_settings(width))
        return y

    def gate(self, gate_up: Pair) -> Pair:
        rows, width = len(gate_up.value), gate_up.value.shape[1] // 2
        y = self._empty(gate_up.value, rows, width)
        _pair_gate[rows, triton.cdiv(width, GATE_BLOCK)](*_contiguous(gate_up), *y, width, GATE_BLOCK)
        return y

    def attend(self, layout: Layout, q: Pair, k: Pair, v: Pair) -> Pair:
        (_, heads, size), kv_heads = q.value.shape, k.value.shape[1]
        # bf16 has the range that a change needs, and every GPU that runs this back end multiplies it.
        inputs = [*_contiguous(q), *(part.index_select(0, layout.keys) for part in (*k, *v))]
        inputs, y = [part.to(torch.bfloat16) for part in inputs], self._empty(q.value, *q.value.shape)
        padded = max(16, triton.next_power_of_2(size))
        queries = QUERIES if padded <= 128 else QUERIES // 4  # A wide head leaves less shared memory.
        _pair_attend[triton.cdiv(max(layout.query_sizes), queries), heads, len(layout.query_sizes)](
            *(*inputs, *y, layout.cu_seqlens_q, layout.cu_seqlens_k),
            *(heads, kv_heads, size, padded, queries, KEYS, triton.knobs.runtime.interpret),
            num_warps=8 if padded > 64 else 4,
            num_stages=1,
        )
        return y

    def _empty(self, like: Tensor, *shape: int) -> Pair:
        return Pair(like.new_empty(shape, dtype=self.dtype), like.new_empty(shape, dtype=self.dtype))


def _contiguous(x: Pair) -> Pair:
    return Pair(x.value.contiguous(), x.change.contiguous())
