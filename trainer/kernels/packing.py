"""Lay completions end to end, with each prompt once.

For a prompt `a b c` with completions `x y` and `z`:

    input      a b c x | c
    position   0 1 2 3 | 2
    predicts       x y | z
    keys       a b c x | a b c

The prompt's last token starts each completion's stretch, so that a stretch has one position for each
completion token. Later stretches gather the rest of the prompt's keys and values from the first. A prompt that
begins as the one before it does, with a system turn or worked examples, gathers that part too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, takewhile

import torch
from torch import Tensor

from trainer.types import Completion


@dataclass
class Layout:
    """A pass as a variable-length attention kernel takes it, with the causal mask aligned to the end."""

    ids: Tensor
    positions: Tensor
    scored: Tensor  # the inputs that predict completion tokens
    keys: Tensor  # for each stretch in turn, the inputs that it attends to
    query_sizes: list[int]
    key_sizes: list[int]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    # The layers share these masks, by rows, columns and type, in the kernels that need one.
    masks: dict[tuple[int, int, torch.dtype], Tensor] = field(default_factory=dict)


def reused_tokens(previous: tuple[int, ...], prompt: tuple[int, ...]) -> int:
    """How much of a prompt, less its last token, the one before it has already laid out."""
    if previous == prompt:
        return len(prompt) - 1
    pairs = zip(previous[:-1], prompt[:-1], strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def packed_size(completions: Sequence[Completion]) -> int:
    prompts = pairwise([(), *(completion.prompt for completion in completions)])
    fresh = sum(len(prompt) - 1 - reused_tokens(previous, prompt) for previous, prompt in prompts)
    return fresh + sum(len(completion.ids) for completion in completions)


def pack(completions: Sequence[Completion], device: torch.device) -> Layout:
    ids: list[int] = []
    positions: list[int] = []
    scored: list[int] = []
    keys: list[int] = []
    query_sizes, key_sizes = [], []
    previous: tuple[int, ...] = ()
    prefix: list[int] = []  # the inputs that hold the prompt, less its last token
    for completion in completions:
        prompt, start = completion.prompt, len(ids)
        shared, known = len(prompt) - 1, reused_tokens(previous, prompt)
        previous, prefix = prompt, [*prefix[:known], *range(start, start + shared - known)]
        ids += prompt[known:-1]
        positions += range(known, shared)
        own = range(len(ids), len(ids) + len(completion.ids))
        ids += [prompt[-1], *completion.ids[:-1]]
        positions += range(shared, shared + len(own))
        scored += own
        keys += [*prefix, *own]
        query_sizes.append(len(ids) - start)
        key_sizes.append(shared + len(own))

    def offsets(sizes: list[int]) -> Tensor:
        return torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)

    inputs, places, outputs, sources = (torch.tensor(row, device=device) for row in (ids, positions, scored, keys))
    return Layout(inputs, places, outputs, sources, query_sizes, key_sizes, offsets(query_sizes), offsets(key_sizes))
