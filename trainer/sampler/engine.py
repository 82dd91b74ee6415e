"""The host's side of sampling: finished rows leave, and waiting ones take their place."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence

import torch

from trainer.config import HardwareConfig
from trainer.kernels.choice import build_decoder
from trainer.kernels.torch.draw import Drawn
from trainer.policy import Policy
from trainer.sampler.protocol import Request, Sampling
from trainer.sampler.rows import Row, RowBudget, extend
from trainer.sampler.step import GraphedSteps, Shape, Stepper
from trainer.sampler.weights import SamplingWeights
from trainer.types import Completion

SPARE_SLOTS = 3  # a prompt keeps its slot until its longest completion ends, so slots outnumber whole groups
PREFILL_TOKENS = {"cpu": 1536, "cuda": 8192}
GPU_BURST = 8  # steps between two looks at the tokens; each look makes the GPU wait for the host
TOKEN_BUCKET = 128


class FastSampler:
    def __init__(self, policy: Policy, config: HardwareConfig) -> None:
        self.model, self.hardware = policy.base, policy.hardware
        self.decoder = build_decoder(self.model, self.hardware)
        self.budget = RowBudget(config, self.hardware.device, self.model.config.vocab_size)
        self.weights: SamplingWeights | None = None
        on_gpu = self.hardware.device.type == "cuda"
        self.burst = GPU_BURST if on_gpu else 1
        self.bucketed = self.graphed = on_gpu and config.cuda_graphs

    def refresh(self) -> None:
        self.release()
        self.weights = SamplingWeights(self.model, self.hardware.dtype, self.decoder.products)

    def release(self) -> None:
        self.weights = None

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        if not requests:
            return
        readers = Counter(request.prompt for request in requests)
        # Multiples of 8 keep a GPU's products on their aligned kernels.
        prompt_tokens = _round_up(max(map(len, readers)), 8)
        tokens = _round_up(max(request.max_new_tokens for request in requests) + self.burst - 1, 8)
        group = max(readers.values())
        number_bytes = self.decoder.cache_type.number_type(self.hardware.dtype, self.hardware.device).itemsize
        token_bytes = len(self.model.model.layers) * 2 * self.decoder.kv_heads * self.decoder.head_size * number_bytes
        prompt_share = min(1.0, SPARE_SLOTS / group)

        def decode(indices: list[int], rows: int) -> Iterator[Row]:
            assert self.weights, "refresh() comes before generate()"
            lanes = min(group, rows)
            size = Shape(rows, tokens, min(len(readers), rows, SPARE_SLOTS * math.ceil(rows / lanes)))
            stepper = Stepper(self.decoder, self.weights, self.hardware, sampling, size, lanes, prompt_tokens)
            return self._decode(stepper, deque(indices), requests)

        yield from self.budget.run(requests, token_bytes * (tokens + prompt_share * prompt_tokens), decode)

    @torch.inference_mode()
    def _decode(self, stepper: Stepper, waiting: deque[int], requests: Sequence[Request]) -> Iterator[Row]:
        step = GraphedSteps(stepper) if self.graphed else stepper.step
        rows: list[Row] = []
        slots: dict[tuple[int, ...], int] = {}  # the prompts now in the cache
        while (waiting or rows) and not stepper.sampling.interrupted():
            if waiting and len(rows) < stepper.size.rows:
                self._admit(stepper, rows, slots, waiting, requests)
            stepper.load(rows)
            shape = self._shape(rows, stepper.size)
            for drawn in [step(shape) for _ in range(self.burst)]:
                extend(rows, Drawn(*(part.cpu() for part in drawn)), stepper.sampling)
            for place in reversed(range(len(rows))):
                if rows[place].finished:
                    yield rows[place]
                    last = rows.pop()
                    if place < len(rows):  # the last row fills the gap, so live rows stay side by side
                        stepper.cache.move_row(len(rows), place, len(last.ids))
                        rows[place] = last

    def _admit(
        self,
        stepper: Stepper,
        rows: list[Row],
        slots: dict[tuple[int, ...], int],
        waiting: deque[int],
        requests: Sequence[Request],
    ) -> None:
        """Seat waiting requests in order, while there is a row for each and a slot for its prompt."""
        taken = {(row.slot, row.lane) for row in rows}
        new: dict[int, tuple[int, ...]] = {}
        while waiting and len(rows) < stepper.size.rows:
            request = requests[waiting[0]]
            if request.prompt not in slots:
                free = set(range(stepper.size.slots)) - {slot for slot, _ in taken}
                if not free:
                    break
                slot = min(free)
                for evicted in [prompt for prompt, held in slots.items() if held == slot]:
                    del slots[evicted]
                if sum(map(len, new.values())) + len(request.prompt) > PREFILL_TOKENS[self.hardware.device.type]:
                    stepper.prefill(new)
                    new = {}
                slots[request.prompt], new[slot] = slot, request.prompt
            slot = slots[request.prompt]
            lane = next(lane for lane in range(stepper.size.rows) if (slot, lane) not in taken)
            taken.add((slot, lane))
            rows.append(Row(waiting.popleft(), request, slot=slot, lane=lane))
        stepper.prefill(new)

    def _shape(self, rows: list[Row], size: Shape) -> Shape:
        tokens = max(len(row.ids) for row in rows) + self.burst
        if not self.bucketed:
            return Shape(len(rows), tokens, max(row.slot for row in rows) + 1)
        # Few shapes mean few graphs to capture: 8, 16, 32, 64, then every 64 rows.
        bucket = _round_up(len(rows), 64) if len(rows) > 32 else max(8, 1 << (len(rows) - 1).bit_length())
        return Shape(min(bucket, size.rows), min(_round_up(tokens, TOKEN_BUCKET), size.tokens), size.slots)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
