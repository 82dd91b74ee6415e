"""Have the method turn the groups' rewards into advantages."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rewards.errors import UserError
from trainer.collect.replay import store_group
from trainer.methods.protocol import Method, needs_group, reward_metrics
from trainer.types import GradedGroup, Group


def assign_advantages(groups: Sequence[Group], method: Method, mask_truncated: bool = False) -> dict[str, float]:
    """Set each completion's advantage, and return the method's metrics about the rewards.

    A completion without a reward gets an advantage of 0 and is hidden from the method. `advantages` takes a rectangle
    of rewards, so it is called once for each size of group that remains.
    """
    usable = [group for group in groups if len(group.scored) > needs_group(method)]
    by_size: dict[int, list[Group]] = defaultdict(list)
    for group in usable:
        by_size[len(group.scored)].append(group)
    for completion in (completion for group in groups for completion in group.completions):
        completion.advantage = 0.0
    if sees_groups := hasattr(method, "group_advantages"):
        _from_whole_groups(groups, usable, method)

    metrics: dict[str, float] = {}
    for alike in by_size.values():
        rewards = torch.tensor([list(group.scored.values()) for group in alike], dtype=torch.float64)
        for group, row in zip(alike, () if sees_groups else method.advantages(rewards).tolist(), strict=False):
            if not (group.constant and needs_group(method)):  # Equal rewards get exactly 0, however their mean rounds.
                for index, advantage in zip(group.scored, row, strict=True):
                    group.completions[index].advantage = advantage
        for name, value in reward_metrics(method, rewards).items():
            metrics[f"trust/{name}"] = metrics.get(f"trust/{name}", 0.0) + len(alike) / len(usable) * value

    for group in groups:
        for index, completion in enumerate(group.completions):
            # A method that makes its advantages later, as PPO does, would take the 0 for a reward.
            unscored = index not in group.scored and hasattr(method, "prepare_rollout")
            if unscored or (mask_truncated and completion.truncated):
                completion.trained = [False] * len(completion.ids)
    return metrics


def _from_whole_groups(groups: Sequence[Group], usable: list[Group], method: Any) -> None:
    views = [graded(group) for group in usable]
    answers = list(method.group_advantages(views)) if usable else []
    if len(answers) != len(usable):
        raise UserError(f"the method's group_advantages() got {len(usable)} groups, and gave back {len(answers)}")
    for group, view, answer in zip(usable, views, answers, strict=True):
        values = [torch.as_tensor(value).detach() for value in answer]
        if len(values) != len(view.lengths) or any(
            value.shape not in ((), (length,)) for value, length in zip(values, view.lengths.tolist(), strict=True)
        ):
            raise UserError(
                f"the method's group_advantages() must give problem {group.problem.id} a number for each of its "
                f"{len(view.lengths)} completions, or for each a tensor of its length: {view.lengths.tolist()}"
            )
        for index, value in zip(group.scored, values, strict=True):
            completion = group.completions[index]
            if value.ndim:
                completion.token_advantages = completion.for_all_tokens(value.float())
            else:
                completion.advantage = value.item()

    # If any completion has an advantage for each token, all need one, since they may share a micro-batch.
    completions = [completion for group in groups for completion in group.completions]
    if any(completion.token_advantages is not None for completion in completions):
        for completion in completions:
            if completion.token_advantages is None:
                completion.token_advantages = torch.full((len(completion.ids),), completion.advantage)
            completion.advantage = math.nan if completion.token_advantages.any() else 0.0


def graded(group: Group) -> GradedGroup:
    """Return the group as a method or a prompt selector sees it."""
    completions = [group.completions[index] for index in group.scored]

    def numbers(values: Sequence[float | None]) -> Tensor:
        kept = [values[group.dealt.get(index, index)] for index in group.scored]
        return torch.tensor([math.nan if value is None else value for value in kept], dtype=torch.float64)

    return GradedGroup(
        problem=group.problem,
        rewards=torch.tensor(list(group.scored.values()), dtype=torch.float64),
        reward_parts={name: numbers(values) for name, values in group.reward_parts.items()},
        correct=numbers([verdict.correct for verdict in group.verdicts]) if group.problem.verifier else None,
        lengths=torch.tensor([completion.trained_tokens for completion in completions]),
        truncated=torch.tensor([completion.truncated for completion in completions]),
        entropies=[one.of_trained(one.token_entropies) for one in completions if one.token_entropies is not None],
        stored=partial(store_group, group),
    )


def shuffle_rewards(group: Group, seed: int) -> None:
    """Deal the group's rewards out at random, as a control. A completion that had no reward still gets none.

    A method then also sees the verdict and the functions' values that came with each reward.
    """
    scored = group.scored
    group.dealt = dict(zip(scored, random.Random(seed).sample(list(scored), len(scored)), strict=True))
    for index, source in group.dealt.items():
        group.rewards[index] = scored[source]
