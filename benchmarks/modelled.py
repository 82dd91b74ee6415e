"""What each back end asks of an H100 at Qwen2.5-Math-1.5B's shape: `python -m benchmarks.modelled`. It needs no GPU.

Launches and bytes are counted by `benchmarks.trace`. Seconds are modelled from them, and are not measurements.
"""

from __future__ import annotations

import argparse
import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.draws import top_p_reads
from benchmarks.measure import Limits, count_sizes
from benchmarks.roofline import rollout_seconds
from benchmarks.synthetic import GROUP, REAL
from benchmarks.trace import Launch, Lengths, Trace, tracing
from trainer.config import AdapterConfig, Config, HardwareConfig
from trainer.kernels.packing import packed_size
from trainer.kernels.protocol import Drawn
from trainer.learn import micro_batches
from trainer.learn.batching import DEFAULT_MINIBATCHES, split_micro_batches
from trainer.learn.method_weights import MethodWeights
from trainer.learn.update import Learner
from trainer.methods import Quatro
from trainer.model.adapters import add_lora, default_targets
from trainer.model.fast.change import Snapshot
from trainer.model.load import empty_model
from trainer.model.policy import Policy
from trainer.sampler import FastSampler, Request, Sampling
from trainer.sampler.engine import GPU_BURST
from trainer.sampler.rows import GPU_CACHE_SHARE, Row
from trainer.sampler.step import Shape, Stepper
from trainer.system.hardware import Hardware
from trainer.system.ranks import Ranks
from trainer.types import Completion

META = torch.device("meta")
PROMPTS, CAP = 128, REAL.cap
PASS_TOKENS = 8192  # as under `hardware=h100`
PASS_SAMPLE = 8  # one pass in this many is traced
FREE_GB = 58  # of an H100's 80, beside the weights, AdamW's state and the sampling copy


@dataclass(frozen=True)
class Gpu:
    """What good kernels reach on an H100: 85% of 3.35 TB/s, and 70% of 989 TFLOP/s."""

    bandwidth: float = 0.85 * 3.35e12
    flops: float = 0.70 * 989e12
    launch: float = 1.5e-6  # seconds between two kernels of a graph

    def seconds(self, launches: Counter[Launch], lengths: Lengths) -> float:
        return sum(
            count * (max(launch.bytes(lengths) / self.bandwidth, launch.flops / self.flops) + self.launch)
            for launch, count in launches.items()
        )


def default_requests() -> list[Request]:
    """Prompts have about 110 tokens, and one in a hundred has over 400."""
    draws, lengths = random.Random(1), iter(REAL.lengths(PROMPTS * GROUP))
    prompts = [(number,) * round(draws.lognormvariate(math.log(110), 0.55)) for number in range(PROMPTS)]
    return [Request(prompt, 0, next(lengths)) for prompt in prompts for _ in range(GROUP)]


class ModelledSampler(FastSampler):
    """The real scheduler, with steps that are traced once for each shape and then only added up."""

    def __init__(self, policy: Policy, rows: int, gpu: Gpu) -> None:
        super().__init__(policy, HardwareConfig(sample_rows=rows, cache_gb=FREE_GB * GPU_CACHE_SHARE * 1e9 / 2**30))
        self.burst, self.bucketed, self.gpu = GPU_BURST, True, gpu
        self.seconds, self.most_rows = 0.0, 0
        # The meta device has no memory to go by. On an H100, 4-bit weights of up to 10B parameters are expanded.
        with patch("trainer.sampler.weights.stays_in_4_bits", return_value=False):
            self.refresh()

    def _stepper(self, sampling: Sampling, size: Shape, lanes: int, prompt_tokens: int) -> Stepper:
        assert self.weights
        stepper = _TracedStepper(self.decoder, self.weights, sampling, size, lanes, prompt_tokens)
        stepper.owner, stepper.launches = self, cache(lambda shape: _alike(stepper.trace(shape)))
        return stepper


class _TracedStepper(Stepper):
    owner: ModelledSampler
    launches: Callable[[Shape], Counter[Launch]]
    lengths: Lengths

    def step(self, shape: Shape) -> Drawn:
        self.owner.seconds += self.owner.gpu.seconds(self.launches(shape), self.lengths)
        self.lengths = self.lengths._replace(own=[tokens + 1 for tokens in self.lengths.own])
        numbers = torch.zeros(shape.rows)
        return Drawn(numbers.long(), numbers, numbers, *torch.zeros(2, shape.rows, 0))

    def trace(self, shape: Shape) -> Trace:
        with torch.inference_mode(False), torch.no_grad(), tracing() as trace:
            [part.clone() for part in Stepper.step(self, shape)]  # as after a graph's replay
        return trace

    def load(self, rows: Sequence[Row]) -> None:
        readers = Counter(row.request.prompt for row in rows)
        self.lengths = Lengths([len(row.ids) for row in rows], [(len(p) - 1, count) for p, count in readers.items()])
        self.owner.most_rows = max(self.owner.most_rows, len(rows))

    def _forward(self, *arguments: Any) -> None:
        with torch.inference_mode(False), torch.no_grad(), tracing() as trace:
            super()._forward(*arguments)
        self.owner.seconds += self.owner.gpu.seconds(_alike(trace), Lengths())


def _alike(trace: Trace) -> Counter[Launch]:
    """The layers repeat, so price each kind of launch once."""
    first: dict[tuple[str, float, float], Launch] = {}
    return Counter(first.setdefault((x.name, x.fixed_bytes, x.flops), x) for x in trace.launches)


def meta_model(config: Any, adapter: str) -> Any:
    """Build the model as `load_model` would under `adapter=`, but without any weights."""
    model = empty_model(config)
    if adapter == "none":
        return model
    model.to(torch.bfloat16).requires_grad_(False)
    if adapter == "qlora":
        _quantise(model)
    with META:
        return add_lora(model, AdapterConfig(adapter))


def _quantise(model: Any) -> None:
    from bitsandbytes.nn import Linear4bit

    for name in default_targets(model):
        linear = model.get_submodule(name)
        with META:
            layer = Linear4bit(linear.in_features, linear.out_features, False, torch.bfloat16, quant_type="nf4")
        layer.weight.data, layer.bias = linear.weight.data, linear.bias
        layer.weight._quantize(META)
        model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True


def meta_learner(policy: Policy) -> Learner:
    """Build the default method's learner under `hardware=h100`. It makes gradients, but has no optimiser."""
    config = Config(hardware=HardwareConfig("cpu", pass_tokens=PASS_TOKENS))
    with patch.dict(micro_batches.PASS_TOKENS, meta=micro_batches.PASS_TOKENS["cuda"]):
        batcher = micro_batches.build_micro_batcher(policy, config, Ranks(config.hardware))
    stepper: Any = SimpleNamespace(scaler=torch.amp.GradScaler(enabled=False), parameters=[], own=MethodWeights())
    return Learner(policy, Quatro(), batcher, stepper, max_new_tokens=CAP)


def stalls(policy: Policy, masked: bool = False) -> tuple[int, int]:
    """Count the blocking copies to the device, and the waits for it, that each further pass adds to an update.

    The update is the default method's, after the weights have moved. `masked` leaves a token out, as a tool's is.
    """
    learner, trained = meta_learner(policy), [True, not masked]
    learner.batcher.tokens = 1  # Each completion has a pass to itself.
    completions = [Completion((0,), [0, 0], sampler_logp=torch.zeros(2), trained=trained) for _ in range(2)]
    traces = []
    for count in (1, 2):
        with tracing():
            learner.earlier.keep_old(completions)
        with tracing() as trace:
            learner.gradient(completions[:count], on_policy=False)
        traces.append(trace)
    return traces[1].blocking_copies - traces[0].blocking_copies, traces[1].waits - traces[0].waits


class Backend:
    def __init__(self, name: str, config: Any = None, adapter: str = "none") -> None:
        self.config = config = config or REAL.config
        self.policy = Policy(meta_model(config, adapter), Hardware(META, "bf16", triton=name == "triton"), fast=True)
        self.sampling = Sampling(min(151665, config.vocab_size))
        self.parameters = sum(parameter.numel() for parameter in self.policy.parameters())
        self.token_bytes = 2 * 2 * count_sizes(config)[3]  # keys and values, in bf16

    def least_bytes(self, lengths: Lengths) -> int:
        """The weights and the live keys."""
        return 2 * self.parameters + self.token_bytes * (sum(lengths.own) + sum(n for n, _ in lengths.prompts))

    def decode_step(self, own: Sequence[int], seats: int) -> tuple[Trace, Lengths]:
        """One step of whole groups, in the default rollout's cache for this many rows."""
        sampler = ModelledSampler(self.policy, seats, Gpu())
        prompts = [len(request.prompt) for request in default_requests()[::GROUP]]
        room = Shape(seats, CAP + GPU_BURST, PROMPTS)
        stepper: Any = sampler._stepper(self.sampling, room, GROUP, max(prompts))
        rows = [Row(0, Request((0,), 0, CAP), [0] * tokens) for tokens in own]
        lengths = Lengths(own, [(tokens - 1, GROUP) for tokens in prompts[: len(own) // GROUP]])
        return stepper.trace(sampler._shape(rows, room)), lengths

    def rollout(self, seats: int, gpu: Gpu) -> tuple[float, int]:
        """Modelled seconds, and the most rows at once."""
        sampler = ModelledSampler(self.policy, seats, gpu)
        assert len(list(sampler.generate(default_requests(), self.sampling))) == PROMPTS * GROUP
        return sampler.seconds, sampler.most_rows

    def roofline(self, gpu: Gpu) -> float:
        """With all rows at once."""
        requests = default_requests()
        prompts, lengths = [len(r.prompt) for r in requests[::GROUP]], [r.max_new_tokens for r in requests]
        return rollout_seconds(self.config, prompts, lengths, len(requests), 2, Limits(gpu.flops, gpu.bandwidth))

    def update_pass(self) -> Trace:
        """4,096 tokens: a prompt and eight completions. It follows another pass, so it adds to the gradients."""
        completions = [Completion((0,) * 97, [0] * 500) for _ in range(GROUP)]
        for _ in range(2):
            with tracing() as trace:
                logp, _ = self.policy(completions, torch.zeros(4000, 1, dtype=torch.long, device=META))
                logp.sum().backward()
        return trace

    def update_seconds(self, gpu: Gpu) -> tuple[float, float, float]:
        """The modelled time of the default rollout's training passes, forward passes and change passes."""
        completions = [Completion(request.prompt, [0] * request.max_new_tokens) for request in default_requests()]
        sample = split_micro_batches(completions, PASS_TOKENS, packed=True)[::PASS_SAMPLE]
        whole = packed_size(completions) / sum(map(packed_size, sample))
        policy, snapshot = self.policy, Snapshot(self.policy.model)

        def seconds(run: Callable[[list[Completion], Tensor], Any]) -> float:
            total = 0.0
            for part in sample:
                with tracing() as trace:
                    run(part, torch.zeros(sum(len(c.ids) for c in part), 1, dtype=torch.long, device=META))
                total += gpu.seconds(_alike(trace), Lengths())
            return whole * total

        return (
            seconds(lambda part, ids: policy(part, ids)[0].sum().backward()),
            seconds(torch.no_grad()(policy)),
            seconds(lambda part, ids: policy.change_since(snapshot, part, ids[:, 0])),
        )


def metrics(backend: Backend, seats: int, gpu: Gpu) -> dict[str, str]:
    def moved(own: Sequence[int]) -> str:
        trace, lengths = backend.decode_step(own, seats)
        return f"{trace.bytes(lengths) / 1e9:.1f} GB, {trace.bytes(lengths) / backend.least_bytes(lengths):.2f}×"

    def held_up(masked: bool) -> str:
        return "{} and {}".format(*stalls(backend.policy, masked))

    seconds, rows = backend.rollout(seats, gpu)
    update_bytes = backend.update_pass().bytes()
    training, forward, change = backend.update_seconds(gpu)
    later = 1 - 1 / DEFAULT_MINIBATCHES  # the share of completions that are trained on after the weights have moved
    step, rounded = (seconds + training + later * ratios for ratios in (change, forward))
    return {
        "Launches in a decode step": f"{len(backend.decode_step([REAL.median] * 512, seats)[0].launches):,}",
        "Bytes in a step of 8 rows, and over the weights and live keys": moved(REAL.lengths(8)),
        "The same for 512 rows, the longest at the cap": moved(REAL.lengths(512)),
        "The same for 512 rows of 100 tokens": moved([100] * 512),
        "Rows at once": f"{rows:,}",
        f"The default rollout, modelled; its roofline is {backend.roofline(gpu):.1f} s": f"{seconds:.1f} s",
        "Bytes in an update pass of 4,096 tokens": f"{update_bytes / 1e9:.0f} GB",
        "Blocking copies to the device in an update pass, and waits for it": held_up(masked=False),
        "The same where some tokens carry no loss": held_up(masked=True),
        "A step of one update, modelled": f"{seconds + training:.1f} s",
        "A step of four updates, modelled": f"{step:.1f} s",
        "The same over a step whose ratios come from two bf16 passes": f"{step / rounded:.2f}×",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bandwidth", type=float, default=Gpu.bandwidth, help="bytes a second")
    parser.add_argument("--flops", type=float, default=Gpu.flops)
    parser.add_argument("--launch", type=float, default=Gpu.launch, help="seconds that each launch adds")
    gpu = Gpu(**vars(parser.parse_args()))
    columns = metrics(Backend("torch"), 512, gpu), metrics(Backend("triton"), 1024, gpu)
    print(f"Traced on the meta device, with torch {torch.__version__}; {gpu}")
    print("| | `torch`, 512 rows | `triton`, 1,024 rows |\n|---|---|---|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")
    usual, flat = top_p_reads()
    print(f"With top-p, the Triton draw reads the logits {usual:.2f} times, or {flat:.2f} times if they are flat")


if __name__ == "__main__":
    main()
