"""Check that the loss sees the true log ratio, with this model, these lengths and this learning rate."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trainer.diagnose.observer import Observer
from trainer.learn.update import Learner
from trainer.methods import GSPO, ImportanceSampling, Method
from trainer.methods.protocol import uses_old
from trainer.preflight.parity import with_set_advantages
from trainer.preflight.probe import settled_update, variant, weights_restored
from trainer.preflight.table import Check, judge
from trainer.types import Completion

NAME = "ratio rounding"
MEASURED = 6  # The check takes this many of the longest completions. Two make the update, and the rest are measured.
SHARE = 0.25  # The error may be this share of the advantage, or of the true log ratio where that is larger.


def check_rounding(learner: Learner, completions: Sequence[Completion]) -> Check:
    """Make one real update, and compare the next update's sequence log ratios with those computed in fp32."""
    precision = learner.policy.hardware.precision
    if precision == "fp32" or not uses_old(learner.method):
        return Check(NAME, "skip", "does not apply: the run is in fp32, or its method never reads `old`")
    longest = sorted(completions, key=lambda completion: -len(completion.ids))[:MEASURED]
    longest = [replace(completion, old_logp=None) for completion in with_set_advantages(longest)]
    moving, measured = longest[-2:], longest[:-2] or longest

    observer = Observer(ImportanceSampling(), lambda scores, batch: {"ratio": scores.logp - batch.old_logp})
    probe, lengths = variant(learner, observer), [len(completion.ids) for completion in measured]
    with weights_restored(probe):
        before = _fp32_totals(probe, measured)
        probe.earlier.keep_old(measured)
        outcome = settled_update(probe, moving)
        if not outcome.stepped:
            return Check(NAME, "fail", f"the update has a gradient norm of {outcome.grad_norm:g}, so no weight moved")
        probe.gradient(measured, on_policy=False)
        seen = torch.stack([part.double().sum() for part in observer.take(sum(lengths))["ratio"].split(lengths)])
        true = _fp32_totals(probe, measured) - before

    error, ratio, scale = _rms(seen - true), _rms(true), _deciding_size(learner.method, sum(lengths) / len(lengths))
    limit = SHARE * max(scale, ratio)
    detail = (
        f"in {precision}, the log ratios of {len(lengths)} completions of up to {lengths[0]} tokens are off by "
        f"{error:.2g} (limit {limit:.2g}); they are {ratio:.2g} in size, and the method acts on {scale:.2g}"
    )
    remedy = "rounding would steer the update; set hardware.precision=fp32, or train.minibatches=1 train.epochs=1"
    return judge(NAME, error <= limit, detail, remedy, error=error, limit=limit, log_ratio=ratio, tokens=lengths[0])


def _fp32_totals(learner: Learner, completions: list[Completion]) -> Tensor:
    policy = learner.policy
    scored = learner.passes.token_values(
        completions, policy, lambda part, batch: policy.exact_logp(part, batch.tokens, split=False), exact=True
    )
    return torch.stack([logp.double().sum() for logp in scored.values()])


def _deciding_size(method: Method, length: float) -> float:
    """Return the size of sequence log ratio that changes the gradient: GSPO's clip, or else a typical advantage."""
    if isinstance(method, GSPO):
        return min(method.clip_low, method.clip_high) * length
    return _rms(method.advantages(torch.tensor([[0.0, 1.0] * 4])))


def _rms(values: Tensor) -> float:
    return values.double().square().mean().sqrt().item()
