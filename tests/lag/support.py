"""Runs whose completions are uneven enough to be carried, and environments that show what a resume does."""

import os
import threading
from datetime import date
from pathlib import Path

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
        self.seed, self.total = seed, seed % 7
        self.open.add(self)
        return f" #{seed % 10}"

    def step(self, reply):
        self.total += len(reply)
        # JSON has neither dates nor tuples.
        answer = {"role": "user", "content": "a" * (self.total % 3), "on": date(2020, 1, 1), "at": (self.total, 0)}
        return Step(None if self.total % 5 == 0 else [answer], reward=self.total % 4)

    def close(self):
        self.open.remove(self)


class Unrepeatable(Counting):
    def step(self, reply):
        return Step(os.urandom(2).hex(), reward=len(reply) % 4)


class Outage(Counting):
    """Fails for the seeds that a file lists."""

    def __init__(self, flag):
        self.down = Path(flag).read_text().split()

    def step(self, reply):
        assert str(self.seed) not in self.down
        return super().step(reply)


class Slow(Counting):
    """Answers the episodes of later steps only once an update has been made."""

    updated, first_seeds = threading.Event(), set()

    def step(self, reply):
        assert self.seed in self.first_seeds or self.updated.wait(20)
        return Step(None, reward=len(reply) % 4)
