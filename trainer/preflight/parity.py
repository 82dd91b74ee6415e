"""Check that the sampler, the two paths and equivalent losses all agree on one batch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from trainer.learn.update import Learner
from trainer.methods import ImportanceSampling, Method, ScoreCentering
from trainer.model.collate import collate
from trainer.model.policy import Policy
from trainer.preflight.probe import Measured, mean_gap, measure, norm, relative_gap, score, tolerance, weights_restored
from trainer.preflight.table import Check, judge
from trainer.types import Completion

CPU = torch.device("cpu")
TEMPERATURE_GAP = 0.02  # The sampler's temperature may differ from the trainer's by this share.
SAME_FORWARD = 1e-4  # Two losses that read the same forward pass may differ by this much.
LEAST_SHIFT = 0.05  # The weights are moved by at least this many nats a token, to see whether the sampler follows.


def with_set_advantages(completions: list[Completion]) -> list[Completion]:
    """Return copies with fixed advantages. The real ones may all be 0, and then any two gradients would agree."""
    pattern = (1.0, -0.5, 0.25)
    return [replace(c, advantage=pattern[index % 3], trained=None) for index, c in enumerate(completions)]


def check_fixed_batch(learner: Learner, completions: list[Completion]) -> list[Check]:
    baseline = _importance_sampling(learner, completions)
    paths = check_paths(learner, ImportanceSampling(), _without_support(completions), baseline)
    identity = _check_identity("importance sampling", learner, completions, baseline)
    centred = measure(learner, ScoreCentering(), completions)
    metrics = {
        "loss": centred.loss,
        "grad_norm": norm(centred.gradient),
        "gradient_gap": relative_gap(baseline.gradient, centred.gradient),
        "top_k_gradient": centred.seen["to_support"].abs().max().item(),
    }
    detail = (
        "with its defaults: loss {loss:.5f}, gradient norm {grad_norm:.4g}, gradient {gradient_gap:.1e} from "
        "importance sampling's; up to {top_k_gradient:.1e} on the top-k columns"
    )
    centering = Check("score centering", "info", detail.format(**metrics), metrics)
    return [_check_sampler(learner, completions, centred), paths, identity, centering]


def _check_sampler(learner: Learner, completions: list[Completion], trainer: Measured) -> Check:
    batch, limit = collate(completions, CPU), tolerance(learner).logp
    gap = mean_gap(batch.sampler_logp, trainer.seen["logp"])
    # A wrong temperature hides in half precision's gap when the model is sure of itself. The slope between the
    # two sets of top-k log-probabilities shows it, however sure the model is.
    q, p = (rows - rows.mean(1, keepdim=True) for rows in (batch.support_logp, trainer.seen["support_logp"]))
    ratio = ((p * q).nansum() / (q * q).nansum()).item()
    detail = (
        f"log-probabilities differ by {gap:.1e} a token (limit {limit:g}); "
        f"the sampler's temperature is {ratio:.3f} times the trainer's"
    )
    good = gap <= limit and abs(ratio - 1) <= TEMPERATURE_GAP
    remedy = "every ratio would be wrong; try rollout.sampler=builtin, model.fast=false or a wider hardware.precision"
    return judge("sampler against trainer", good, detail, remedy, gap=gap, limit=limit, temperature_ratio=ratio)


def check_paths(learner: Learner, method: Method, completions: list[Completion], fast: Measured | None = None) -> Check:
    name, policy, limits = "fast against plain", learner.policy, tolerance(learner)
    if not policy.fast:
        return Check(name, "skip", "does not apply: this run takes the plain path")
    # These policies share the run's weights but have no dropout, which would differ between the two paths.
    on_path = partial(Policy, policy.model, policy.hardware, temperature=policy.temperature)
    fast = fast or measure(learner, method, completions, on_path(fast=True))
    plain = measure(learner, method, completions, on_path(fast=False, oracle=True))
    gap, gradient = mean_gap(plain.seen["logp"], fast.seen["logp"]), relative_gap(plain.gradient, fast.gradient)
    detail = (
        f"log-probabilities differ by {gap:.1e} a token (limit {limits.logp:g}), "
        f"gradients by {gradient:.1e} of their norm (limit {limits.gradient:g})"
    )
    good = gap <= limits.logp and gradient <= limits.gradient
    return judge(name, good, detail, "set model.fast=false", logp_gap=gap, gradient_gap=gradient)


def _check_identity(name: str, learner: Learner, completions: list[Completion], baseline: Measured) -> Check:
    """Check that score centering, with its centering off, gives importance sampling's loss and gradient."""
    other = measure(learner, ScoreCentering(weighting="ratio", center=False), completions)
    metrics = {
        "loss": baseline.loss,
        "grad_norm": norm(baseline.gradient),
        "loss_gap": abs(baseline.loss - other.loss),
        "logp_gap": mean_gap(baseline.seen["logp"], other.seen["logp"]),
        "token_gradient_gap": relative_gap([baseline.seen["to_logp"]], [other.seen["to_logp"]]),
        "gradient_gap": relative_gap(baseline.gradient, other.gradient),
        "top_k_gradient": other.seen["to_support"].abs().max().item(),
    }
    close = all(metrics[key] <= SAME_FORWARD for key in ("loss_gap", "logp_gap", "token_gradient_gap"))
    good = close and metrics["gradient_gap"] <= tolerance(learner).rerun and metrics["top_k_gradient"] == 0
    detail = (
        "loss {loss:.5f}, gradient norm {grad_norm:.4g}; score centering with weighting=ratio center=false differs by "
        "{loss_gap:.0e} in loss, {gradient_gap:.0e} in gradient and {logp_gap:.0e} in log-probabilities, and puts "
        "{top_k_gradient:g} on the top-k columns"
    )
    return judge(name, good, detail.format(**metrics), "the two must be one method", "fail", **metrics)


def check_moved(learner: Learner, completions: list[Completion], sample: Callable[[], list[Completion]]) -> list[Check]:
    """Move the weights, to reveal a sampler that keeps stale ones, or a loss that mistakes p for q."""
    few, limit = completions[:: max(1, len(completions) // 4)], tolerance(learner).logp
    before = score(learner, few)
    rounding = min(limit, mean_gap(before, collate(few, CPU).sampler_logp))
    with weights_restored(learner):
        # Noise moves them, since a step at a real learning rate is smaller than half precision's rounding.
        for doubling in range(16):
            _add_noise(learner, 1e-3 * 2**doubling, seed=doubling)
            if not mean_gap(before, score(learner, few)) < max(LEAST_SHIFT, 8 * rounding):
                break
        identity = _check_identity("importance sampling, off policy", learner, few, _importance_sampling(learner, few))
        fresh = sample()
        moved = score(learner, fresh)
    gap, shift = mean_gap(moved, collate(fresh, CPU).sampler_logp), mean_gap(moved, score(learner, fresh))
    detail = f"after the weights moved by {shift:.1e} nats a token, the sampler is {gap:.1e} from the trainer"
    good = gap < min(2 * limit, shift / 2)
    remedy = "it is not using the new weights; try rollout.sampler=builtin or model.fast=false"
    return [identity, judge("sampler refresh", good, detail, remedy, gap=gap, shift=shift)]


def check_teacher(name: str, kl: float, learner: Learner) -> Check:
    detail = f"the student's samples are at a KL of {kl:.3g} nats a token from it"
    remedy = "that is within rounding, so it has nothing to teach; check teacher.name"
    return judge(name, kl > tolerance(learner).loss, detail, remedy, "warn", teacher_kl=kl)


def _add_noise(learner: Learner, share: float, seed: int) -> None:
    generator = torch.Generator(learner.device).manual_seed(seed)
    for parameter in learner.stepper.parameters:
        weight = parameter.detach()
        size = weight.square().mean().sqrt().clamp(min=0.02)  # LoRA's B starts at zero.
        weight.add_(torch.empty_like(weight).normal_(generator=generator).mul_(share * size))


def _importance_sampling(learner: Learner, completions: list[Completion]) -> Measured:
    return measure(learner, ImportanceSampling(), _without_support(completions))


def _without_support(completions: list[Completion]) -> list[Completion]:
    return [replace(completion, support_ids=None, support_logp=None) for completion in completions]
