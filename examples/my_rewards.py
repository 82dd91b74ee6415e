"""An example of a reward function of your own.

Train with it by running `tether --config-dir examples 'reward.functions=[my_rewards.shows_working]'`.
"""

import re
from typing import Any

EQUATION = re.compile(r"\d\s*[-+*/×]\s*\d+\s*=\s*-?\d")


def shows_working(completions: list[Any], **columns: Any) -> list[float]:
    """Give 1 to each completion that writes out a calculation, such as `12 + 30 = 42`, and 0 to the others.

    The arguments are the same as in TRL. `columns` holds `prompts`, `gold`, `completion_ids` and the data's own
    columns, each as a list. A completion is a string, or a list of messages if the prompts are conversations.
    """
    texts = [item if isinstance(item, str) else item[-1]["content"] for item in completions]
    return [float(EQUATION.search(text) is not None) for text in texts]
