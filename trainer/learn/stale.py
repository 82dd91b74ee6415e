"""Correct for stale tokens, which earlier weights than this step's drew, under `rollout.max_lag` or in a replay.

`old` is always the policy at the start of the step, so that a trust region bounds this step's change alone. A stale
token's gradient is then weighted by old/q, which makes it count as a draw from `old`. To put q in the place of `old`
instead would add the sampler's rounding to every ratio, and a sum over a long completion would drown in it.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from trainer.model.collate import token_lags
from trainer.types import Batch, Completion, Scores

WEIGHT_CAP = 2.0


def as_if_fresh(scores: Scores, batch: Batch) -> tuple[Scores, Batch]:
    """Return the same log-probabilities with weighted gradients, and a batch in which `old` drew the stale tokens.

    A loss that has a factor old/q of its own finds it to be 1, and so does not correct a second time.
    """
    if batch.lag is None:
        return scores, batch
    drawn_from = batch.old_logp.where(batch.lag > 0, batch.sampler_logp)
    weights = (drawn_from - batch.sampler_logp).clamp(max=math.log(WEIGHT_CAP)).exp()
    value = scores.logp.detach()
    return replace(scores, logp=value + weights * (scores.logp - value)), replace(batch, sampler_logp=drawn_from)


def gap_metrics(old: Mapping[Completion, Tensor]) -> dict[str, tuple[float, int]]:
    """Compare log `old` with log q, as sums and counts. Only on fresh tokens is the gap mere rounding."""
    logq = {completion: math.nan if completion.sampler_logp is None else completion.sampler_logp for completion in old}
    gaps = torch.cat([completion.of_trained(logp - logq[completion]) for completion, logp in old.items()])
    stale = torch.cat([completion.of_trained(token_lags(completion)) for completion in old]) > 0
    found = {
        "trust/sampler_gap": gaps[~stale].abs(),
        "trust/stale_gap": gaps[stale].abs(),
        "trust/stale_capped": gaps[stale] > math.log(WEIGHT_CAP),
    }
    return {name: (values.sum().item(), len(values)) for name, values in found.items() if len(values)}
