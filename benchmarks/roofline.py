"""The least time that a GPU's memory and arithmetic allow."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.measure import Limits, count_sizes

# NVIDIA's nominal dense bf16 rate and memory bandwidth, by the name that the driver gives.
PEAKS = {
    "NVIDIA H100 80GB HBM3": Limits(989e12, 3.35e12),
    "NVIDIA H200": Limits(989e12, 4.8e12),
    "NVIDIA A100-SXM4-80GB": Limits(312e12, 2.039e12),
}


@dataclass(frozen=True)
class Demand:
    """What a model needs to decode, counted in numbers and not in bytes."""

    body: int  # the weights that multiply every token, without the head
    head: int
    attention: dict[float, tuple[int, int]]  # for each window, a token's queries and keys over all such layers
    experts: int = 0  # the weights of all the routed experts
    routed: float = 0.0  # the share of those that a token uses
    state: int = 0  # a row's recurrent state, which is in fp32

    @classmethod
    def of_dense(cls, config: Any) -> Demand:
        body, head, queries, keys = count_sizes(config)
        return cls(body, head, {math.inf: (queries, keys)})

    @property
    def active(self) -> float:
        return self.body + self.head + self.routed * self.experts


def rollout_seconds(
    config: Any, prompts: Sequence[int], lengths: Sequence[int], rows: int, itemsize: int, limits: Limits
) -> float:
    """A waiting request takes a row the moment one ends. `lengths` holds each prompt's completions in turn.

    `config` is that of a dense model, or any model's `Demand`. The products with the weights and then attention each
    take as long as the slower of their reads and their arithmetic. A step reads the weights once, each live row's keys
    within the window, and the prompt of each live group once. It reads the experts that some row picks, taking all to
    be equally likely, and it reads and writes each live row's state.
    """
    demand = config if isinstance(config, Demand) else Demand.of_dense(config)
    group, starts = len(lengths) // len(prompts), start_steps(lengths, rows)
    steps = max(start + length for start, length in zip(starts, lengths, strict=True))
    live, read, attended = np.zeros((3, steps))
    for index, prompt in enumerate(prompts):
        shared = np.zeros((len(demand.attention), steps))
        for row in range(index * group, (index + 1) * group):
            span, own = slice(starts[row], starts[row] + lengths[row]), np.arange(lengths[row]) + 0.5
            live[span] += 1
            for of_prompt, (window, (queries, keys)) in zip(shared, demand.attention.items(), strict=True):
                read[span] += keys * np.minimum(own, window)
                attended[span] += queries * np.minimum(prompt + own, window)
                of_prompt[span] = np.maximum(of_prompt[span], keys * np.clip(window - own, 0, prompt))
        read += shared.sum(0)

    def slower(numbers: Any, flops: Any) -> float:
        return float(np.maximum(numbers * itemsize / limits.bytes_a_second, flops / limits.flops).sum())

    queries = sum(queries for queries, _ in demand.attention.values())
    prefill = sum(2 * (demand.active - demand.head) * prompt + 2 * queries * prompt**2 for prompt in prompts)
    weights = demand.body + demand.head + demand.experts * (1 - (1 - demand.routed) ** live)
    states = 2 * 4 * demand.state * float(live.sum()) / limits.bytes_a_second
    return prefill / limits.flops + slower(weights, 2 * demand.active * live) + slower(2 * read, 4 * attended) + states


def start_steps(lengths: Sequence[int], rows: int) -> list[int]:
    """Return the decode step at which each request gets one of the rows."""
    ends, starts = [0] * rows, []
    for length in lengths:
        starts.append(ends[0])
        heapq.heapreplace(ends, ends[0] + length)
    return starts
