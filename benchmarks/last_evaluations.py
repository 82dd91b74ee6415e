"""Whether the mean of a run's last evaluations would need fewer seeds than the last one alone.

python -m benchmarks.last_evaluations

A tiny random model learns to repeat the last digit of a number, by QUATRO and by GSPO, on the same seeds.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from evaluation.files.runs import load_run
from tests.tiny import make_model
from trainer import load_config
from trainer.commands import train

KEYS = """
    hardware=cpu hardware.kernels=torch prompt=raw wandb.mode=disabled reward.answer=last_number reward.workers=1
    rollout.prompts=16 rollout.group_size=32 rollout.max_new_tokens=1 optim.lr=5e-3 train.steps=24 train.minibatches=2
    train.baseline=false eval.every=3 eval.samples=4 eval.max_new_tokens=1 eval.temperature=1 eval.top_p=1
    checkpoint.final=false checkpoint.models=none checkpoint.rollouts_gb=0
"""
LAST = 3


def last_scores(folder: Path, method: str, seed: int) -> list[float]:
    files = [f"model.name={folder}/model", f"data.path={folder}/train.jsonl", f"eval.path={folder}/test.jsonl"]
    run = folder / f"{method}-{seed}"
    config = load_config(*KEYS.split(), *files, f"method={method}", f"seed={seed}", f"output_dir={run}")
    train.run(config)
    return [summary["Pass@1"] for summary in load_run(run).evaluations().values()][-LAST:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    seeds = range(parser.parse_args().seeds)
    with tempfile.TemporaryDirectory() as name:
        make_model((folder := Path(name)) / "model")
        for part, numbers in {"train": range(200, 1000), "test": range(100, 200)}.items():
            rows = [json.dumps({"problem": str(number), "answer": str(number % 10)}) + "\n" for number in numbers]
            (folder / f"{part}.jsonl").write_text("".join(rows))
        scores = np.array([[last_scores(folder, method, seed) for seed in seeds] for method in ("quatro", "gspo")])
    print(f"Mean Pass@1 of QUATRO and of GSPO in the last {LAST} evaluations: {scores.mean(1).round(1).tolist()}")
    for count in range(1, LAST + 1):
        gaps = np.subtract(*scores[:, :, -count:].mean(2))
        print(f"  The last {count}: a difference of {gaps.mean():+.1f} ± {gaps.std(ddof=1):.1f} points between seeds")


if __name__ == "__main__":
    main()
