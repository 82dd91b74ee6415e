"""Sample from any architecture: the transformers model computes the logits, and Tether draws the tokens."""

import copy
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from trainer.config import HardwareConfig
from trainer.model.plain.trial import find_fault
from trainer.model.policy import Policy, trainable
from trainer.sampler.continuous import ContinuousDecoder
from trainer.sampler.fixed import FixedDecoder
from trainer.sampler.protocol import Request, Sampling
from trainer.sampler.rows import Row, RowBudget
from trainer.system.hardware import Hardware
from trainer.system.shards import whole
from trainer.types import Completion

log = logging.getLogger(__name__)

MakeDecoder = Callable[[Any, Hardware], ContinuousDecoder | FixedDecoder]


class PlainSampler:
    def __init__(self, policy: Policy, config: HardwareConfig, own_copy: bool = False) -> None:
        """A policy that is about to be sharded needs `own_copy`, because each rank samples at its own pace."""
        self.source, self.hardware = policy.base, policy.hardware
        self.model = self.source
        if own_copy:
            self.model = copy.deepcopy(self.source).requires_grad_(False)
            for parameter in self.model.parameters():
                if parameter.ndim > 1:
                    parameter.data = parameter.data.to(self.hardware.dtype)
        self.budget = RowBudget(config, self.hardware.device, self.model.config.get_text_config().vocab_size)
        self.fault: str | None = None  # This says why the model failed the trial of continuous batching.

    @torch.no_grad()
    def refresh(self) -> None:
        if self.model is not self.source:
            for name, parameter in trainable(self.source):
                self.model.get_parameter(name).copy_(whole(parameter))

    def release(self) -> None:
        """There is nothing to free, since a cache lives only as long as a call of `generate`."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        if not requests:
            return
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        continuous = longest <= _reach(self.model.config) and self._continues
        decoder = (ContinuousDecoder if continuous else self._fixed)(self.model, self.hardware)

        def decode(indices: list[int], seats: int) -> Iterator[Row]:
            waiting = deque(Row(index, self.budget.left[index]) for index in indices)
            return decoder.decode(waiting, seats, sampling, partial(self.budget.arrivals, sampling))

        yield from self.budget.run(requests, decoder.row_bytes(longest), decode)

    def describe(self) -> str:
        """Name the way of decoding that the model's trial allows, for the run's record."""
        reach = _reach(self.model.config)
        limit = f" up to {reach} tokens, then transformers_generate" if reach < math.inf else ""
        return f"transformers_continuous{limit}" if self._continues else "transformers_generate"

    @cached_property
    def _continues(self) -> bool:
        self.fault = find_fault(self.model, partial(self._sampled_and_alone, ContinuousDecoder))
        return self.fault is None

    @cached_property
    def _fixed(self) -> MakeDecoder:
        reason = self.fault or f"beyond {_reach(self.model.config)} tokens, a row's length would affect the others"
        log.warning("Sampling in fixed batches, which is slower than batching continuously: %s", reason)
        if fault := find_fault(self.model, partial(self._sampled_and_alone, FixedDecoder)):
            log.warning("Each batch holds one completion, since this model's batches cannot be trusted: %s", fault)
        return partial(FixedDecoder, alone=bool(fault))

    def _sampled_and_alone(self, make: MakeDecoder, ids: list[int]) -> tuple[Tensor, Tensor]:
        """Return the likeliest ids' log p as a decoder reports them, and as the model gives them without any batch.

        The first two rows are prefilled together, so one is padded. The first ends early, the second moves to its seat,
        and a longer one joins it. Both results are centred, since their common part would hide a fault.
        """
        spans = [(0, 3, 2), (3, 8, 4), (8, 16, 2)]
        rows = [Row(0, Request(tuple(ids[start:end]), 0, count)) for start, end, count in spans]
        sampling = Sampling(self.model.config.get_text_config().vocab_size, temperature=0, support_size=16)
        decoder = make(self.model, replace(self.hardware, precision="fp32"))
        ours, alone = [], []
        for row in list(decoder.decode(deque(rows), 2, sampling, lambda _: [])):
            inputs = torch.tensor([[*row.request.prompt, *row.ids[:-1]]])
            logits = self.model(inputs.to(self.hardware.device), use_cache=False).logits[0, -len(row.ids) :]
            likeliest, logp = map(torch.cat, zip(*row.support, strict=True))
            ours.append(logp)
            alone.append(logits.float().log_softmax(1).cpu().gather(1, likeliest))
        first, second = torch.cat(ours), torch.cat(alone)
        return first - second.mean(1, keepdim=True), second - second.mean(1, keepdim=True)


def _reach(config: Any) -> float:
    """Return the length beyond which a model treats all the rows of a batch by the length of the longest."""
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 scales its queries from there on.
        return config.floor_scale - 1
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf
