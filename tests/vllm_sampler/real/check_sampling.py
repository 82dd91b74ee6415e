"""What real vLLM draws, against transformers and the built-in sampler."""

import logging
import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from rewards.errors import UserError
from tests.vllm_sampler.support import (
    SAMPLING,
    assert_matches_transformers,
    assert_same_tokens,
    builtin,
    check_before_and_after_a_refresh,
    check_under_pressure,
    requests,
    sample,
    started,
    wide,
)
from trainer.collect.groups import Reader
from trainer.sampler import Request, Sampling
from trainer.sampler.vllm import engine


def test_the_process_is_left_as_it_was(tiny):
    """First, so that it covers the import too."""

    def state():
        environment = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        rngs = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        threads = torch.get_num_threads(), torch.set_num_threads
        return environment, rngs, threads, list(logging.root.handlers), logging.getLogRecordFactory()

    model = wide(tiny)
    with started(model, "rollout.sampler=builtin"):
        before = state()
    with started(model) as (_, _, sampler):
        sampler.refresh()
        sample(sampler, requests(), SAMPLING)
        assert state() == before
        from vllm.usage.usage_lib import is_usage_stats_enabled

        assert not is_usage_stats_enabled()
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2"])  # llama and qwen3 are untied
def test_full_weights(tiny, kind):
    check_before_and_after_a_refresh(wide(tiny, kind))


@pytest.mark.parametrize(
    ("kind", "overrides"), [("qwen2", []), ("llama", ["adapter.rank=3", "adapter.targets=[v_proj,up_proj]"])]
)
def test_lora(tiny, kind, overrides):
    check_before_and_after_a_refresh(wide(tiny, kind), "adapter=lora", *overrides)


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_through_the_transformers_classes_as_newer_releases_run_llama_and_qwen2(tiny, monkeypatch, adapter):
    usual = engine.engine_arguments
    monkeypatch.setattr(engine, "engine_arguments", lambda *a: usual(*a) | {"model_impl": "transformers"})
    check_before_and_after_a_refresh(wide(tiny), f"adapter={adapter}")


def test_an_adapter_too_small_to_merge_in_bf16_is_applied_and_the_base_stays(tiny):
    with started(wide(tiny, "llama"), "adapter=lora", "hardware.precision=bf16") as (_, learner, sampler):
        layer = learner.policy.base.model.layers[0].mlp.down_proj
        weight, a, b = (part.weight.data for part in (layer.base_layer, layer.lora_A.default, layer.lora_B.default))
        weight.copy_(torch.where(weight < 0, -0.3, 0.3))  # all round alike, in steps of 0.002
        sampler.refresh()
        before = sample(sampler, requests(), SAMPLING)
        models = learner.policy, sampler.engine.model
        frozen = [(p, p.clone()) for model in models for p in model.parameters() if not p.requires_grad]
        a.fill_(1)
        b[::2] = 9e-4 / len(a) / layer.scaling["default"]
        assert torch.equal((weight + layer.get_delta_weight("default")).bfloat16(), weight)
        sampler.refresh()
        after = sample(sampler, requests(), SAMPLING)
        assert any(not torch.equal(x.support_logp[0], y.support_logp[0]) for x, y in zip(before, after, strict=True))
        assert all(torch.equal(p, copy) for p, copy in frozen)


class TestOneEngine:
    @pytest.fixture(scope="class")
    def parts(self, tiny):
        model = wide(tiny, "qwen2", rms_norm_eps=2e-6)  # a folder of its own
        GenerationConfig(do_sample=True, top_k=1, repetition_penalty=5.0, max_new_tokens=2).save_pretrained(model)
        with started(model, "hardware.sample_rows=4", "rollout.max_new_tokens=60") as (runtime, learner, sampler):
            sampler.refresh()
            yield runtime, learner, sampler

    @pytest.mark.parametrize(
        "settings",
        [
            {"temperature": 0},
            {"temperature": 0.6, "top_p": 0.95},
            {"temperature": 1.3, "top_k": 5, "support_size": 128},
            {"temperature": 5.0, "vocabulary": 40},
            {"stop_ids": tuple(range(0, 270, 6))},
        ],
    )
    def test_settings_mean_what_they_mean_to_the_builtin_sampler(self, parts, settings):
        (runtime, learner, sampler), sampling = parts, replace(Sampling(270), **settings)
        completions = sample(sampler, requests(), sampling)
        assert_matches_transformers(learner.policy, completions, sampling)
        assert_same_tokens(completions, sample(builtin(runtime, learner), requests(), sampling))
        assert max(token for completion in completions for token in completion.ids) < sampling.vocabulary
        assert any(c.ids[-1] in sampling.stop_ids and not c.truncated for c in completions) == bool(sampling.stop_ids)

    def test_stop_strings_end_at_the_same_token(self, parts):
        runtime, learner, sampler = parts
        wanted, reader = requests(tokens=40), Reader(runtime.model.info, [])
        ids = sample(sampler, wanted, reader.sampling(temperature=2.0))[0].ids
        pair = next(text for n in range(3, 40) if (text := reader.tokenizer.decode(ids[n : n + 2])).isascii())
        sampling = Reader(runtime.model.info, [pair, "a", "7"]).sampling(temperature=2.0)
        completions = sample(sampler, wanted, sampling)
        assert not completions[0].truncated and len(completions[0].ids) < len(ids)
        assert_same_tokens(completions, sample(builtin(runtime, learner), wanted, sampling))

    def test_the_seed_alone_decides(self, parts):
        sampler, wanted = parts[2], [Request((5, 6), seed, 12) for seed in range(9)]
        together = sample(sampler, wanted, Sampling(270))
        assert len({tuple(completion.ids) for completion in together}) == 9
        assert_same_tokens(together[::-1], sample(sampler, wanted[::-1], Sampling(270)))
        assert_same_tokens(together[4:5], sample(sampler, wanted[4:5], Sampling(270)))

    def test_an_interruption_leaves_the_engine_usable(self, parts):
        (_, learner, sampler), looks = parts, iter(range(100))
        done = list(sampler.generate(requests(), Sampling(270, interrupted=lambda: next(looks) >= 9)))
        assert 0 < len(done) < len(requests())
        sampler.refresh()
        assert_matches_transformers(learner.policy, sample(sampler, requests(), SAMPLING), SAMPLING)

    def test_logits_that_are_not_finite_are_an_error(self, parts):
        sampler = parts[2]
        hook = sampler.engine.model.logits_processor.register_forward_hook(lambda _, __, logits: logits * torch.inf)
        with hook, pytest.raises(UserError, match="non-finite logits"):
            sample(sampler, requests(), SAMPLING)


def test_pre_emption_and_chunked_prefill(tiny, monkeypatch):
    check_under_pressure(wide(tiny), monkeypatch)


def test_too_small_a_cache_is_one_line(tiny):
    """Last, since vLLM does not clear up after a failed start."""
    with (
        pytest.raises(UserError, match="vLLM did not start .* hardware.cache_gb"),
        started(wide(tiny), "hardware.cache_gb=1e-5"),
    ):
        pass
