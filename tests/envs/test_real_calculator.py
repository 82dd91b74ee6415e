"""Repeat the runs in docs/results.md#a-calculator-tool. test_runs.py has the short case, on a tiny model."""

import json
from statistics import fmean

import pytest

from tests.parts import results, run_arguments

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def warm(real_135m, tmp_path_factory):
    lines = ["experiment=calculator_sft", f"model.name={real_135m}", "wandb.mode=disabled"]
    return run_arguments(lines, tmp_path_factory.mktemp("warm"))


def samples(folder, summary):
    return [json.loads(line) for line in (folder / summary["samples_file"]).read_text().splitlines()]


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_rl_teaches_smollm2_to_use_the_calculator_on_held_out_problems(warm, tmp_path, seed):
    lines = ["experiment=calculator", f"model.name={warm}/model", f"seed={seed}", "checkpoint.final=false"]
    after = results(run_arguments([*lines, "wandb.mode=disabled"], tmp_path))
    assert after["Pass@1"] > after["baseline"]["Pass@1"] + 15  # points
    first, last = samples(tmp_path, after["baseline"]), samples(tmp_path, after)
    assert fmean(row["tool_calls"] > 0 for row in last) > fmean(row["tool_calls"] > 0 for row in first)
    assert fmean(row["correct"] for row in first + last if not row["tool_calls"]) < 0.1  # the task needs the tool
