"""The benchmarks run, and count work rightly. No test asserts a time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from benchmarks.measure import count_work


def benchmark(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def data(tmp_path):
    rows = "".join(json.dumps({"problem": f"{n}+1?", "solution": f"\\boxed{{{n + 1}}}"}) + "\n" for n in range(8))
    for name in ("gsm8k_train", "math_train", "math500"):
        (tmp_path / f"{name}.jsonl").write_text(rows)
    return tmp_path


def test_counted_work_equals_torchs_count(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny(), attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 50, dtype=torch.long), logits_to_keep=20)
    counts = counter.get_flop_counts()["Global"]
    causal_half = counts[torch.ops.aten.bmm] / 2
    work = count_work(model.config, [30], [20], 4)
    assert work.sample_flops == pytest.approx(counts[torch.ops.aten.mm] + causal_half, rel=1e-3)
    assert count_work(model.config, [30, 30], [20, 0], 4, common=30).sample_flops == work.sample_flops


@pytest.mark.slow
@pytest.mark.parametrize("name", ["A", "B-lora", "B-quatro", "C"])
def test_a_workload_runs_beside_its_peer(tiny, data, name):
    output = benchmark("benchmarks.step", name, "--model", tiny(), "--data", data, "--new-tokens", 4)
    assert output.count(f"| {name} |") >= 2 and "times as fast as" in output


@pytest.mark.slow
@pytest.mark.skipif("TETHER_VLLM_PYTHON" not in os.environ, reason="needs a Python with vLLM and TRL")
def test_trl_with_vllm_is_a_peer(tiny, data, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # vLLM would compile for minutes.
    model, peer = tiny("llama", head_dim=32), ("--peer", "trl_vllm", "{}")
    output = benchmark("benchmarks.step", "B-quatro", "--model", model, "--data", data, "--new-tokens", 4, *peer)
    assert "times as fast as trl_vllm" in output and "weight sync is left out" in output


@pytest.mark.slow
@pytest.mark.parametrize(("options", "said"), [([], "160 samples"), (["--long-run", 9], "steps from 8")])
def test_scaling_runs(tiny, data, options, said):
    assert said in benchmark("benchmarks.scaling", "--model", tiny(), "--data", data, *options)


@pytest.mark.slow
@pytest.mark.parametrize("workload", [["uneven", "data=arithmetic"], ["tool", "+rollout.env_args.seconds=0"]])
def test_the_benchmark_of_lag_runs(tiny, workload):
    keys = [*workload, "rollout.max_new_tokens=40", "--model", tiny(), "--steps", 3, "--repeats", 1]
    assert "times as many at lag 2" in benchmark("benchmarks.lag", "measured", *keys)


@pytest.mark.slow
def test_the_benchmarks_of_contests_run():
    assert "12 seeds" in benchmark("benchmarks.verdicts", "--contests", 10)
    assert "hours of one H100" in benchmark("benchmarks.contest_cost", "--contests", 2)
    assert "The last 3" in benchmark("benchmarks.last_evaluations", "--seeds", 2)


@pytest.mark.slow
def test_the_benchmark_of_the_plain_path_runs():
    output = benchmark("benchmarks.plain", "--groups", 1, "--cap", 10, "--families", "gemma3_text")
    assert output.count("| gemma3_text |") == 2


def test_the_gpu_benchmark_runs_at_a_small_size():
    assert "times generate's speed" in benchmark("benchmarks.gpu", "--tiny")
