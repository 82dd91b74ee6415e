"""Sample from any architecture: transformers' `generate` runs the model, and Tether draws the tokens."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from trainer.config import HardwareConfig
from trainer.kernels.protocol import Drawn
from trainer.kernels.torch.draw import draw
from trainer.model.policy import Policy, trainable
from trainer.sampler.protocol import Request, Sampling
from trainer.sampler.rows import Row, RowBudget, extend
from trainer.system.shards import whole
from trainer.types import Completion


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

    @torch.no_grad()
    def refresh(self) -> None:
        if self.model is not self.source:
            for name, parameter in trainable(self.source):
                self.model.get_parameter(name).copy_(whole(parameter))

    def release(self) -> None:
        """There is nothing to free, since the cache lives only inside `generate`."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        def decode(indices: list[int], count: int) -> Iterator[Row]:
            waiting = [Row(index, self.budget.left[index]) for index in indices]
            while waiting and not sampling.interrupted():
                rows, waiting = _batch(waiting, count, longest)
                self._decode(rows, sampling)
                yield from (row for row in rows if row.finished)
                waiting += self.budget.arrivals(sampling, idle=not waiting)

        longest = max((len(request.prompt) + request.max_new_tokens for request in requests), default=0)
        return self.budget.run(requests, longest * self._token_bytes(), decode)

    def _token_bytes(self) -> float:
        """Estimate the cache's bytes for one token, as fp32 keys and values in every layer."""
        config = self.model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        shared = (getattr(config, "num_key_value_heads", None) or heads) / heads
        return config.num_hidden_layers * config.hidden_size * shared * 2 * 4

    def _decode(self, rows: list[Row], sampling: Sampling) -> None:
        device = self.hardware.device
        prompts = [torch.tensor([*row.request.prompt, *row.ids], device=device) for row in rows]
        inputs, mask = (
            torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_side="left")
            for parts in (prompts, [torch.ones_like(prompt) for prompt in prompts])
        )
        seeds, starts = torch.tensor([(row.request.seed, len(row.ids)) for row in rows], device=device).T.contiguous()

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            drawn = draw(logits.float(), seeds, starts + (ids.shape[1] - inputs.shape[1]), sampling)
            extend(rows, Drawn(*(part.cpu() for part in drawn)), sampling)
            return torch.zeros_like(logits).scatter_(1, drawn.token[:, None], 1.0)  # Greedy search must take it.

        def finished(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([row.finished or sampling.interrupted() for row in rows], device=device)

        # `generate` takes unset options from the model's generation config, whose penalties would change the draw.
        own, self.model.generation_config = self.model.generation_config, GenerationConfig()
        try:
            with self.hardware.autocast():
                self.model.eval().generate(
                    inputs,
                    attention_mask=mask,
                    max_new_tokens=max(row.request.max_new_tokens - len(row.ids) for row in rows),
                    do_sample=False,
                    use_cache=True,
                    logits_processor=LogitsProcessorList([choose]),
                    stopping_criteria=StoppingCriteriaList([finished]),
                )
        finally:
            self.model.generation_config = own


def _batch(waiting: list[Row], count: int, longest: int) -> tuple[list[Row], list[Row]]:
    """Split the waiting rows into those to decode now and the rest.

    `generate` goes on feeding a finished row until all have finished. So the longest input plus the most tokens to come
    must not exceed `longest`, for which both the memory and the model's positions suffice.
    """
    given = to_come = 0
    for taken, row in enumerate(waiting[:count]):
        given = max(given, len(row.request.prompt) + len(row.ids))
        to_come = max(to_come, row.request.max_new_tokens - len(row.ids))
        if row.ids and given + to_come > longest:
            return waiting[:taken], waiting[taken:]
    return waiting[:count], waiting[count:]
