"""Pack completions end to end, with no padding and with each prompt only once.

A prompt `a b c` with the completions `x y` and `z` is laid out as two *stretches*, one for each completion:

    input      a b c x | c
    position   0 1 2 3 | 2
    predicts       x y | z
    keys       a b c x | a b c

The prompt's last token is repeated in every stretch, because its output predicts the completion's first token. The rest
of the prompt is computed only in the first stretch, and later stretches gather its keys and values from there. In the
same way, a prompt shares any beginning, such as a system turn, that it has in common with the previous prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

import torch
from torch import Tensor

from trainer.system.transfers import to_device
from trainer.types import Completion


@dataclass
class Layout:
    """Packed completions, in the form that a variable-length attention kernel takes.

    A stretch may have more keys than queries, so its causal mask is aligned to the end: its last query sees every key.
    """

    ids: Tensor
    positions: Tensor
    scored: Tensor  # These index the inputs that predict a completion token.
    keys: Tensor  # These index the inputs that each stretch attends to, one stretch after another.
    query_sizes: list[int]
    key_sizes: list[int]
    cu_seqlens_q: Tensor  # This and the next are the running totals of those sizes, from 0.
    cu_seqlens_k: Tensor
    # An attention kernel that needs masks keeps them here, by shape and type, so that all the layers share them.
    masks: dict[tuple[int, int, torch.dtype], Tensor] = field(default_factory=dict)


def reused_tokens(previous: tuple[int, ...], prompt: tuple[int, ...]) -> int:
    """Count the leading tokens that `prompt` can take from the previous prompt. A last token is never shared."""
    if previous == prompt:
        return len(prompt) - 1
    pairs = zip(previous[:-1], prompt[:-1], strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def packed_sizes(completions: Sequence[Completion]) -> list[int]:
    """Count the tokens that `pack` would lay out for each completion."""
    previous = [(), *(completion.prompt for completion in completions)]
    pairs = zip(previous, completions, strict=False)
    return [len(one.prompt) - 1 - reused_tokens(before, one.prompt) + len(one.ids) for before, one in pairs]


def packed_size(completions: Sequence[Completion]) -> int:
    return sum(packed_sizes(completions))


def pack(completions: Sequence[Completion], device: torch.device) -> Layout:
    """Lay out the completions in order. Only neighbours share a prompt."""
    ids: list[int] = []
    positions: list[int] = []
    scored: list[int] = []
    keys: list[int] = []
    query_sizes, key_sizes = [], []
    previous: tuple[int, ...] = ()
    prefix: list[int] = []  # These index the inputs that hold the current prompt, without its last token.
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
        return to_device([0, *accumulate(sizes)], device, torch.int32)

    inputs, places, outputs, sources = (to_device(row, device) for row in (ids, positions, scored, keys))
    return Layout(inputs, places, outputs, sources, query_sizes, key_sizes, offsets(query_sizes), offsets(key_sizes))
