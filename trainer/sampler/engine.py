"""The built-in sampler of the fast path, which batches continuously: as rows finish, waiting ones take their place.

A *row* is a completion that is being sampled, and each prompt is cached once, in a *slot*. This file sizes the cache
and runs the loop. `seating.py` chooses the rows, and `step.py` runs the model on them. The device runs a *burst* of
decode steps by itself, and only then does the host read the tokens and rearrange the rows.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trainer.config import HardwareConfig
from trainer.kernels.choice import build_decoder
from trainer.kernels.protocol import Drawn, Kernels
from trainer.model.policy import Policy
from trainer.sampler.protocol import Request, Sampling
from trainer.sampler.rows import Row, RowBudget, extend
from trainer.sampler.seating import Seating
from trainer.sampler.step import GraphedStepper, Shape, Stepper
from trainer.sampler.weights import SamplingWeights, copy_bytes
from trainer.types import Completion

SPARE_SLOTS = 3  # Each group of rows gets this many slots, as a prompt holds its slot until its last row ends.
PREFILL_TOKENS = {"cpu": 1536, "cuda": 8192}  # One forward pass takes in about this many prompt tokens.
GPU_BURST = 16  # A burst has this many steps, since the GPU must wait whenever the host reads tokens.
TOKEN_BUCKET = 128  # Lengths are rounded up to a multiple of this, so that few graphs are needed.
PAGED_SHARE = 0.25  # A row in a paged cache is expected to hold this share of its full length.
KEPT_ROWS, KEPT_PROMPT_TOKENS = 1024, 512  # The tables of a kept stepper grow in steps of these sizes.
KEPT_STEPPERS = 4  # That is enough for training and for evaluation, each with shorter and with longer prompts.
RESIDENT_SHARE = 0.1  # Weights up to this share of a GPU's memory stay there through the update, with their graphs.


class FastSampler:
    def __init__(self, policy: Policy, config: HardwareConfig) -> None:
        self.model, self.hardware = policy.base, policy.hardware
        self.decoder: Kernels = build_decoder(self.model, self.hardware)
        device = self.hardware.device
        self.budget = RowBudget(config, device, self.model.config.vocab_size)
        self.weights: SamplingWeights | None = None
        on_gpu = device.type == "cuda"
        self.burst = GPU_BURST if on_gpu else 1
        self.bucketed = self.graphed = on_gpu and config.cuda_graphs
        self.prefill_tokens = PREFILL_TOKENS["cpu" if device.type == "cpu" else "cuda"]
        # A CUDA graph holds addresses, so it is valid only while the weights stay where they are.
        self.keeps_graphs = self.graphed and self.decoder.cache_type.paged and self._weights_may_stay()
        self._resident: SamplingWeights | None = None
        self._kept: dict[tuple[Any, ...], Stepper] = {}

    def refresh(self) -> None:
        self.weights = None
        fresh = SamplingWeights(self.model, self.hardware.dtype, self.decoder.products)
        self.weights = self._resident.take(fresh) if self._resident else fresh
        self._resident = self.weights if self.keeps_graphs else None

    def release(self) -> None:
        self.weights = None
        # If the cache's memory stayed with torch's allocator, the optimiser's state could take a piece and pin it all.
        torch.cuda.empty_cache()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        if not requests:
            return
        decoder, group_sizes = self.decoder, Counter(request.prompt for request in requests)
        # Multiples of 8 keep a GPU's products on their aligned kernels.
        prompt_tokens = _round_up(max(map(len, group_sizes)), 8)
        tokens = _round_up(max(request.max_new_tokens for request in requests) + self.burst - 1, 8)
        # Under lag, a carried group has few rows left, so its prompt takes a slot for fewer rows than a new one does.
        group, mean_group = max(group_sizes.values()), len(requests) // len(group_sizes)
        number_bytes = decoder.cache_type.number_type(self.hardware.dtype, self.hardware.device).itemsize
        token_bytes = len(self.model.model.layers) * 2 * decoder.kv_heads * decoder.head_size * number_bytes
        row_tokens = tokens * (PAGED_SHARE if decoder.cache_type.paged else 1)

        def decode(indices: list[int], rows: int) -> Iterator[Row]:
            """Sample the requests with these indices, in a cache that has room for `rows` of them at once."""
            lanes = min(group, rows)
            room = Shape(rows, tokens, min(len(group_sizes), _slots(rows, mean_group)))
            stepper = self._stepper(sampling, room, lanes, prompt_tokens)
            drawn_tokens = int(self.budget.cache_bytes(rows) / token_bytes) - room.slots * prompt_tokens
            try:
                at_full_length = rows * _round_up(tokens, stepper.cache.page_tokens)
                stepper.cache.open(min(drawn_tokens, at_full_length), (room.slots, prompt_tokens))
                waiting = deque(Row(index, self.budget.left[index]) for index in indices)
                yield from self._decode(stepper, Seating(stepper, room, waiting, self.burst, self.prefill_tokens))
            except RuntimeError:
                self._kept.clear()  # If memory ran out, the next try needs what the kept graphs hold.
                raise
            finally:
                stepper.cache.close()

        row_bytes = token_bytes * (row_tokens + min(1.0, SPARE_SLOTS / mean_group) * prompt_tokens)
        yield from self.budget.run(requests, row_bytes, decode)

    @torch.inference_mode()
    def _decode(self, stepper: Stepper, seating: Seating) -> Iterator[Row]:
        """Run bursts until no row is left, and yield the rows as they finish."""
        finished: list[Row] = []
        size = stepper.size._replace(slots=min(_bucket(seating.room.slots), stepper.size.slots))
        while (seating.waiting or seating.rows) and not stepper.sampling.interrupted():
            rows = seating.arrange()
            stepper.load(rows)
            shape = self._shape(rows, size)
            steps = [stepper.step(shape) for _ in range(self.burst)]
            stepper.sampling.meter.count(len(rows), self.burst)
            yield from finished  # The caller grades the previous burst's rows while a GPU works through this one.
            drawn = Drawn(*(torch.stack(part, dim=1).cpu() for part in zip(*steps, strict=True)))
            extend(rows, drawn, stepper.sampling)
            finished = seating.remove_finished()
            if stepper.sampling.more:
                if idle := not (seating.waiting or seating.rows):  # The caller must see a turn before it can answer.
                    yield from finished
                    finished = []
                seating.waiting.extendleft(reversed(self.budget.arrivals(stepper.sampling, idle)))
        yield from finished

    def _stepper(self, sampling: Sampling, size: Shape, lanes: int, prompt_tokens: int) -> Stepper:
        """Make a stepper, or reuse a kept one with its CUDA graphs. The most recently used steppers are kept."""
        assert self.weights, "refresh() comes before generate()"
        if self.keeps_graphs:  # A larger size costs only larger tables, so choose one that later calls will fit too.
            rows = min(self.budget.limit, _round_up(size.rows, KEPT_ROWS))
            slots = _slots(rows, lanes)
            size = Shape(rows, size.tokens, slots if size.slots <= slots else rows)
            prompt_tokens = _round_up(prompt_tokens, KEPT_PROMPT_TOKENS)
        draws = sampling.vocabulary, sampling.temperature, sampling.top_p, sampling.top_k, sampling.support_size
        key, kind = (size, lanes, prompt_tokens, *draws), GraphedStepper if self.graphed else Stepper
        stepper = self._kept.pop(key, None) or kind(self.decoder, self.weights, sampling, size, lanes, prompt_tokens)
        stepper.sampling = sampling
        if self.keeps_graphs:
            self._kept = dict([*self._kept.items(), (key, stepper)][-KEPT_STEPPERS:])
        return stepper

    def _shape(self, rows: list[Row], size: Shape) -> Shape:
        """Return how much of the cache the next burst reads. It is rounded up when each shape needs a CUDA graph."""
        paged = self.decoder.cache_type.paged  # Paged attention finds each row's length by itself.
        tokens = size.tokens if paged else max(len(row.ids) for row in rows) + self.burst
        if not self.bucketed:
            return Shape(len(rows), tokens, max(row.slot for row in rows) + 1)
        return Shape(min(_bucket(len(rows)), size.rows), min(_round_up(tokens, TOKEN_BUCKET), size.tokens), size.slots)

    def _weights_may_stay(self) -> bool:
        size = copy_bytes(self.model, self.hardware.dtype)
        return size <= RESIDENT_SHARE * torch.cuda.get_device_properties(self.hardware.device).total_memory


def _slots(rows: int, group: int) -> int:
    return min(rows, SPARE_SLOTS * math.ceil(rows / group))


def _bucket(rows: int) -> int:
    """Round a number of rows up to 8, 16, 32 or a multiple of 64, so that few graphs need to be captured."""
    return _round_up(rows, 64) if rows > 32 else max(8, 1 << (rows - 1).bit_length())


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
