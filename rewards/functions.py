"""The built-in reward functions. They have TRL's form, so those that need nothing of a run work in TRL too."""

from collections.abc import Sequence
from typing import Any

from rewards.errors import UserError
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


def overlong(
    completion_ids: Sequence[Sequence[int]],
    token_limits: Sequence[int],
    truncated: Sequence[bool],
    share: float = 0.2,
    **_: Any,
) -> list[float]:
    """Give DAPO's soft penalty (arXiv 2503.14476, eq. 13), which falls from 0 to -1 over the last `share` of the limit.

    An episode may be cut off below its limit, when a tool's reply does not fit. That also gives -1.
    """
    rows = zip(completion_ids, token_limits, truncated, strict=True)
    return [-1.0 if cut else max(min((limit - len(ids)) / (share * limit), 1.0), 0.0) - 1.0 for ids, limit, cut in rows]


def model(**_: Any) -> list[float]:
    """Stand for the reward model in `reward.model`. A run loads that model, and calls it in place of this."""
    raise UserError("rewards.model works only as an entry of a run's reward.functions")


def judge(**_: Any) -> list[float]:
    """Stand for the judge in the config's `judge` section. A run calls that judge in place of this."""
    raise UserError("rewards.judge works only as an entry of a run's reward.functions")


def _text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]
