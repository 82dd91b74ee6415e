"""Show groups of completions to the reward functions, in the form that TRL gives them, and keep the rewards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from evaluation.files.json_text import as_json
from rewards import RewardMix
from trainer.collect.groups import Reader
from trainer.config import RewardConfig
from trainer.data.tasks import Task
from trainer.system.user_code import UserCode
from trainer.types import Episode, Group


@dataclass
class Rewarder:
    mix: RewardMix
    config: RewardConfig
    stops: Sequence[str]  # These are the user's own stop strings, from `rollout.stop`.
    user_code: UserCode
    # This says what the rewards depend on beyond the functions' names, so that a comparison can refuse a difference.
    measured: dict[str, Any] = field(default_factory=dict)

    def texts(self, group: Group, reader: Reader) -> list[str]:
        """Return the group's completions as the reward functions get them."""
        prompt = group.completions[0].prompt
        opening = reader.opening(Task(group.problem, prompt)) if self.config.keep_opening else ""
        context = prompt[-8:] if opening else ()  # With some context, a leading space is decoded too.
        texts = []
        for completion in group.completions:
            if completion.episode and self.config.keep_opening:
                opening = reader.last_opening(group.problem, completion)
            text, stop = reader.split(completion.last_turn, context)
            texts.append(opening + text + (stop if self.config.keep_stop and self._ends_reply(stop, reader) else ""))
        return texts

    def withheld(self, groups: Sequence[Group], reader: Reader) -> list[str]:
        """Name the parts of these completions that reward functions did not get, each with the key that shows it."""
        stops = (reader.split(completion.last_turn)[1] for group in groups for completion in group.completions)
        openings = (reader.opening(Task(group.problem, group.completions[0].prompt)) for group in groups)
        found = []
        if not self.config.keep_stop and (stop := next((s for s in stops if self._ends_reply(s, reader)), None)):
            found.append(f"the {stop!r} that ends a completion (reward.keep_stop=true)")
        if not self.config.keep_opening and (opening := next(filter(None, openings), None)):
            found.append(f"the {opening[:40]!r} that the prompt opens the reply with (reward.keep_opening=true)")
        return found

    def _ends_reply(self, stop: str, reader: Reader) -> bool:
        """The stop string of a few-shot prompt begins the next problem, and so is no part of the reply."""
        return bool(stop) and (stop in self.stops or stop not in reader.stop_strings)


def reward_groups(
    groups: Sequence[Group],
    mix: RewardMix,
    steps_done: int = 0,
    run_steps: int = 0,
    texts: Sequence[list[str]] | None = None,
    apart: bool = False,
) -> None:
    """Call each reward function once, as TRL does, or with `apart` once for each group.

    Every list that a function gets has one entry for each completion.
    """
    rows = [(group, index) for group in groups for index in range(len(group.texts))]
    texts = texts or [group.texts for group in groups]
    replies = [text for group_texts in texts for text in group_texts]
    names = dict.fromkeys(name for group in groups for name in group.problem.columns)
    columns: dict[str, list[Any]] = {name: [group.problem.columns.get(name) for group, _ in rows] for name in names}
    columns["gold"] = [group.problem.gold for group, _ in rows]
    sampled = [group.completions[index] for group, index in rows]
    # A server tells only how many tokens it wrote.
    columns["completion_ids"] = [list(c.ids) if c.served_tokens is None else [-1] * c.served_tokens for c in sampled]
    # An episode that ran out of turns, or whose environment failed, was not cut off by the limit on tokens.
    other_ends = [one.episode and (one.episode.out_of_turns or one.episode.failure) for one in sampled]
    columns.setdefault("truncated", [one.truncated and not end for one, end in zip(sampled, other_ends, strict=True)])
    columns.setdefault("token_limits", [group.token_limit for group, _ in rows])
    episodes = [completion.episode for completion in sampled]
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
        sizes=[len(group.texts) for group in groups] if apart else (),
    )
    scored = (mix.is_scored({name: parts[name][row] for name in mix.names}) for row in range(len(rows)))
    totals = [total if has_reward else math.nan for total, has_reward in zip(totals, scored, strict=True)]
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
