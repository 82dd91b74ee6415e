"""Three steps of the real training loop, and the third again from the checkpoint before it, for one recipe.

It needs neither Hydra, `datasets` nor `math-verify`. The model has the widths of Qwen2.5-Math-1.5B, and two layers.
"""

from __future__ import annotations

import argparse
import json
import logging
import math
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import load_file

from benchmarks.check import SKIPPED
from benchmarks.gpu import GAP, Bench
from benchmarks.synthetic import FULL, GROUP, REAL, SMALL, Size, add_options, configure, save_model
from trainer.commands import sft, train
from trainer.config import Config
from trainer.preflight.table import Check
from trainer.preflight.update import check_rounding

SHALLOW = replace(REAL, shape={**FULL, "num_hidden_layers": 2, "vocab_size": 8192}, cap=200)
# Of the distance that the weights went. A GPU's backward pass adds in no fixed order, so it need not be 0.
DRIFT = 0.02
TWO_RANKS = ("ddp", "fsdp2")
RECIPES = ("grpo", "quatro", "lag", "plain", "sft", "qlora", "paged_8bit", *TWO_RANKS)
CHECKS_ROUNDING = ("quatro", "plain", "qlora")  # The ratios of each of these come from other code.
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def vowels(completions: list[str], **_: Any) -> list[float]:
    """Varies within a random model's groups."""
    return [sum(map(text.count, "aeiou")) / max(len(text), 1) for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--recipe", choices=RECIPES, default="grpo")
    parser.add_argument("--config", type=Path, help=argparse.SUPPRESS)  # This process is one of two ranks.
    options = parser.parse_args()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    if options.config:
        return train.run(pickle.loads(options.config.read_bytes()))
    recipe, size = options.recipe, SMALL if options.tiny else SHALLOW
    if recipe in TWO_RANKS and not options.tiny and torch.cuda.device_count() < 2:
        print("it needs two GPUs")
        sys.exit(SKIPPED)
    with tempfile.TemporaryDirectory() as name:
        start, straight, resumed = (Path(name, part) for part in ("start", "straight", "resumed"))
        save_model(size, start)
        config = configure(options, size, start)
        set_recipe(config, recipe)
        first = run(config, straight, recipe)
        # What a kill in the third step would have left.
        shutil.copytree(straight, resumed, ignore=shutil.ignore_patterns("model", "adapter"))
        (resumed / "results.json").unlink()
        second = run(config, resumed, recipe)
        if recipe == "qlora":  # The merged model is further from the start by its rounding to 4 bits than by training.
            after, again = (_weights(folder / "adapter", "lora_B") for folder in (straight, resumed))
            before = torch.zeros_like(after)
        else:
            before, after, again = map(_weights, (start, straight / "model", resumed / "model"))
        precision = yaml.safe_load((resumed / "config.yaml").read_text())["run"]["hardware"]["precision"]
        rounding = measure_rounding(config, size) if recipe in CHECKS_ROUNDING else None
    drift = ((after - again).norm() / (after - before).norm()).item()

    print("| Step | Reward | Updates | Gradient norm | Sampler's gap | Batch | Seconds |\n" + "|---" * 7 + "|")
    for label, row in [*zip("123", first, strict=True), ("3, resumed", second[-1])]:
        numbers = (f"{row.get(key) or 0:.3g}" for key in ("reward", "updates", "grad_norm", "trust/sampler_gap"))
        print(f"| {label} | {' | '.join(numbers)} | {row['batch_sha256'][:8]} | {row['time/step']:.1f} |")
    print(f"\nThe resumed weights differ by {drift:.2g} of the distance trained")
    if rounding:
        print(f"Ratio rounding, {rounding.status}: {rounding.detail}")
    if found := list(faults(first, second, drift, None if recipe == "sft" else GAP[precision])):
        sys.exit(f"error: {'; '.join(found)}")
    if recipe == "lag" and not second[-1].get("lag_max"):
        sys.exit("error: the resumed step trained on no token from earlier weights")
    if rounding and rounding.status == "fail":
        sys.exit("error: rounding would steer QUATRO's update")


def set_recipe(config: Config, recipe: str) -> None:
    config.data.name, config.data.limit, config.prompt.max_tokens = "arithmetic", 16, 1024
    config.rollout.prompts, config.rollout.group_size, config.hardware.sample_rows = 4, 4, 12
    config.reward.functions, config.reward.answer = ["benchmarks.resume.vowels"], "boxed"
    config.train.steps, config.train.minibatches, config.optim.lr = 3, 2, 1e-4
    config.checkpoint.every, config.checkpoint.final, config.hardware.cache_gb = 2, False, 1.0
    if recipe != "grpo":
        config.method, config.train.minibatches = {"_target_": "trainer.methods.Quatro"}, 4
    if recipe == "sft":
        config.command, config.sft.batch_size, config.sft.holdout, config.sft.evaluate = "sft", 4, 2, False
    elif recipe == "lag":
        config.rollout.max_lag = 2
    elif recipe == "plain":
        config.model.fast = False
    elif recipe == "qlora":
        config.adapter.name = "qlora"
    elif recipe == "paged_8bit":
        config.hardware.optimizer = recipe
    elif recipe in TWO_RANKS:
        config.hardware.strategy, config.hardware.optimizer = recipe, "fused"  # fsdp2 refuses a V100's paged one.


def run(config: Config, folder: Path, recipe: str) -> list[dict[str, Any]]:
    config = replace(deepcopy(config), output_dir=str(folder))
    if recipe in TWO_RANKS:
        file = folder.with_suffix(".pickle")
        file.write_bytes(pickle.dumps(config))
        if subprocess.call([*TORCHRUN, "-m", "benchmarks.resume", "--config", str(file)]):
            sys.exit("error: a rank failed")
    else:
        (sft if recipe == "sft" else train).run(config)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def measure_rounding(config: Config, size: Size) -> Check:
    """Make preflight's check of the ratios, at full tuning's learning rate and the length of a median completion."""
    config, length = deepcopy(config), size.cap if size is SMALL else REAL.median
    config.optim.lr, config.rollout.max_new_tokens = 1e-6, length
    if size is SMALL:
        config.hardware.precision = "bf16"  # The check skips fp32, which a CPU may have chosen.
    bench = Bench(config)
    return check_rounding(bench.learner, bench.sample(bench.requests(size.prompts(1), [length] * GROUP)))


def faults(first: list[dict[str, Any]], second: list[dict[str, Any]], drift: float, gap: float | None) -> Iterator[str]:
    for row in (*first, second[-1]):
        if not row["updates"]:
            yield f"step {row['step']} made no update"
        elif gap and not row.get("trust/sampler_gap", math.inf) < gap:
            yield f"the sampler disagrees with the update in step {row['step']}"
    if second[:2] != first[:2] or second[2] == first[2]:  # rows hold times, so one that is made again differs
        yield "the second run did not go on from step 2"
    if second[2]["batch_sha256"] != first[2]["batch_sha256"]:
        yield "the resumed step drew other samples"
    if not drift <= DRIFT:
        yield "the resumed step gave other weights"


def _weights(folder: Path, only: str = "") -> torch.Tensor:
    tensors = load_file(next(folder.glob("*model.safetensors")))
    return torch.cat([tensors[name].flatten().float() for name in sorted(tensors) if only in name])


if __name__ == "__main__":
    main()
