import pytest
import torch

from rewards.errors import UserError
from tests.parts import SMALL_EVAL, results, run, weights
from trainer.collect.evaluator import Evaluator
from trainer.model import export_model

RL = [*SMALL_EVAL, "eval.limit=2", "eval.every=1", "train.steps=3"]
SFT = ["command=sft", "sft.batch_size=4", "sft.holdout=2", "eval.every=1"]


class Killed(BaseException):
    pass


def kept(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("eval/*/model"))


@pytest.fixture
def scores(monkeypatch):
    """Pass@2 by step."""
    values, summarise = [10, 30, 20, 5], Evaluator._summarise

    def scripted(self, one, folder):
        return summarise(self, one, folder) | {"Pass@2": values[int(folder.name[5:])]}

    monkeypatch.setattr(Evaluator, "_summarise", scripted)
    return values


def test_the_best_model_outlasts_a_kill_before_its_export(tiny, tmp_path, monkeypatch, scores):
    keys, export = [*RL, "checkpoint.models=best", "checkpoint.best_by=pass@2"], export_model

    def dying(*args):
        if args[-1].name == "step-1":
            raise Killed
        export(*args)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("trainer.runs.build.export_model", dying)
        run(tiny(), tmp_path / "a", *keys)
    assert kept(tmp_path / "a") == [0]
    folder = run(tiny(), tmp_path / "a", *keys)
    assert kept(folder) == [1]
    assert results(folder)["best"] == {"step": 1, "metric": "Pass@2", "value": 30, "model": "eval/step-1/model"}
    shorter = run(tiny(), tmp_path / "b", "train.steps=1")
    torch.testing.assert_close(weights(folder / "eval/step-1"), weights(shorter), rtol=0, atol=0)


def test_every_kept_model_loads_and_gives_its_own_nll(tiny, tmp_path):
    folder = run(tiny(), tmp_path / "a", *SFT, "adapter=lora", "checkpoint.models=all")
    nll = [results(folder / f"eval/step-{step}")["NLL"] for step in range(3)]
    assert kept(folder) == [0, 1, 2] and results(folder)["best"]["value"] == min(nll) < max(nll)
    again = run(folder / "eval/step-1/model", tmp_path / "b", *SFT, "train.steps=1")
    assert results(again)["baseline"]["NLL"] == pytest.approx(nll[1], abs=1e-5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([*RL, "checkpoint.best_by=Pass@8"], "Pass@8 is not measured.*Pass@4"),
        ([*RL, "checkpoint.best_by=NLL"], "NLL is not measured"),
        ([*SFT, "checkpoint.best_by=Pass@1"], "use one of NLL$"),
        ([*SFT, "sft.holdout=0"], "needs evaluations"),
        ([], "needs evaluations"),
    ],
)
def test_a_metric_that_is_not_measured_is_refused_before_any_weights(tiny, tmp_path, monkeypatch, keys, message):
    monkeypatch.delattr("trainer.model.build.load_model")
    with pytest.raises(UserError, match=message):
        run(tiny(), tmp_path, "checkpoint.models=best", *keys)
