"""Sampling and the update on a random model of Qwen2.5-Math-1.5B's shape, against the GPU's roofline.

`python -m benchmarks.gpu` needs no network, Hydra or TRL, and skips without a GPU. `--tiny` runs anywhere.
"""

from __future__ import annotations

import argparse
import logging
import math
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.measure import GIB, Limits, count_work, machine_limits, seconds
from benchmarks.roofline import PEAKS, rollout_seconds
from benchmarks.synthetic import FULL, GROUP, REAL, SMALL, TINY, Size, add_options, configure, save_model
from trainer.config import Config
from trainer.learn.batching import DEFAULT_MINIBATCHES
from trainer.learn.build import load_learner
from trainer.learn.update import summarise_updates
from trainer.methods.build import build_method
from trainer.runs.beginning import plan_runtime
from trainer.sampler import Request, Sampling
from trainer.types import Completion

__all__ = ["FULL", "TINY", "Bench", "main"]

DECODE_TARGET, UPDATE_TARGET = 0.7, 0.4
WAITING = 1.25  # requests for each row
GAP = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05}  # the mean between the sampler and the update, in nats a token


@dataclass(frozen=True)
class Step:
    sample: float  # seconds, with the refresh of the weights
    update: float
    lengths: list[int]
    gap: float
    sampler_bytes: int  # the most that sampling took, beyond what was held before it
    update_bytes: int  # the peak in all


class Bench:
    """The learner and the sampler that a run of this config would have."""

    def __init__(self, config: Config) -> None:
        self.runtime = plan_runtime(config)
        self.hardware, self.shape = self.runtime.model.hardware, self.runtime.model.info.config
        self.learner, self.sampler = load_learner(self.runtime, build_method(config), temperature=1.0)
        self.sampling, self.draws = Sampling(self.shape.vocab_size), random.Random(0)

    def requests(self, prompts: Sequence[str], lengths: Sequence[int]) -> list[Request]:
        encoded = [tuple(ids) for ids in self.runtime.model.info.tokenizer(list(prompts))["input_ids"]]
        return [Request(encoded[n // GROUP], self.draws.getrandbits(63), length) for n, length in enumerate(lengths)]

    def sample(self, requests: Sequence[Request]) -> list[Completion]:
        self.sampler.refresh()
        done = dict(self.sampler.generate(requests, self.sampling))
        self.sampler.release()
        return [done[index] for index in range(len(requests))]

    def step(self, requests: Sequence[Request], trained: int) -> Step:
        """Sample them all, and make one update from the first `trained`. A time for wrong work would mean nothing."""
        completions: list[Completion] = []
        metrics: dict[str, float] = {}
        sample, held, peak = self._watch(lambda: completions.extend(self.sample(requests)))
        for completion in completions:
            completion.advantage = self.draws.gauss()
        update, _, update_peak = self._watch(
            lambda: metrics.update(summarise_updates([self.learner.update(completions[:trained], 1e-6)]))
        )
        lengths, gap = [len(completion.ids) for completion in completions], metrics.get("trust/sampler_gap", math.nan)
        if lengths != [request.max_new_tokens for request in requests]:
            sys.exit("error: the completions do not have the lengths asked for")
        if self.hardware.precision == "fp16" and metrics["nonfinite"]:
            print("The fp16 gradient overflowed, so this update's time leaves out the optimiser")
        elif not (metrics["updates"] and gap < GAP[self.hardware.precision]):
            sys.exit(f"error: the update was skipped, or disagrees with the sampler: {metrics}")
        return Step(sample, update, lengths, gap, peak - held, update_peak)

    def decode_seconds(self, requests: Sequence[Request]) -> float:
        """From the end of the first request to the end of the second, which leaves out the prefill and the refresh."""
        self.sampler.refresh()
        for _ in range(2):  # the first round compiles kernels and captures graphs
            ends = {index: time.perf_counter() for index, _ in self.sampler.generate(requests, self.sampling)}
        self.sampler.release()
        return ends[1] - ends[0]

    def _watch(self, work: Callable[[], object]) -> tuple[float, int, int]:
        """Seconds, and a GPU's allocated bytes: before, and at the peak."""
        device = self.hardware.device
        if device.type != "cuda":
            return seconds(work, device), 0, 0
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        return seconds(work, device), held, torch.cuda.max_memory_allocated()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--sampler", choices=("builtin", "vllm"), default="builtin")
    parser.add_argument("--compile", action="store_true", help="as hardware.compile=true")
    parser.add_argument("--micro-batch-tokens", type=int, help="by default a run's own")
    parser.add_argument("--rows", type=int, help="as hardware.sample_rows")
    parser.add_argument("--steps", type=int, default=2, help="the first also compiles kernels and captures graphs")
    parser.add_argument("--alone", action="store_true", help="leave out transformers' generate")
    options = parser.parse_args()
    if options.steps < 2 or (options.rows is not None and options.rows < GROUP):
        parser.error(f"--steps must be 2 or more, and --rows {GROUP} or more")
    if not torch.cuda.is_available() and not options.tiny:
        print("Skipped: no CUDA GPU")
        return

    logging.basicConfig(format="%(levelname)s: %(message)s")
    size = SMALL if options.tiny else REAL
    with tempfile.TemporaryDirectory() as folder:
        config = configure(options, size, Path(folder))
        config.hardware.compile, config.train.micro_batch_tokens = options.compile, options.micro_batch_tokens
        config.hardware.sample_rows = options.rows or (12 if options.tiny else config.hardware.sample_rows)
        config.rollout.sampler = options.sampler
        save_model(size, Path(folder))
        bench = Bench(config)
        limits = report_limits(bench)
        report_steps(bench, size, limits, options.steps)
        report_decoding(bench, size, limits)
        if not options.alone:
            report_generate(bench, size)


def report_limits(bench: Bench) -> Limits:
    hardware, config = bench.hardware, bench.runtime.config
    kernels = ", ".join(
        f"{key} {value}" for key, value in bench.runtime.describe()["kernels"].items() if key != "native"
    )
    print(f"{hardware.name}, {hardware.precision}, {config.rollout.sampler} sampler; kernels: {kernels}")
    measured = machine_limits(hardware.device, hardware.dtype)
    peak = PEAKS.get(hardware.name) if hardware.precision != "fp32" else None
    print(f"Measured: {measured}")
    print(f"Shares are of the nominal peak: {peak}" if peak else "Shares are of that, as its nominal peak is unknown")
    return peak or measured


def report_steps(bench: Bench, size: Size, limits: Limits, steps: int) -> None:
    config, itemsize = bench.runtime.config, bench.hardware.dtype.itemsize
    rows = config.hardware.sample_rows
    groups = math.ceil(rows * WAITING / GROUP)
    lengths, prompts = size.lengths(groups * GROUP), [size.prompt_tokens] * groups
    trained = math.ceil(groups / DEFAULT_MINIBATCHES)  # one of a step's updates stands for the others
    least = rollout_seconds(bench.shape, prompts, lengths, rows, itemsize, limits)
    work = count_work(
        bench.shape, prompts[:trained], lengths[: trained * GROUP], itemsize, config.adapter.name != "none"
    )
    print(f"\n{len(lengths):,} requests for {rows:,} rows, {sum(lengths):,} tokens; modelled roofline {least:.3g} s")
    print(
        f"The update takes {sum(lengths[: trained * GROUP]):,} of them, in passes of {bench.learner.batcher.tokens:,}\n"
    )
    print("| Step | Rollout s | Of its roofline | Sampler GiB | Update s | Of matmul | Update's peak GiB | Gap |")
    print("|---" * 8 + "|", flush=True)
    for number in range(1, steps + 1):
        step = bench.step(bench.requests(size.prompts(groups), lengths), trained * GROUP)
        share = work.update_flops / step.update / limits.flops
        taken, peak = (f"{n / GIB:.1f}" if step.update_bytes else "" for n in (step.sampler_bytes, step.update_bytes))
        cells = f"{step.sample:.2f}", f"{least / step.sample:.0%}", taken, f"{step.update:.2f}", f"{share:.0%}", peak
        print(f"| {number} | {' | '.join(cells)} | {step.gap:.1g} |", flush=True)
    print(f"\nrollout: {least / step.sample:.0%} of its roofline")
    print(f"update: {share:.0%} of matmul speed; {_against(UPDATE_TARGET, share)}", flush=True)


def report_decoding(bench: Bench, size: Size, limits: Limits) -> None:
    """The steps between two lengths, on either side of the median."""
    first, last, end = (4, 12, 16) if size is SMALL else (256, 768, 800)  # the latter are whole bursts of steps
    for rows in sorted(
        {min(rows, bench.runtime.config.hardware.sample_rows // GROUP * GROUP) for rows in (8, 64, 512)}
    ):
        lengths, groups = [first, last] + [end] * (rows - 2), rows // GROUP
        taken = bench.decode_seconds(bench.requests(size.prompts(groups), lengths))
        before, after = (
            count_work(
                bench.shape, [size.prompt_tokens] * groups, [min(n, at) for n in lengths], bench.hardware.dtype.itemsize
            ).decode_bytes
            for at in (first, last)
        )
        share = (after - before) / taken / limits.bytes_a_second
        said = f"{1000 * taken / (last - first):.2f} ms, {share:.0%} of memory bandwidth"
        print(f"decode step, {rows} rows: {said}; {_against(DECODE_TARGET, share)}", flush=True)


def report_generate(bench: Bench, size: Size) -> None:
    """On less work: `generate` decodes every row until the longest ends, and the whole rollout would not fit."""
    device, groups = bench.hardware.device, 2 if size is SMALL else 8
    requests = bench.requests(size.prompts(groups), size.lengths(groups * GROUP))
    requests = [replace(request, max_new_tokens=min(request.max_new_tokens, size.median)) for request in requests]
    name, dtype = bench.runtime.config.model.name, bench.hardware.dtype
    peer = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False).to(device)
    inputs = torch.tensor([request.prompt for request in requests], device=device)

    def generate(tokens: int) -> None:
        exactly = {"max_new_tokens": tokens, "eos_token_id": None}
        peer.generate(inputs, attention_mask=torch.ones_like(inputs), do_sample=True, top_k=0, **exactly)

    generate(4)
    bench.sample(requests)
    theirs, ours = seconds(lambda: generate(size.median), device), seconds(lambda: bench.sample(requests), device)
    work = f"{len(requests)} requests of up to {size.median} tokens"
    print(f"sampling {work}: {ours:.2f} s, {theirs / ours:.1f} times generate's speed ({theirs:.2f} s)")


def _against(target: float, share: float) -> str:
    return f"the target of {target:.0%} is {'met' if share >= target else 'missed'}"


if __name__ == "__main__":
    main()
