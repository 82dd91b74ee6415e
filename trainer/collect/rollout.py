"""A step's rollout: draw problems, sample and reward their groups, and turn rewards into advantages."""

from __future__ import annotations

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch

from evaluation.files.json_text import as_json
from rewards import RewardMix
from rewards.errors import UserError
from trainer.collect.episodes import episode_metrics
from trainer.collect.groups import GroupSampler, Reader, all_failed
from trainer.config import RewardConfig, RolloutConfig
from trainer.data.curriculum import Phase, take
from trainer.data.tasks import Task
from trainer.errors import Interrupted
from trainer.methods.protocol import Method, reward_metrics
from trainer.runs.user_code import UserCode
from trainer.system.ranks import Ranks
from trainer.system.seeds import derive_seed
from trainer.types import Episode, Group


@dataclass
class Rollout:
    groups: list[Group]  # to learn from, with advantages set
    drawn: int  # problems taken from the data, which dynamic sampling makes more than the groups
    metrics: dict[str, float | None] = field(default_factory=dict)
    constant: dict[str, float | None] = field(default_factory=dict)  # functions that gave one value to all drawn
    extra: list[dict[str, Any]] = field(default_factory=list)  # a row for each completion drawn, if `log_extra` ran


class Collector:
    """Makes a step's rollout. Ranks share the prompts, and each ends up with all the groups."""

    def __init__(
        self,
        rollout: RolloutConfig,
        reward: RewardConfig,
        ranks: Ranks,
        method: Method,
        mix: RewardMix,
        groups: GroupSampler,
        interrupted: Callable[[], bool] = lambda: False,
        user_code: UserCode | None = None,
        *,
        seed: int,
    ) -> None:
        self.user_code = user_code or UserCode(ranks)
        self.rollout, self.reward, self.seed = rollout, reward, seed
        self.ranks, self.method, self.mix, self.groups = ranks, method, mix, groups
        self.sampling = replace(
            groups.reader.sampling(temperature=rollout.temperature, top_p=rollout.top_p, top_k=rollout.top_k),
            support_size=method.support_size,
            interrupted=interrupted,
        )

    def collect(self, phase: Phase, step: int, position: int) -> Rollout:
        started, self.groups.waited = time.perf_counter(), 0.0
        self.groups.sampler.refresh()
        drawn = self._draw(phase, step, position, 0, phase.prompts)
        for _ in range(self.rollout.resample):  # dynamic sampling
            useful = sum(not group.constant for group in drawn)
            if useful >= phase.prompts:
                break
            needed = (phase.prompts - useful) * len(drawn) / max(useful, 1)
            drawn += self._draw(phase, step, position, len(drawn), min(math.ceil(needed), phase.prompts))
        self.groups.sampler.release()

        groups = _most_useful(drawn, phase.prompts)
        metrics, extra = _metrics(drawn), _extra_rows(drawn)
        if self.reward.shuffle:
            for number, group in enumerate(groups):
                shuffle_rewards(group, derive_seed("shuffle", self.seed, step, number))
        metrics |= assign_advantages(groups, self.method, self.rollout.mask_truncated)
        metrics["time/sample"] = time.perf_counter() - started - self.groups.waited
        metrics["time/grade"] = self.groups.waited
        return Rollout(groups, len(drawn), metrics, _constant_rewards(drawn, self.mix.names), extra)

    def reward_texts(self, group: Group) -> list[str]:
        return reward_texts(group, self.groups.reader, self.reward, self.rollout.stop)

    def withheld(self, groups: Sequence[Group]) -> list[str]:
        """What reward functions did not get of these completions, each with the key that would pass it on."""
        reader, reward = self.groups.reader, self.reward
        stops = (reader.split(completion.last_turn)[1] for group in groups for completion in group.completions)
        openings = (reader.opening(Task(group.problem, group.completions[0].prompt)) for group in groups)
        own = (stop for stop in stops if _is_own(stop, reader, self.rollout.stop))
        found = []
        if not reward.keep_stop and (stop := next(own, None)):
            found.append(f"the {stop!r} that ends a completion (reward.keep_stop=true)")
        if not reward.keep_opening and (opening := next(filter(None, openings), None)):
            found.append(f"the {opening[:40]!r} that the prompt opens the reply with (reward.keep_opening=true)")
        return found

    def _draw(self, phase: Phase, step: int, position: int, already: int, count: int) -> list[Group]:
        seed = self.seed
        tasks = take(phase.tasks, position + already, count, seed, phase.number)
        mine = dict(self.ranks.share(list(enumerate(tasks, start=already))))
        done = dict(self.groups.sample(mine, phase.group_size, phase.max_new_tokens, self.sampling, seed, step))
        if self.ranks.any(len(done) < len(mine)):
            raise Interrupted
        groups = [done[number] for number in mine]
        started = time.perf_counter()
        texts = [self.reward_texts(group) for group in groups]
        self.user_code.together(lambda: reward_groups(groups, self.mix, step - 1, phase.run_steps, texts))
        self.groups.waited += time.perf_counter() - started
        groups = [group for share in self.ranks.gather(groups) for group in share]
        for group in filter(all_failed, groups):  # It teaches nothing, but must not raise the mean reward either.
            lowest = min((reward for other in groups for reward in other.scored.values()), default=math.nan)
            group.rewards = [lowest] * len(group.rewards)
        return groups


def reward_texts(group: Group, reader: Reader, reward: RewardConfig, stops: Sequence[str]) -> list[str]:
    """The group's completions as reward functions get them."""
    prompt = group.completions[0].prompt
    opening = reader.opening(Task(group.problem, prompt)) if reward.keep_opening else ""
    context = prompt[-8:] if opening else ()  # so that a leading space is decoded
    texts = []
    for completion in group.completions:
        if completion.episode and reward.keep_opening:
            opening = reader.last_opening(group.problem, completion)
        text, stop = reader.split(completion.last_turn, context)
        ending = stop if reward.keep_stop and _is_own(stop, reader, stops) else ""
        texts.append(opening + text + ending)
    return texts


def _is_own(stop: str, reader: Reader, stops: Sequence[str]) -> bool:
    """A few-shot prompt's stop begins the next problem, and is no part of a reply. `stops` are the user's."""
    return bool(stop) and (stop in stops or stop not in reader.stop_strings)


def _extra_rows(groups: Sequence[Group]) -> list[dict[str, Any]]:
    return [
        {"problem_id": group.problem.id, "completion": text, "reward": group.scored.get(index), **group.extra_of(index)}
        for group in groups
        if group.extra
        for index, text in enumerate(group.texts)
    ]


def shuffle_rewards(group: Group, seed: int) -> None:
    """A completion that had no reward gets none."""
    scored = group.scored
    for index, reward in zip(scored, random.Random(seed).sample([*scored.values()], len(scored)), strict=True):
        group.rewards[index] = reward


def _most_useful(drawn: list[Group], count: int) -> list[Group]:
    """In the order drawn. Constant groups fill what dynamic sampling could not, so that a step keeps its size."""
    useful_first = sorted(range(len(drawn)), key=lambda index: drawn[index].constant)
    return [drawn[index] for index in sorted(useful_first[:count])]


def _constant_rewards(groups: Sequence[Group], names: Sequence[str]) -> dict[str, float | None]:
    """The functions that gave one value wherever they applied, with that value; None if they applied nowhere."""
    constant: dict[str, float | None] = {}
    for name in names:
        values = {value for group in groups for value in group.reward_parts[name] if value is not None}
        if len(values) <= 1:
            constant[name] = values.pop() if values else None
    return constant


def reward_groups(
    groups: Sequence[Group],
    mix: RewardMix,
    steps_done: int = 0,
    run_steps: int = 0,
    texts: Sequence[list[str]] | None = None,
) -> None:
    """Call the reward functions as TRL does: once, with one entry a completion in every list."""
    rows = [(group, index) for group in groups for index in range(len(group.texts))]
    texts = texts or [group.texts for group in groups]
    replies = [text for group_texts in texts for text in group_texts]
    names = dict.fromkeys(name for group in groups for name in group.problem.columns)
    columns: dict[str, list[Any]] = {name: [group.problem.columns.get(name) for group, _ in rows] for name in names}
    columns["gold"] = [group.problem.gold for group, _ in rows]
    columns["completion_ids"] = [list(group.completions[index].ids) for group, index in rows]
    episodes = [group.completions[index].episode for group, index in rows]
    asked = [group.problem for group, _ in rows]
    if any(episodes):
        columns["episodes"] = episodes
        asked = [problem.with_text(e.opening if e else "") for problem, e in zip(asked, episodes, strict=True)]
    extra: dict[str, list[Any]] = {}
    totals, parts = mix(
        prompts=[problem.messages or problem.text for problem in asked],
        completions=[
            _as_messages(reply, episode) if problem.messages else reply
            for problem, reply, episode in zip(asked, replies, episodes, strict=True)
        ],
        correct=[group.verdicts[index].correct for group, index in rows],
        row_names=[group.problem.id for group, _ in rows],
        columns=columns,
        step=steps_done,
        max_steps=run_steps,
        extra=extra,
    )
    totals = [
        total if any(parts[name][i] is not None for name in mix.names) else math.nan for i, total in enumerate(totals)
    ]
    start = 0
    for group in groups:
        end = start + len(group.texts)
        group.rewards = _without_gain_by_failure(totals[start:end], episodes[start:end])
        group.reward_parts = {name: values[start:end] for name, values in parts.items()}
        group.extra = {name: as_json(cells[start:end]) for name, cells in extra.items()}
        start = end


def _without_gain_by_failure(rewards: list[float], episodes: Sequence[Episode | None]) -> list[float]:
    """Give the group's lowest reward to each episode whose environment failed, as it may have escaped a penalty."""
    lowest = min((reward for reward in rewards if not math.isnan(reward)), default=math.nan)
    return [lowest if e and e.failure else reward for reward, e in zip(rewards, episodes, strict=True)]


def _as_messages(reply: str, episode: Episode | None) -> list[dict[str, Any]]:
    if episode and episode.messages[-1].get("tool_calls"):
        return episode.messages
    return [*(episode.messages[:-1] if episode else ()), {"role": "assistant", "content": reply}]


def assign_advantages(groups: Sequence[Group], method: Method, mask_truncated: bool = False) -> dict[str, float]:
    """Set each completion's advantage, and return the method's metrics about the rewards.

    A completion without a reward gets 0, and the method sees its group without it, among the groups of that size.
    """
    by_size: dict[int, list[Group]] = defaultdict(list)
    for group in groups:
        if len(group.scored) > 1:
            by_size[len(group.scored)].append(group)
        for completion in group.completions:
            completion.advantage = 0.0
            if mask_truncated and completion.truncated:
                completion.trained = [False] * len(completion.ids)
    metrics: dict[str, float] = {}
    for alike in by_size.values():
        rewards = torch.tensor([list(group.scored.values()) for group in alike], dtype=torch.float64)
        advantages = method.advantages(rewards)
        if advantages.shape != rewards.shape:
            raise UserError(f"method {type(method).__name__}: advantages() must keep the shape {tuple(rewards.shape)}")
        for group, row in zip(alike, advantages.tolist(), strict=True):
            for index, advantage in zip(() if group.constant else group.scored, row, strict=False):
                group.completions[index].advantage = advantage
        share = len(alike) / sum(map(len, by_size.values()))
        for name, value in reward_metrics(method, rewards).items():
            metrics[f"trust/{name}"] = metrics.get(f"trust/{name}", 0.0) + share * value
    return metrics


def _metrics(groups: Sequence[Group]) -> dict[str, float | None]:
    """Over all that was drawn, so that dynamic sampling does not bias them."""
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
        "prompts_drawn": len(groups),
        **episode_metrics(completions),
    }
