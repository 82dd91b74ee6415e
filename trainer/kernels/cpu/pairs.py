"""The operations on pairs with C++ in place of torch's kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from trainer.kernels.cpu.attention import NativeAttention
from trainer.kernels.cpu.library import Library, load_library
from trainer.kernels.cpu.memory import empty
from trainer.kernels.packing import Layout
from trainer.kernels.torch.matmul import Products
from trainer.kernels.torch.pairs import Pair, Pairs


class NativePairs(Pairs):
    def __init__(self, library: Library, eps: float, products: Products) -> None:
        super().__init__(library.dtype, eps, products)
        self.library = library

    def add_norm(self, x: Pair, pending: Pair | None, gain: Tensor, earlier_gain: Tensor) -> Pair:
        assert all(part.is_contiguous() and part.dtype == torch.float32 for part in x)
        added = [self.library.dense(part) for part in pending] if pending else [None, None]
        gains = [self.library.dense(one, torch.float32) for one in (gain, earlier_gain)]
        y = self._empty(*x.value.shape)
        self.library("pair_add_norm", *x, *added, *gains, *y, *x.value.shape, float(self.eps))
        return y

    def gate(self, gate_up: Pair) -> Pair:
        rows, both = gate_up.value.shape
        y = self._empty(rows, both // 2)
        self.library("pair_gate", *map(self.library.dense, gate_up), *y, rows, both // 2)
        return y

    def _subtract(self, now: Tensor, then: Tensor, out: Tensor) -> None:
        weights = [self.library.dense(weight.float(), torch.float32) for weight in (now, then)]
        self.library("subtract", *weights, out, out.numel())

    def _attend_fp32(self, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return NativeAttention.apply(load_library(torch.float32, q.shape[1], *k.shape[1:]), layout, q, k, v)

    def _empty(self, rows: int, width: int) -> Pair:
        return Pair(empty((rows, width), self.dtype), empty((rows, width), self.dtype))
