"""Builders for tests of the loop and its parts."""

import importlib
import json
import random
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.tiny import KINDS
from trainer.cli.compose import compose_jobs
from trainer.learn.build import load_learner
from trainer.methods.build import build_method
from trainer.runs.beginning import plan_runtime
from trainer.types import Completion

SMALL = [
    *("hardware=cpu", "data=arithmetic", "eval=none", "prompt=raw", "data.limit=10", "optim.lr=1e-3"),
    *("rollout.prompts=4", "rollout.group_size=4", "rollout.max_new_tokens=12", "train.minibatches=2"),
    *("train.steps=2", "reward.functions=[tests.parts.letters]", "hardware.kernels=torch"),
]
SMALL_EVAL = ["eval=arithmetic", "eval.limit=5", "eval.samples=4", "eval.max_new_tokens=8", "reward.answer=last_number"]
# Each kind of model with each back end that it can have.
PATHS = [(kind, "torch") for kind in KINDS] + [(kind, "cpu") for kind in ("llama", "qwen2", "qwen3")]


def letters(completions, **_):
    """Varies within almost every group of a random model."""
    return [sum(map(str.isalpha, text)) / 12 for text in completions]


def odd_golds_only(completions, gold, **_):
    """Constant for half of the problems."""
    return [score * (int(answer) % 2) for score, answer in zip(letters(completions), gold, strict=True)]


def constant(completions, **_):
    return [0.7] * len(completions)


def arguments(model, folder, *overrides):
    """A small run's command line. Later overrides replace earlier ones."""
    everything = [*SMALL, f"model.name={model}", f"output_dir={folder}", *overrides]
    return list({override.split("=")[0]: override for override in everything}.values())


def configure(model, folder, *overrides):
    (config,) = compose_jobs(arguments(model, folder, *overrides))
    config.output_dir = str(folder)
    return config


def run(model, folder, *overrides):
    return run_arguments(arguments(model, folder, *overrides), folder)


def run_arguments(command_line, folder):
    (config,) = compose_jobs(command_line)
    config.output_dir = str(folder)
    importlib.import_module(f"trainer.commands.{config.command}").run(config)
    return Path(folder)


def learner_and_sampler(model, *overrides):
    config = configure(model, "unused", *overrides)
    learner, sampler = load_learner(plan_runtime(config), build_method(config), config.rollout.temperature)
    with torch.no_grad():
        for name, parameter in learner.policy.named_parameters():
            if "lora_B" in name:  # zero would hide the adapter
                parameter.normal_(0, 0.05)
    return learner, sampler


def random_completions(seed=0, prompts=(7, 1, 12), size=3, support=0):
    """Uneven groups with advantages of both signs, and a sampler that is a little off."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    completions = []
    for length in prompts:
        prompt = tuple(draw.choices(range(270), k=length))
        if length > 8:  # it begins as the prompt before it does
            prompt = (*completions[-1].prompt[:4], *prompt)[:length] if completions else prompt
        for _ in range(size):
            ids = draw.choices(range(270), k=draw.choice([1, 2, 5, 9, 14]))
            completion = Completion(prompt, ids, advantage=draw.gauss())
            completion.sampler_logp = -6 + torch.randn(len(ids), generator=generator)
            if support:
                completion.support_ids = torch.tensor([draw.sample(range(270), support) for _ in ids])
                completion.support_logp = -6 + torch.randn(len(ids), support, generator=generator)
            completions.append(completion)
    return completions


def gradients(module):
    return {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}


def metrics(folder, times=False):
    rows = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if times or not key.startswith("time/")} for row in rows]


def results(folder):
    return json.loads((Path(folder) / "results.json").read_text())


def weights(folder):
    return load_file(Path(folder) / "model" / "model.safetensors")


def assert_same_run(first, second):
    assert metrics(first) == metrics(second)
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
