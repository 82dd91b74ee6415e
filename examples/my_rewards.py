"""A reward of your own: `tether --config-dir examples 'reward.functions=[my_rewards.shows_working]'`."""

import re
from typing import Any

EQUATION = re.compile(r"\d\s*[-+*/×]\s*\d+\s*=\s*-?\d")


def shows_working(completions: list[Any], **columns: Any) -> list[float]:
    """1 for a completion that writes out a sum such as `12 + 30 = 42`.

    The form is TRL's. `columns` holds `prompts`, `gold`, `completion_ids` and the data's own columns, each a list.
    A completion is a string, or a list of messages when the data's prompts are.
    """
    texts = [item if isinstance(item, str) else item[-1]["content"] for item in completions]
    return [float(EQUATION.search(text) is not None) for text in texts]
