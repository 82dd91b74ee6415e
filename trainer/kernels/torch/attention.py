"""Variable-length causal attention over a `Layout`. Tensors are [tokens, heads, head size]."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rewards.errors import UserError
from trainer.kernels.packing import Layout, pack
from trainer.kernels.torch.blocked import BlockedAttention
from trainer.system.hardware import Hardware, flash_function
from trainer.types import Completion

Kernel = Callable[[Tensor, Tensor, Tensor, Layout], Tensor]


def packed_attention(kernel: str, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return KERNELS[kernel](q, k.index_select(0, layout.keys), v.index_select(0, layout.keys), layout)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    """One call a stretch, for the V100 and for fp32. No mask spans more than one completion."""
    k, v = _repeat_heads(k, q), _repeat_heads(v, q)  # the memory-efficient kernel has no grouped queries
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
    else:  # torch 2.11
        output = varlen_attn(q, _repeat_heads(k, q), _repeat_heads(v, q), *_bounds(layout), window_size=(-1, 0))
    assert isinstance(output, Tensor)
    return output


@cache
def _takes_groups(function: Callable[..., object]) -> bool:
    return "enable_gqa" in inspect.signature(function).parameters


def _flash(name: str, q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    bounds = zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), _bounds(layout), strict=True)
    output = flash_function(name)(q, k, v, **dict(bounds), causal=True)
    return output[0] if isinstance(output, tuple) else output  # early builds of version 3 add the log-sum-exp


KERNELS: dict[str, Kernel] = {
    "blocked": BlockedAttention.apply,
    "sdpa": _sdpa,
    "sdpa_varlen": _sdpa_varlen,
    "flash_attention_2": partial(_flash, "flash_attention_2"),
    "flash_attention_3": partial(_flash, "flash_attention_3"),
}


def check_kernel(hardware: Hardware) -> None:
    """A build that aligned its mask to the start would train on wrong numbers without a sign, so try it once."""
    if hardware.attention in ("blocked", "sdpa"):
        return
    layout = pack([Completion((0,) * 9, [0] * length) for length in (5, 3)], hardware.device)
    noise = torch.randn(len(layout.ids), 8, 64, generator=torch.Generator().manual_seed(0))
    q, k, v = noise.to(hardware.device, hardware.dtype).split([4, 2, 2], dim=1)
    ours, reference = (packed_attention(name, layout, q, k, v) for name in (hardware.attention, "sdpa"))
    if not torch.allclose(ours, reference, atol=0.05):
        raise UserError(f"this build of {hardware.attention} disagrees with SDPA; set hardware.attention=sdpa")
