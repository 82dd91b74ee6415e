"""Each newer family of models on real vLLM, with and without an adapter, before and after a refresh."""

import pytest
import torch

from benchmarks.routing import compare_routing
from tests.vllm_sampler.support import (
    SAMPLING,
    check_before_and_after_a_refresh,
    gaps,
    import_qwen3_5,
    move,
    requests,
    sample,
    started,
    wide,
)
from trainer.errors import StepFailed
from trainer.sampler import Sampling
from trainer.sampler.vllm import engine


@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize("kind", ["gemma3_text", "gemma3n", "qwen2_moe", "qwen3_moe", "mixtral", "olmoe", "granitemoe"])
def test_in_fp32(tiny, kind, adapter):
    check_before_and_after_a_refresh(wide(tiny, kind), f"adapter={adapter}")


@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize("kind", ["qwen2_moe", "olmoe"])
def test_through_the_transformers_classes_as_newer_releases_run_these(tiny, monkeypatch, kind, adapter):
    usual = engine.engine_arguments
    monkeypatch.setattr(engine, "engine_arguments", lambda *a: usual(*a) | {"model_impl": "transformers"})
    check_before_and_after_a_refresh(wide(tiny, kind), f"adapter={adapter}")


@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe_text", "qwen3_moe"])
def test_in_bf16(tiny, kind, adapter):
    import_qwen3_5()
    average = torch.median if "moe" in kind else torch.mean  # The few tokens that go to other experts are far off.
    with started(wide(tiny, kind), "hardware.precision=bf16", f"adapter={adapter}") as (_, learner, sampler):
        for _ in range(2):
            sampler.refresh()
            completions = sample(sampler, requests(), Sampling(270))
            gap = average(gaps(learner, completions))
            move(learner, 0.1)
            assert gap < 0.05 and gaps(learner, completions).mean() > 0.5


def test_an_adapter_on_some_parts_of_a_layer_that_vllm_fuses(tiny):
    check_before_and_after_a_refresh(wide(tiny, "qwen2_moe"), "adapter=lora", "adapter.targets=[v_proj,up_proj]")


@pytest.mark.parametrize("kind", ["qwen2", "gemma3_text", "qwen3_moe"])
def test_qlora(tiny, kind):
    pytest.importorskip("bitsandbytes")
    check_before_and_after_a_refresh(wide(tiny, kind), "adapter=qlora")


def test_a_change_of_one_expert_arrives_and_one_that_is_left_out_stops_the_run(tiny):
    with started(wide(tiny, "qwen3_moe")) as (_, learner, sampler):
        sampler.refresh()
        before = sample(sampler, requests(), SAMPLING)
        learner.policy.base.model.layers[1].mlp.experts.down_proj.data[5] *= -1
        sampler.refresh()
        after = sample(sampler, requests(), Sampling(270))
        assert gaps(learner, after).max() < 1e-4 and gaps(learner, before).mean() > 0.01
        load = sampler.engine.model.load_weights
        sampler.engine.model.load_weights = lambda weights: load(
            (name, weight[:-1] if "1.mlp.experts.gate_up" in name else weight) for name, weight in weights
        )
        pytest.raises(StepFailed, sampler.refresh).match("layers.1.mlp.experts.*w13_weight was not loaded whole")


def test_experts_that_are_left_in_the_wrong_layout_stop_the_run(tiny, monkeypatch):
    monkeypatch.setattr(engine, "pack_experts", lambda _: None)
    with started(wide(tiny, "qwen3_moe"), "hardware.precision=bf16") as (_, _, sampler):
        pytest.raises(StepFailed, sampler.refresh).match("log-probabilities are .* off")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_benchmark_finds_other_experts_only_in_half_precision(tiny, precision):
    overrides = f"hardware.precision={precision}", "rollout.max_new_tokens=150"
    with started(wide(tiny, "qwen3_moe"), *overrides) as (_, learner, sampler), torch.no_grad():
        found = compare_routing(learner.policy, sampler, requests((9, 40), 1, 150), Sampling(270))["the sampler"]
    assert found.choices == 0 if precision == "fp32" else 0 < found.choices < 0.1
