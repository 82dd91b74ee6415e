"""The records that travel through the loop: Problem → Group → Batch → Scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from rewards import Verdict
else:
    Tensor = Any  # The methods take this name from here, so that a config can be checked without importing torch.

Messages = list[dict[str, str]]
PLACEHOLDER = "TETHER0REPLY0PLACEHOLDER"  # This stands in for a reply, to find what a template writes around one.


@dataclass(frozen=True)
class Problem:
    id: str
    text: str  # For a conversation, this is its last user turn.
    gold: str  # The correct answer. It may be empty if the problem has a verifier of its own.
    solution: str | None = None  # The worked solution that the data gives.
    messages: Messages | None = None  # The prompt, if it is a conversation.
    columns: dict[str, Any] = field(default_factory=dict)  # The row as it was read, for reward functions and filters.
    verifier: str | None = "maths"  # The name of what decides correctness, or None if no answer counts as correct.

    def with_text(self, text: str) -> Problem:
        """Return the problem with `text` added to its last user turn."""
        messages = [dict(message) for message in self.messages or []]
        for message in [message for message in messages if message["role"] == "user"][-1:]:
            message["content"] += text
        return replace(self, text=self.text + text, messages=messages or None)


@dataclass
class Episode:
    """What happened in a completion of several turns."""

    messages: list[dict[str, Any]] = field(default_factory=list)  # Every message that follows the prompt.
    opening: str = ""  # The text that the environment added to the prompt.
    turns: int = 0  # How many turns the model took.
    last_turn: int = 0  # Where the model's last turn begins in the completion's ids.
    calls: int = 0  # How many tools the model called.
    faults: list[str] = field(default_factory=list)  # Each fault is `malformed`, `error` or `timeout`.
    reward: float | None = None  # The sum of the rewards that the environment gave.
    out_of_turns: bool = False
    steps: int = 0  # How often the environment's `step` was called.
    failure: str | None = None  # How one of those calls failed. The episode then gets its group's lowest reward.


@dataclass(eq=False)
class Completion:
    """A prompt and the tokens after it. Its tensors are on the CPU, and have one row for each of its `ids`."""

    prompt: tuple[int, ...]
    ids: list[int]  # These include the stop token.
    truncated: bool = False
    sampler_logp: Tensor | None = None
    sampler_entropy: float | None = 0.0  # This is summed over the tokens, and is None if the sampler cannot give it.
    support_ids: Tensor | None = None
    support_logp: Tensor | None = None
    advantage: float = 0.0
    trained: list[bool] | None = None  # This marks the ids that carry loss. None means all of them.
    old_logp: Tensor | None = None
    ref_logp: Tensor | None = None
    teacher_logp: Tensor | None = None
    teacher_support_logp: Tensor | None = None
    episode: Episode | None = None  # This is None for a completion of one turn.
    token_entropies: Tensor | None = None  # The sampler's entropy at each token.
    token_advantages: Tensor | None = None  # If a method gives these, `advantage` is NaN.
    extra: dict[str, Tensor] = field(default_factory=dict)  # The values that a method's `prepare_` hooks gave.
    versions: Tensor | None = None  # The policy that drew each token had been trained for this many steps.
    lag: Tensor | None = None  # How many steps ago each token was drawn. None means that this step drew them all.
    served_tokens: int | None = None  # A server wrote this many tokens, and `ids` are only the bytes of its text.

    @property
    def last_turn(self) -> list[int]:
        """The ids that are graded. An answer must be the model's own, and not a tool's."""
        return self.ids[self.episode.last_turn :] if self.episode else self.ids

    @property
    def trained_tokens(self) -> int:
        if self.served_tokens is not None:
            return self.served_tokens
        return len(self.ids) if self.trained is None else sum(self.trained)

    def of_trained(self, values: Tensor) -> Tensor:
        """Keep the rows of `values` that belong to the tokens that carry loss."""
        return values if self.trained is None else values[self.trained]

    def for_all_tokens(self, values: Tensor) -> Tensor:
        """Undo `of_trained`: give a row of zeros to each token that carries no loss."""
        if self.trained is None:
            return values
        rows = values.new_zeros(len(self.ids), *values.shape[1:])
        rows[self.trained] = values
        return rows


@dataclass
class Group:
    """The completions of one prompt. Every list has one entry for each completion."""

    problem: Problem
    completions: list[Completion]
    texts: list[str]
    verdicts: list[Verdict]
    rewards: list[float] = field(default_factory=list)  # A reward is NaN where no reward function applies.
    reward_parts: dict[str, list[float | None]] = field(default_factory=dict)  # Each reward function's values.
    extra: dict[str, list[Any]] = field(default_factory=dict)  # What reward functions gave to `log_extra`.
    dealt: dict[int, int] = field(default_factory=dict)  # Under `reward.shuffle`, whose reward each completion has.
    token_limit: int | None = None  # Each completion was allowed this many new tokens.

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
class GradedGroup:
    """A group as a method's `group_advantages` and a prompt selector see it. Each tensor [N] is in float64.

    Completions that got no reward are left out, and so are the tokens that carry no loss.
    """

    problem: Problem
    rewards: Tensor
    reward_parts: dict[str, Tensor]  # Each reward function's own values, with NaN where it did not apply.
    correct: Tensor | None  # This holds ones and zeros, and is None if the problem has no verifier.
    lengths: Tensor  # The number of tokens in each completion, as integers.
    truncated: Tensor  # This holds booleans.
    entropies: list[Tensor]  # For each completion, the sampler's entropy at each of its tokens.
    stored: Callable[[], dict[str, Any]]  # This returns plain data, which a selector can keep and replay later.


@dataclass(frozen=True)
class Batch:
    """One micro-batch: the T completion tokens of N whole completions, end to end, with no padding."""

    tokens: Tensor  # [T]
    lengths: Tensor  # [N]
    owner: Tensor  # [T] the completion that each token belongs to
    advantages: Tensor  # [N]
    sampler_logp: Tensor  # [T] log q, the log-probability that the sampler reported
    old_logp: Tensor  # [T] log old, the log-probability under the weights that began the step
    support_ids: Tensor  # [T, k] the sampler's k likeliest ids; k is the method's `support_size`
    support_logp: Tensor  # [T, k] log q of those ids, not renormalised
    ref_logp: Tensor | None = None  # [T] the reference model's log-probability, if there is a KL penalty
    trained: Tensor | None = None  # [T] the tokens that carry loss, or None for all; a method always sees None
    teacher_logp: Tensor | None = None  # [T] the teacher's log-probability, if there is a teacher
    teacher_support_logp: Tensor | None = None  # [T, k] the teacher's log-probabilities of `support_ids`
    sampler_entropy: Tensor | None = None  # [T] the entropy at each position when it was sampled
    own_advantages: Tensor | None = None  # [T] set if the method gave each token an advantage; see `token_advantages`
    lag: Tensor | None = None  # [T] how many steps ago each token was drawn, or None if this step drew them all
    extra: dict[str, Tensor] = field(default_factory=dict)  # [T, ...] what the method's `prepare_` hooks returned

    @property
    def token_advantages(self) -> Tensor:
        """Each token's advantage [T]: its own if the method gave it one, and else that of its completion."""
        return self.spread(self.advantages) if self.own_advantages is None else self.own_advantages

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
    entropy: Tensor  # [T] the entropy at each position; its gradient costs time only if the loss uses it
    hidden: Tensor | None = None  # [T, H] the last hidden state, if the method sets `uses_hidden`


def trained_only(scores: Scores, batch: Batch, kept: Tensor | None = None) -> tuple[Scores, Batch]:
    """Take out the tokens that carry no loss, so that they reach no method's ratio, length or metric.

    `kept` may give the indices of the other tokens, since finding them here waits for a GPU.
    """
    if batch.trained is None:
        return scores, batch
    kept = batch.trained.nonzero()[:, 0] if kept is None else kept
    return Scores(**_rows(vars(scores), kept)), trained_batch(batch, kept)


def trained_batch(batch: Batch, kept: Tensor | None = None) -> Batch:
    if batch.trained is None:
        return batch
    kept = batch.trained.nonzero()[:, 0] if kept is None else kept
    tokens = _rows(vars(batch), kept, "lengths", "advantages", "trained", "extra")
    lengths = batch.total(batch.trained.long())
    return replace(batch, **tokens, lengths=lengths, trained=None, extra=_rows(batch.extra, kept))


def _rows(tensors: dict[str, Any], kept: Tensor, *but: str) -> dict[str, Any]:
    return {name: rows[kept] for name, rows in tensors.items() if rows is not None and name not in but}
