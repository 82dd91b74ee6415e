"""Compute causal attention over packed completions. Tensors are [tokens, heads, head size]."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels.packing import Layout
from trainer.system.hardware import flash_function

Kernel = Callable[[Tensor, Tensor, Tensor, Layout], Tensor]
BLOCK = 128  # The scores of this many queries fit in a CPU's cache.


def packed_attention(kernel: str, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Gather the keys and values of each stretch, and run the attention kernel that `kernel` names."""
    return KERNELS[kernel](q, k.index_select(0, layout.keys), v.index_select(0, layout.keys), layout)


class BlockedAttention(torch.autograd.Function):
    """Attention for the CPU, in fp32, one block of queries at a time. The backward pass recomputes the scores.

    torch's CPU kernel runs a narrow product for each head, and computes even the scores that the mask hides. Here the
    heads that share a key head make one product, and a block reads only the keys up to its last query.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.layout = layout
        queries, keys, values = (_by_key_head(x, k.shape[1]) for x in (q, k, v))
        output = torch.empty_like(queries)
        for rows, columns, weights in _blocks(queries, keys, layout):
            output[:, rows] = weights @ values[:, columns]
        return _by_token(output, q)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        queries, keys, values, grad_output = (_by_key_head(x, k.shape[1]) for x in (q, k, v, gradient))
        grad_q, grad_k, grad_v = torch.empty_like(queries), torch.zeros_like(keys), torch.zeros_like(values)
        scale = q.shape[2] ** -0.5
        for rows, columns, weights in _blocks(queries, keys, ctx.layout):
            grad_weights = grad_output[:, rows] @ values[:, columns].mT
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, torch.float32)
            grad_q[:, rows] = grad_scores @ keys[:, columns]
            grad_k[:, columns] += grad_scores.mT @ queries[:, rows]
            grad_v[:, columns] += weights.mT @ grad_output[:, rows]
        return _by_token(grad_q.mul_(scale), q), _by_token(grad_k.mul_(scale), k), _by_token(grad_v, v), None


def _blocks(queries: Tensor, keys: Tensor, layout: Layout) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each block's rows of the queries, the keys that it reads, and its attention weights."""
    share = queries.shape[1] // len(layout.ids)  # This many query heads share a key head.
    future = torch.full((BLOCK, BLOCK), -torch.inf).triu_(1).repeat_interleave(share, dim=0)
    scaled = keys * keys.shape[2] ** -0.5
    first_query = first_key = 0
    for query_count, key_count in zip(layout.query_sizes, layout.key_sizes, strict=True):
        for start in range(0, query_count, BLOCK):
            stop = min(start + BLOCK, query_count)
            rows = slice((first_query + start) * share, (first_query + stop) * share)
            columns = slice(first_key, first_key + key_count - query_count + stop)
            scores = queries[:, rows] @ scaled[:, columns].mT
            scores[:, :, start - stop :] += future[: scores.shape[1], : stop - start]
            yield rows, columns, scores.softmax(-1)
        first_query, first_key = first_query + query_count, first_key + key_count


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """Reshape [tokens, heads, size] to [key heads, tokens × query heads a key head, size], in fp32."""
    grouped = x.unflatten(1, (key_heads, -1)).transpose(0, 1)
    return torch.empty(grouped.shape).copy_(grouped).flatten(1, 2)


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    """Undo `_by_key_head`, and cast to the type of `like`."""
    grouped = x.unflatten(1, (len(like), -1)).transpose(0, 1)
    return like.new_empty(grouped.shape).copy_(grouped).flatten(1, 2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    """Call SDPA once for each stretch, which works on a V100 and in fp32, and keeps every mask small."""
    k, v = _repeat_heads(k, q), _repeat_heads(v, q)  # SDPA's memory-efficient kernel has no grouped queries.
    outputs = []
    for stretch in zip(q.split(layout.query_sizes), k.split(layout.key_sizes), v.split(layout.key_sizes), strict=True):
        queries, keys, values = (part.transpose(0, 1)[None] for part in stretch)
        mask = _end_aligned_mask(layout, queries, keys)
        output = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, is_causal=mask is None)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _end_aligned_mask(layout: Layout, queries: Tensor, keys: Tensor) -> Tensor | None:
    size = rows, columns = queries.shape[2], keys.shape[2]
    if rows == columns:
        return None
    if (key := (rows, columns, queries.dtype)) not in layout.masks:
        layout.masks[key] = queries.new_full(size, -torch.inf).triu_(columns - rows + 1)
    return layout.masks[key]


def _repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _bounds(layout: Layout) -> tuple[Tensor, Tensor, int, int]:
    return layout.cu_seqlens_q, layout.cu_seqlens_k, max(layout.query_sizes), max(layout.key_sizes)


def _sdpa_varlen(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    if _takes_groups(varlen_attn):
        output = varlen_attn(q, k, v, *_bounds(layout), window_size=(-1, 0), enable_gqa=True)
    else:  # torch 2.11 has no grouped queries here.
        output = varlen_attn(q, _repeat_heads(k, q), _repeat_heads(v, q), *_bounds(layout), window_size=(-1, 0))
    assert isinstance(output, Tensor)
    return output


@cache
def _takes_groups(function: Callable[..., object]) -> bool:
    return "enable_gqa" in inspect.signature(function).parameters


def _flash(name: str, q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    bounds = zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), _bounds(layout), strict=True)
    output = flash_function(name)(q, k, v, **dict(bounds), causal=True)
    return output[0] if isinstance(output, tuple) else output  # Early builds of version 3 add the log-sum-exp.


KERNELS: dict[str, Kernel] = {
    "blocked": BlockedAttention.apply,
    "sdpa": _sdpa,
    "sdpa_varlen": _sdpa_varlen,
    "flash_attention_2": partial(_flash, "flash_attention_2"),
    "flash_attention_3": partial(_flash, "flash_attention_3"),
}
