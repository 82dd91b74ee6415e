"""What `rollout.max_lag` gains: `python -m benchmarks.lag modelled`, or `python -m benchmarks.lag measured`.

`modelled` needs no GPU, and its seconds are not measurements. `measured` trains a real model on this machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from benchmarks.modelled import Backend, Gpu, ModelledSampler, default_requests
from benchmarks.synthetic import GROUP, REAL
from trainer.collect.carry import pause_at
from trainer.envs import Step
from trainer.kernels.packing import packed_size, packed_sizes
from trainer.learn.batching import DEFAULT_MINIBATCHES
from trainer.sampler import Request
from trainer.sampler.protocol import Meter, idle_share
from trainer.system.ranks import Ranks
from trainer.types import Completion

ALL_REDUCE = 0.8 * 450e9  # NVLink carries 450 GB/s in each direction, and NCCL is taken to reach 80% of that.
# Each case has a number of GPUs, a lag and `hardware.sample_rows`. The first is the base of the speed-ups.
MODELLED = [(1, 0, 1024), (1, 2, 1024), (1, 0, 64), (1, 2, 64), (8, 0, 1024), (8, 2, 1024), (8, 2, 64)]


def share(items: list[Any], rank: int, ranks: int, sizes: list[int] | None = None) -> list[Any]:
    place: Any = SimpleNamespace(rank=rank, size=ranks)
    return list(Ranks.share(place, items, sizes))


def steady_requests(lag: int, rank: int, ranks: int) -> list[Request]:
    """Return what a rank samples in a step, once every cohort is in flight. The cohorts have the same lengths."""
    requests, every = [], default_requests()
    for steps_left in range(lag + 1):
        start, pause = (pause_at(REAL.cap, left, lag) for left in (steps_left + 1, steps_left))
        # Each cohort is dealt to the ranks in another way, and has its own prompts.
        for one in share(every, (rank + steps_left) % ranks, ranks):
            if one.max_new_tokens > (start or 0):
                prompt = (*one.prompt[1:], len(every) + steps_left)
                requests.append(replace(one, prompt=prompt, start=(0,) * (start or 0), pause_at=pause))
    return requests


def slowest_share(ranks: int) -> float:
    """Return the part of the update's tokens that its slowest rank has, summed over the minibatches."""
    every = [Completion(request.prompt, [0] * request.max_new_tokens) for request in default_requests()]
    minibatches = [share(every, index, DEFAULT_MINIBATCHES) for index in range(DEFAULT_MINIBATCHES)]
    shares = ([share(one, rank, ranks, packed_sizes(one)) for rank in range(ranks)] for one in minibatches)
    return sum(max(map(packed_size, parts)) for parts in shares) / packed_size(every)


def modelled(_: argparse.Namespace) -> None:
    gpu, backend = Gpu(), Backend("triton")
    training, _forward, change = backend.update_seconds(gpu)
    passes, steps = training + (1 - 1 / DEFAULT_MINIBATCHES) * change, {}
    print("| H100s | `max_lag` | `sample_rows` | Decode steps | Slots busy | Rollout | Step | Speed-up |")
    print("|---" * 8 + "|")
    for ranks, lag, rows in MODELLED:
        meters, seconds = [Meter() for _ in range(ranks)], []
        for rank, meter in enumerate(meters):
            sampler = ModelledSampler(backend.policy, rows, gpu)
            list(sampler.generate(steady_requests(lag, rank, ranks), replace(backend.sampling, meter=meter)))
            seconds.append(sampler.seconds)
        summing = DEFAULT_MINIBATCHES * 2 * (ranks - 1) / ranks * 4 * backend.parameters / ALL_REDUCE
        step = steps[ranks, lag, rows] = max(seconds) + passes * slowest_share(ranks) + summing
        busy, decoded = 1 - (idle_share(meters) or 0), max(meter.steps for meter in meters)
        times = f"{max(seconds):.1f} s | {step:.1f} s | {steps[MODELLED[0]] / step:.2f}"
        print(f"| {ranks} | {lag} | {rows:,} | {decoded:,} | {busy:.0%} | {times} |", flush=True)


class SlowTool:
    """Answers each turn after a wait, as a search engine or a test suite would. The waits are uneven too."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def reset(self) -> None:
        return None

    def step(self, reply: str) -> Step:
        time.sleep(self.seconds * (1 + len(reply) % 4) / 4)
        return Step("Go on.", reward=len(reply) % 3)


def lengths(completions: list[str], **_: Any) -> list[float]:
    """Reward something that varies within every group, so that no completion is skipped in the update."""
    return [len(text) % 7 for text in completions]


def measured(options: argparse.Namespace) -> None:
    common = [f"model.name={options.model}", "eval=none", "hardware.precision=bf16", "prompt=chat", "optim.lr=1e-8"]
    common += ["checkpoint.models=none", "checkpoint.final=false", f"rollout.group_size={GROUP // 2}"]
    common += ["rollout.prompts=4", "train.minibatches=1", f"train.steps={options.steps}", *options.overrides]
    workloads = {
        "uneven": ["data=math", "rollout.max_new_tokens=750", "reward.functions=[benchmarks.lag.lengths]"],
        "tool": [
            *("data=arithmetic", "rollout.env=benchmarks.lag.SlowTool", "+rollout.env_args.seconds=2"),
            *("rollout.stop=[' ']", "rollout.max_turns=6", "rollout.max_new_tokens=150"),
            "reward.functions=[rewards.environment]",
        ],
    }
    keys = list({key.split("=")[0]: key for key in [*workloads[options.workload], *common]}.values())
    found: dict[int, list[dict[str, float]]] = {0: [], 2: []}
    for lag in (0, 2, 2, 0)[: 2 * options.repeats]:  # In this order, a drift in the machine's speed cancels.
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "trainer", *keys, f"rollout.max_lag={lag}", f"output_dir={folder}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            found[lag] += map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    # Whole runs are compared, since both then train on the same problems. No lag can shorten their first step.
    for name in ("completion_length", "truncated", "time/idle_slots", "time/sample", "time/update", "time/step"):
        print(f"{name}: " + ", ".join(f"{fmean(row[name] for row in found[lag]):.3g} at lag {lag}" for lag in found))
    waiting, carried = (sum(row["time/step"] for row in rows) for rows in found.values())
    print(f"Completions trained on per second: {waiting / carried:.2f} times as many at lag 2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("modelled").set_defaults(run=modelled)
    measuring = commands.add_parser("measured")
    measuring.add_argument("workload", choices=["uneven", "tool"])
    measuring.add_argument("overrides", nargs="*", help="more keys for the runs, such as hardware=h100")
    measuring.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    measuring.add_argument("--steps", type=int, default=8)
    measuring.add_argument("--repeats", type=int, choices=[1, 2], default=2)
    measuring.set_defaults(run=measured)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
