"""Replay one batch of long completions in several precisions."""

import shutil
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.parts import configure
from trainer.learn.build import load_learner
from trainer.methods.build import build_method
from trainer.runs.beginning import plan_runtime
from trainer.sampler import Request, Sampling

TOKENS = 500


def load(model, precision, *overrides):
    config = configure(model, "unused", "hardware.kernels=auto", f"hardware.precision={precision}", *overrides)
    return load_learner(plan_runtime(config), build_method(config), 1.0)


def as_published(model, folder, noise=0.0):
    """Save the model in bf16, as publishers do. Its weights then lie on bf16's grid, where a small step rounds away."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    file, generator = folder / "model.safetensors", torch.Generator().manual_seed(0)
    weights = {name: w + noise * torch.randn(w.shape, generator=generator) for name, w in load_file(file).items()}
    save_file({name: weight.bfloat16() for name, weight in weights.items()}, file, {"format": "pt"})
    return folder


def sample_pairs(model, prompts):
    """Two completions of each prompt from the bf16 sampler, none of which stops early."""
    learner, sampler = load(model, "bf16")
    requests = [Request(prompt, 2 * index + turn, TOKENS) for index, prompt in enumerate(prompts) for turn in (0, 1)]
    sampler.refresh()
    vocabulary = len(AutoTokenizer.from_pretrained(model))
    done = dict(sampler.generate(requests, Sampling(vocabulary, support_size=128)))
    return [(done[index], done[index + 1]) for index in range(0, len(requests), 2)]


def weight_change(model, pairs, precision, rate, minibatches, epochs, *overrides):
    """Replay the pairs as one step, with the first of each pair rewarded, and give the change in every weight."""
    learner, _ = load(model, precision, *overrides)
    k, advantages = learner.method.support_size, learner.method.advantages(torch.tensor([[1.0, 0.0]]))[0].tolist()
    completions = [
        replace(c, advantage=advantage, support_ids=c.support_ids[:, :k], support_logp=c.support_logp[:, :k])
        for pair in pairs
        for c, advantage in zip(pair, advantages, strict=True)
    ]
    size = len(completions) // minibatches
    updates = [completions[start : start + size] for start in range(0, len(completions), size)] * epochs
    learner.max_new_tokens = TOKENS
    before = torch.nn.utils.parameters_to_vector(learner.stepper.parameters).detach()
    assert all(outcome.finite for outcome in learner.learn(updates, [rate] * len(updates)))
    return torch.nn.utils.parameters_to_vector(learner.stepper.parameters).detach().sub_(before)


def cosine(first, second):
    def dot(a, b):  # in parts, since a sum of 135M products loses digits in fp32
        return sum((x.double() @ y.double()).item() for x, y in zip(a.split(2**22), b.split(2**22), strict=True))

    return dot(first, second) / (dot(first, first) * dot(second, second)) ** 0.5
