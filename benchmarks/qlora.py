"""QLoRA's samplers side by side, on the same 4-bit model and the same requests: `python -m benchmarks.qlora`."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import torch

from benchmarks.workloads import WORKLOADS, render
from trainer.config import AdapterConfig, Config, ModelConfig
from trainer.model.collate import collate
from trainer.runs.beginning import plan_runtime
from trainer.sampler import FastSampler, PlainSampler, Request, Sampler, Sampling, weights
from trainer.system.process import tune_process


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="a folder of JSONL files to use in place of the Hub's sets")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2, help="how often each sampler is timed; the best time counts")
    options = parser.parse_args()

    tune_process()
    config = Config(model=ModelConfig(options.model), adapter=AdapterConfig("qlora"))
    config.rollout.sampler = "builtin"
    runtime = plan_runtime(config)
    if not runtime.sampler.fast:
        parser.error(f"the fast sampler does not cover --model {options.model}; name a dense Llama, Qwen2 or Qwen3")
    policy, info, size = runtime.model.load_trainable(), runtime.model.info, WORKLOADS["A"].samples
    texts = render(WORKLOADS["A"], options.model, options.data)[0]
    prompts = info.tokenizer(texts, add_special_tokens=False)["input_ids"]
    requests = [Request(tuple(prompts[n // size]), n, options.new_tokens) for n in range(len(prompts) * size)]
    # Each sampler comes with the share of the device's memory that expanded weights may take.
    samplers: dict[str, tuple[Sampler, float]] = {
        "Plain": (PlainSampler(policy, config.hardware), 0),
        "Fast, in 4 bits": (FastSampler(policy, config.hardware), 0),
        "Fast, expanded": (FastSampler(policy, config.hardware), 1),
    }
    seconds, done = dict.fromkeys(samplers, float("inf")), {}
    for _ in range(options.rounds):
        for name, (sampler, share) in samplers.items():
            weights.EXPANDED_SHARE, started = share, time.perf_counter()
            sampler.refresh()
            done[name] = dict(sampler.generate(requests, Sampling(len(info.tokenizer), info.stop_ids)))
            sampler.release()
            seconds[name] = min(seconds[name], time.perf_counter() - started)

    print(f"{len(requests)} completions in {policy.hardware.precision} on {policy.hardware.name}")
    print("| Sampler | Seconds | Tokens a second | Mean gap from the trainer's log p |\n|---|---|---|---|")
    for name, completions in done.items():
        scored = [completions[index] for index in range(0, len(requests), size)]
        batch, tokens = collate(scored, policy.hardware.device), sum(len(one.ids) for one in completions.values())
        gap = (policy.score(scored, batch).logp - batch.sampler_logp).abs().mean()
        print(f"| {name} | {seconds[name]:.1f} | {tokens / seconds[name]:.0f} | {gap:.2g} |")


if __name__ == "__main__":
    main()
