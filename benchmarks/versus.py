"""Tether beside TRL with vLLM, colocated: the same random model, prompts and lengths, each in a process of its own."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.measure import Measured, run_job
from benchmarks.synthetic import GROUP, REAL, SMALL, add_options, configure, save_model
from benchmarks.workloads import Job, trl_vllm_settings
from trainer.system.hardware import resolve_hardware, wants_gpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--prompts", type=int, help=f"of {GROUP} completions each; 16, where a default run has 128")
    parser.add_argument("--steps", type=int, default=2, help="the first of several is a warm-up")
    parser.add_argument("--samplers", nargs="+", choices=("builtin", "vllm"), default=["builtin"], help="Tether's")
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="other keys for its GRPOConfig")
    options = parser.parse_args()
    if missing := [name for name in ("trl", "vllm") if find_spec(name) is None]:
        sys.exit(f'error: {" and ".join(missing)} not installed; run pip install ".[dev,vllm]" "trl[vllm]"')
    if not torch.cuda.is_available() and not options.tiny:
        sys.exit("error: torch sees no GPU; --tiny runs on a CPU")

    os.environ["HF_HUB_OFFLINE"] = "1"
    if not torch.cuda.is_available():
        os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")  # vLLM would compile for minutes
    size, groups = SMALL if options.tiny else REAL, options.prompts or (2 if options.tiny else 16)
    lengths = size.lengths(groups * GROUP)
    with tempfile.TemporaryDirectory() as folder:
        config = configure(options, size, Path(folder)).hardware
        device = torch.device("cuda" if wants_gpu(config) else "cpu")
        precision = resolve_hardware(config, device).precision
        settings = trl_vllm_settings(device.type == "cuda", size.prompt_tokens + size.cap) | options.trl
        print(f"{len(lengths)} requests, {sum(lengths):,} tokens, one update a step, {precision}")
        print(f"TRL's settings: {json.dumps(settings)}\n")
        print("| Engine | Step s | Sample s | Update s |\n" + "|---" * 4 + "|", flush=True)
        save_model(size, Path(folder))
        prompts = size.prompts(groups)
        job = Job("trl_vllm", folder, prompts, [""] * groups, GROUP, size.cap, options.lora, precision, options.steps)
        own = replace(job, engine="tether_set_lengths")
        ours = {
            sampler: measure(f"Tether, {sampler}", own, {**vars(options), "sampler": sampler}, lengths)
            for sampler in options.samplers
        }
        theirs = measure("TRL with vLLM", job, settings, lengths)
    print()
    for sampler, measured in ours.items():
        step, sample = (theirs.mean(key) / measured.mean(key) for key in ("seconds", "sample"))
        print(
            f"Tether, {sampler}: {step:.2f} times as fast as TRL with vLLM a step, and {sample:.2f} times in sampling"
        )


def measure(name: str, job: Job, settings: dict[str, object], lengths: list[int]) -> Measured:
    measured = run_job(replace(job, settings={**settings, "lengths": lengths}))
    if any(step["lengths"] != lengths for step in measured.steps):
        sys.exit(f"error: the completions of {name} do not have the lengths asked for, so the work is not the same")
    total, sample = measured.mean("seconds"), measured.mean("sample")
    print(f"| {name} | {total:.2f} | {sample:.2f} | {total - sample:.2f} |", flush=True)
    return measured


if __name__ == "__main__":
    main()
