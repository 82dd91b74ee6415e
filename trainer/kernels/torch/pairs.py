"""The decoder's operations on *pairs*. A pair is an activation under earlier weights, and its change since then.

A change is never computed as the difference of two half-precision numbers. Its rounding error is therefore in
proportion to the change, however small that is, and not to the value. Nothing here has a gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels.packing import Layout
from trainer.kernels.torch.attention import packed_attention
from trainer.kernels.torch.matmul import Products, stacked


class Pair(NamedTuple):
    value: Tensor
    change: Tensor


class Pairs:
    def __init__(self, dtype: torch.dtype, eps: float, products: Products) -> None:
        self.eps, self.products = eps, products
        # A change is often too small for the range of fp16. Such a run keeps pairs in fp32, and scales their products.
        self.scaled = dtype == torch.float16
        self.dtype = torch.float32 if self.scaled else dtype

    def linear(self, x: Pair, weights: Sequence[Tensor], earlier: Sequence[Tensor] | None) -> Pair:
        """Project a pair. The change is W dx + (W - W') x, where `earlier` holds W', or is None if W is frozen."""
        product = self._scaled_product if self.scaled else self.products.product
        now = stacked(weights, self.dtype)
        change = product(x.change, now)
        if earlier is None:
            return Pair(product(x.value, now), change)
        moved = torch.empty_like(now)
        for rows, weight, then in zip(moved.split([len(w) for w in weights]), weights, earlier, strict=True):
            self._subtract(weight, then, rows)
        if self.scaled:
            change += product(x.value, moved)
        else:
            self.products.add_product(change, x.value, moved)
        return Pair(product(x.value, stacked(earlier, self.dtype)), change)

    def add_norm(self, x: Pair, pending: Pair | None, gain: Tensor, earlier_gain: Tensor) -> Pair:
        """Add `pending` to the fp32 pair `x` in place, and return the RMSNorm of its rows."""
        if pending is not None:
            x.value.add_(pending.value)
            x.change.add_(pending.change)
        then = F.rms_norm(x.value, gain.shape, earlier_gain, self.eps)
        return self._pair(then, F.rms_norm(x.value + x.change, gain.shape, gain, self.eps))

    def rotate(self, x: Pair, rotation: tuple[Tensor, Tensor]) -> Pair:
        """The rotary embedding is linear, so it rotates a change just as it rotates a value."""
        (cos, signed_sin), half = rotation, x.value.shape[2] // 2
        return Pair(*(torch.addcmul(part * cos, part.roll(half, -1), signed_sin).to(self.dtype) for part in x))

    def gate(self, gate_up: Pair) -> Pair:
        halves = (x.chunk(2, dim=1) for x in _then_and_now(gate_up))
        return self._pair(*(F.silu(gate).mul_(up) for gate, up in halves))

    def attend(self, layout: Layout, q: Pair, k: Pair, v: Pair) -> Pair:
        inputs = zip(*map(_then_and_now, (q, k, v)), strict=True)
        return self._pair(*(self._attend_fp32(layout, *qkv) for qkv in inputs))

    def _subtract(self, now: Tensor, then: Tensor, out: Tensor) -> None:
        """Subtract in fp32, and round the difference as it is written."""
        torch.sub(now, then, out=out)

    def _attend_fp32(self, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return packed_attention("blocked" if q.is_cpu else "sdpa", layout, q, k, v)

    def _pair(self, then: Tensor, now: Tensor) -> Pair:
        return Pair(then.to(self.dtype), now.sub_(then).to(self.dtype))

    def _scaled_product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return x @ weightᵀ by an fp16 product. Powers of two first bring the peak of every row near 1."""
        rows, columns = (
            torch.exp2(m.abs().amax(1, keepdim=True).log2_().ceil_().clamp_(min=-100)) for m in (x, weight)
        )
        return self.products.product_fp32((x / rows).half(), (weight / columns).half()).mul_(rows).mul_(columns.T)


def _then_and_now(x: Pair) -> tuple[Tensor, Tensor]:
    then = x.value.float()
    return then, then + x.change
