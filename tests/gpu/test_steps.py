"""Whole steps as a run makes them, on each back end and sampler, against plain transformers on the same device."""

import random
from collections import Counter
from importlib.util import find_spec

import pytest
import torch

from tests.oracle import drawn_logp
from tests.tiny import make_model
from trainer.config import AdapterConfig, Config, HardwareConfig, ModelConfig
from trainer.kernels.choice import describe_kernels
from trainer.learn.build import load_learner
from trainer.methods import GRPO
from trainer.model import load_model
from trainer.runs.beginning import plan_runtime
from trainer.sampler import FastSampler, Request, Sampling

GPU = torch.cuda.is_available()
GAP = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05}  # the mean, in nats a token
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not GPU, reason="needs a GPU")]
# The CPU's cases keep these tests themselves working. Accelerate keeps one device for the life of a process.
on_cpu = [pytest.mark.skipif(GPU, reason="there is a GPU")]
slowly = [*on_cpu, pytest.mark.slow]


def case(settings, marks):
    return pytest.param(settings.split(), marks=marks, id=settings.replace(" ", "-"))


BUILTIN = [
    case("cpu fp32 torch lora builtin", on_cpu),
    case("cpu fp32 triton none builtin", slowly),
    case("cpu bf16 triton lora builtin", slowly),
    case("cuda fp32 triton none builtin", on_gpu),
    case("cuda bf16 triton none builtin", on_gpu),
    case("cuda bf16 triton lora builtin", on_gpu),
    case("cuda bf16 torch lora builtin", on_gpu),
]
VLLM = [
    case(f"{where} {adapter} vllm", marks)
    for where, marks in (("cpu fp32 torch", slowly), ("cuda bf16 auto", on_gpu))
    for adapter in ("none", "lora")
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With heads of a size that every kernel takes."""
    return mild_model(tmp_path_factory.mktemp("model"), "qwen2", **SHAPE)


def mild_model(folder, kind, **shape):
    """Save a model whose weights are small enough that rounding is not amplified."""
    make_model(folder, kind, **shape)
    loaded = load_model(ModelConfig(str(folder)), AdapterConfig(), frozen_dtype=torch.float32, device="cpu")
    for weight in loaded.parameters():
        weight.data *= 0.3 if weight.ndim > 1 else 1
    loaded.save_pretrained(folder)
    return folder


@pytest.fixture
def parts(model, settings):
    device, precision, kernels, adapter, sampler = settings
    if device == "cuda" and torch.cuda.get_device_capability()[0] < 8 and (precision, kernels) != ("fp32", "torch"):
        pytest.skip("this GPU has neither bf16 nor the triton back end")
    for module in ["vllm"] * (sampler == "vllm") + ["triton"] * (kernels == "triton") + ["peft"] * (adapter == "lora"):
        if find_spec(module) is None:
            pytest.skip(f"needs {module}")
    config = Config(hardware=HardwareConfig(device, precision, kernels=kernels, sample_rows=12 if GPU else 4))
    config.hardware.cache_gb, config.train.micro_batch_tokens = 0.25, 300 if GPU else 40
    config.model.name, config.adapter.name, config.rollout.sampler = str(model), adapter, sampler
    config.prompt.max_tokens = config.rollout.max_new_tokens = 300
    runtime = plan_runtime(config)
    with runtime.resources:
        taken = describe_kernels(runtime.model.hardware)
        assert kernels in ("auto", taken["backend"]) and not taken["replaced"]
        learner, sampler = load_learner(runtime, GRPO(), temperature=1.0)
        assert isinstance(sampler, FastSampler) == (config.rollout.sampler == "builtin" and runtime.model.fast)
        for name, parameter in learner.policy.named_parameters():
            if "lora_B" in name:  # zero would hide the adapter
                parameter.data.normal_(0, 0.05)
        yield learner, sampler


@pytest.fixture
def graphs(monkeypatch):
    """Counts the captures and replays of CUDA graphs."""
    calls = Counter()

    def count(name, method):
        def counted(*arguments, **options):
            calls[name] += 1
            return method(*arguments, **options)

        monkeypatch.setattr(torch.cuda.CUDAGraph, name, counted)

    for name in ("capture_begin", "replay"):
        count(name, getattr(torch.cuda.CUDAGraph, name))
    return calls


def sample(sampler, seed):
    """More requests than rows, of lengths that are the same for every seed. Triton's interpreter gets short ones."""
    draws = random.Random(seed)
    prompts, lengths = ((1, 7, 40, 150), (1, 9, 30, 140, 290)) if GPU else ((1, 20), (1, 4, 9))
    prompts = [tuple(draws.choices(range(256), k=length)) for length in prompts]
    requests = [Request(prompt, draws.getrandbits(63), length) for prompt in prompts for length in lengths]
    sampler.refresh()
    done = dict(sampler.generate(requests, Sampling(270, top_p=0.9, support_size=4)))
    sampler.release()
    completions = [done[index] for index in range(len(requests))]
    assert [len(completion.ids) for completion in completions] == [request.max_new_tokens for request in requests]
    for completion in completions:
        completion.advantage = draws.gauss()
    return completions


def update(learner, completions):
    """Far enough for stale weights to show, and not so far that the model comes to draw one token only."""
    return learner.update(completions, 4e-3 if hasattr(learner.policy.model, "peft_config") else 7e-4).stepped


@torch.no_grad()
def gap(learner, completions):
    return torch.cat([c.sampler_logp - drawn_logp(learner.policy.base, c).cpu() for c in completions]).abs().mean()


def gradient_gap(learner, completions):
    """Return the distance of the learner's gradient from that of transformers, as a share of the latter's norm."""
    learner.gradient(completions)
    trained = learner.stepper.parameters
    ours = torch.cat([parameter.grad.flatten() for parameter in trained])
    learner.policy.zero_grad()
    loss = -sum(c.advantage * drawn_logp(learner.policy.base, c).mean() for c in completions) / len(completions)
    plain = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, trained)])
    return (ours - plain).norm() / plain.norm()


@pytest.mark.parametrize("settings", BUILTIN + VLLM)
def test_the_sampler_follows_the_weights_through_updates(parts, settings, graphs):
    (learner, sampler), (device, precision, kernels, _, engine) = parts, settings
    for step in range(3):
        graphs.clear()
        completions = sample(sampler, step)
        assert gap(learner, completions) < GAP[precision]
        if device == "cuda":
            assert graphs["replay"]
            if step and (kernels, engine) == ("triton", "builtin"):
                assert not graphs["capture_begin"]
        assert update(learner, completions)
        assert gap(learner, completions) > 3 * GAP[precision], "the update is too small to show stale weights"


@pytest.mark.parametrize("settings", BUILTIN)
def test_the_gradient_is_that_of_transformers_before_and_after_an_update(parts, settings):
    (learner, sampler), precision = parts, settings[1]
    for step in range(2):
        completions = sample(sampler, step)
        assert gradient_gap(learner, completions) < 2 * GAP[precision]
        assert update(learner, completions)


@pytest.mark.parametrize("settings", [case("cuda fp32 triton none builtin", on_gpu), BUILTIN[0]])
def test_kept_graphs_draw_what_a_fresh_sampler_without_graphs_draws(parts):
    learner, sampler = parts
    assert update(learner, sample(sampler, 0))
    fresh = FastSampler(learner.policy, HardwareConfig(cuda_graphs=False, cache_gb=0.25))
    assert [c.ids for c in sample(sampler, 1)] == [c.ids for c in sample(fresh, 1)]
