"""The least time that a GPU's memory and arithmetic allow."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.measure import Limits, count_sizes

# NVIDIA's nominal dense bf16 rate and memory bandwidth, by the name that the driver gives.
PEAKS = {
    "NVIDIA H100 80GB HBM3": Limits(989e12, 3.35e12),
    "NVIDIA H200": Limits(989e12, 4.8e12),
    "NVIDIA A100-SXM4-80GB": Limits(312e12, 2.039e12),
}


def rollout_seconds(
    config: Any, prompts: Sequence[int], lengths: Sequence[int], rows: int, itemsize: int, limits: Limits
) -> float:
    """A waiting request takes a row the moment one ends. `lengths` holds each prompt's completions in turn.

    The products with the weights and then attention each take as long as the slower of their reads and their
    arithmetic. A step reads the weights once, each live row's keys, and the prompt of each live group once.
    """
    body, head, queries, keys = count_sizes(config)
    group, ends, starts = len(lengths) // len(prompts), [0] * rows, []
    for length in lengths:
        starts.append(ends[0])
        heapq.heapreplace(ends, ends[0] + length)
    live, read, attended = np.zeros((3, max(ends)))
    for index, prompt in enumerate(prompts):
        readers = np.zeros(max(ends))
        for row in range(index * group, (index + 1) * group):
            span, own = slice(starts[row], starts[row] + lengths[row]), np.arange(lengths[row]) + 0.5
            readers[span] += 1
            read[span] += own
            attended[span] += prompt + own
        live += readers
        read += prompt * (readers > 0)

    def slower(numbers: Any, flops: Any) -> float:
        return float(np.maximum(numbers * itemsize / limits.bytes_a_second, flops / limits.flops).sum())

    prefill = sum(2 * body * prompt + 2 * queries * prompt**2 for prompt in prompts) / limits.flops
    return prefill + slower(body + head, 2 * (body + head) * live) + slower(2 * keys * read, 4 * queries * attended)
