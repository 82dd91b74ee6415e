"""Sample in fixed batches with transformers' `generate`, for the few models that cannot be batched continuously."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from trainer.kernels.choice import logit_kernels
from trainer.kernels.protocol import Drawn
from trainer.sampler.continuous import Arrivals
from trainer.sampler.protocol import Sampling
from trainer.sampler.rows import Row, extend
from trainer.system.hardware import Hardware


class FixedDecoder:
    def __init__(self, model: Any, hardware: Hardware, alone: bool = False) -> None:
        """With `alone`, each batch is one row, for a model that reads the padding or mixes up its rows."""
        self.model, self.hardware, self.alone = model, hardware, alone
        self.draw = logit_kernels(hardware).draw

    def row_bytes(self, tokens: int) -> float:
        """Estimate the cache of a row, as fp32 keys and values in every layer."""
        config = self.model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        shared = (getattr(config, "num_key_value_heads", None) or heads) / heads
        return tokens * config.num_hidden_layers * config.hidden_size * shared * 2 * 4

    def decode(self, waiting: deque[Row], seats: int, sampling: Sampling, arrivals: Arrivals) -> Iterator[Row]:
        longest = max(len(row.request.prompt) + row.request.max_new_tokens for row in waiting)
        while waiting and not sampling.interrupted():
            rows = self._take(waiting, 1 if self.alone else seats, longest)
            self._generate(rows, sampling)
            yield from (row for row in rows if row.finished)
            waiting += arrivals(not waiting)

    def _take(self, waiting: deque[Row], seats: int, longest: int) -> list[Row]:
        """Remove the rows of the next batch from those that wait.

        `generate` goes on feeding a finished row until all have finished. So the longest input plus the most tokens to
        come must not exceed `longest`, for which both the memory and the model's positions suffice.
        """
        rows: list[Row] = []
        given = to_come = 0
        while waiting and len(rows) < seats:
            given = max(given, len(waiting[0].request.prompt) + len(waiting[0].ids))
            to_come = max(to_come, waiting[0].request.end - len(waiting[0].ids))
            if rows and given + to_come > longest:
                break
            rows.append(waiting.popleft())
        return rows

    def _generate(self, rows: list[Row], sampling: Sampling) -> None:
        device = self.hardware.device
        prompts = [torch.tensor([*row.request.prompt, *row.ids], device=device) for row in rows]
        inputs, mask = (
            torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_side="left")
            for parts in (prompts, [torch.ones_like(prompt) for prompt in prompts])
        )
        seeds, starts = torch.tensor([(row.request.seed, len(row.ids)) for row in rows], device=device).T.contiguous()

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            drawn = self.draw(logits.float(), seeds, starts + (ids.shape[1] - inputs.shape[1]), sampling)
            sampling.meter.count(sum(not row.finished for row in rows))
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
                    max_new_tokens=max(row.request.end - len(row.ids) for row in rows),
                    do_sample=False,
                    use_cache=True,
                    logits_processor=LogitsProcessorList([choose]),
                    stopping_criteria=StoppingCriteriaList([finished]),
                )
        finally:
            self.model.generation_config = own
