"""Tether beside TRL and transformers: `python -m benchmarks.step [A B B-lora A-quatro B-quatro C]`."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from os.path import commonprefix
from pathlib import Path

import torch
import transformers

from benchmarks.measure import GIB, Limits, Measured, Work, count_work, machine_limits, run_job
from benchmarks.workloads import WORKLOADS, Job, render, trl_vllm_settings
from trainer.config import HardwareConfig, ModelConfig
from trainer.kernels.cpu.library import load_library
from trainer.kernels.torch.decoder import attention_shape, unsupported
from trainer.model import describe_model
from trainer.system.hardware import resolve_hardware

HEADER = (
    "| Workload | Engine | Step s | Sample s | Update s | Tokens | Tokens/s | Peak GiB | Of matmul | Of bandwidth |"
    " Each step s |\n" + "|---" * 11 + "|"
)
TUNED: dict[str, object] = {"tune_process": True}  # Tether's allocator settings, which speed a peer up too
PEERS: dict[bool, list[tuple[str, dict[str, object]]]] = {
    True: [("trl", {"per_device_train_batch_size": 8, **TUNED})],
    False: [
        ("generate", TUNED),
        ("generate_batch", {"num_blocks": 512, "page_size": 32, "max_batch_tokens": 64, **TUNED}),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), metavar="|".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="a folder of JSONL files to use in place of the Hub's sets")
    parser.add_argument("--precision", default="auto", help="of every engine; auto is the machine's fastest")
    parser.add_argument("--steps", type=int, default=3, help="of training; the first of several is a warm-up")
    parser.add_argument("--new-tokens", type=int, help="shorten the completions, for a quick look")
    parser.add_argument(
        "--peer",
        nargs=2,
        action="append",
        metavar=("ENGINE", "JSON"),
        help="try a peer with these settings, in place of the usual ones; ratios are against each engine's fastest",
    )
    parser.add_argument(
        "--vllm-python",
        default=os.environ.get("TETHER_VLLM_PYTHON"),
        help="a Python that has TRL and vLLM, which adds the peer trl_vllm; its JSON changes the usual settings",
    )
    parser.add_argument("--alone", action="store_true", help="run no peers")
    options = parser.parse_args()
    chosen = [(peer, json.loads(settings)) for peer, settings in options.peer or []]
    if (options.vllm_python or "trl_vllm" in dict(chosen)) and not shutil.which(options.vllm_python or ""):
        parser.error("--vllm-python must name a Python that has TRL and vLLM; docs/benchmarks.md says how to make one")

    transformers.utils.logging.disable_progress_bar()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    hardware = resolve_hardware(HardwareConfig(precision=options.precision), device)
    info = describe_model(ModelConfig(options.model))
    native = hardware.suits_native and not unsupported(info.config)
    library = load_library(hardware.dtype, *attention_shape(info.config)) if native else None
    limits = machine_limits(device, hardware.dtype, library)
    print(f"{options.model} on {hardware.name}, {hardware.precision}, {torch.get_num_threads()} threads; {limits}")
    print(", ".join(f"{package} {version(package)}" for package in ("torch", "transformers", "trl")))
    print(HEADER)
    verdicts = []
    for name in options.workloads:
        workload = WORKLOADS[name]
        prompts, golds, lengths = render(workload, options.model, options.data)
        engine, new_tokens = (
            "tether" if workload.trains else "tether_evaluate",
            options.new_tokens or workload.new_tokens,
        )
        ours = Job(engine, options.model, prompts, golds, workload.samples, new_tokens, workload.lora)
        ours = replace(ours, precision=hardware.precision, steps=options.steps, updates=workload.updates)
        usual = PEERS[workload.trains] + [("trl_vllm", {})] * bool(workload.trains and options.vllm_python)
        peers = [] if options.alone else [p for p in chosen if p[0].startswith("trl") == workload.trains] or usual
        common = len(commonprefix(info.tokenizer(prompts)["input_ids"]))
        work = partial(
            count_work, info.config, lengths, itemsize=hardware.dtype.itemsize, lora=ours.lora, common=common
        )
        # A shared machine's speed drifts, so Tether runs before and after each peer, and all its steps count.
        own, runs = run_job(ours), []
        for peer, settings in peers:
            if peer == "trl_vllm":
                settings = trl_vllm_settings(device.type == "cuda", max(lengths) + new_tokens) | TUNED | settings
            job = replace(ours, engine=peer, settings=settings)
            runs.append((job, run_job(job, options.vllm_python if peer == "trl_vllm" else sys.executable)))
            own += run_job(ours)
        for job, measured in [(ours, own), *runs]:
            works = [work(step["lengths"]) for step in measured.steps]
            print(row(name, job, measured, works, limits, workload.trains), flush=True)
        fastest = {run[0].engine: run for run in sorted(runs, key=lambda run: -run[1].mean("seconds"))}
        verdicts += [verdict(name, own, *run, lengths) for run in fastest.values()]
    print("\n".join(verdicts))


def row(name: str, job: Job, measured: Measured, works: list[Work], limits: Limits, trains: bool) -> str:
    total, sample = measured.mean("seconds"), measured.mean("sample")
    flops = sum(work.sample_flops + work.update_flops * trains for work in works) / len(works)
    read = sum(work.decode_bytes for work in works) / len(works)
    cells = [
        *(name, f"{job.engine} {json.dumps(job.settings) if job.settings else ''}".strip()),
        *(f"{total:.1f}", f"{sample:.1f}", f"{total - sample:.1f}" if trains else ""),
        *(f"{measured.tokens:.0f}", f"{measured.tokens / total:.1f}", f"{measured.peak_bytes / GIB:.2f}"),
        *(f"{flops / total / limits.flops:.0%}", f"{read / sample / limits.bytes_a_second:.0%}"),
        " ".join(f"{step['seconds']:.1f}" for step in measured.steps),
    ]
    return f"| {' | '.join(cells)} |"


def verdict(name: str, ours: Measured, job: Job, peer: Measured, prompt_lengths: list[int]) -> str:
    speed = peer.mean("seconds") / ours.mean("seconds")
    return (
        f"{name}: {speed:.2f} times as fast as {job.engine} a step and {speed * ours.tokens / peer.tokens:.2f} times "
        f"a token, in {ours.peak_bytes / peer.peak_bytes:.0%} of its memory (prompts of {prompt_lengths} tokens)"
    ) + "; TRL's weight sync is left out, which favours TRL" * (job.settings.get("send_weights") is False)


if __name__ == "__main__":
    main()
