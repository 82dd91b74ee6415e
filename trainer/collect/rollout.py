"""A step's rollout: draw problems, sample and grade their groups, and turn rewards into advantages."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

from trainer.collect.advantages import assign_advantages, shuffle_rewards
from trainer.collect.episodes import episode_metrics
from trainer.collect.groups import GroupSampler
from trainer.collect.rewarder import Rewarder, reward_groups
from trainer.collect.selecting import Selection
from trainer.config import Config
from trainer.data.curriculum import Stage
from trainer.data.tasks import Task
from trainer.errors import Interrupted
from trainer.methods.protocol import Method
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
    groups: list[Group] = field(default_factory=list)  # The step learns from these, which have their advantages.
    metrics: dict[str, float | None] = field(default_factory=dict)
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
    ) -> None:
        self.selection = selection or Selection(InOrder(), config.seed, rewarder.user_code)
        self.config, self.method, self.rewarder = config, method, rewarder
        self.groups, self.ranks = groups, groups.ranks
        draws = {key: getattr(config.rollout, key) for key in ("temperature", "top_p", "top_k")}
        self.sampling = groups.sampling(**draws, support_size=method.support_size)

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
            needed = math.ceil((stage.prompts - useful) * max(drawn, 1) / max(useful, 1))
            count = min(needed, stage.prompts)
            chosen, rollout.position = self.selection.choose(stage, rollout.step, rollout.position, count, drawn)
            rollout.replayed += [one for one in chosen if isinstance(one, Group)]
            tasks = [one for one in chosen if isinstance(one, Task)]
            yield dict(self.ranks.share(list(enumerate(tasks, start=drawn))))
        self.groups.sampler.release()

    def sample(self, tasks: dict[int, Task], rollout: Rollout) -> list[Group]:
        """Sample a group for each task. Workers check the answers while other completions are still being drawn."""
        stage, stream = rollout.stage, (self.config.seed, rollout.step)
        done = dict(self.groups.sample(tasks, stage.group_size, stage.max_new_tokens, self.sampling, *stream))
        if self.ranks.any(len(done) < len(tasks)):
            raise Interrupted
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
        if self.config.reward.shuffle:
            for number, group in enumerate(rollout.groups):
                shuffle_rewards(group, derive_seed("shuffle", self.config.seed, rollout.step, number))
        rollout.metrics |= assign_advantages(rollout.groups, self.method, self.config.rollout.mask_truncated)
        rollout.metrics["time/sample"] = time.perf_counter() - rollout.started - self.groups.waited
        rollout.metrics["time/grade"] = self.groups.waited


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
