"""The GPU's own code (kernels, CUDA graphs, half precision) against plain transformers on the same GPU."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from tests.oracle import drawn_logp
from trainer.config import Config, HardwareConfig
from trainer.learn.build import build_learner
from trainer.methods import GRPO
from trainer.model.policy import Policy
from trainer.sampler import FastSampler, Request, Sampling
from trainer.system.hardware import FLASH, Hardware, choose_attention
from trainer.system.ranks import Ranks

# The CPU case keeps these tests themselves working where there is no GPU.
on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
SETTINGS = [
    ("cpu", "fp32", "sdpa"),
    pytest.param("cuda", "fp32", "sdpa", marks=on_gpu),
    pytest.param("cuda", "fp16", "sdpa", marks=on_gpu),
    *(pytest.param("cuda", "bf16", kernel, marks=on_gpu) for kernel in ("sdpa", "sdpa_varlen", *FLASH)),
]
GAP = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05}  # the mean, in nats a token
pytestmark = pytest.mark.parametrize(("device", "precision", "attention"), SETTINGS)


@pytest.fixture
def policy(device, precision, attention):
    generation = torch.cuda.get_device_capability()[0] if device == "cuda" else 0
    if precision == "bf16" and generation < 8:
        pytest.skip("this GPU has no bf16")
    if attention in FLASH and choose_attention(attention, generation) != attention:
        pytest.skip(f"{attention} is not installed, or does not run on this GPU")
    torch.manual_seed(0)
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen2Config(**shape, num_hidden_layers=2, vocab_size=512, initializer_range=0.08)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device)
    return Policy(model, Hardware(torch.device(device), precision, attention), fast=True)


def sample(policy, **config):
    draws = random.Random(0)
    prompts = [tuple(draws.choices(range(512), k=length)) for length in (1, 7, 40, 150)]
    requests = [Request(p, draws.getrandbits(63), draws.choice([1, 9, 30, 140])) for p in prompts for _ in range(5)]
    sampler = FastSampler(policy, HardwareConfig(sample_rows=12, **config))
    sampler.refresh()
    done = dict(sampler.generate(requests, Sampling(500, top_p=0.9, support_size=4)))
    return [done[index] for index in range(len(requests))]


def test_the_sampler_reports_what_transformers_computes(policy, precision):
    graphed, eager = sample(policy), sample(policy, cuda_graphs=False)
    for completions in (graphed, eager):
        with torch.no_grad():
            gaps = torch.cat([c.sampler_logp - drawn_logp(policy.base, c).cpu() for c in completions])
        assert gaps.abs().mean() < GAP[precision]
    if precision == "fp32":
        assert [c.ids for c in graphed] == [c.ids for c in eager]


@pytest.mark.parametrize("trains_head", [True, False])
def test_the_update_has_the_gradient_of_transformers(policy, device, precision, trains_head):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Accelerate keeps one device for the life of a process")
    policy.base.lm_head.requires_grad_(trains_head)
    completions, draws = sample(policy), random.Random(1)
    for completion in completions:
        completion.advantage = draws.gauss()
    config = Config(hardware=HardwareConfig(device))
    config.train.micro_batch_tokens = 300
    learner = build_learner(policy, GRPO(), config, Ranks(config.hardware))
    learner.stepper.scaler = torch.amp.GradScaler(device, init_scale=256.0, enabled=precision == "fp16")
    learner.gradient(completions)
    ours = (
        torch.cat([parameter.grad.flatten() for parameter in learner.stepper.parameters])
        / learner.stepper.scaler.get_scale()
    )

    policy.zero_grad()
    (-sum(c.advantage * drawn_logp(policy.base, c).mean() for c in completions) / len(completions)).backward()
    plain = torch.cat([parameter.grad.flatten() for parameter in learner.stepper.parameters])
    assert (ours - plain).norm() < 2 * GAP[precision] * plain.norm()
    assert learner.update(completions, 1e-4).stepped
