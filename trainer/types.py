"""The records that pass through the loop: Problem → Group → Batch → Scores."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from rewards import Verdict

Messages = list[dict[str, str]]
PLACEHOLDER = "TETHER0REPLY0PLACEHOLDER"  # stands for a reply, to find what a template writes around it


@dataclass(frozen=True)
class Problem:
    id: str
    text: str
    gold: str
    solution: str | None = None  # the data's own worked solution
    messages: Messages | None = None  # a conversational prompt; `text` is then its last user turn
    columns: dict[str, Any] = field(default_factory=dict)  # the row as read, for reward functions and filters
    verifier: str | None = "maths"  # or a dotted path, and then `gold` may be empty; None if nothing is "correct"

    def with_text(self, text: str) -> Problem:
        """With `text` at the end of the last user turn."""
        messages = [dict(message) for message in self.messages or []]
        for message in [message for message in messages if message["role"] == "user"][-1:]:
            message["content"] += text
        return replace(self, text=self.text + text, messages=messages or None)


@dataclass
class Episode:
    """What happened in a completion of several turns."""

    messages: list[dict[str, Any]] = field(default_factory=list)  # all that follows the prompt
    opening: str = ""  # what the environment added to the prompt
    turns: int = 0  # the model's
    last_turn: int = 0  # where it begins in the completion's ids
    calls: int = 0  # of tools
    faults: list[str] = field(default_factory=list)  # each is `malformed`, `error` or `timeout`
    reward: float | None = None  # the sum of the environment's
    out_of_turns: bool = False
    steps: int = 0  # calls of the environment's `step`
    failure: str | None = None  # how one of those calls failed; the episode then gets its group's lowest reward


@dataclass(eq=False)
class Completion:
    """A prompt and the tokens after it. Its tensors are on the CPU, with one row for each of `ids`."""

    prompt: tuple[int, ...]
    ids: list[int]  # the stop token included
    truncated: bool = False
    sampler_logp: Tensor | None = None
    sampler_entropy: float | None = 0.0  # summed over the tokens; None from a sampler that cannot give it
    support_ids: Tensor | None = None
    support_logp: Tensor | None = None
    advantage: float = 0.0
    trained: list[bool] | None = None  # which of `ids` carry loss; None means all
    old_logp: Tensor | None = None
    ref_logp: Tensor | None = None
    teacher_logp: Tensor | None = None
    teacher_support_logp: Tensor | None = None
    episode: Episode | None = None  # None for one turn

    @property
    def last_turn(self) -> list[int]:
        """The ids that are graded. An answer must be the model's own, and not a tool's."""
        return self.ids[self.episode.last_turn :] if self.episode else self.ids

    @property
    def trained_tokens(self) -> int:
        return len(self.ids) if self.trained is None else sum(self.trained)


@dataclass
class Group:
    """The completions of one prompt. Every list has one entry a completion."""

    problem: Problem
    completions: list[Completion]
    texts: list[str]
    verdicts: list[Verdict]
    rewards: list[float] = field(default_factory=list)  # NaN where no reward function applies
    reward_parts: dict[str, list[float | None]] = field(default_factory=dict)  # by reward function
    extra: dict[str, list[Any]] = field(default_factory=dict)  # the columns that they passed to `log_extra`

    @property
    def scored(self) -> dict[int, float]:
        """The rewards of the completions that have one, by index."""
        return {index: reward for index, reward in enumerate(self.rewards) if not math.isnan(reward)}

    @property
    def constant(self) -> bool:
        return len(set(self.scored.values())) < 2

    def extra_of(self, index: int) -> dict[str, Any]:
        return {name: cells[index] for name, cells in self.extra.items()}


@dataclass(frozen=True)
class Batch:
    """One pass: the T completion tokens of N whole completions, end to end, with no padding."""

    tokens: Tensor  # [T]
    lengths: Tensor  # [N]
    owner: Tensor  # [T] the completion that each token belongs to
    advantages: Tensor  # [N]
    sampler_logp: Tensor  # [T] log q
    old_logp: Tensor  # [T] log old
    support_ids: Tensor  # [T, k] the sampler's k likeliest ids; k is the method's `support_size`
    support_logp: Tensor  # [T, k] log q of those ids, not renormalised
    ref_logp: Tensor | None = None  # [T] present when there is a KL penalty
    trained: Tensor | None = None  # [T] which tokens carry loss; None means all, as it always does for a method
    teacher_logp: Tensor | None = None  # [T] present when there is a teacher
    teacher_support_logp: Tensor | None = None  # [T, k] the teacher's log-probabilities of `support_ids`

    def total(self, values: Tensor) -> Tensor:
        """Sum token values [T] within each completion, giving [N]."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.owner, values)

    def spread(self, values: Tensor) -> Tensor:
        """Repeat completion values [N] for each of their tokens, giving [T]."""
        return values[self.owner]


@dataclass(frozen=True)
class Scores:
    """What the policy says now about a batch, in fp32, under softmax(logits / temperature)."""

    logp: Tensor  # [T] log p of the sampled tokens
    support_logp: Tensor  # [T, k] log p of `Batch.support_ids`
    entropy: Tensor  # [T] carries no gradient


def trained_only(scores: Scores, batch: Batch) -> tuple[Scores, Batch]:
    """Both without the tokens that carry no loss. Taken out, they reach no method's ratio, length or metric."""
    if batch.trained is None:
        return scores, batch
    kept = batch.trained.nonzero()[:, 0]

    def narrowed(record: Scores | Batch, *but: str) -> dict[str, Any]:
        return {name: rows[kept] for name, rows in vars(record).items() if rows is not None and name not in but}

    tokens = narrowed(batch, "lengths", "advantages", "trained")
    return Scores(**narrowed(scores)), replace(batch, **tokens, lengths=batch.total(batch.trained.long()), trained=None)
