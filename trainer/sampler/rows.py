"""What the fast and the plain sampler share: a completion in progress, and how many of those fit in memory."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rewards.errors import UserError
from trainer.config import HardwareConfig
from trainer.errors import Diverged
from trainer.kernels.protocol import Drawn
from trainer.sampler.protocol import Request, Sampling
from trainer.system.hardware import is_out_of_memory
from trainer.types import Completion

log = logging.getLogger(__name__)

CPU_CACHE_GB = 2.0  # It is fixed, so that a CPU run has the same batches, and so the same rounding, on every start.
GPU_CACHE_SHARE = 0.8
LOGIT_COPIES = 8  # A row's draw may hold this many fp32 buffers of the vocabulary's size at once.
NON_FINITE = "the model gave non-finite logits; use a wider hardware.precision, or a lower optim.lr in a new output_dir"


@dataclass(eq=False)
class Row:
    """A completion that is being sampled. `index` is the position of its request in the call to `generate`."""

    index: int
    request: Request
    ids: list[int] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    support: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    stopped: bool = False
    slot: int = 0  # The fast sampler keeps the row's prompt in this slot.
    lane: int = 0  # The lane tells the row apart from the others that share its slot.

    def __post_init__(self) -> None:
        self.ids = self.ids or list(self.request.start)

    @property
    def drawn(self) -> list[int]:
        return self.ids[len(self.request.start) :] if self.request.start else self.ids

    @property
    def turn(self) -> list[int]:
        """The ids of the turn that is being drawn. They are read at every token, so a first turn is not copied."""
        before = len(self.request.start) - self.request.begun
        return self.ids[before:] if before else self.ids

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.ids) >= self.request.end

    def completion(self) -> Completion:
        if math.isnan(sum(self.logp)):
            raise Diverged(NON_FINITE)
        logp = torch.tensor(self.logp)
        completion = Completion(self.request.prompt, self.drawn, not self.stopped, logp, sum(self.entropies))
        completion.token_entropies = torch.tensor(self.entropies)
        if self.support:
            completion.support_ids, completion.support_logp = map(torch.cat, zip(*self.support, strict=True))
        return completion


def extend(rows: Sequence[Row], drawn: Drawn, sampling: Sampling) -> None:
    """Append draws, [rows] or [rows, steps] on the CPU, to their rows. Draws after a row's end are ignored."""
    if drawn.token.ndim == 1:
        drawn = Drawn(*(part[:, None] for part in drawn))
    stops, ends = frozenset(sampling.stop_ids), sampling.ends
    bursts = zip(rows, drawn.token.tolist(), drawn.logp.tolist(), drawn.entropy.tolist(), strict=False)
    for place, (row, tokens, logp, entropy) in enumerate(bursts):
        if row.finished:
            continue
        before = len(row.ids)
        tokens = tokens[: row.request.end - before]
        if ends is None and stops.isdisjoint(tokens):
            row.ids += tokens
        else:
            for token in tokens:
                row.ids.append(token)
                if token in stops or (ends is not None and ends(row.turn)):
                    row.stopped = True
                    break
        count = len(row.ids) - before
        row.logp += logp[:count]
        row.entropies += entropy[:count]
        if sampling.support_size:
            row.support.append((drawn.support_ids[place, :count], drawn.support_logp[place, :count]))


class RowBudget:
    """Decides how many rows to decode at once. Draws do not depend on the batch, so a smaller one can start again."""

    def __init__(self, config: HardwareConfig, device: torch.device, vocabulary: int) -> None:
        self.config, self.device = config, device
        self.limit = config.sample_rows
        self.logit_bytes = vocabulary * 4 * LOGIT_COPIES
        self.available, self.usable_share = 0.0, 1.0  # The share of the available bytes halves when memory runs out.
        self.left: dict[int, Request] = {}  # These are the unfinished requests of the current call, by index.

    def run(
        self, requests: Sequence[Request], row_bytes: float, decode: Callable[[list[int], int], Iterator[Row]]
    ) -> Iterator[tuple[int, Completion]]:
        """Call `decode(indices of requests, rows)`. If memory runs out, call it again with half as many rows."""
        left = self.left = dict(enumerate(requests))
        while left:
            self.available = self._bytes()
            rows = max(1, min(self.limit, len(left), int(self.available / (row_bytes + self.logit_bytes))))
            try:
                for row in decode(list(left), rows):
                    del left[row.index]
                    yield row.index, row.completion()
                return
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if rows == 1:
                    raise UserError("out of memory sampling a single completion; lower max_new_tokens") from error
            self.limit, self.usable_share = rows // 2, self.usable_share / 2
            log.warning("Out of memory: going on with hardware.sample_rows=%d", self.limit)

    def arrivals(self, sampling: Sampling, idle: bool) -> list[Row]:
        """Return new rows for the episodes whose next turn is ready."""
        arrived = sampling.more(idle) if sampling.more else []
        self.left.update(arrived)
        return [Row(index, request) for index, request in arrived]

    def cache_bytes(self, rows: int) -> float:
        """Return the bytes that a paged cache may take, beside what the draws of this many rows need."""
        return self.usable_share * (self.available - rows * self.logit_bytes)

    def _bytes(self) -> float:
        if self.config.cache_gb is not None or self.device.type == "cpu":
            return (self.config.cache_gb or CPU_CACHE_GB) * 2**30
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0] * GPU_CACHE_SHARE
