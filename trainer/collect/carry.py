"""`rollout.max_lag`: begin a step's completions in earlier steps, so that no step waits for a whole long completion.

With a lag of N, a step's problems are chosen N steps ahead, and each of their completions is drawn in N + 1 shares,
one in each step. The cuts between the shares depend on lengths alone, and never on the clock, the memory or the ranks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from trainer.collect.drafts import Draft, advance
from trainer.collect.episodes import Live, Play
from trainer.collect.groups import GroupSampler, group_requests, group_seed
from trainer.collect.in_flight import Cohort, load_cohorts, store_cohorts
from trainer.collect.selecting import Selection
from trainer.data.curriculum import Stage
from trainer.data.tasks import Task
from trainer.sampler import Sampling
from trainer.types import Completion, Group


@dataclass
class Carry:
    """This holds the work in flight. Every rank knows every cohort, and has the drafts of its own share of groups."""

    max_lag: int
    seed: int
    groups: GroupSampler
    selection: Selection
    cohorts: list[Cohort] = field(default_factory=list)  # The first is the one that the step in hand trains on.
    # The shares divide the most tokens and the most turns that a completion of the last step had.
    reach: tuple[int, int] = (0, 0)
    _stored: dict[str, Any] | None = None  # A checkpoint's state waits here until a step needs it.

    def __post_init__(self) -> None:
        episodes = self.groups.episodes
        self.play: Play | None = episodes.play(self.groups.reader.turn_text) if episodes else None

    def choose(self, stage: Stage, step: int, position: int) -> tuple[list[Task | Group], int]:
        """Choose the problems of the steps ahead, within the stage. Return this step's, and the new position."""
        if self._stored:
            self.cohorts, self.reach = load_cohorts(self._stored, stage, self.groups.ranks)
            del self.cohorts[stage.last_step - step + 1 :]  # A fork may have fewer steps than its parent.
            self._stored = None
        if not self.cohorts:
            self.reach = stage.max_new_tokens, self.play.episodes.limits.turns if self.play else 1
        for later in range(step + len(self.cohorts), min(step + self.max_lag, stage.last_step) + 1):
            chosen, after = self.selection.choose(stage, later, position, stage.prompts, 0)
            self.cohorts.append(Cohort(later, position, chosen))
            position = after
        return self.cohorts[0].chosen, position

    def draw(self, stage: Stage, sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        """Draw every cohort's share for this step. Yield the first cohort's completions, by index, as they end."""
        if not self._begin(stage, sampling):
            return
        for steps_left, cohort in enumerate(self.cohorts):
            tokens, turns = (pause_at(most, steps_left, self.max_lag) for most in self.reach)
            for draft in cohort.every_draft:
                draft.request = replace(draft.request, pause_at=tokens)
                if isinstance(draft, Live):
                    draft.pause_after = turns
        # The oldest drafts come first, as they have the fewest steps left.
        drafts: list[Any] = [draft for cohort in self.cohorts for draft in cohort.every_draft]
        due = {draft: index for index, draft in enumerate(self.cohorts[0].every_draft)}
        yield from [(index, draft.whole) for draft, index in due.items() if draft.done]
        sampler = self.groups.sampler
        for draft in self.play.run(sampler, drafts, sampling) if self.play else advance(sampler, drafts, sampling):
            if draft in due:
                yield due[draft], draft.whole
        for draft in drafts:
            mark_versions(draft.whole, self.cohorts[0].step)

    def behind(self) -> bool:
        """Say whether a stop has kept this rank from drawing all the shares of the step."""
        return any(draft.behind for cohort in self.cohorts for draft in cohort.every_draft) or any(
            cohort.drafts.keys() != cohort.tasks(self.groups.ranks).keys() or cohort.stored for cohort in self.cohorts
        )

    def end_step(self, groups: list[Group]) -> None:
        """Let go of the first cohort. `groups` are those that the step drew, on all the ranks."""
        del self.cohorts[0]
        if completions := [completion for group in groups for completion in group.completions]:
            turns = max(completion.episode.turns if completion.episode else 1 for completion in completions)
            self.reach = max(len(completion.ids) for completion in completions), turns

    def state_dict(self) -> dict[str, Any]:
        return self._stored or store_cohorts(self.cohorts, self.reach, self.groups.ranks)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stored = state

    def forget_drafts(self) -> None:
        """Keep the problems that a checkpoint has chosen, but draw their completions again."""
        self._stored = self._stored and self._stored | {"ranks": 0}

    def _begin(self, stage: Stage, sampling: Sampling) -> bool:
        """Give each of this rank's groups its drafts, new or from a checkpoint. Return false if a stop came first."""
        for cohort in self.cohorts:
            stream = self.seed, cohort.step
            tasks = {n: task for n, task in cohort.tasks(self.groups.ranks).items() if n not in cohort.drafts}
            requests = group_requests(tasks, stage.group_size, stage.max_new_tokens, stream)
            drafts: list[Any] = [Draft(request) for request in requests]
            if self.play:
                openers = [(task.problem, group_seed(stream, number)) for number, task in tasks.items()]
                stored = [cohort.stored.get(number) for number in tasks]
                drafts = self.play.begin(requests, openers, sampling, stored)
                if sampling.interrupted():
                    return False
            for place, number in enumerate(tasks):
                cohort.drafts[number] = drafts[place * stage.group_size : (place + 1) * stage.group_size]
                if not self.play:
                    for draft, state in zip(cohort.drafts[number], cohort.stored.get(number, ()), strict=False):
                        draft.load(state)
            cohort.stored = {}
        return True


def pause_at(most: int, steps_left: int, max_lag: int) -> int | None:
    """Return how far a completion gets by the end of this step, if `most` is to be reached in equal shares."""
    return math.ceil(most * (max_lag + 1 - steps_left) / (max_lag + 1)) if steps_left else None


def mark_versions(completion: Completion, step: int) -> None:
    """Record that the tokens which have no version yet were drawn in this step, after `step` - 1 steps of training."""
    known = torch.zeros(0, dtype=torch.int32) if completion.versions is None else completion.versions
    completion.versions = torch.cat([known, known.new_full((len(completion.ids) - len(known),), step - 1)])
