"""Batch any transformers model continuously: as rows finish, waiting ones take their place.

A row's *context* is its prompt and the ids that it starts with. Each context is prefilled once for all the rows that
have it, in a cache of the model's own, and a row copies its part when it is seated. transformers' `generate_batch`
cannot serve here, since it holds no recurrent states, and its own thread decides the batches.
"""

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.pytorch_utils import Conv1D

from trainer.kernels.choice import logit_kernels
from trainer.kernels.protocol import Drawn
from trainer.model.plain.experts import fp32_experts
from trainer.sampler.engine import PREFILL_TOKENS
from trainer.sampler.protocol import Sampling
from trainer.sampler.row_cache import KNOWN_LAYERS, RowCache
from trainer.sampler.rows import Row, extend
from trainer.system.hardware import Hardware
from trainer.system.transfers import to_device

Context = tuple[int, ...]
Arrivals = Callable[[bool], list[Row]]  # It returns the rows that have come since. The argument says that none is left.
PADDING = 1 / 8  # A prefill pass may spend this share of `PREFILL_TOKENS` on padding.


class Prefilled(NamedTuple):
    cache: DynamicCache
    place: int  # This is the context's row in that cache.
    logits: Tensor


class ContinuousDecoder:
    """It serves one call of a sampler's `generate`, during which the weights do not change."""

    @torch.no_grad()
    def __init__(self, model: Any, hardware: Hardware) -> None:
        self.model, self.hardware, self.draw = model.eval(), hardware, logit_kernels(hardware).draw
        self.accepted = inspect.signature(model.forward).parameters
        self.prefill_tokens = PREFILL_TOKENS["cpu" if hardware.device.type == "cpu" else "cuda"]
        # Autocast would cast the trained weights again in every step.
        linear = [one for one in model.modules() if isinstance(one, nn.Linear | Conv1D)]
        trained = [(one, "weight") for one in linear if one.weight.dtype == torch.float32] + fp32_experts(model)
        half = trained if hardware.precision != "fp32" else []
        self.casts = {(module, name): getattr(module, name).to(hardware.dtype) for module, name in half}
        self.example = self._prefill([(0, 0)])[0, 0].cache
        if unknown := {type(layer).__name__ for layer in self.example.layers} - KNOWN_LAYERS:
            raise NotImplementedError(f"its cache has a {min(unknown)}")

    def row_bytes(self, tokens: int) -> float:
        return RowCache(self.example, 1, self.hardware.dtype).row_bytes(tokens)

    @torch.no_grad()
    def decode(self, waiting: deque[Row], seats: int, sampling: Sampling, arrivals: Arrivals) -> Iterator[Row]:
        """Seat the waiting rows in order, draw a token for each seated row at every step, and yield those that end."""
        cache = RowCache(self.example, seats, self.hardware.dtype)
        rows: list[Row] = []  # A row's place in this list is also its place in the cache.
        ready: dict[Context, Prefilled] = {}
        while (waiting or rows) and not sampling.interrupted():
            logits = [self._step(rows, cache)] if rows else []
            logits += self._seat(waiting, rows, seats, cache, ready)
            seeds, counts = to_device(
                [[r.request.seed for r in rows], [len(r.ids) for r in rows]], self.hardware.device
            )
            drawn = self.draw(torch.cat(logits).float(), seeds, counts, sampling)
            extend(rows, Drawn(*(part.cpu() for part in drawn)), sampling)
            sampling.meter.count(len(rows))
            for place in reversed(range(len(rows))):
                if (row := rows[place]).finished:
                    if (last := rows.pop()) is not row:  # The last row fills the gap.
                        cache.move(len(rows), place)
                        rows[place] = last
                    yield row
            waiting.extendleft(reversed(arrivals(not (waiting or rows))))

    def _step(self, rows: list[Row], cache: RowCache) -> Tensor:
        """Feed each row the token that it drew last, and return the logits of the next."""
        lengths = [_length(row) for row in rows]
        cache.resize(len(rows), max(lengths) - 1)
        return self._forward([row.ids[-1:] for row in rows], lengths, cache)

    def _seat(
        self, waiting: deque[Row], rows: list[Row], seats: int, cache: RowCache, ready: dict[Context, Prefilled]
    ) -> list[Tensor]:
        """Move waiting rows into the free seats, and return their logits."""
        new = [waiting[place] for place in range(min(len(waiting), seats - len(rows)))]
        cache.resize(len(rows) + len(new), max(map(_length, rows + new)))
        logits = []
        for context, members in groupby(new, key=_context):
            if context not in ready:
                # Later turns overtake the rows that wait, so those that are already prefilled count against the limit.
                for together in self._passes(waiting, ready, most=seats // 4 + 2 - len(ready)):
                    ready |= self._prefill(together)
            prefilled, count = ready[context], len(list(members))
            cache.put(slice(len(rows), len(rows) + count), prefilled.cache, prefilled.place)
            logits.append(prefilled.logits.expand(count, -1))
            rows += (waiting.popleft() for _ in range(count))
            if not waiting or _context(waiting[0]) != context:
                del ready[context]
        return logits

    def _passes(self, waiting: deque[Row], ready: dict[Context, Prefilled], most: int) -> list[list[Context]]:
        """Choose the next contexts ahead of their seats, so that passes are few, and group them by length."""
        chosen: list[Context] = []
        for context in map(_context, waiting):
            if context not in ready and context not in chosen:
                if chosen and (len(chosen) >= most or sum(map(len, chosen)) + len(context) > self.prefill_tokens):
                    break
                chosen.append(context)
        passes: list[list[Context]] = [[]]
        for context in sorted(chosen, key=len):
            if sum(len(context) - len(shorter) for shorter in passes[-1]) > PADDING * self.prefill_tokens:
                passes.append([])
            passes[-1].append(context)
        return passes

    def _prefill(self, contexts: list[Context]) -> dict[Context, Prefilled]:
        cache, lengths = DynamicCache(config=self.model.config), list(map(len, contexts))
        logits = self._forward([[0] * (max(lengths) - len(one)) + list(one) for one in contexts], lengths, cache)
        return {context: Prefilled(cache, place, logits[place].clone()) for place, context in enumerate(contexts)}

    def _forward(self, tokens: list[list[int]], lengths: list[int], cache: DynamicCache) -> Tensor:
        """Add the tokens to rows that then have these lengths, and return the logits after each row's last."""
        device, accepted = self.hardware.device, self.accepted
        positions = torch.arange(-max(lengths), 0, device=device) + to_device(lengths, device)[:, None]
        offered = {"position_ids": positions[:, -len(tokens[0]) :].clamp(min=0), "logits_to_keep": 1}
        options = {name: value for name, value in offered.items() if name in accepted}
        options[next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")] = cache
        if getattr(self.model.config, "output_router_logits", False):  # The balancing loss cannot read a cached mask.
            options["output_router_logits"] = False
        # Mamba holds no keys to hide, and would multiply its one new token by a mask of them all.
        mask = None if isinstance(cache, RowCache) and not cache.columns else (positions >= 0).long()
        try:
            for (module, name), cast in self.casts.items():
                vars(module)[name] = cast  # This hides the parameter, which a module looks up only afterwards.
            with self.hardware.autocast():
                output = self.model(to_device(tokens, device), attention_mask=mask, use_cache=True, **options)
        finally:
            for module, name in self.casts:
                vars(module).pop(name, None)
        return output.logits[:, -1]


def _context(row: Row) -> Context:
    return (*row.request.prompt, *row.ids)


def _length(row: Row) -> int:
    return len(row.request.prompt) + len(row.ids)
