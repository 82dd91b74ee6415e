"""What the loop asks of a method. A method is a frozen dataclass and need inherit nothing."""

from typing import Protocol

from rewards.errors import UserError
from trainer.types import Batch, Scores, Tensor

AVERAGES = ("sequence", "token", "budget", "sum")


class Method(Protocol):
    @property
    def average(self) -> str:
        """How token losses are reduced over a whole update.

        - `sequence` takes the mean over each completion's tokens, and then the mean over completions.
        - `token` takes the mean over all tokens.
        - `budget` divides the sum over all tokens by the number of completions times `max_new_tokens`.
        - `sum` divides the sum over all tokens by the number of completions.
        """

    @property
    def support_size(self) -> int:
        """How many of the sampler's likeliest ids `loss` needs at each token; 0 for none."""

    def advantages(self, rewards: Tensor) -> Tensor:
        """Map rewards [groups, N] to advantages of the same shape."""

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        """Return the unreduced loss, with one value for each token."""


# The members that follow are optional. Each default is right for any method, at some cost in speed or insight.


def uses_old(method: Method) -> bool:
    """`uses_old = False` says that the loss never reads `batch.old_logp`, which saves a forward pass."""
    return getattr(method, "uses_old", True)


def allows_truncated_draws(method: Method) -> bool:
    """`allows_truncated_draws = False` refuses top-p and top-k, under which tokens are not drawn from q itself."""
    return getattr(method, "allows_truncated_draws", True)


def check_draws(method: Method, top_p: float, top_k: int, remedy: str = "set rollout.top_p=1 rollout.top_k=0") -> None:
    if (top_p < 1 or top_k) and not allows_truncated_draws(method):
        raise UserError(f"method {type(method).__name__} needs the distribution really drawn from; {remedy}")


def can_skip(method: Method, on_policy: bool) -> bool:
    """`can_skip(on_policy)` says that a completion with zero advantage provably has no gradient.

    `on_policy` is true while the weights are still those that sampled.
    """
    return hasattr(method, "can_skip") and method.can_skip(on_policy)


def loss_metrics(method: Method, scores: Scores, batch: Batch) -> dict[str, Tensor]:
    """`loss_metrics(scores, batch)` returns values for each token or completion, whose means are logged."""
    return method.loss_metrics(scores, batch) if hasattr(method, "loss_metrics") else {}


def reward_metrics(method: Method, rewards: Tensor) -> dict[str, float]:
    """`reward_metrics(rewards)` returns numbers to log about a step's rewards [groups, N]."""
    return method.reward_metrics(rewards) if hasattr(method, "reward_metrics") else {}
