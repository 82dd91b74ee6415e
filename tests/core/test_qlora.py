"""QLoRA samples with the fast sampler, from the values that it trains on."""

from dataclasses import replace

import pytest
import torch
import yaml

from tests.core.test_sampler import ids_of, requests, sample
from tests.oracle import drawn_logp
from tests.parts import assert_same_run, configure, learner_and_sampler, run
from tests.vllm_sampler.support import move
from trainer.model.collate import collate
from trainer.runs import beginning
from trainer.runs.beginning import plan_runtime
from trainer.sampler import FastSampler, build, weights

pytest.importorskip("bitsandbytes")


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("expanded", [True, False])
@pytest.mark.parametrize(
    ("kind", "kernels", "precision"),
    [
        *[("qwen2", "torch", "fp32"), ("qwen3", "cpu", "fp32"), ("llama", "cpu", "bf16")],
        pytest.param("qwen2", "triton", "fp32", marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_the_sampler_matches_the_quantised_trainer_and_not_the_unquantised_model(
    tiny, monkeypatch, kind, kernels, precision, expanded
):
    if not expanded:
        monkeypatch.setattr(weights, "EXPANDED_SHARE", 0)
    settings = f"hardware.precision={precision}", "adapter.targets=[q_proj,v_proj,down_proj]"
    learner, sampler = learner_and_sampler(tiny(kind), "adapter=qlora", f"hardware.kernels={kernels}", *settings)
    unquantised = learner_and_sampler(tiny(kind), "adapter=lora", *settings)[0].policy
    assert isinstance(sampler, FastSampler)
    for _ in range(2):
        factors = {name: weight for name, weight in learner.policy.named_parameters() if weight.requires_grad}
        assert not unquantised.load_state_dict(factors, strict=False).unexpected_keys
        completions = sample(sampler, requests(2, (9, 1, 17), 8))
        assert sampler.weights.in_4_bits != expanded
        batch = collate(completions, torch.device("cpu"))
        own = (learner.policy.score(completions, batch).logp - batch.sampler_logp).abs().mean()
        other = (torch.cat([drawn_logp(unquantised.base, c) for c in completions]) - batch.sampler_logp).abs().mean()
        assert own < {"fp32": 1e-5, "bf16": 0.03}[precision] and other > 0.1
        move(learner, 0.05)


@pytest.mark.parametrize(("spare", "stays"), [(0, False), (-1, True)])
def test_the_weights_are_expanded_only_where_they_take_a_quarter_of_the_memory(tiny, monkeypatch, spare, stays):
    size = 4 * (2 * 288 * 32 + 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 32 * 64 + 2 * 32) + 32)  # Tiny Llama, in fp32.
    model = plan_runtime(configure(tiny(), "unused", "adapter=qlora")).model.load_frozen().base
    memory = weights.psutil.virtual_memory()._replace(total=4 * size + spare)
    monkeypatch.setattr(weights.psutil, "virtual_memory", lambda: memory)
    assert weights.stays_in_4_bits(model, torch.float32) == stays


@pytest.mark.slow
def test_the_tokens_are_those_of_the_plain_sampler(tiny):
    drawn = []
    for fast in (True, False):
        _, sampler = learner_and_sampler(tiny(), "adapter=qlora", f"model.fast={fast}")
        assert isinstance(sampler, FastSampler) == fast
        drawn.append(ids_of(sample(sampler, requests())))
    assert drawn[0] == drawn[1]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("began_fast", [True, False])
def test_a_resumed_run_keeps_the_sampler_that_it_began_with(tiny, tmp_path, monkeypatch, began_fast):
    monkeypatch.setattr("trainer.runs.run.write_report", lambda _: None)
    short = "adapter=qlora", "rollout.prompts=2", "rollout.max_new_tokens=4"
    with monkeypatch.context() as patch:
        if not began_fast:  # Earlier releases gave QLoRA the plain sampler.
            patch.setattr(beginning, "plan_sampler", lambda *given: replace(build.plan_sampler(*given), fast=False))
        whole = run(tiny(), tmp_path / "whole", *short)
        run(tiny(), tmp_path / "cut", *short, "train.stop_after=1")
    resumed = run(tiny(), tmp_path / "cut", *short)
    assert_same_run(resumed, whole)
    kernels = yaml.safe_load((resumed / "config.yaml").read_text())["run"]["kernels"]
    assert (kernels["decode"] == "shared_prompt") == began_fast
