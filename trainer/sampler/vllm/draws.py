"""Draw tokens from vLLM's logits, in the same way as the built-in sampler.

vLLM's own sampler has other random numbers, gives no entropy, and reports log-probabilities that either ignore the
temperature or are renormalised by top-p. So vLLM decodes greedily, from logits that allow only the token drawn here.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewards.errors import UserError
from trainer.errors import Diverged
from trainer.kernels.protocol import Drawn
from trainer.sampler.protocol import Request, Sampling
from trainer.sampler.rows import NON_FINITE
from trainer.types import Completion


class Draws:
    """Records what was drawn for the running requests. Each request has a *seat*, which is its row in the tables."""

    def __init__(self, sampling: Sampling, draw: Callable[..., Drawn], seats: int, tokens: int) -> None:
        self.sampling, self.draw, self.shape = sampling, draw, (seats, tokens)
        self.seeds = np.zeros(seats, np.int64)
        self.starts = np.zeros(seats, np.int64)  # These count each episode's tokens before its current turn.
        self.tables: list[np.ndarray] = []  # Each field of `Drawn` has one table.
        self.pending: deque[tuple[Any, np.ndarray, np.ndarray, list[Tensor]]] = deque()

    def choose(self, logits: Tensor, seats: np.ndarray, counts: np.ndarray) -> Tensor:
        """Draw, and return logits that force those tokens. A row that is still in its prefill has a negative count."""
        on_gpu = logits.is_cuda
        inputs = torch.from_numpy(np.stack([self.seeds[seats], self.starts[seats] + counts.clip(0)]))
        seeds, positions = (inputs.pin_memory() if on_gpu else inputs).to(logits.device, non_blocking=True)
        drawn = self.draw(logits, seeds, positions, self.sampling)
        # Nothing here waits for the GPU, so vLLM can schedule the next step while this one runs.
        parts = [part.to("cpu", non_blocking=True) for part in drawn]
        self.pending.append((torch.cuda.current_stream().record_event() if on_gpu else None, seats, counts, parts))
        return logits.zero_().scatter_(1, drawn.token[:, None], 1.0)

    def collect(self) -> None:
        """Record the steps that have reached the host, in order, so that a position drawn twice keeps its last draw."""
        while self.pending and (self.pending[0][0] is None or self.pending[0][0].query()):
            _, seats, counts, parts = self.pending.popleft()
            arrays = [part.numpy() for part in parts]
            self.tables = self.tables or [np.empty((*self.shape, *a.shape[1:]), a.dtype) for a in arrays]
            real = (counts >= 0) & (counts < self.shape[1])
            for table, array in zip(self.tables, arrays, strict=True):
                table[seats[real], counts[real]] = array[real]

    def completion(self, seat: int, request: Request, ids: list[int], stopped: bool) -> Completion:
        parts = [torch.tensor(table[seat, : len(ids)]) for table in self.tables]
        if not parts or parts[0].tolist() != ids:
            raise UserError("vLLM returned tokens that Tether did not draw; set rollout.sampler=builtin")
        _, logp, entropy, support_ids, support_logp = parts
        if logp.isnan().any():
            raise Diverged(NON_FINITE)
        completion = Completion(request.prompt, ids, not stopped, logp, sum(entropy.tolist()), token_entropies=entropy)
        if self.sampling.support_size:
            completion.support_ids, completion.support_logp = support_ids, support_logp
        return completion
