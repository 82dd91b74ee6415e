"""A step's rollout: draw problems, sample and grade their groups, and turn rewards into advantages."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

import torch

from trainer.collect.advantages import assign_advantages, shuffle_rewards
from trainer.collect.carry import Carry, mark_versions
from trainer.collect.episodes import episode_metrics
from trainer.collect.groups import GroupSampler
from trainer.collect.rewarder import Rewarder, reward_groups
from trainer.collect.selecting import Selection
from trainer.config import Config
from trainer.data.curriculum import Stage
from trainer.data.tasks import Task
from trainer.errors import Interrupted
from trainer.methods.protocol import Method
from trainer.sampler.protocol import Meter, idle_share
from trainer.selection import InOrder
from trainer.system.seeds import derive_seed
from trainer.types import Group


@dataclass
class Rollout:
    """The completions of one step. A `Collector` fills in `drawn`, `replayed`, `groups` and `metrics`."""

    stage: Stage
    step: int
    position: int  # This counts the problems that the stage has taken from its shuffled order so far.
    drawn: list[Group] = field(default_factory=list)  # Dynamic sampling may draw more groups than the step keeps.
    replayed: list[Group] = field(default_factory=list)  # The selector has brought these back from earlier steps.
    rounds: int = 0  # This many rounds have been sampled and graded.
    groups: list[Group] = field(default_factory=list)  # The step learns from these, which have their advantages.
    metrics: dict[str, float | None] = field(default_factory=dict)
    meter: Meter = field(default_factory=Meter)  # This counts the decode steps of this rank's sampler.
    started: float = field(default_factory=time.perf_counter)


class Collector:
    """The ranks share out a step's prompts, and each rank ends up with all the groups."""

    def __init__(
        self,
        config: Config,
        method: Method,
        rewarder: Rewarder,
        groups: GroupSampler,
        selection: Selection | None = None,
        max_lag: int = 0,
    ) -> None:
        self.selection = selection or Selection(InOrder(), config.seed, rewarder.user_code)
        self.config, self.method, self.rewarder = config, method, rewarder
        self.groups, self.ranks = groups, groups.ranks
        draws = {key: getattr(config.rollout, key) for key in ("temperature", "top_p", "top_k")}
        self.sampling = groups.sampling(**draws, support_size=method.support_size)
        self.carry = Carry(max_lag, config.seed, groups, self.selection) if max_lag else None

    def collect(self, rollout: Rollout) -> Rollout:
        """Sample and grade a rollout, and set its advantages. The training loop makes these calls itself."""
        for tasks in self.rounds(rollout):
            self.grade(self.sample(tasks, rollout), rollout)
        self.set_advantages(rollout)
        return rollout

    def rounds(self, rollout: Rollout) -> Iterator[dict[int, Task]]:
        """Yield this rank's share of the step's problems, by their numbers within the step.

        Dynamic sampling adds rounds while too many groups have equal rewards, since such groups teach nothing.
        """
        stage, self.groups.waited = rollout.stage, 0.0
        self.rewarder.user_code.shared.seed(derive_seed("shared", self.config.seed, rollout.step))
        self.groups.sampler.refresh()
        for _ in range(1 + self.config.rollout.resample):
            so_far = rollout.drawn + rollout.replayed
            drawn, useful = len(so_far), sum(not group.constant for group in so_far)
            if useful >= stage.prompts:
                break
            if carry := self._carried(rollout):
                chosen, rollout.position = carry.choose(stage, rollout.step, rollout.position)
            else:
                count = min(math.ceil((stage.prompts - useful) * max(drawn, 1) / max(useful, 1)), stage.prompts)
                chosen, rollout.position = self.selection.choose(stage, rollout.step, rollout.position, count, drawn)
            rollout.replayed += [one for one in chosen if isinstance(one, Group)]
            tasks = [one for one in chosen if isinstance(one, Task)]
            yield dict(self.ranks.share(list(enumerate(tasks, start=drawn))))
            rollout.rounds += 1
        self.groups.sampler.release()

    def sample(self, tasks: dict[int, Task], rollout: Rollout) -> list[Group]:
        """Sample a group for each task. Workers check the answers while other completions are still being drawn."""
        stage, stream = rollout.stage, (self.config.seed, rollout.step)
        sampling, carry = replace(self.sampling, meter=rollout.meter), self._carried(rollout)
        drawn = carry.draw(stage, sampling) if carry else None
        done = dict(self.groups.sample(tasks, stage.group_size, stage.max_new_tokens, sampling, *stream, drawn=drawn))
        if self.ranks.any(len(done) < len(tasks) or bool(carry and carry.behind())):
            raise Interrupted
        for completion in (completion for group in done.values() for completion in group.completions):
            mark_versions(completion, rollout.step)
        return [done[number] for number in tasks]

    def grade(self, groups: list[Group], rollout: Rollout) -> None:
        """Call the reward functions on this rank's groups, and add the groups of all the ranks to the rollout."""
        started, rewarder, steps = time.perf_counter(), self.rewarder, rollout.stage.run_steps
        texts = [rewarder.texts(group, self.groups.reader) for group in groups]
        call = partial(reward_groups, groups, rewarder.mix, rollout.step - 1, steps, texts)
        rewarder.user_code.together(lambda: groups and call())  # This rank may have had nothing to sample.
        self.groups.waited += time.perf_counter() - started
        groups = [group for share in self.ranks.gather(groups) for group in share]
        # A group whose environment always failed teaches nothing, but it must not raise the mean reward either.
        for group in groups:
            if all(completion.episode and completion.episode.failure for completion in group.completions):
                lowest = min((reward for other in groups for reward in other.scored.values()), default=math.nan)
                group.rewards = [lowest] * len(group.rewards)
        rollout.drawn += groups
        self.selection.observe(groups)

    def set_advantages(self, rollout: Rollout) -> None:
        """Choose the groups to learn from, and have the method turn their rewards into advantages."""
        rollout.groups = _most_useful(rollout.drawn + rollout.replayed, rollout.stage.prompts)
        # A step that only replays is described by the replayed groups, as it has no others.
        rollout.metrics = _metrics(rollout.drawn or rollout.replayed) | {"prompts_drawn": len(rollout.drawn)}
        rollout.metrics |= {"prompts_replayed": len(rollout.replayed)} if rollout.replayed else {}
        rollout.metrics |= _set_lags(rollout, log=self.carry is not None or bool(rollout.replayed))
        if self.carry:
            self.carry.end_step(rollout.drawn)
        if self.config.reward.shuffle:
            for number, group in enumerate(rollout.groups):
                shuffle_rewards(group, derive_seed("shuffle", self.config.seed, rollout.step, number))
        rollout.metrics |= assign_advantages(rollout.groups, self.method, self.config.rollout.mask_truncated)
        rollout.metrics["time/sample"] = time.perf_counter() - rollout.started - self.groups.waited
        rollout.metrics["time/grade"] = self.groups.waited
        rollout.metrics["time/idle_slots"] = idle_share(self.ranks.gather(rollout.meter))

    def _carried(self, rollout: Rollout) -> Carry | None:
        """Only a step's first round is begun ahead of time, since the need for more depends on its rewards."""
        return None if rollout.rounds else self.carry


def _set_lags(rollout: Rollout, log: bool) -> dict[str, float | None]:
    """Tell the stale completions how old their tokens are, and measure that over the step's trained tokens."""
    lags = []
    for completion in (completion for group in rollout.groups for completion in group.completions):
        assert completion.versions is not None
        lag = rollout.step - 1 - completion.versions
        completion.lag = lag if lag.any() else None
        lags.append(completion.of_trained(lag))
    if not log:
        return {}
    return {"lag": (every := torch.cat(lags)).double().mean().item(), "lag_max": every.max().item()}


def _most_useful(drawn: list[Group], count: int) -> list[Group]:
    """Keep `count` groups, in the order drawn. Groups with equal rewards only fill the places that are left over."""
    useful_first = sorted(range(len(drawn)), key=lambda index: drawn[index].constant)
    return [drawn[index] for index in sorted(useful_first[:count])]


def _metrics(groups: Sequence[Group]) -> dict[str, float | None]:
    """Measure every group that was drawn, so that dynamic sampling does not bias the metrics."""
    completions = [completion for group in groups for completion in group.completions]
    verdicts = [verdict for group in groups if group.problem.verifier for verdict in group.verdicts]
    tokens = sum(completion.trained_tokens for completion in completions)
    entropies = [completion.sampler_entropy for completion in completions]
    parts = {
        name: [value for group in groups for value in group.reward_parts.get(name, ()) if value is not None]
        for name in dict.fromkeys(name for group in groups for name in group.reward_parts)
    }
    rewards = [reward for group in groups for reward in group.scored.values()]
    return {
        "reward": fmean(rewards) if rewards else None,
        **({"unscored": 1 - len(rewards) / len(completions)} if len(rewards) < len(completions) else {}),
        **{f"reward/{name}": fmean(values) if values else None for name, values in parts.items()},
        "correct": fmean(verdict.correct for verdict in verdicts) if verdicts else None,
        "unanswered": fmean(verdict.answer is None for verdict in verdicts) if verdicts else None,
        "grader_timeouts": sum(verdict.timed_out for verdict in verdicts),
        "entropy": None if None in entropies else sum(filter(None, entropies)) / tokens,
        "completion_length": tokens / len(completions),
        "truncated": fmean(completion.truncated for completion in completions),
        "constant_groups": fmean(group.constant for group in groups),
        **episode_metrics(completions),
    }
