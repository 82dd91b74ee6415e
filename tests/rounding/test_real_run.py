"""The main job as users run it: SmolLM2, QUATRO, bf16, four updates a rollout, and a few hundred tokens of MATH."""

import json
from dataclasses import replace
from statistics import fmean

import pytest
from scipy.stats import ttest_rel

from tests.parts import metrics, run_arguments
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
    """The length and the rate were chosen with seed 0, on the first 16 problems of MATH-500."""
    (tmp_path / "test.jsonl").write_text("\n".join((test_data / "math500.jsonl").read_text().splitlines()[100:124]))
    held_out = [f"eval.path={tmp_path / 'test.jsonl'}", "eval.samples=2", "eval.temperature=1", "eval.top_p=1"]
    held_out += ["eval.max_new_tokens=320", "eval.every=0"]
    folder = train(real_135m, test_data, tmp_path / "run", "seed=1", "train.steps=16", "optim.lr=3e-5", *held_out)
    assert all(row["updates"] == 4 for row in metrics(folder))
    assert (length := fmean(row["completion_length"] for row in metrics(folder))) > 200

    files = (folder / f"eval/step-{step}/problems.jsonl" for step in (0, 16))
    before, after = ([json.loads(line)["reward"] for line in file.read_text().splitlines()] for file in files)
    low, high = ttest_rel(after, before).confidence_interval()
    print(f"\n{length:.0f} tokens; reward {fmean(before):.3f} to {fmean(after):.3f}, by {low:.3f} to {high:.3f}")
    assert low > 0
