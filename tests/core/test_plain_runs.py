"""Whole runs of today's model families on the plain path, in bf16, with lag and completions of hundreds of tokens."""

import pytest
import yaml

from tests.lag.support import LAG, rollouts
from tests.parts import assert_same_run, metrics, run

LONG = ["rollout.max_new_tokens=240", "rollout.prompts=2", "rollout.group_size=3", "hardware.sample_rows=8"]
LONG += ["rollout.temperature=2"]  # A random mixture would otherwise end its completions early.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("qwen3_5", "adapter=lora kl.beta=0.1"),
        ("gemma3_text", "method=ppo"),
        ("gemma3n", "method=distill teacher.name={model}"),
        ("qwen3_moe", "method=gspo hardware.gradient_checkpointing=true"),
    ],
)
def test_a_run_with_lag_resumes_to_the_same_weights(tiny, tmp_path, kind, keys, caplog):
    keys = [*LONG, LAG, "hardware.precision=bf16", "train.steps=3", *keys.format(model=tiny(kind)).split()]
    whole = run(tiny(kind), tmp_path / "whole", *keys)
    run(tiny(kind), tmp_path / "resumed", *keys, "train.stop_after=1")
    assert_same_run(whole, run(tiny(kind), tmp_path / "resumed", *keys))
    assert "fixed batches" not in caplog.text and "pads the completions" not in caplog.text
    rows, versions = metrics(whole, times=True), rollouts(whole).versions
    assert [row["lag_max"] for row in rows] == [0, 1, 2]
    assert 0 < rows[0]["time/idle_slots"] < 1  # A later step may have nothing to draw.
    assert max(map(len, versions)) > 200 and any(len(set(one)) == 3 for one in versions)
    assert all(row["updates"] for row in rows) and rows[0]["trust/sampler_gap"] < 0.05


@pytest.mark.parametrize(
    ("kind", "completions", "decode"),
    [("minimax", "padded", "generate"), pytest.param("lfm2", "packed", "continuous", marks=pytest.mark.slow)],
)
def test_a_run_records_what_the_trials_allowed(tiny, tmp_path, kind, completions, decode):
    keys = "train.steps=1", "rollout.max_new_tokens=2", "method=distill", f"teacher.name={tiny('mixtral')}"
    record = yaml.safe_load((run(tiny(kind), tmp_path, *keys) / "config.yaml").read_text())["run"]
    assert record["plain"] == {"head": "sliced", "completions": completions}
    assert record["teacher"]["plain"] == {"head": "sliced", "completions": "packed"}
    assert record["kernels"]["decode"] == f"transformers_{decode}"
