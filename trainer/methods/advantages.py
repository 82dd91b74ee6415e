"""Advantages that several methods share. They are worked out in float64 from rewards [groups, N]."""

from rewards.errors import UserError
from trainer.types import Tensor


def constant_groups(rewards: Tensor) -> Tensor:
    """Mark the groups [groups, 1] whose rewards are all equal. The test is exact, since their mean can round."""
    if rewards.ndim != 2 or rewards.shape[1] < 2:
        raise UserError(f"rewards must have the shape [groups, N] with N of 2 or more, not {list(rewards.shape)}")
    return (rewards == rewards[:, :1]).all(1, keepdim=True)


def as_advantages(values: Tensor, rewards: Tensor, constant: Tensor) -> Tensor:
    """Zero the constant groups, and return to the rewards' precision (torch's default for integers)."""
    return values.masked_fill(constant, 0.0).to((rewards * 1.0).dtype)


def centred(rewards: Tensor) -> Tensor:
    constant, exact = constant_groups(rewards), rewards.double()
    return as_advantages(exact - exact.mean(1, keepdim=True), rewards, constant)


def z_score(rewards: Tensor) -> Tensor:
    constant, exact = constant_groups(rewards), rewards.double()
    return as_advantages(centred(exact) / (exact.std(1, keepdim=True) + 1e-4), rewards, constant)
