"""The KL penalty against the reference model, which can be added to any method."""

import math

from torch import Tensor

from trainer.config import KLConfig
from trainer.methods.ratios import capped_exp
from trainer.types import Batch, Scores

MIN_BETA, MAX_BETA = 0.001, 1.0
MAX_ERROR = 0.2


def kl_penalty(scores: Scores, batch: Batch) -> Tensor:
    """Return (p/old) · (u − log u − 1) at each token, with u = ref/p.

    The factor p/old keeps its gradient. That makes the expected gradient at a position that of KL(p ‖ ref).
    """
    if batch.ref_logp is None:
        raise ValueError("the KL penalty needs `batch.ref_logp`")
    # Multiplied out, u itself never appears, and it overflows as p → 0. The two terms nearly cancel, hence float64.
    logp, old, ref = scores.logp.double(), batch.old_logp.double(), batch.ref_logp.double()
    penalty = capped_exp(ref - old) - capped_exp(logp - old) * (ref - logp + 1)
    return penalty.to(scores.logp.dtype)


def kl_estimate(scores: Scores, batch: Batch) -> Tensor:
    """Estimate KL(p ‖ ref) at each token. Its mean is what is logged and targeted."""
    return kl_penalty(scores, batch).detach().clamp(min=0.0)


def adapt_beta(beta: float, kl: float, config: KLConfig) -> float:
    """Return the next β, which is higher while the KL is above `kl.target` and lower while it is below."""
    if config.target is None or not math.isfinite(kl):
        return beta
    error = min(max(kl / config.target - 1, -MAX_ERROR), MAX_ERROR)
    return min(max(beta * (1 + error * config.gain), MIN_BETA), MAX_BETA)
