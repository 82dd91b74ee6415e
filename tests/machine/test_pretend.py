"""Whole runs through the `cuda` branches, on a pretend GPU."""

import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import yaml

from tests.core.graphs import Graph
from tests.machine.pretend import WrongDevice, pretend_gpu
from tests.parts import SMALL_EVAL, assert_same_run, metrics, run
from tests.seams.support import IDEAS
from trainer.methods import Quatro

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs on the real GPU")
SHORT = (
    *("method=quatro", "rollout.prompts=2", "rollout.group_size=2", "rollout.max_new_tokens=4", "train.steps=1"),
    *(
        "train.minibatches=2",
        "hardware.sample_rows=4",
        "sft.batch_size=2",
        "reward.functions=[tests.machine.test_pretend.alternating]",
    ),
)
slow = pytest.mark.slow


def alternating(completions, **_):
    return [index % 2 for index in range(len(completions))]


@pytest.fixture
def go(tiny, tmp_path, monkeypatch):
    """`go(gpu, overrides)` makes a short run with that GPU's preset, and returns its folder."""
    monkeypatch.setattr("trainer.runs.run.write_report", lambda _: None)
    monkeypatch.setattr("trainer.sampler.engine.GPU_BURST", 2)
    model = tiny("qwen2", hidden_size=64, num_attention_heads=2, num_key_value_heads=1)

    def go(gpu, overrides="", folder="run"):
        given = overrides.format(model=model).split()
        short = [one for one in SHORT if not one.startswith("sft.") or "command=sft" in given]
        with pretend_gpu(gpu):
            folder = run(model, tmp_path / folder, f"hardware={gpu}", *short, *given)
            go.graphs = Graph.captured
        return folder

    return go


def ran(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())["run"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda gpu, cpu: gpu + cpu,
        lambda gpu, cpu: torch.cat([gpu[1:].double(), cpu]),
        lambda gpu, cpu: gpu.where(torch.tensor([True, False, True]), 0),
        lambda gpu, cpu: cpu[gpu.long()],
        lambda gpu, cpu: gpu.cpu() * gpu,
        lambda gpu, cpu: torch.zeros_like(gpu).numpy(),
        lambda gpu, cpu: (gpu.requires_grad_() * 2).sum().backward() or gpu.grad + cpu,
    ],
)
def test_the_device_refuses_what_a_gpu_refuses(mistake):
    with pretend_gpu("h100"):
        gpu, cpu = torch.ones(3, device="cuda"), torch.ones(3)
        assert (gpu[cpu.long()] * cpu.sum() + cpu.to(gpu)).is_cuda and cpu.copy_(gpu).is_cpu
        with pytest.raises(WrongDevice):
            mistake(gpu, cpu)


def test_a_cpu_tensor_planted_in_the_update_is_caught(go, monkeypatch):
    loss = Quatro.loss

    def forgetful(method, scores, batch):
        return loss(method, scores, replace(batch, advantages=batch.advantages.cpu()))

    monkeypatch.setattr(Quatro, "loss", forgetful)
    with pytest.raises(WrongDevice, match="mixes the GPU with a CPU tensor"):
        go("h100", "hardware.attention=sdpa")


@pytest.mark.parametrize(
    ("gpu", "overrides"),
    [
        ("h100", ""),
        pytest.param("h100", "hardware.kernels=auto", marks=slow),
        pytest.param("h100", "hardware.kernels=auto adapter=lora kl.beta=0.1", marks=slow),
        pytest.param("h100", "kl.beta=0.1 method=score_centering", marks=slow),
        pytest.param("h100", "model.fast=false kl.beta=0.1", marks=slow),
        pytest.param("h100", "model.fast=false hardware.kernels=auto", marks=slow),
        pytest.param("h100", "method=dppo rollout.top_p=0.9 optim=muon", marks=slow),
        pytest.param("h100", "method=distill teacher.name={model}", marks=slow),
        pytest.param("h100", "adapter=qlora", marks=slow),
        pytest.param("v100", "model.fast=false adapter=lora", marks=slow),
        pytest.param("v100", " ".join(SMALL_EVAL), marks=slow),
    ],
)
def test_a_step_of_several_updates(go, gpu, overrides):
    folder = go(gpu, f"train.epochs=2 {overrides}")
    (row,), record = metrics(folder), ran(folder)
    assert record["hardware"]["device"] == f"pretend {gpu}" and not record["kernels"]["replaced"]
    assert row["updates"] >= 2 and row["trust/sampler_gap"] < 0.1
    assert bool(go.graphs) == record["kernels"]["decode"].startswith("shared_prompt") == ("fast=false" not in overrides)
    assert record["kernels"]["decode"] != "transformers_generate"  # A trial would take a wrong device for a fault.
    if "kernels=auto" in overrides:
        assert record["kernels"]["backend"] == "triton"
    flash = record["path"] == "fast" and gpu == "h100"
    assert record["kernels"]["update"] == ("flash_attention_3" if flash else "sdpa")


@slow
def test_weights_that_stay_in_4_bits_decode_in_cuda_graphs(go, monkeypatch):
    monkeypatch.setattr("trainer.sampler.weights.EXPANDED_SHARE", 0)
    folder = go("h100", "adapter=qlora hardware.kernels=auto train.steps=2")
    assert go.graphs and all(row["trust/sampler_gap"] < 0.1 for row in metrics(folder))


@pytest.mark.parametrize(
    ("gpu", "overrides"),
    [
        ("v100", "adapter=lora"),
        ("h100", "command=sft"),
        pytest.param("v100", "", marks=slow),
        pytest.param("v100", "command=sft", marks=slow),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(go, gpu, overrides):
    overrides += " train.steps=2"
    whole = go(gpu, overrides, "whole")
    go(gpu, f"{overrides} train.stop_after=1")
    assert_same_run(whole, go(gpu, overrides))
    assert all(row["updates"] for row in metrics(whole))


@slow
def test_diagnose_and_preflight(go):
    assert json.loads((go("h100", "command=diagnose", "study") / "results.json").read_text())["finished"]
    assert json.loads((go("h100", "command=preflight") / "preflight.json").read_text())["passed"]


@pytest.mark.parametrize(
    "overrides",
    [
        "model.fast=false hardware.gradient_checkpointing=true command=sft",
        pytest.param("hardware.attention=sdpa method=distill teacher.name={model}", marks=slow),
        pytest.param("model.fast=false method=distill teacher.name={model}", marks=slow),
    ],
)
def test_neither_cudnn_nor_the_hubs_kernels_are_used(go, monkeypatch, overrides):
    attend, cudnn = torch.nn.functional.scaled_dot_product_attention, set()

    def watched(*arguments, **options):
        cudnn.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", kernelize := Mock())
    go("h100", overrides)
    assert cudnn == {False} and not kernelize.called


@slow
@pytest.mark.parametrize("idea", ["ppo", "high_entropy", "by_token", "own_parameters", "replay", "entropy_bonus"])
@pytest.mark.parametrize("gpu", ["h100", "v100"])
def test_a_methods_optional_members_keep_their_tensors_on_the_right_device(go, gpu, idea):
    keys = " ".join([*IDEAS[idea], "hardware.kernels=torch", "rollout.prompts=4"])
    go(gpu, f"{keys} train.steps=2 train.stop_after=1")
    assert [row["step"] for row in metrics(go(gpu, f"{keys} train.steps=2"))] == [1, 2]


@slow
@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3n", "qwen3_moe"])
def test_todays_families_pass_their_trials(go, tiny, kind, monkeypatch):
    # transformers would ask a real GPU for its memory clock, to choose between two ways of multiplying experts.
    monkeypatch.setattr("transformers.integrations.moe._DEVICE_STRATEGIES", {}, raising=False)
    histc = torch.histc  # Only a real GPU counts integers.
    monkeypatch.setattr(torch, "histc", lambda ids, **options: histc(ids.float(), **options))
    folder = go("h100", f"model.name={tiny(kind)} train.epochs=2 hardware.gradient_checkpointing=true")
    (row,), record = metrics(folder), ran(folder)
    assert record["plain"] == {"head": "sliced", "completions": "packed"}
    assert record["kernels"]["decode"] == "transformers_continuous"
    assert row["updates"] >= 2 and row["trust/sampler_gap"] < 0.1
