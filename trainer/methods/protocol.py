"""What the loop asks of a method. A method is a frozen dataclass and need inherit nothing."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from rewards.errors import UserError
from trainer.types import Batch, GradedGroup, Scores, Tensor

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


Measure = Callable[[Callable[[Scores, Batch], Tensor]], Tensor]


class Hooks(Protocol):
    """A method may have any of these. Every rank calls each of them, with the same arguments."""

    def group_advantages(self, groups: list[GradedGroup]) -> Sequence[Tensor | Sequence[Tensor]]:
        """Take the place of `advantages`. Give each group a tensor [N], or N tensors with one value for each token."""

    def prepare_rollout(self, batch: Batch, measure: Measure) -> dict[str, Tensor]:
        """See all of a step's completions before its first update, and return token values [T] for `batch.extra`.

        The batch is on the CPU. `measure(f)` runs the policy over it without gradients, calls `f(scores, batch)` on
        each micro-batch, and returns the joined results.
        """

    def prepare_update(self, batch: Batch, measure: Measure) -> dict[str, Tensor]:
        """Do the same for each update's minibatch, before it is split into micro-batches or among the ranks."""

    def start(self, hidden_size: int) -> None:
        """Make any parameters whose shape depends on the model. This is called once, before `parameters`."""

    def parameters(self) -> Iterable[Tensor]:
        """Return parameters to train and save. They follow `learning_rate` if the method has one, else `optim.lr`."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a resume needs, made of tensors, numbers, strings, lists, tuples, sets and dicts."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned on this rank."""


# The members that follow are optional too. Each default is right for any method, at some cost in speed or insight.


def unwrapped(method: Any) -> Any:
    """Return the method itself, from inside any of Tether's wrappers."""
    return unwrapped(method.method) if getattr(type(method), "is_wrapper", False) else method


def has_hook(method: Method, name: str) -> bool:
    """Say whether the method has one of the `Hooks`. A mere setting of the same name is none."""
    return callable(getattr(method, name, None))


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

    `on_policy` is true while the weights are still those that began the step.
    """
    # A subclass that has a loss of its own, such as one with an entropy bonus, does not inherit the proof.
    for kind in type(method).__mro__:
        if "can_skip" in vars(kind):
            break
        if "loss" in vars(kind):
            return False
    return hasattr(method, "can_skip") and method.can_skip(on_policy)


def needs_group(method: Method) -> bool:
    """`needs_group = False` says that the method has a baseline other than the group's own rewards.

    It may then have groups of one, and a group of equal rewards keeps the advantages that the method gives it.
    """
    return getattr(method, "needs_group", True)


def uses_hidden(method: Method) -> bool:
    """`uses_hidden = True` asks for `scores.hidden`, on which a method can put a head of its own."""
    return getattr(method, "uses_hidden", False)


def loss_metrics(method: Method, scores: Scores, batch: Batch) -> dict[str, Tensor]:
    """`loss_metrics(scores, batch)` returns values for each token or completion, whose means are logged."""
    return method.loss_metrics(scores, batch) if hasattr(method, "loss_metrics") else {}


def reward_metrics(method: Method, rewards: Tensor) -> dict[str, float]:
    """`reward_metrics(rewards)` returns numbers to log about a step's rewards [groups, N]."""
    return method.reward_metrics(rewards) if hasattr(method, "reward_metrics") else {}
