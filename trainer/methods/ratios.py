"""Probability ratios: forming them without overflow, and clipping them as PPO does."""

from trainer.types import Tensor

MAX_LOG_RATIO = 20.0  # No healthy run gets this far, and the square of such a gradient still fits fp32.


def capped_exp(log_ratio: Tensor, cap: float = MAX_LOG_RATIO) -> Tensor:
    """Return exp(min(log_ratio, cap)). It has a gradient above the cap too, so a runaway ratio is still corrected.

    The result is finite, so a zero advantage or a mask times it is 0 and never NaN.
    """
    value = log_ratio.detach()
    return (value.clamp(max=cap) + (log_ratio - value)).exp()


def kl_terms(log_ratio: Tensor, cap: float = MAX_LOG_RATIO) -> Tensor:
    """Return r log r − r + 1. Over draws from the ratio's denominator, its mean is KL(numerator ‖ denominator)."""
    log_ratio = log_ratio.detach()
    capped = log_ratio.clamp(max=cap)
    return capped.exp() * log_ratio - capped.expm1()


def clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Mark where the ratio has left [1 − low, 1 + high] on the side that the advantage pushes it to."""
    return ((advantages > 0) & (ratio > 1 + high)) | ((advantages < 0) & (ratio < 1 - low))


def clipped_loss(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Return −min(r·A, clip(r)·A), written so that the gradient is lost exactly where `clipped` says."""
    return -advantages * ratio.where(~clipped(ratio, advantages, low, high), ratio.detach().clamp(1 - low, 1 + high))
