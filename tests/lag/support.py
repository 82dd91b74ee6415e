"""Runs whose completions are uneven enough to be carried, and environments that show what a resume does."""

import os
import threading

import pandas as pd

from tests.envs.support import ECHO
from trainer.envs import Step

LAG = "rollout.max_lag=2"
# A random model draws one of these pairs about once in 40 tokens, so a cut often falls inside a stop string.
PAIRS = ",".join(
    f"'{first}{second}'" for first in "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMN" for second in "0123456789"
)
UNEVEN = [f"rollout.stop=[{PAIRS}]", "rollout.max_new_tokens=60", "train.steps=5", "rollout.prompts=3"]
EPISODES = [*ECHO, "rollout.env=tests.lag.support.Counting", "rollout.max_new_tokens=150", "train.steps=5"]
EPISODES += ["rollout.prompts=3", "rollout.max_turns=4"]


def rollouts(folder):
    return pd.read_parquet(folder / "rollouts")


class Counting:
    """Its answers depend on all the earlier turns, so a resume must rebuild its state."""

    open = set()

    def reset(self, seed):
        self.total = seed % 7
        self.open.add(self)
        return f" #{seed % 10}"

    def step(self, reply):
        self.total += len(reply)
        return Step(None if self.total % 5 == 0 else "a" * (self.total % 3), reward=self.total % 4)

    def close(self):
        self.open.remove(self)


class Unrepeatable(Counting):
    def step(self, reply):
        return Step(os.urandom(2).hex(), reward=len(reply) % 4)


class Slow(Counting):
    """Answers the episodes of later steps only once an update has been made."""

    updated, first_seeds = threading.Event(), set()

    def reset(self, seed):
        self.seed = seed
        return super().reset(seed)

    def step(self, reply):
        assert self.seed in self.first_seeds or self.updated.wait(20)
        return Step(None, reward=len(reply) % 4)
