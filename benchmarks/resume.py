"""Three steps of the real training loop, and the third again from the checkpoint before it.

It needs neither Hydra, `datasets` nor `math-verify`. The model has the widths of Qwen2.5-Math-1.5B, and two layers.
"""

from __future__ import annotations

import argparse
import json
import logging
import math
import shutil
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

from benchmarks.gpu import GAP
from benchmarks.synthetic import FULL, REAL, SMALL, add_options, configure, save_model
from trainer.commands import train
from trainer.config import Config

SHALLOW = replace(REAL, shape={**FULL, "num_hidden_layers": 2, "vocab_size": 8192}, cap=200)
# Of the distance that the weights went. A GPU's backward pass adds in no fixed order, so it need not be 0.
DRIFT = 0.02


def vowels(completions: list[str], **_: Any) -> list[float]:
    """Varies within a random model's groups."""
    return [sum(map(text.count, "aeiou")) / max(len(text), 1) for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    options = parser.parse_args()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    size = SMALL if options.tiny else SHALLOW
    with tempfile.TemporaryDirectory() as name:
        start, straight, resumed = (Path(name, part) for part in ("start", "straight", "resumed"))
        save_model(size, start)
        config = configure(options, size, start)
        config.data.name, config.data.limit, config.prompt.max_tokens = "arithmetic", 16, 1024
        config.rollout.prompts, config.rollout.group_size, config.hardware.sample_rows = 4, 4, 12
        config.reward.functions, config.reward.answer = ["benchmarks.resume.vowels"], "boxed"
        config.train.steps, config.train.minibatches, config.optim.lr = 3, 2, 1e-4
        config.checkpoint.every, config.checkpoint.final, config.hardware.cache_gb = 2, False, 1.0

        first = run(config, straight)
        # What a kill in the third step would have left.
        shutil.copytree(straight, resumed, ignore=shutil.ignore_patterns("model", "adapter", "results.json"))
        second = run(config, resumed)
        before, after, again = map(_weights, (start, straight / "model", resumed / "model"))
        precision = yaml.safe_load((resumed / "config.yaml").read_text())["run"]["hardware"]["precision"]
    drift = ((after - again).norm() / (after - before).norm()).item()

    print("| Step | Reward | Updates | Gradient norm | Sampler's gap | Batch | Seconds |\n" + "|---" * 7 + "|")
    for label, row in [*zip("123", first, strict=True), ("3, resumed", second[-1])]:
        numbers = (f"{row.get(key) or 0:.3g}" for key in ("reward", "updates", "grad_norm", "trust/sampler_gap"))
        print(f"| {label} | {' | '.join(numbers)} | {row['batch_sha256'][:8]} | {row['time/step']:.1f} |")
    print(f"\nThe resumed weights differ by {drift:.2g} of the distance trained")
    if found := list(faults(first, second, drift, GAP[precision])):
        sys.exit(f"error: {'; '.join(found)}")


def run(config: Config, folder: Path) -> list[dict[str, Any]]:
    train.run(replace(deepcopy(config), output_dir=str(folder)))
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def faults(first: list[dict[str, Any]], second: list[dict[str, Any]], drift: float, gap: float) -> Iterator[str]:
    for row in (*first, second[-1]):
        if not row["updates"]:
            yield f"step {row['step']} made no update"
        elif not row.get("trust/sampler_gap", math.inf) < gap:
            yield f"the sampler disagrees with the update in step {row['step']}"
    if second[:2] != first[:2] or second[2] == first[2]:  # rows hold times, so one that is made again differs
        yield "the second run did not go on from step 2"
    if second[2]["batch_sha256"] != first[2]["batch_sha256"]:
        yield "the resumed step drew other samples"
    if not drift <= DRIFT:
        yield "the resumed step gave other weights"


def _weights(folder: Path) -> torch.Tensor:
    tensors = load_file(folder / "model.safetensors")
    return torch.cat([tensors[name].flatten().float() for name in sorted(tensors)])


if __name__ == "__main__":
    main()
