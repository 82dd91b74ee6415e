"""This is what the loop asks of an environment. It need inherit nothing, and each episode gets its own instance."""

from dataclasses import dataclass
from typing import Any, Protocol

from trainer.types import Messages


@dataclass(frozen=True)
class Step:
    observation: str | Messages | None = None  # Text is shown as a user's turn, and None ends the episode.
    reward: float | None = None  # `rewards.environment` adds these up over an episode.


class Environment(Protocol):
    """The constructor gets `rollout.env_args`. If there is a method `close()`, it is called after every episode."""

    def reset(self, **columns: Any) -> str | None:
        """Begin an episode. This gets whichever it names of the row's columns, `problem`, `gold` and `seed`.

        Text that it returns is added to the prompt's last user turn. The episodes of a group share their `seed`, and
        must all get the same text.
        """

    def step(self, reply: str) -> Step:
        """Answer one of the model's turns."""
