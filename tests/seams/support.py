"""Small runs of the examples, and methods that use the optional members."""

import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from trainer.methods import GRPO
from trainer.types import GradedGroup, Problem

EXAMPLES = Path(__file__).parents[2] / "examples"
OWN = "tests.seams.support"
sys.path.append(str(EXAMPLES))  # The command line does this for a --config-dir.
# A stop string makes lengths uneven, and a large eps makes Adam's step proportional to the gradient.
COMMON = ["rollout.stop=[a,e,'1']", "optim.eps=1e-2", "optim.lr=1e-2", "train.steps=4", "rollout.prompts=5"]
GRADED = ["reward.verifier=tests.verifiers.examples.even_length", "reward.functions=[rewards.correctness]"]


def example(method):
    return [f"--config-dir={EXAMPLES}", f"method={method}"]


def own(name):
    return ["method=grpo", f"method._target_={OWN}.{name}"]


BY_DIFFICULTY = [f"selector.name={EXAMPLES}/by_difficulty.py:ByDifficulty", "+selector.args={window:20,promote_at:0.1}"]
IDEAS = {
    "running_baseline": [*example("running_baseline"), "rollout.group_size=1"],
    "high_entropy": example("high_entropy"),
    "pass_at_k": [*example("pass_at_k"), "method.k=2", *GRADED],
    "length_aware": [*example("length_aware"), *GRADED],
    "by_difficulty": [*BY_DIFFICULTY, *GRADED],
    "ppo": ["method=ppo", "rollout.group_size=1", "method.gae_lambda=0.9"],
    "ppo_plain": ["method=ppo", "model.fast=false", "adapter=lora"],
    "middling": ["selector.name=middling", *GRADED],
    "replay": [f"selector.name={OWN}.Replaying"],
    "by_token": own("ByToken"),
    "own_parameters": own("Tempered"),
    "entropy_bonus": ["train.entropy_bonus=0.1"],
}


def levelled(folder):
    """Write nine problems of three levels, and return the key that names them."""
    rows = [{"problem": f"{index}+{index}=", "answer": 2 * index, "level": index % 3} for index in range(9)]
    (folder / "levels.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.path={folder / 'levels.jsonl'}"


def group(rewards, lengths=None, truncated=None, id="1", columns=None):
    rewards = torch.tensor(rewards, dtype=torch.float64)
    lengths = torch.tensor(lengths or [1] * len(rewards))
    truncated = torch.tensor(truncated or [False] * len(rewards))
    return GradedGroup(Problem(id, "", "", columns=columns or {}), rewards, {}, rewards, lengths, truncated, [], dict)


@dataclass(frozen=True)
class ByToken(GRPO):
    def group_advantages(self, groups):
        return [
            [
                (reward - one.rewards.mean()) * entropy
                for reward, entropy in zip(one.rewards, one.entropies, strict=True)
            ]
            for one in groups
        ]


class Tempered(torch.nn.Module):
    """Learns a scale for its loss, and counts its steps in a buffer."""

    average, support_size = "token", 0

    def __init__(self, **_):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.rand(()))
        self.register_buffer("steps", torch.zeros(()))

    def advantages(self, rewards):
        self.steps += 1
        return (rewards - rewards.mean(1, keepdim=True)) * self.steps.item()

    def loss(self, scores, batch):
        return -self.scale * batch.token_advantages * scores.logp + (self.scale - scores.entropy).square()


class Replaying:
    """Replays two groups of the step before, chosen by the global generator, and samples one of its problems again."""

    def __init__(self):
        self.kept = []

    def select(self, pool, count):
        again = [Problem(**one["problem"]) for one in self.kept[:1]]
        chosen = [*random.sample(self.kept, min(2, len(self.kept))), *again]
        return [*chosen, *pool.in_order(count - len(chosen))]

    def observe(self, groups):
        self.kept = [one.stored() for one in groups]

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]
