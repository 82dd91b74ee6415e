"""The built-in reward functions. They have TRL's form, so they work in TRL too."""

from collections.abc import Sequence
from typing import Any

from rewards.grade import is_correct
from rewards.maths.extract import last_boxed

Completion = str | list[dict[str, str]]

HALF_BREVITY_CHARS = 1000


def correctness(completions: Sequence[Completion], gold: Sequence[str], **_: Any) -> list[float]:
    """Give 1 for a correct final answer. A RewardMix never calls this, and uses the run's own verdicts instead."""
    return [float(is_correct(_text(completion), answer)) for completion, answer in zip(completions, gold, strict=True)]


def boxed_format(completions: Sequence[Completion], **_: Any) -> list[float]:
    """Give 1 for a `\\boxed{}` whose braces balance and that is not empty."""
    return [float(last_boxed(_text(completion)) is not None) for completion in completions]


def brevity(completions: Sequence[Completion], **_: Any) -> list[float]:
    """Give 1 for an empty completion, a half for 1,000 characters, and less for every further character."""
    return [HALF_BREVITY_CHARS / (HALF_BREVITY_CHARS + len(_text(completion))) for completion in completions]


def environment(episodes: Sequence[Any], **_: Any) -> list[float]:
    """Give the sum of the rewards that `rollout.env` gave an episode's steps."""
    return [episode.reward or 0.0 for episode in episodes]


def _text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]
