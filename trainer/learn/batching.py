"""Split a step's groups into minibatches, and a minibatch into micro-batches."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

import numpy as np

from trainer.kernels.packing import packed_size
from trainer.types import Completion, Group

DEFAULT_MINIBATCHES = 4


def split_minibatches(groups: Sequence[Group], count: int | None) -> list[list[Completion]]:
    """Divide the groups, whole and in order, as evenly as possible."""
    count = count or min(DEFAULT_MINIBATCHES, len(groups))
    edges = [len(groups) * index // count for index in range(count + 1)]
    parts = [groups[start:end] for start, end in pairwise(edges)]
    return [[completion for group in part for completion in group.completions] for part in parts]


def split_micro_batches(completions: Sequence[Completion], budget: int, packed: bool) -> list[list[Completion]]:
    """Fill micro-batches of up to `budget` tokens. A longer completion is never cut, and gets one to itself."""
    size = packed_size if packed else _padded_size
    parts: list[list[Completion]] = []
    filled: float = 0
    for _, members in groupby(completions, key=lambda completion: completion.prompt):
        group = list(members)
        # A split group pays for its prompt twice, so one that fits a micro-batch is kept whole.
        whole = packed and size(group) <= budget
        pieces = [group] if whole else [[member] for member in group]
        for piece in pieces:
            current = parts[-1] if parts else []
            # What a packed piece adds depends only on the completion before it.
            before = current[-1:] if packed else current
            grown = filled + size(before + piece) - size(before) if before else math.inf
            if grown <= budget:
                parts[-1] += piece
                filled = grown
            else:
                parts.append(piece)
                filled = size(piece)
    return parts


def _padded_size(completions: list[Completion]) -> int:
    return len(completions) * max(len(completion.prompt) - 1 + len(completion.ids) for completion in completions)


def batch_sha256(completions: Iterable[Completion]) -> str:
    """Hash the token ids and their roles (0 prompt, 1 trained, 2 untrained), in order. No float enters the hash."""
    digest = hashlib.sha256()
    for completion in completions:
        trained = completion.trained or [True] * len(completion.ids)
        roles = [0] * len(completion.prompt) + [1 if flag else 2 for flag in trained]
        digest.update(np.array([len(roles), *completion.prompt, *completion.ids, *roles], dtype="<i8").tobytes())
    return digest.hexdigest()
