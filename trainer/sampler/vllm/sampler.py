"""Offer a sampler's three calls on a vLLM engine, and check after each refresh that it agrees with the trainer."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count, cycle, islice
from typing import Any

import torch

from rewards.errors import UserError
from trainer.errors import Diverged, StepFailed
from trainer.kernels.choice import logit_kernels
from trainer.model.collate import collate
from trainer.model.policy import Policy
from trainer.sampler.protocol import Request, Sampling
from trainer.sampler.rows import NON_FINITE
from trainer.sampler.vllm.draws import Draws
from trainer.sampler.vllm.engine import Engine
from trainer.sampler.vllm.limits import MIXTURES, PROBE_TOKENS
from trainer.sampler.vllm.weights import base_weights, lora_weights, trained_shards
from trainer.system.ranks import Ranks
from trainer.types import Completion

GAP_LIMITS = {"fp32": 5e-3, "fp16": 0.05, "bf16": 0.25}  # Rounding explains a mean gap of up to this many nats.
PROBE_TEXT = (
    "A train leaves the station at 9:40 and covers 126 km in an hour and a half. Let v be its speed. Then "
    "1.5 v = 126, so v = 84. A second train, which is slower by a quarter, follows it ten minutes later. "
)
SHORT_PROBES, LONG_PROBE = (5, 12, 21, 32), 2048  # The prompts of the check repeat that text up to these lengths.


class VllmSampler:
    def __init__(self, engine: Engine, policy: Policy, tokenizer: Any, ranks: Ranks, rows: int, length: int) -> None:
        """`rows` and `length` are the limits that the engine was started with."""
        self.engine, self.policy, self.ranks, self.rows, self.length = engine, policy, ranks, rows, length
        self.vocabulary, self.probe_ids = len(tokenizer), tokenizer.encode(PROBE_TEXT)
        self.draw = (policy.packed_forward.decoder if policy.packed_forward else logit_kernels(policy.hardware)).draw
        self.gap: float | None = None  # This is the gap from the trainer's log-probabilities at the last refresh.
        self.fresh = self.asleep = False
        self.freed = 0  # The last sleep freed this many bytes, which torch still counts as allocated.
        self.names = map(str, count())
        self.running: dict[str, tuple[int, int]] = {}  # This maps a request's name to its index and its seat.
        self.release()

    def refresh(self) -> None:
        if self.asleep:
            self.engine.wake()
            self.asleep = False
        self._idle()
        model, dtype = self.policy.base, self.policy.hardware.dtype
        self.fresh = True
        self._stop_on(self.engine.load(base_weights(model, dtype), lora_weights(model, dtype)))
        self._stop_on(self._disagreement())

    def release(self) -> None:
        self.fresh = False
        if not self.asleep:
            self._idle()
            if self.engine.device.type == "cuda":
                self.freed = self.engine.sleep()
                self.asleep = True

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        if not requests:
            return
        assert self.fresh, "refresh() comes before generate()"
        if (longest := max(len(request.prompt) + request.max_new_tokens for request in requests)) > self.length:
            raise UserError(f"a sequence of {longest} tokens is over vLLM's {self.length}; raise prompt.max_tokens")
        self._idle()  # An earlier caller may have stopped reading.
        requests = list(requests)
        waiting, free = deque(enumerate(requests)), list(range(min(self.rows, len(requests))))
        draws = Draws(sampling, self.draw, len(free), max(request.max_new_tokens for request in requests))
        turns: dict[int, list[int]] = {}  # Each seat's turn so far grows in place, since it is read at every token.
        while (waiting or self.running) and not sampling.interrupted():
            while waiting and free:
                (index, request), seat, name = waiting.popleft(), free.pop(), next(self.names)
                draws.seeds[seat], self.running[name] = request.seed, (index, seat)
                draws.starts[seat] = start = len(request.start)
                turns[seat] = list(request.start[start - request.begun :])
                whole = Request(request.prompt + request.start, request.seed, request.end - start)
                self.engine.add(name, whole, draws, seat)
            outputs = self.engine.step()
            sampling.meter.count(len(self.running))
            draws.collect()
            for name, ids, finished in outputs:
                index, seat = self.running[name]
                request, turn = requests[index], turns[seat]
                turn += ids[len(turn) - request.begun :]
                stopped = ids[-1] in sampling.stop_ids or (sampling.ends is not None and sampling.ends(turn))
                if stopped or finished:
                    if not finished:
                        self.engine.abort([name])
                    del self.running[name]
                    free.append(seat)
                    yield index, draws.completion(seat, request, list(ids), stopped)
            for index, request in sampling.more(not (waiting or self.running)) if sampling.more else ():
                requests[index] = request
                waiting.append((index, request))
        self._idle()
        draws.tables.clear()  # vLLM keeps `draws` until the next request.

    def _idle(self) -> None:
        self.engine.abort(list(self.running))
        self.running.clear()
        self.engine.settle()

    def _disagreement(self) -> str | None:
        """Compare vLLM's log-probabilities with the trainer's, since weights that arrived may be used wrongly."""
        room = self.length - PROBE_TOKENS
        probes = [[min(length, room) for length in SHORT_PROBES]]
        if self.gap is None:  # Faults in sliding windows and scaled rotations show only far into a sequence.
            probes.append([min(LONG_PROBE, room) - back for back in (0, 1)])
        precision = self.policy.hardware.precision
        self.gap, limit = torch.tensor(list(map(self._measure_gap, probes))).max().item(), GAP_LIMITS[precision]
        if self.gap <= limit:
            return None
        return f"its log-probabilities are {self.gap:.2g} off, where rounding in {precision} explains {limit:g}"

    @torch.no_grad()
    def _measure_gap(self, lengths: list[int]) -> float:
        """Draw a few tokens after prompts of these lengths, and score them. Every rank must call this."""
        policy, prompts = self.policy, [tuple(islice(cycle(self.probe_ids), length)) for length in lengths]
        requests = [Request(prompt, seed, PROBE_TOKENS) for seed, prompt in enumerate(prompts)]
        sampling = Sampling(self.vocabulary, temperature=policy.temperature, support_size=8)
        completions = [completion for _, completion in self.generate(requests, sampling)]
        batch = collate(completions, policy.hardware.device)
        gaps = (policy.score(completions, batch).support_logp - batch.support_logp).abs()
        if policy.base.config.model_type in MIXTURES:
            # Rounding now and then sends a token to another expert, which moves it far. A fault moves most tokens.
            gaps = gaps.mean(1).median()
        # A low temperature magnifies rounding errors too, so the gap is scaled back to a temperature of 1.
        return gaps.mean().item() * policy.temperature

    def _stop_on(self, fault: str | None) -> None:
        """Stop every rank if any of them has a fault, at a point where the weights can still be saved."""
        if not (fault := self.ranks.first(fault)):
            return
        self.release()
        if self.ranks.any(any(shard.isnan().any() for shard in trained_shards(self.policy))):
            raise Diverged(NON_FINITE)
        raise StepFailed(
            f"vLLM disagrees with the trainer after a refresh of its weights: {fault}. Nothing was trained on its "
            "samples since; run again with another version of vLLM, or with rollout.sampler=builtin in a new output_dir"
        )
