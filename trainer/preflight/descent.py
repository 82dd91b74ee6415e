"""Check that one cross-entropy update on one example, with the run's own optimiser, lowers that example's loss."""

import math

import torch

from trainer.learn.update import Learner
from trainer.methods.supervised import CrossEntropy
from trainer.preflight.probe import score, settled_update, tolerance, variant, weights_restored
from trainer.preflight.table import Check, judge
from trainer.types import Completion

NAME = "optimiser step"
MOST_STRETCH = 4**8


def check_descent(learner: Learner, example: Completion) -> Check:
    learner, optim = variant(learner, CrossEntropy()), learner.stepper.config
    trained = torch.tensor(example.trained or [True] * len(example.ids))

    def loss() -> float:
        return -score(learner, [example])[trained].double().mean().item()

    with weights_restored(learner) as weights:
        before, outcome = loss(), settled_update(learner, [example])
        if not outcome.finite:
            detail = f"loss {outcome.loss:g}, gradient norm {outcome.grad_norm:g}; use a wider hardware.precision"
            return Check(NAME, "fail", detail)
        pairs = list(zip(learner.stepper.parameters, weights, strict=True))
        moved = sum(int((now.cpu() != then).sum()) for now, then in pairs) / sum(map(torch.numel, weights))
        if not moved:
            return Check(NAME, "fail", f"no weight moved at optim.lr={optim.lr:g}; raise it", {"moved": 0.0})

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
    return judge(NAME, good, detail, remedy, before=before, after=after, moved=moved, stretch=stretch)
