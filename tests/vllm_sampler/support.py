"""What the tests on real vLLM and on the stand-in share."""

import sys
from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import torch

from tests.oracle import drawn_logp, plain_logp
from tests.parts import configure
from trainer.learn.build import load_learner
from trainer.methods.build import build_method
from trainer.runs.beginning import plan_runtime
from trainer.sampler import FastSampler, PlainSampler, Request, Sampling
from trainer.sampler.vllm import engine
from trainer.sampler.vllm.process import contained

VLLM = ("rollout.sampler=vllm", "hardware.cache_gb=0.1", "prompt.max_tokens=200", "rollout.max_new_tokens=12")
SAMPLING = Sampling(270, temperature=0.7, support_size=5)
# vLLM has no kernels for the usual tiny heads.
WIDER = {
    "llama": {"head_dim": 32},
    "qwen2": {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1},
    "qwen3": {"head_dim": 32},
    "qwen3_5": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "gemma3n": {"head_dim": 32},
    "gpt2": {"n_head": 1},
}
WIDER |= {"gemma3_text": WIDER["llama"], "qwen3_moe": WIDER["qwen3"], "qwen3_5_moe_text": WIDER["qwen3_5"]}
WIDER |= dict.fromkeys(("qwen2_moe", "mixtral", "olmoe", "granitemoe"), WIDER["qwen2"])


def wide(tiny, kind="qwen2", **changes):
    return tiny(kind, **WIDER[kind], **changes)


def import_qwen3_5():
    """vLLM's module imports image code that needs torchvision, which does not load beside the CPU's torch."""
    with contained(torch.device("cpu")):
        for name in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
            sys.modules.setdefault(f"transformers.models.{name}", MagicMock())
        from vllm import ModelRegistry
        from vllm.model_executor.models import qwen3_5

        for name in ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"):
            ModelRegistry.register_model(name, getattr(qwen3_5, name))


@contextmanager
def started(model, *overrides):
    """A run's runtime, learner and vLLM sampler."""
    config = configure(model, "unused", *VLLM, *overrides)
    runtime = plan_runtime(config)
    with runtime.resources:
        yield runtime, *load_learner(runtime, build_method(config), config.rollout.temperature)


def builtin(runtime, learner):
    sampler = (FastSampler if learner.policy.fast else PlainSampler)(learner.policy, runtime.config.hardware)
    sampler.refresh()
    return sampler


@torch.no_grad()
def move(learner, size=0.02):
    generator = torch.Generator().manual_seed(1)
    for parameter in learner.stepper.parameters:
        parameter.add_(size * torch.randn(parameter.shape, generator=generator))


def requests(lengths=(1, 9, 150), size=3, tokens=10):
    prompts = [tuple((7 * place + length) % 250 for place in range(length)) for length in lengths]
    return [Request(prompt, 2**62 + 10 * len(prompt) + n, tokens - n) for prompt in prompts for n in range(size)]


def sample(sampler, wanted, sampling):
    done = dict(sampler.generate(wanted, sampling))
    return [done[index] for index in range(len(wanted))]


@torch.no_grad()
def assert_matches_transformers(policy, completions, sampling, limit=1e-4):
    for completion in completions:
        logp = plain_logp(policy.base, completion, sampling.temperature or 1)
        drawn = logp[range(len(logp)), completion.ids]
        torch.testing.assert_close(completion.sampler_logp, drawn, atol=limit, rtol=0)
        entropy = -(logp.exp() * logp).sum().item()
        assert completion.sampler_entropy == pytest.approx(entropy, abs=limit * len(logp))
        if sampling.support_size:
            for expected in (logp.topk(sampling.support_size).values, logp.gather(1, completion.support_ids)):
                torch.testing.assert_close(completion.support_logp, expected, atol=limit, rtol=0)


@torch.no_grad()
def gaps(learner, completions):
    return torch.cat([drawn_logp(learner.policy.base, c) - c.sampler_logp for c in completions]).abs()


def assert_same_tokens(first, second):
    assert [(c.ids, c.truncated) for c in first] == [(c.ids, c.truncated) for c in second]


def check_before_and_after_a_refresh(model, *overrides):
    with started(model, *overrides) as (runtime, learner, sampler):
        for _ in range(2):  # the same prompts, which a prefix cache that outlived the weights would get wrong
            sampler.refresh()
            completions = sample(sampler, requests(), SAMPLING)
            sampler.release()
            assert_matches_transformers(learner.policy, completions, SAMPLING)
            assert_same_tokens(completions, sample(builtin(runtime, learner), requests(), SAMPLING))
            move(learner)


def check_under_pressure(model, monkeypatch):
    """A cache of a few blocks pre-empts rows, and short steps read prompts in pieces."""
    usual, tight = engine.engine_arguments, {"num_gpu_blocks_override": 7, "block_size": 32, "max_model_len": 128}
    monkeypatch.setattr(engine, "engine_arguments", lambda *a: usual(*a) | tight)
    monkeypatch.setitem(engine.STEP_TOKENS, "cpu", 24)
    with started(model, "hardware.sample_rows=4", "prompt.max_tokens=70", "rollout.max_new_tokens=50") as parts:
        runtime, learner, sampler = parts
        scheduler = sampler.engine.core.scheduler
        monkeypatch.setattr(scheduler, "_preempt_request", preempt := MagicMock(wraps=scheduler._preempt_request))
        sampler.refresh()
        completions = sample(sampler, wanted := requests((25, 60), 2, 45), SAMPLING)
        assert preempt.called
        assert_matches_transformers(learner.policy, completions, SAMPLING)
        assert_same_tokens(completions, sample(builtin(runtime, learner), wanted, SAMPLING))
