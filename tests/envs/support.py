"""Tools and environments for the tests, and a sampler that says what it is told to."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import torch

from tests.parts import configure
from trainer.collect.groups import Reader
from trainer.data.prompts import Prompter
from trainer.envs import Step
from trainer.objects import Objects
from trainer.runs.beginning import plan_runtime
from trainer.sampler import Request
from trainer.types import Completion, Problem

CHAT = ["prompt=chat", "prompt.system=null"]
# A random model ends a turn soon at these, so that an episode has several.
ECHO = [*CHAT, "rollout.env=tests.envs.support.Echo", "rollout.stop=[a,e,i,o,u,'1','2','3',A,B,C,D,E,F]"]
ECHO += ["rollout.max_turns=3", "rollout.max_new_tokens=200", "reward.functions=[rewards.environment]"]


class Echo:
    def reset(self, seed):
        return f" #{seed % 10}"

    def step(self, reply):
        if os.environ.get("RANK") == os.environ.get("BAD_RANK", "none"):
            return "no step"
        return Step(None if len(reply) % 5 == 0 else "a" * (len(reply) % 3), reward=len(reply) % 4)


def got_an_odd_number(completion, prompt):
    """A verifier that needs what `Echo.reset` added."""
    return prompt[-1] in "13579"


def up(n: int) -> int:
    """Add 1.

    Args:
        n: It.
    """
    fuse = Path(os.environ.get("FUSE", "absent.fuse"))  # beside a run's folder; it blows after the first checkpoint
    if fuse.exists() and any(fuse.with_suffix("").glob("checkpoints/step-*")):
        fuse.unlink(missing_ok=True)
        os.kill(int(os.environ["FUSE_PID"]), signal.SIGKILL)  # the trainer, though the tool runs in a worker
    time.sleep(int.from_bytes(os.urandom(1)) / 1e5)  # answers come in another order on every run
    return n + 1


class Scripted:
    """Each episode's turns are given as text. It keeps the sampler's side of the protocol."""

    def __init__(self, tokenizer, scripts):
        self.tokenizer, self.scripts, self.seen = tokenizer, [list(script) for script in scripts], []

    def generate(self, requests, sampling):
        waiting = list(enumerate(requests))
        while waiting:
            index, request = waiting.pop(0)
            self.seen.append(index)
            ids = self.scripts[index].pop(0)
            ids = self.tokenizer.encode(ids, add_special_tokens=False) if isinstance(ids, str) else ids
            room = request.max_new_tokens - len(request.start)
            yield index, Completion(request.prompt, ids[:room], len(ids) > room, -torch.ones(len(ids[:room])))
            waiting += sampling.more(not waiting)


class Stage:
    """A run's episodes, with no weights."""

    def __init__(self, model, *overrides, **objects):
        self.config = configure(model, "unused", *CHAT, *overrides)
        self.runtime = plan_runtime(self.config, Objects(world=objects))
        self.tokenizer = self.runtime.model.info.tokenizer
        self.prompter = Prompter(self.config.prompt, self.tokenizer, tools=self.runtime.model.info.tools)
        self.reader = Reader(self.runtime.model.info, self.config.rollout.stop)

    def play(self, *scripts, tokens=600, sampler=None, problem=None, count=None, **settings):
        problem = problem or Problem("p", "Go.", "5")
        self.sampler = sampler or Scripted(self.tokenizer, scripts)
        requests = [Request(self.prompter.encode(problem), seed, tokens) for seed in range(count or len(scripts))]
        sampling = replace(self.reader.sampling(), **settings)
        done = self.runtime.episodes.generate(self.sampler, requests, sampling, [(problem, 7)], self.reader.turn_text)
        done = dict(done)
        self.order = list(done)
        return [done[index] for index in sorted(done)]

    def text(self, completion, trained=None):
        pairs = zip(completion.ids, completion.trained, strict=True)
        return self.tokenizer.decode([id for id, flag in pairs if trained in (None, flag)])
