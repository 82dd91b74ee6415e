"""Add a layer's output to the residual stream and take the RMSNorm, in one kernel forwards and one backwards.

Liger's kernel for this keeps the stream in the compute type. Here it stays fp32, as in the reference.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

PARTS = 512  # The backward pass runs this many programs, and each sums its own part of the gain's gradient.


@triton.jit
def _add_norm(
    x: tl.tensor,
    pending: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + at, inside, 0.0)
    if pending is not None:
        row += tl.load(pending + at, inside, 0.0).to(tl.float32)
        tl.store(total + at, row, inside)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    tl.store(output + at, row * scale * tl.load(weight + columns, inside, 0.0), inside)


@triton.jit(do_not_specialize=["rows"])
def _add_norm_backward(
    total: tl.tensor,
    weight: tl.tensor,
    to_total: tl.tensor,
    to_output: tl.tensor,
    to_x: tl.tensor,
    to_pending: tl.tensor,
    to_weight: tl.tensor,
    rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An argument named `to_y` holds the gradient with respect to y."""
    part, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gain, to_gain = tl.load(weight + columns, inside, 0.0), tl.zeros([BLOCK], tl.float32)
    for index in range(part, rows, tl.num_programs(0)):
        at = tl.cast(index, tl.int64) * WIDTH + columns
        row, gradient = tl.load(total + at, inside, 0.0), tl.load(to_output + at, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
        unit = row * scale
        to_gain += gradient * unit
        gradient *= gain
        to_row = (gradient - unit * (tl.sum(gradient * unit) / WIDTH)) * scale
        if to_total is not None:
            to_row += tl.load(to_total + at, inside, 0.0)
        tl.store(to_x + at, to_row, inside)
        if to_pending is not None:
            tl.store(to_pending + at, to_row, inside)
    if to_weight is not None:
        tl.store(to_weight + part * WIDTH + columns, to_gain, inside)


def row_settings(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // 256))}


class AddNorm(torch.autograd.Function):
    """Returns `x + pending` in fp32, and its norm in `dtype`. `x` and the gain are fp32, and `pending` may be None."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, pending: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        x, weight = x.contiguous(), weight.contiguous()
        output = torch.empty_like(x, dtype=dtype)
        pending, new = (None, None) if pending is None else (pending.contiguous(), torch.empty_like(x))
        _add_norm[(len(x),)](x, pending, weight, new, output, float(eps), **row_settings(x.shape[1]))
        total = x if new is None else new
        ctx.eps, ctx.dtype = float(eps), dtype
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        return total, output

    @staticmethod
    def backward(ctx: Any, to_total: Tensor | None, to_output: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        (rows, width), parts = total.shape, min(PARTS, len(total))
        to_total = None if to_total is None else to_total.contiguous()
        to_output = torch.zeros_like(total, dtype=ctx.dtype) if to_output is None else to_output.contiguous()
        to_x = torch.empty_like(total)
        to_pending = torch.empty_like(to_output) if ctx.needs_input_grad[1] else None
        to_weight = total.new_empty(parts, width) if ctx.needs_input_grad[2] else None
        results = to_x, to_pending, to_weight
        _add_norm_backward[(parts,)](total, weight, to_total, to_output, *results, rows, ctx.eps, **row_settings(width))
        return to_x, to_pending, None if to_weight is None else to_weight.sum(0), None, None
