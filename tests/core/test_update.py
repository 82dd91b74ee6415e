import copy
from dataclasses import replace

import pytest
import torch

from rewards.errors import UserError
from tests.oracle import drawn_logp
from tests.parts import gradients, learner_and_sampler, random_completions
from trainer.model.policy import Policy

METHODS = ["quatro", "gspo", "dppo", "grpo", "dr_grpo", "dapo", "cispo", "importance_sampling", "score_centering"]


def off_policy(learner, **options):
    completions = random_completions(support=learner.method.support_size, **options)
    for completion, logp in learner.log_probabilities(completions).items():
        completion.old_logp = logp + 0.03 * torch.randn(len(logp), generator=torch.Generator().manual_seed(len(logp)))
        completion.sampler_logp = completion.old_logp
        completion.ref_logp = logp - 0.2
    return completions


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("fast", ["true", "false"])
@pytest.mark.parametrize("method", METHODS)
def test_the_update_does_not_depend_on_the_pass_size(tiny, method, fast):
    learner, _ = learner_and_sampler(tiny(), f"method={method}", f"model.fast={fast}", "adapter=lora", "kl.beta=0.1")
    completions, seen = off_policy(learner), []
    for learner.batcher.tokens in (10_000, 30, 1):
        outcome = learner.gradient(completions, on_policy=False)
        seen.append((outcome.loss, outcome.metrics, gradients(learner.policy)))
    assert max(gradient.abs().max() for gradient in seen[0][2].values()) > 1e-3
    for other in seen[1:]:
        torch.testing.assert_close(other, seen[0], atol=1e-5, rtol=1e-4)


def test_quatro_through_the_loop_equals_its_formula_on_plain_transformers(tiny):
    learner, _ = learner_and_sampler(tiny("qwen2"), "method=quatro", "train.micro_batch_tokens=25")
    completions = off_policy(learner)
    completions[0].ids[-1] = learner.policy.base.config.eos_token_id  # also the pad token
    outcome = learner.gradient(completions, on_policy=False)
    ours, terms = gradients(learner.policy), []
    learner.policy.zero_grad()
    for completion in completions:
        logp = drawn_logp(learner.policy.base, completion)
        log_ratio = (logp - completion.old_logp).sum()
        terms.append(-log_ratio.exp() * (completion.advantage - log_ratio.detach()))
    loss = torch.stack(terms).mean()
    loss.backward()
    assert outcome.loss == pytest.approx(loss.item(), rel=1e-4)
    torch.testing.assert_close(ours, gradients(learner.policy), atol=1e-4, rtol=1e-3)


def count_scored(monkeypatch):
    counts, score = {True: 0, False: 0}, Policy.score

    def counting(self, completions, *rest):
        counts[torch.is_grad_enabled()] += len(completions)
        return score(self, completions, *rest)

    monkeypatch.setattr(Policy, "score", counting)
    return counts


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("constant", [(0, 3), (0, 1), (0, 1, 2, 3)])
@pytest.mark.parametrize("method", ["quatro", "gspo", "dppo", "dr_grpo", "score_centering"])
def test_skipping_changes_nothing_over_two_epochs(tiny, method, constant, monkeypatch):
    ends, passes, counts = [], [], count_scored(monkeypatch)
    for skipping in (True, False):
        # A large eps, so that Adam does not blow rounding in a near-zero gradient up to a whole step.
        learner, _ = learner_and_sampler(tiny(), f"method={method}", "optim.eps=1e-3", "optim.weight_decay=0.1")
        if not skipping:
            monkeypatch.setattr("trainer.learn.update.can_skip", lambda *_: False)
        completions = random_completions(prompts=(3, 4, 5, 6), support=learner.method.support_size)
        for index in constant:
            for completion in completions[3 * index : 3 * index + 3]:
                completion.advantage = 0.0
        before, counts[True] = copy.deepcopy(learner.policy.state_dict()), 0
        outcomes = list(learner.learn([completions[:6], completions[6:]] * 2, [1e-3] * 4))
        ends.append((learner.policy.state_dict(), [(o.loss, o.stepped) for o in outcomes]))
        passes.append(counts[True])
    torch.testing.assert_close(ends[0], ends[1], atol=1e-5, rtol=1e-4)
    assert passes[0] < passes[1] == 24
    unchanged = all(torch.equal(before[name], tensor) for name, tensor in ends[1][0].items())
    assert unchanged == (len(constant) == 4) == (not learner.stepper.optimizers[0].state)


@pytest.mark.parametrize(("overrides", "extra"), [(["method=gspo"], 6), (["method=dppo"], 0), (["kl.beta=0.1"], 15)])
def test_passes_without_gradient_are_only_those_needed(tiny, monkeypatch, overrides, extra):
    learner, _ = learner_and_sampler(tiny(), *overrides)
    completions, counts = random_completions(), count_scored(monkeypatch)
    list(learner.learn([completions[:3], completions[3:]] * 2, [1e-3] * 4))
    assert counts == {True: 18, False: extra}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("method", ["quatro", "dppo"])
@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_old_and_the_reference_stay_what_they_were(tiny, adapter, method):
    base, _ = learner_and_sampler(tiny())
    learner, _ = learner_and_sampler(tiny(), f"adapter={adapter}", f"method={method}", "kl.beta=0.1")
    for _ in range(2):
        completions = random_completions()
        sampling_weights = learner.log_probabilities(completions)
        assert all(outcome.stepped for outcome in learner.learn([completions[:3], completions[3:]] * 2, [1e-2] * 4))
    for completion, logp in base.log_probabilities(completions).items():
        torch.testing.assert_close(completion.ref_logp, logp, atol=1e-4, rtol=0)
        torch.testing.assert_close(completion.old_logp, sampling_weights[completion], atol=1e-4, rtol=0)
    assert (learner.earlier.reference is None) == (adapter == "lora")


def test_a_masked_completion_leaves_the_loss_and_the_denominator(tiny):
    learner, _ = learner_and_sampler(tiny(), "method=dppo")
    completions = off_policy(learner)
    learner.gradient(completions[1:])
    expected = gradients(learner.policy)
    learner.gradient([replace(completions[0], trained=[False] * len(completions[0].ids)), *completions[1:]])
    torch.testing.assert_close(gradients(learner.policy), expected)


def test_the_gradient_is_clipped_and_its_norm_reported_before_that(tiny):
    learner, _ = learner_and_sampler(tiny(), "method=grpo", "optim.max_grad_norm=0.01")
    completions = random_completions()
    learner.gradient(completions)
    norm = torch.cat([gradient.flatten() for gradient in gradients(learner.policy).values()]).norm().item()
    assert learner.update(completions, 1e-3).grad_norm == pytest.approx(norm, rel=1e-4)
    moments = torch.cat([state["exp_avg"].flatten() for state in learner.stepper.optimizers[0].state.values()])
    assert moments.norm().item() == pytest.approx((1 - 0.9) * 0.01, rel=1e-3)


def test_out_of_memory_halves_the_pass_and_gives_the_same_gradient(tiny, monkeypatch, caplog):
    learner, _ = learner_and_sampler(tiny(), "method=gspo", "train.micro_batch_tokens=64")
    completions, score, calls = random_completions(size=5), Policy.score, []
    learner.gradient(completions)
    expected = gradients(learner.policy)

    def cramped(self, part, batch, hidden):
        calls.append(part)
        if len(calls) > 1 and len(batch.tokens) > 16:  # after one pass has already added its gradient
            raise torch.OutOfMemoryError
        return score(self, part, batch, hidden)

    monkeypatch.setattr(Policy, "score", cramped)
    learner.gradient(completions)
    torch.testing.assert_close(gradients(learner.policy), expected, atol=1e-5, rtol=1e-4)
    assert "micro_batch_tokens=16" in caplog.text

    monkeypatch.setattr(Policy, "score", lambda *_: torch.empty(2**50))
    with pytest.raises(UserError, match="out of memory.*gradient_checkpointing"):
        learner.gradient(completions)


def test_non_finite_updates_are_skipped_and_several_in_a_row_stop(tiny):
    learner, _ = learner_and_sampler(tiny(), "method=grpo")
    good, bad = random_completions(), random_completions()
    bad[0].advantage = float("nan")
    assert [learner.update(batch, 1e-3).stepped for batch in (bad, bad, good)] == [False, False, True]
    before = copy.deepcopy(learner.policy.state_dict())
    with pytest.raises(UserError, match="3 updates in a row"):
        for _ in range(3):
            assert not learner.update(bad, 1e-3).finite
    torch.testing.assert_close(learner.policy.state_dict(), before, atol=0, rtol=0)


def test_fp16_finds_its_loss_scale_and_then_gives_the_fp32_gradient(tiny, monkeypatch):
    monkeypatch.setattr("trainer.learn.fp16.LARGEST", torch.inf)  # as if the model itself made the gradient overflow
    full, _ = learner_and_sampler(tiny(), "method=grpo")
    half, _ = learner_and_sampler(tiny(), "method=grpo", "hardware.precision=fp16")
    half.stepper.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26)
    completions = random_completions()
    outcomes = [half.update(completions, 0.0) for _ in range(14)]
    assert not any(outcome.stepped for outcome in outcomes[:4]) and outcomes[-1].stepped
    assert outcomes[-1].grad_norm == pytest.approx(full.update(completions, 0.0).grad_norm, rel=0.02)


def test_fp16_takes_gradients_of_any_size_without_skipping_an_update(tiny):
    keys = "method=importance_sampling", "train.micro_batch_tokens=30"
    full, half = (learner_and_sampler(tiny(), *keys, f"hardware.precision={p}")[0] for p in ("fp32", "fp16"))
    for size in (1e-2, 1e6, 1e-2):
        completions = [replace(c, advantage=size * c.advantage) for c in random_completions()]
        ours, true = (learner.update(completions, 0.0) for learner in (half, full))
        assert ours.stepped and ours.grad_norm == pytest.approx(true.grad_norm, rel=0.02)
