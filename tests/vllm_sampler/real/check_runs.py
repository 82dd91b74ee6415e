"""Whole commands on real vLLM."""

import json

import pytest
import yaml

from tests.core.test_ranks import TORCHRUN, assert_close_runs, launch
from tests.core.test_resume import on_call
from tests.parts import SMALL_EVAL, arguments, assert_same_run, metrics, results, run
from tests.vllm_sampler.support import VLLM, wide
from trainer.errors import StepFailed
from trainer.sampler.vllm import Engine

# A stop string makes lengths uneven, and a large eps keeps Adam from blowing rounding up to a whole step.
COMMON = [*VLLM, "rollout.stop=[a,e,'1']", "optim.eps=1e-3", *SMALL_EVAL]


def samples(folder, step):
    return (folder / "eval" / f"step-{step}" / "samples.jsonl").read_text()


@pytest.mark.parametrize("overrides", [["method=score_centering"], ["adapter=lora", "kl.beta=0.1"]])
def test_a_run_is_the_builtin_samplers_run(tiny, tmp_path, overrides):
    ours = run(wide(tiny), tmp_path / "vllm", *COMMON, *overrides)
    theirs = run(wide(tiny), tmp_path / "builtin", *COMMON, *overrides, "rollout.sampler=builtin")
    assert_close_runs(ours, theirs)
    assert samples(ours, 2) == samples(theirs, 2)
    record = yaml.safe_load((ours / "config.yaml").read_text())["run"]
    assert record["sampler"] == "vllm" and record["versions"]["vllm"]


@pytest.mark.parametrize(("kind", "adapter"), [("qwen2", "qlora"), ("qwen3_moe", "none")])
def test_so_is_a_run_with_4_bit_weights_or_experts(tiny, tmp_path, kind, adapter):
    model, common = wide(tiny, kind), [*COMMON, f"adapter={adapter}"]
    theirs = run(model, tmp_path / "builtin", *common, "rollout.sampler=builtin")
    assert_close_runs(run(model, tmp_path / "vllm", *common), theirs)


def test_sharded_experts_reach_both_ranks_engines(tiny, tmp_path):
    model = wide(tiny, "qwen3_moe")
    done = launch([*TORCHRUN, "-m", "trainer", *arguments(model, tmp_path / "two", *COMMON, "hardware.strategy=fsdp2")])
    assert done.returncode == 0, done.stderr[-6000:]
    assert_close_runs(tmp_path / "two", run(model, tmp_path / "one", *COMMON))


@pytest.mark.parametrize("trained", [[], ["adapter=lora", "adapter.merge=false"]])
def test_a_runs_model_or_adapter_is_evaluated(tiny, tmp_path, trained):
    first = run(wide(tiny), tmp_path / "run", *COMMON, *trained, "rollout.sampler=builtin", "optim.lr=0.1")
    again = run(first / "model", tmp_path / "evaluation", *COMMON, "command=evaluate")
    assert samples(again, 0) == samples(first, 2) != samples(first, 0)


def test_a_run_that_the_guard_stopped_resumes_exactly_and_keeps_vllm(tiny, tmp_path, monkeypatch):
    longer = [*VLLM, "train.steps=4"]
    whole = run(wide(tiny), tmp_path / "whole", *longer)
    with monkeypatch.context() as patch, pytest.raises(StepFailed, match="disagrees with the trainer"):
        skip = "vllm.model_executor.models.qwen2.Qwen2ForCausalLM.load_weights"
        on_call(patch, Engine, "load", 3, lambda: patch.setattr(skip, lambda *_: None))
        run(wide(tiny), tmp_path / "cut", *longer)
    assert len(metrics(tmp_path / "cut")) == 2 and (tmp_path / "cut/checkpoints/step-2").is_dir()
    resumed = run(wide(tiny), tmp_path / "cut", *longer, "rollout.sampler=auto")
    assert_same_run(resumed, whole)
    assert yaml.safe_load((resumed / "config.yaml").read_text())["run"]["sampler"] == "vllm"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_preflight_passes(tiny, tmp_path, precision):
    run(wide(tiny), tmp_path, *VLLM, *SMALL_EVAL, "command=preflight", f"hardware.precision={precision}")
    record = json.loads((tmp_path / "preflight.json").read_text())
    status = {check["name"]: check["status"] for check in record["checks"]}
    assert record["run"]["sampler"] == "vllm"
    assert status["sampler against trainer"] == status["sampler refresh"] == "pass"
    assert status["ratio rounding"] == {"fp32": "skip", "bf16": "pass"}[precision]


def test_rounding_stays_out_of_the_ratios_of_its_samples(tiny, tmp_path):
    long = ["rollout.max_new_tokens=300", "hardware.precision=bf16", "train.minibatches=4", "train.steps=1"]
    (row,) = metrics(run(wide(tiny), tmp_path, *VLLM, *long, "method=quatro", "optim.lr=1e-7"))
    assert row["updates"] == 4 and 0 < row["trust/kl"] < 1e-5


def test_diagnose_freezes_the_builtin_samplers_batch(tiny, tmp_path):
    names = ("vllm", "builtin")
    folders = [run(wide(tiny), tmp_path / n, *VLLM, "command=diagnose", f"rollout.sampler={n}") for n in names]
    assert results(folders[0])["finished"]
    assert len({json.loads((folder / "batch.json").read_text())["batch_sha256"] for folder in folders}) == 1


@pytest.mark.parametrize(
    ("strategy", "overrides"),
    [
        ("ddp", ["rollout.prompts=5"]),
        ("fsdp2", ["rollout.prompts=5"]),
        ("fsdp2", ["rollout.prompts=1", "train.minibatches=1", "adapter=lora"]),  # one rank has nothing to sample
    ],
)
def test_two_ranks_give_the_run_of_one(tiny, tmp_path, strategy, overrides):
    two = arguments(wide(tiny), tmp_path / "two", *COMMON, *overrides, f"hardware.strategy={strategy}")
    done = launch([*TORCHRUN, "-m", "trainer", *two])
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-6000:]
    one = run(wide(tiny), tmp_path / "one", *COMMON, *overrides)
    assert_close_runs(tmp_path / "two", one)
    assert samples(tmp_path / "two", 2) == samples(one, 2)


def test_one_ranks_fault_stops_both_with_a_checkpoint(tiny, tmp_path):
    done = launch([*TORCHRUN, __file__, *arguments(wide(tiny), tmp_path, *VLLM, "hardware.strategy=fsdp2")])
    assert done.returncode != 0 and "vLLM disagrees with the trainer" in done.stderr, done.stderr[-6000:]
    assert len(metrics(tmp_path)) == 1 and (tmp_path / "checkpoints/step-1").is_dir()


if __name__ == "__main__":
    import os

    from trainer.__main__ import main

    load = Engine.load

    def first_time_only(engine, weights, factors):
        fault = load(engine, weights, factors)
        engine.model.load_weights = lambda _: None
        return fault

    if os.environ["RANK"] == "1":
        Engine.load = first_time_only
    main()
