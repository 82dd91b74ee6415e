import json

import pytest
import torch
import yaml

from evaluation.files.runs import load_run
from evaluation.stats.comparison import compare
from rewards.errors import UserError
from tests.entry.support import merge_files_once  # noqa: F401
from tests.parts import SMALL_EVAL, assert_same_run, metrics, results, run, weights
from trainer.cli.compose import compose_jobs

SFT = ["command=sft", "sft.holdout=2", "sft.batch_size=4", "adapter=lora", "adapter.dropout=0.3", "optim.lr=1e-2"]
SFT += ["sft.max_length=256"]
ADDED = [f"{section}.{name}" for section in ("data", "eval") for name in ("skip_invalid", "unique")]
ADDED += ["reward.keep_stop", "reward.keep_opening", "checkpoint.models", "checkpoint.best_by"]
ADDED += ["sft.evaluate", "run.model", "run.tokenizer"]


def as_released(folder):
    record = yaml.safe_load((folder / "config.yaml").read_text())
    for section, name in (key.split(".") for key in ADDED):
        del record[section][name]
    (folder / "config.yaml").write_text(yaml.safe_dump(record))
    return folder


@pytest.mark.parametrize(
    "line, asked",
    [
        ("command=sft", False),
        ("experiment=sft_no_robots eval.every=5", False),
        ("experiment=quickstart command=sft", False),
        ("command=sft eval=none", False),
        ("command=sft eval=gsm8k sft.evaluate=false", False),
        ("command=sft eval=math500", True),
        ("command=sft eval.name=me/set", True),
        ("command=sft eval=none eval.path=a.jsonl", True),
        ("experiment=quickstart command=sft sft.evaluate=true", True),
    ],
)
def test_naming_a_set_asks(line, asked):
    assert compose_jobs(line.split())[0].sft.evaluate is asked


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_pass_at_k_is_that_of_the_saved_model_and_changes_no_training(tiny, tmp_path, kind):
    plain = run(tiny(kind), tmp_path / "plain", *SFT)
    scored = run(tiny(kind), tmp_path / "scored", *SFT, *SMALL_EVAL, "eval.every=1")
    assert_same_run(plain, scored)
    assert "Pass@1" not in results(plain) and results(plain)["NLL"] == results(scored)["NLL"]
    for model, summary in ((tiny(kind), results(scored)["baseline"]), (scored / "model", results(scored))):
        alone = run(model, tmp_path / model.name, "command=evaluate", *SMALL_EVAL)
        assert summary["Pass@4"] == results(alone)["Pass@4"]
        assert (scored / summary["samples_file"]).read_text() == (alone / results(alone)["samples_file"]).read_text()
    assert compare([load_run(as_released(plain)), load_run(scored)]).metrics == ["NLL"]
    assert "Pass@4" in compare([load_run(alone), load_run(scored)]).metrics
    assert all(word in (scored / "report.html").read_text() for word in ("Pass@4", "Held-out NLL"))

    file = scored / "eval/step-2/results.json"  # as a kill just after sampling leaves it
    before = results(scored)
    file.write_text(json.dumps({"format_version": 1, "Pass@1": 0}))
    (scored / "results.json").unlink()
    assert results(run(tiny(kind), scored, *SFT, *SMALL_EVAL)) == before
    with pytest.raises(UserError, match="sft.evaluate"):
        run(tiny(kind), scored, *SFT, *SMALL_EVAL, "sft.evaluate=false")


@pytest.mark.slow
def test_with_nothing_held_out(tiny, tmp_path):
    scores = results(run(tiny(), tmp_path, *SFT, *SMALL_EVAL, "sft.holdout=0", "train.steps=1"))
    assert "NLL" not in scores and scores["samples"] == scores["baseline"]["samples"] == 20


def test_a_released_run_whose_set_was_ignored_resumes(tiny, tmp_path, caplog):
    whole = run(tiny(), tmp_path / "whole", *SFT, "train.steps=3")
    folder = as_released(run(tiny(), tmp_path / "old", *SFT, *SMALL_EVAL, "sft.evaluate=false", "train.steps=1"))
    for steps in (2, 3):
        run(tiny(), folder, *SFT, *SMALL_EVAL, f"train.steps={steps}")
    torch.testing.assert_close(weights(folder), weights(whole), rtol=0, atol=0)
    assert "began without Pass@k" in caplog.text


def test_a_released_rl_run_resumes_unless_a_new_key_changes_it(tiny, tmp_path):
    folder = as_released(run(tiny(), tmp_path, "train.steps=1"))
    with pytest.raises(UserError, match=r"reward.keep_opening \(False, now True\)"):
        run(tiny(), folder, "reward.keep_opening=true")
    assert len(metrics(run(tiny(), folder, "checkpoint.models=last", "data.unique=false"))) == 2
