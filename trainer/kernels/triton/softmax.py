"""Summarise a slice of logits, or compute its gradient, in one kernel each.

Liger's fused heads compute a loss, and give neither the top-k log-probabilities nor a gradient for any other loss.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.kernels.torch.softmax import Softmax

BLOCK = 4096
LOWEST = tl.constexpr(-1e30)  # A running peak starts here. It is finite, so that no difference is NaN.


@triton.jit
def _summarise(
    logits: tl.tensor,
    floor: tl.tensor,
    summary: tl.tensor,
    probabilities: tl.tensor,
    width: int,
    temperature: float,
    BLOCK: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0), tl.num_programs(0)
    first = row.to(tl.int64) * width
    peak, mass, moment = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    if floor is not None:
        peak = tl.maximum(peak, tl.load(floor + row))
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + first + columns, columns < width, -float("inf")) / temperature
        higher = tl.maximum(peak, tl.max(x))
        shrink, weights = tl.exp(peak - higher), tl.exp(x - higher)
        moment = shrink * moment + shrink * (peak - higher) * mass + tl.sum(weights * tl.maximum(x - higher, LOWEST))
        mass, peak = shrink * mass + tl.sum(weights), higher
    tl.store(summary + row, peak)
    tl.store(summary + rows + row, mass)
    tl.store(summary + 2 * rows + row, moment)
    if probabilities is not None:
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(logits + first + columns, columns < width, 0.0) / temperature
            tl.store(probabilities + first + columns, tl.exp(x - peak), columns < width)


@triton.jit(do_not_specialize=["picks"])
def _logit_gradient(
    logits: tl.tensor,
    normaliser: tl.tensor,
    scale: tl.tensor,
    picked: tl.tensor,
    extra: tl.tensor,
    result: tl.tensor,
    width: int,
    picks: int,
    temperature: float,
    BLOCK: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * width + columns, columns < width, -float("inf")) / temperature
    gradient = tl.exp(x - tl.load(normaliser + row)) * tl.load(scale + row)
    for pick in range(picks):
        column, amount = tl.load(picked + row * picks + pick), tl.load(extra + row * picks + pick)
        if (column // BLOCK == block) & (amount != 0):
            gradient += tl.where(columns == column, amount, 0.0)
    tl.store(result + row * width + columns, gradient, columns < width)


class TritonSoftmax(Softmax):
    """Probabilities and gradients come out in `dtype`, because their next use is in a product."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def summary(self, logits: Tensor, temperature: float) -> Tensor:
        return _summary(logits, temperature, None, None)

    def unnormalised(self, logits: Tensor, temperature: float, floor: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits.new_empty(logits.shape, dtype=self.dtype)
        return _summary(logits, temperature, floor.contiguous(), probabilities), probabilities

    def gradient(
        self, logits: Tensor, temperature: float, normaliser: Tensor, scale: Tensor, columns: Tensor, extra: Tensor
    ) -> Tensor:
        (rows, width), result = logits.shape, logits.new_empty(logits.shape, dtype=self.dtype)
        inputs = (part.contiguous() for part in (logits, normaliser, scale, columns, extra))
        launch = _logit_gradient[rows, triton.cdiv(width, BLOCK)]
        launch(*inputs, result, width, columns.shape[1], float(temperature), BLOCK, num_warps=8)
        return result


def _summary(logits: Tensor, temperature: float, floor: Tensor | None, probabilities: Tensor | None) -> Tensor:
    (rows, width), summary = logits.shape, logits.new_empty(3, len(logits))
    launch = _summarise[(rows,)]
    launch(logits.contiguous(), floor, summary, probabilities, width, float(temperature), BLOCK, num_warps=8)
    return summary
