"""The error and the cost of Tether's log ratios, beside those of two ordinary passes: `python -m benchmarks.rounding`.

It samples workload B once. The same four updates are then timed in turn with each kind of ratio.
"""

from __future__ import annotations

import argparse
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.workloads import WORKLOADS, render
from trainer.config import AdapterConfig, Config, HardwareConfig, KLConfig, ModelConfig
from trainer.learn.build import load_learner
from trainer.learn.earlier import EarlierPolicies
from trainer.learn.update import Learner
from trainer.methods import Quatro
from trainer.preflight.probe import weights_restored
from trainer.runs.beginning import plan_runtime
from trainer.sampler import Request, Sampling
from trainer.system.process import tune_process
from trainer.types import Completion

RATES = (1e-8, 1e-6, 1e-5, 1e-4)


def print_errors(learner: Learner, moving: list[Completion], measured: list[Completion]) -> None:
    """One update on `moving`, and then the log ratios of `measured`, against those of two fp32 passes."""

    def totals(exact: bool) -> Tensor:
        return torch.stack([row.double().sum() for row in learner.log_probabilities(measured, exact=exact).values()])

    true_old, rounded_old = totals(exact=True), totals(exact=False)
    learner.earlier.keep_old(measured)
    print(f"Root mean squares over completions of {[len(completion.ids) for completion in measured]} tokens")
    print("| Learning rate | True log ratio | Error of two passes | Tether's error |\n|---|---|---|---|")
    for rate in RATES:
        with weights_restored(learner):
            while not learner.update(moving, rate).finite:  # An fp16 run's loss scale must first come down.
                pass
            with torch.no_grad():
                scores, batch = learner.earlier.score(measured, on_policy=False)
            true = totals(exact=True) - true_old
            ours, rounded = batch.total(scores.logp - batch.old_logp).cpu(), totals(exact=False) - rounded_old
        sizes = (f"{values.square().mean().sqrt():.2g}" for values in (true, rounded - true, ours - true))
        print(f"| {rate:g} | {' | '.join(sizes)} |", flush=True)
    learner.earlier.forget_rollout()


def update_seconds(learner: Learner, groups: list[list[Completion]], earlier: EarlierPolicies) -> float:
    learner.earlier, started = earlier, time.perf_counter()
    list(learner.learn([[replace(c, old_logp=None) for c in group] for group in groups], [1e-6] * len(groups)))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="a folder of JSONL files to use in place of the Hub's sets")
    parser.add_argument("--precision", default="bf16", choices=("bf16", "fp16"))
    parser.add_argument("--new-tokens", type=int, default=WORKLOADS["B"].new_tokens)
    parser.add_argument("--samples", type=int, default=WORKLOADS["B"].samples, help="an even number for each prompt")
    parser.add_argument("--rounds", type=int, default=2, help="how often each kind of step is timed")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--plain", action="store_true", help="take the plain transformers path")
    parser.add_argument("--kl", type=float, default=0.0, help="the KL penalty's β, which needs --lora")
    parser.add_argument("--cost-only", action="store_true")
    options = parser.parse_args()
    if options.kl and not options.lora:
        parser.error("--kl needs --lora")

    tune_process()
    config = Config(model=ModelConfig(options.model, fast=not options.plain), kl=KLConfig(options.kl))
    config.hardware, config.rollout.sampler = HardwareConfig(precision=options.precision), "builtin"
    config.adapter = AdapterConfig("lora" if options.lora else "none")
    runtime = plan_runtime(config)
    learner, sampler = load_learner(runtime, Quatro(), temperature=1.0)
    tokenizer, size = runtime.model.info.tokenizer, options.samples
    prompts = tokenizer(render(WORKLOADS["B"], options.model, options.data)[0], add_special_tokens=False)["input_ids"]
    requests = [Request(tuple(prompts[n // size]), n, options.new_tokens) for n in range(len(prompts) * size)]

    started = time.perf_counter()
    sampler.refresh()
    done = dict(sampler.generate(requests, Sampling(len(tokenizer), runtime.model.info.stop_ids)))
    sampler.release()
    sampling = time.perf_counter() - started
    completions = [replace(done[n], advantage=0.045 * (-1) ** n) for n in range(len(requests))]
    groups = [completions[start : start + size] for start in range(0, len(completions), size)]

    if not options.cost_only:
        print_errors(learner, groups[0], sorted(completions[size:], key=lambda c: len(c.ids))[-6:])
    true, rounded = learner.earlier, EarlierPolicies(learner.policy, learner.batcher)
    rounded.half = rounded.carried = False  # It then subtracts two ordinary passes, as a run in fp32 does.
    update_seconds(learner, [groups[0][:1]] * 2, true)  # a warm-up
    times = [[update_seconds(learner, groups, one) for one in (true, rounded)] for _ in range(options.rounds)]
    ours, theirs = torch.tensor(times).mean(0).tolist()
    print(f"Sampling takes {sampling:.1f} s. Four updates take {ours:.1f} s, or {theirs:.1f} s with two passes.")
    print(f"A step takes {(sampling + ours) / (sampling + theirs):.2f} times as long.")


if __name__ == "__main__":
    main()
