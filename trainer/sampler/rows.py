"""What both samplers share: a completion in the making, and how many of them fit in memory."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rewards.errors import UserError
from trainer.config import HardwareConfig
from trainer.hardware import is_out_of_memory
from trainer.kernels.torch.draw import Drawn
from trainer.sampler.protocol import Request, Sampling
from trainer.types import Completion

log = logging.getLogger(__name__)

CPU_CACHE_GB = 2.0  # fixed, so that a CPU run's batches, and so its rounding, are the same on every start
GPU_CACHE_SHARE = 0.8
LOGIT_COPIES = 8  # fp32 vocabulary-sized buffers that a row's draw may hold at once


@dataclass(eq=False)
class Row:
    index: int
    request: Request
    ids: list[int] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)
    entropy: float = 0.0
    support: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    stopped: bool = False
    slot: int = 0  # where the fast sampler keeps this row's prompt
    lane: int = 0  # and which of that prompt's readers this row is

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.ids) >= self.request.max_new_tokens

    def completion(self) -> Completion:
        if math.isnan(sum(self.logp)):
            raise UserError(
                "the model gave non-finite logits; use a wider hardware.precision, "
                "or a lower optim.lr in a new output_dir"
            )
        completion = Completion(self.request.prompt, self.ids, not self.stopped, torch.tensor(self.logp), self.entropy)
        if self.support:
            completion.support_ids, completion.support_logp = map(torch.stack, zip(*self.support, strict=True))
        return completion


def extend(rows: Sequence[Row], drawn: Drawn, sampling: Sampling) -> None:
    """Add one step's draws, already on the CPU. Finished rows and padding draw too, and are ignored."""
    steps = zip(rows, drawn.token.tolist(), drawn.logp.tolist(), drawn.entropy.tolist(), strict=False)
    for place, (row, token, logp, entropy) in enumerate(steps):
        if row.finished:
            continue
        row.ids.append(token)
        row.logp.append(logp)
        row.entropy += entropy
        if sampling.support_size:
            row.support.append((drawn.support_ids[place], drawn.support_logp[place]))
        row.stopped = token in sampling.stop_ids or (sampling.ends is not None and sampling.ends(row.ids))


class RowBudget:
    """How many rows to decode at once. Draws do not depend on the batch, so rows can start again in a smaller one."""

    def __init__(self, config: HardwareConfig, device: torch.device, vocabulary: int) -> None:
        self.config, self.device = config, device
        self.limit = config.sample_rows
        self.logit_bytes = vocabulary * 4 * LOGIT_COPIES

    def run(
        self, requests: Sequence[Request], row_bytes: float, decode: Callable[[list[int], int], Iterator[Row]]
    ) -> Iterator[tuple[int, Completion]]:
        """Call `decode(indices of requests, rows)`, and again with half the rows if memory runs out."""
        left = dict.fromkeys(range(len(requests)))
        while left:
            rows = max(1, min(self.limit, len(left), int(self._bytes() / (row_bytes + self.logit_bytes))))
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
            self.limit = rows // 2
            log.warning("Out of memory: going on with hardware.sample_rows=%d", self.limit)

    def _bytes(self) -> float:
        if self.config.cache_gb is not None or self.device.type == "cpu":
            return (self.config.cache_gb or CPU_CACHE_GB) * 2**30
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0] * GPU_CACHE_SHARE
