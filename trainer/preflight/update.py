"""Make a real update, and check that it lowers the loss and that rounding does not steer the next one."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trainer.diagnose.observer import Observer
from trainer.learn.update import Learner
from trainer.methods import GSPO, ImportanceSampling, Method
from trainer.methods.protocol import uses_old
from trainer.methods.supervised import CrossEntropy
from trainer.preflight.parity import with_set_advantages
from trainer.preflight.probe import score, settled_update, tolerance, variant, weights_restored
from trainer.preflight.table import Check, judge
from trainer.types import Completion

ROUNDING = "ratio rounding"
MEASURED = 6  # The check takes this many of the longest completions. Two make the update, and the rest are measured.
SHARE = 0.25  # The error may be this share of the advantage, or of the true log ratio where that is larger.
DESCENT = "optimiser step"
MOST_STRETCH = 4**8  # A step that is lost in rounding is lengthened by up to this factor.


def check_descent(learner: Learner, example: Completion) -> Check:
    """Check that one cross-entropy update on one example, with the run's own optimiser, lowers that example's loss."""
    learner, optim = variant(learner, CrossEntropy()), learner.stepper.config
    trained = torch.tensor(example.trained or [True] * len(example.ids))

    def loss() -> float:
        return -score(learner, [example])[trained].double().mean().item()

    with weights_restored(learner) as weights:
        before, outcome = loss(), settled_update(learner, [example])
        if not outcome.finite:
            detail = f"loss {outcome.loss:g}, gradient norm {outcome.grad_norm:g}; use a wider hardware.precision"
            return Check(DESCENT, "fail", detail)
        pairs = list(zip(learner.stepper.parameters, weights, strict=True))
        moved = sum(int((now.cpu() != then).sum()) for now, then in pairs) / sum(map(torch.numel, weights))
        if not moved:
            return Check(DESCENT, "fail", f"no weight moved at optim.lr={optim.lr:g}; raise it", {"moved": 0.0})

        # A small step drowns in the forward pass's rounding. Its direction is then followed until the loss responds.
        after, stretch, visible = loss(), 1, min(tolerance(learner).loss, before / 10)
        while abs(after - before) < visible and stretch < MOST_STRETCH:
            for now, then in pairs:
                now.detach().lerp_(then.to(now.device), -3.0)  # This moves the weight four times as far from its start.
            after, stretch = loss(), stretch * 4

    detail = f"{optim.name} at {optim.lr:g} moves {moved:.1%} of the weights; loss {before:.4f} → {after:.4f}"
    if stretch > 1:
        detail += f" at {stretch} times the step, as one step is within rounding"
    remedy = "raise optim.lr" if abs(after - before) < visible else "lower optim.lr"
    good = math.isfinite(after) and after <= before - visible
    return judge(DESCENT, good, detail, remedy, before=before, after=after, moved=moved, stretch=stretch)


def check_rounding(learner: Learner, completions: Sequence[Completion]) -> Check:
    """Make one real update, and compare the next update's sequence log ratios with those computed in fp32."""
    precision = learner.policy.hardware.precision
    if precision == "fp32" or not uses_old(learner.method):
        return Check(ROUNDING, "skip", "does not apply: the run is in fp32, or its method never reads `old`")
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
            return Check(
                ROUNDING, "fail", f"the update has a gradient norm of {outcome.grad_norm:g}, so no weight moved"
            )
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
    return judge(ROUNDING, error <= limit, detail, remedy, error=error, limit=limit, log_ratio=ratio, tokens=lengths[0])


def _fp32_totals(learner: Learner, completions: list[Completion]) -> Tensor:
    policy = learner.policy
    scored = learner.batcher.token_values(
        completions, policy, lambda part, batch: policy.exact_logp(part, batch.tokens, split=False), exact=True
    )
    return torch.stack([logp.double().sum() for logp in scored.values()])


def _deciding_size(method: Method, length: float) -> float:
    """Return the size of sequence log ratio that changes the gradient: GSPO's clip, or else a typical advantage."""
    if isinstance(method, GSPO):
        return min(method.clip_low, method.clip_high) * length
    if hasattr(method, "group_advantages"):  # Assume that such a method's advantages are like z-scores.
        return 1.0
    return _rms(method.advantages(torch.tensor([[0.0, 1.0] * 4])))


def _rms(values: Tensor) -> float:
    return values.double().square().mean().sqrt().item()
