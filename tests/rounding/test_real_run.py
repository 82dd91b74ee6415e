"""The main job as users run it: SmolLM2, QUATRO, bf16, four updates a rollout, and a few hundred tokens of MATH."""

from dataclasses import replace
from statistics import fmean

import pytest

from tests.parts import metrics, results, run_arguments
from tests.rounding.support import load
from trainer.learn.update import Learner, summarise_updates

pytestmark = pytest.mark.slow


def digits(completions, **_):
    """So small a model is too rarely right for correctness to teach it in minutes. This varies in every group."""
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def train(model, data, folder, *overrides):
    job = [f"model.name={model}", f"output_dir={folder}", f"data.path={data / 'math_train.jsonl'}", "data.limit=200"]
    job += [
        "method=quatro",
        "hardware=cpu",
        "hardware.precision=bf16",
        "hardware.cache_gb=0.5",
        "checkpoint.final=false",
    ]
    job += ["rollout.prompts=4", "rollout.group_size=4", "rollout.max_new_tokens=320", "reward.verifier=none"]
    return run_arguments([*job, f"reward.functions=[{__name__}.digits]", *overrides], folder)


def test_the_kl_is_that_of_fp32_and_falls_with_the_rate(real_135m, test_data, tmp_path, monkeypatch):
    steps, learn = [], Learner.learn
    monkeypatch.setattr(Learner, "learn", lambda self, *step: steps.append(step) or learn(self, *step))
    (row,) = metrics(train(real_135m, test_data, tmp_path, "eval=none", "train.steps=1"))
    ((minibatches, rates),) = steps
    assert row["updates"] == 4 and rates == [1e-6] * 4
    assert sum(len(completion.ids) for minibatch in minibatches for completion in minibatch) > 16 * 200

    def replay(precision, rate):
        learner, _ = load(real_135m, precision, "method=quatro")
        copies = [[replace(completion) for completion in minibatch] for minibatch in minibatches]
        return summarise_updates(list(learn(learner, copies, [rate] * 4)))

    fp32, slow = replay("fp32", 1e-6), replay("bf16", 1e-8)
    for name, one in {"bf16": row, "fp32": fp32, "bf16 at 1e-8": slow}.items():
        print(f"\n{name}: trust/kl {one['trust/kl']:.3g}, gradient norm {one['grad_norm']:.3g}")
    assert 0.5 < row["trust/kl"] / fp32["trust/kl"] < 2
    assert row["grad_norm"] == pytest.approx(fp32["grad_norm"], rel=0.1)
    assert slow["trust/kl"] < row["trust/kl"] / 1000  # The KL is quadratic in the rate.


def test_it_learns(real_135m, test_data, tmp_path):
    held_out = [f"eval.path={test_data / 'math500.jsonl'}", "eval.limit=16", "eval.samples=2", "eval.temperature=1"]
    held_out += ["eval.max_new_tokens=320", "eval.top_p=1", "eval.every=0"]
    train(real_135m, test_data, tmp_path, "train.steps=10", "optim.lr=2e-5", *held_out)
    after, before = results(tmp_path), results(tmp_path)["baseline"]
    print("\nHeld-out reward:", *((one["Reward"], one["intervals"]["Reward"]) for one in (before, after)))
    assert all(row["updates"] == 4 for row in metrics(tmp_path))
    assert fmean(row["completion_length"] for row in metrics(tmp_path)) > 200
    assert after["intervals"]["Reward"][0] > before["intervals"]["Reward"][1]
