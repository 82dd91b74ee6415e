"""`on_step` gets each step once, with the scores of the step's evaluations, and may stop the run on them."""

import pandas as pd
import pytest

import trainer
from tests.core.test_ranks import TORCHRUN, launch
from tests.parts import SMALL_EVAL, assert_same_run, configure, metrics, results, run, weights
from trainer.errors import Interrupted
from trainer.runs.evaluations import Evaluations

KEYS = [*SMALL_EVAL, "train.steps=4", "eval.every=2"]


def test_a_run_stopped_on_a_score_is_usable_and_resumes(tiny, tmp_path):
    seen, config = [], configure(tiny(), tmp_path, *KEYS, "train.baseline=false")

    def stop(row):
        seen.append(row)
        if "eval/Pass@1" in row:
            raise StopIteration

    for step in (2, 4):
        with pytest.raises(StopIteration):
            trainer.train(config, on_step=stop)
        found = results(tmp_path)
        assert (found["step"], found["finished"], found["Pass@1"]) == (step, False, seen[-1]["eval/Pass@1"])
        assert weights(tmp_path) and (tmp_path / "report.html").exists()
    assert trainer.train(config, on_step=stop).results["finished"]
    plain = [{key: value for key, value in row.items() if not key.startswith("eval/")} for row in seen]
    assert plain == metrics(tmp_path, times=True)


@pytest.mark.slow
@pytest.mark.parametrize("cut", [2, 4])
def test_a_step_whose_evaluation_is_cut_off_is_told_after_the_resume(tiny, tmp_path, monkeypatch, cut):
    seen, config, measure = [], configure(tiny(), tmp_path / "cut", *KEYS), Evaluations.measure

    def cut_off(self, step, evaluate):
        if step == cut:
            raise Interrupted
        return measure(self, step, evaluate)

    with monkeypatch.context() as patch:
        patch.setattr(Evaluations, "measure", cut_off)
        trainer.train(config, on_step=seen.append)
    trainer.train(config, on_step=seen.append)
    assert [(row["step"], "eval/Pass@1" in row) for row in seen] == [(1, False), (2, True), (3, False), (4, True)]
    assert_same_run(tmp_path / "cut", run(tiny(), tmp_path / "whole", *KEYS))


@pytest.mark.slow
def test_a_stop_on_the_curve_leaves_a_model_and_a_report(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.commands.train.plan_curve", lambda *_: (2, 10))
    keys = [*SMALL_EVAL, "train.steps=4"]
    with pytest.raises(ZeroDivisionError):
        trainer.train(
            configure(tiny(), tmp_path / "a", *keys), on_step=lambda row: "eval/curve/Pass@1" in row and 1 / 0
        )
    assert len(metrics(tmp_path / "a")) == 2 and weights(tmp_path / "a") and (tmp_path / "a/report.html").exists()
    assert_same_run(run(tiny(), tmp_path / "a", *keys), run(tiny(), tmp_path / "whole", *keys))


JOB = """
import sys, trainer
from tests.parts import configure
try:
    trainer.train(configure(*sys.argv[1:]), on_step=lambda row: "eval/Pass@1" in row and 1 / 0)
except (ZeroDivisionError, trainer.UserError) as error:
    print("stopped by", type(error).__name__)
"""


@pytest.mark.slow
def test_two_ranks_stop_together_and_keep_the_rollouts_of_both(tiny, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    done = launch([*TORCHRUN, tmp_path / "job.py", tiny(), tmp_path / "run", *KEYS])
    assert "by ZeroDivisionError" in done.stdout and "by StepFailed" in done.stdout, done.stderr
    assert results(tmp_path / "run")["step"] == 2 and weights(tmp_path / "run")
    assert pd.read_parquet(tmp_path / "run/rollouts").groupby("step").size().to_dict() == {1: 16, 2: 16}
