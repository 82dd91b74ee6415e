"""SmolLM2-135M-Instruct, with its real weights, on reasoning-gym's chain_sum."""

import json
import re

import pytest

from evaluation.files.runs import load_run
from evaluation.stats.comparison import compare
from tests.parts import metrics, results, run_arguments

pytest.importorskip("reasoning_gym")


def train(model, folder, *overrides):
    lines = ["experiment=chain_sum", f"model.name={model}", f"output_dir={folder}", "checkpoint.final=false"]
    return run_arguments([*lines, *overrides], folder)


def recounted(folder, summary):
    """Pass@1, with neither the library's scorer nor its answers."""
    rows = [json.loads(line) for line in (folder / summary["samples_file"]).read_text().splitlines()]
    sums = [sum(map(int, re.findall(r"[+-]?\d+", row["problem"].replace(" ", "")))) for row in rows]
    return 100 * sum(row["answer"] == str(total) for row, total in zip(rows, sums, strict=True)) / len(rows)


def test_one_step_has_signal(real_135m, tmp_path):
    small = "data.size=8", "rollout.prompts=8", "train.steps=1", "eval=none", "reward.workers=1"
    (row,) = metrics(train(real_135m, tmp_path, *small, "data.args.min_digits=1", "data.args.max_digits=1"))
    assert 0 < row["correct"] == row["reward"] < 1 and row["updates"] == 1 and row["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["", "method=ppo rollout.group_size=1 rollout.prompts=64"], ids=["quatro", "ppo"])
def test_held_out_pass_at_1_rises_on_three_seeds(real_135m, tmp_path, keys):
    folders = [train(real_135m, tmp_path / str(seed), f"seed={seed}", *keys.split()) for seed in range(3)]
    for folder in folders:
        after = results(folder)
        before = after["baseline"]
        assert [recounted(folder, one) for one in (before, after)] == pytest.approx([before["Pass@1"], after["Pass@1"]])
        assert after["Pass@1"] > before["Pass@1"]
    (gains,) = compare([load_run(folder) for folder in folders]).gains.values()
    assert gains["Pass@1"].direction == "better"  # over problems and over seeds
