"""The gradient of stale tokens, against the formulas in docs/methods.md."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.oracle import drawn_logp
from tests.rounding.conftest import published  # noqa: F401
from tests.rounding.support import cosine, load, sample_pairs
from trainer.learn.stale import as_if_fresh
from trainer.methods import GRPO
from trainer.types import Batch, Completion, Scores

LENGTHS, ADVANTAGES = (300, 210, 260, 90), (0.8, -0.5, -1.1, 0.0)


def coefficients(method, p, old, q, w, advantage, ref):
    """Return the derivative of an update's objective by each token's log p. The arguments are log-probabilities."""
    ratio, count, total = (p - old).exp(), len(LENGTHS), sum(LENGTHS)
    if method == "quatro":
        log_r = (p - old).sum()
        return w * log_r.exp() * (advantage - log_r) / count
    if method == "gspo":
        s = (p - old).mean().exp()
        kept = s <= 1.0004 if advantage > 0 else s >= 0.9997
        return w * kept * s * advantage / len(p) / count
    if method == "grpo":
        kept = ratio <= 1.2 if advantage > 0 else ratio >= 0.8
        return w * kept * ratio * advantage / len(p) / count
    if method == "cispo":
        return w * ratio.clamp(max=5) * advantage / total
    moved = (p.exp() - q.exp()) * math.copysign(1, advantage)
    dppo = (moved <= 0.15) * (p - q).exp().clamp(max=10) * advantage / total
    return dppo if method == "dppo" else dppo - 0.5 * w * ratio * (p - ref) / total


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("method", ["quatro", "gspo", "dppo", "grpo", "cispo", "dppo with kl"])
def test_a_later_update_on_stale_tokens_has_the_derived_gradient(published, monkeypatch, method, precision):  # noqa: F811
    folder, generator = published("llama"), torch.Generator().manual_seed(0)
    penalty = ["kl.beta=0.5"] * method.endswith("kl")
    learner, _ = load(folder, precision, f"method={method.split()[0]}", *penalty)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    completions, olds = [], []
    for length, advantage in zip(LENGTHS, ADVANTAGES, strict=True):
        one = Completion((3, 4, 5), torch.randint(270, (length,), generator=generator).tolist(), advantage=advantage)
        olds.append(drawn_logp(model, one).detach())
        # The fresh tokens are off as well, and must get no weight for it.
        one.sampler_logp = olds[-1] + 0.6 * torch.randn(length, generator=generator)
        one.lag = (2 - torch.arange(length) // 100).int() if length != 260 else None
        completions.append(one)

    seen, step = [], learner.stepper.step
    base = learner.policy.base

    def spy(*arguments):
        seen.append((flat_gradient(base), copy.deepcopy(base.state_dict())))
        return step(*arguments)

    monkeypatch.setattr(learner.stepper, "step", spy)
    assert all(outcome.stepped for outcome in learner.learn([completions] * 2, [3e-6] * 2))
    for found, weights in seen:
        model.load_state_dict(weights)
        model.zero_grad()
        for one, old in zip(completions, olds, strict=True):
            p, q = drawn_logp(model, one), one.sampler_logp
            w = torch.ones(len(q)) if one.lag is None else (old - q).exp().clamp(max=2).where(one.lag > 0, 1.0)
            (-coefficients(method, p.detach(), old, q, w, one.advantage, ref=old) * p).sum().backward()
        expected = flat_gradient(model)
        assert (found - expected).norm() < (2e-3 if precision == "fp32" else 0.04) * expected.norm()


def test_the_expected_gradient_over_stale_draws_is_that_of_fresh_ones():
    """Sum over every token that an earlier policy could have drawn, and compare with the gradient of E[A]."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(6, generator=generator, dtype=torch.float64, requires_grad=True)
    q = (logits.detach() + 0.2 * torch.randn(6, generator=generator)).log_softmax(0)
    advantages, logp, each = torch.randn(6, generator=generator), logits.log_softmax(0), torch.arange(6)
    batch = Batch(each, torch.ones(6), each, advantages, q, logp.detach(), None, None, lag=torch.ones(6))
    (expected,) = torch.autograd.grad(-(logits.softmax(0) * advantages).sum(), logits)

    def with_its_own_correction(scores, batch):
        return GRPO().loss(scores, batch) * (batch.old_logp - batch.sampler_logp).exp()

    for loss in (GRPO().loss, with_its_own_correction):
        losses = loss(*as_if_fresh(Scores(logp, None, None), batch))
        torch.testing.assert_close(
            torch.autograd.grad((q.exp() * losses).sum(), logits, retain_graph=True)[0], expected
        )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["quatro", "gspo"])
def test_the_rounding_of_a_real_sampler_does_not_reach_a_sequence_ratio(real_135m, method):
    """Stale tokens under unchanged weights differ from fresh ones only by the rounding in q."""
    ((first, second),) = sample_pairs(real_135m, [tuple(range(900, 920))])
    learner, _ = load(real_135m, "bf16", f"method={method}")
    pair = zip((first, second), learner.method.advantages(torch.tensor([[1.0, 0.0]]))[0].tolist(), strict=True)
    fresh = [replace(one, advantage=advantage, support_ids=None, support_logp=None) for one, advantage in pair]
    gradients = []
    for completions in (fresh, [replace(one, lag=torch.ones(len(one.ids), dtype=torch.int32)) for one in fresh]):
        learner.gradient(completions)
        gradients.append(flat_gradient(learner.policy.base))
    assert cosine(*gradients) > 0.99 and 0.95 < gradients[1].norm() / gradients[0].norm() < 1.05
