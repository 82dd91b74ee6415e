"""Several eval sets in one run."""

import json
import logging

import pytest

import trainer
from rewards.errors import UserError
from tests.parts import SMALL_EVAL, configure, results, run
from trainer.collect.groups import GroupSampler
from trainer.errors import Interrupted

ROWS = [{"problem": f"{n}+{n}?", "answer": str(n)} for n in range(4)]


@pytest.fixture
def mine(tmp_path):
    (path := tmp_path / "mine.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


def second(path):
    return f"eval.sets.mine.path={path}", "eval.sets.mine.samples=6", "eval.sets.mine.max_new_tokens=20"


def samples(folder, summary):
    return [json.loads(line) for line in (folder / summary["samples_file"]).read_text().splitlines()]


@pytest.mark.slow
def test_each_set_gives_what_it_gives_alone(tiny, tmp_path, mine, capsys):
    best = "checkpoint.models=best", "checkpoint.best_by=mean.Maj@4"
    folder = run(tiny(), tmp_path / "both", *SMALL_EVAL, *second(mine), *best, "train.steps=1")
    both, printed = results(folder), capsys.readouterr().out
    own = f"eval.path={mine}", "eval.samples=6", "eval.max_new_tokens=20"
    for label, keys in (("arithmetic", ()), ("mine", own)):
        alone = run(folder / "model", tmp_path / label, *SMALL_EVAL, *keys, "command=evaluate")
        assert samples(folder, both["sets"][label]) == samples(alone, results(alone))
        assert f"{label} Pass@1" in printed and label in (folder / "report.html").read_text()
    first = results(tmp_path / "arithmetic")
    assert {key for key in first if both[key] != first[key]} == {"step", "samples_file"}
    assert both.keys() - first.keys() == {"sets", "mean", "baseline", "best", "shared_problems"}
    assert max(row["tokens"] for row in samples(folder, both["baseline"]["sets"]["mine"])) == 20
    assert "Pass@6" in both["sets"]["mine"] and "Pass@6" not in both["mean"] and "UCC@4" in both["mean"]
    assert both["best"]["value"] == max(both["mean"]["Maj@4"], both["baseline"]["mean"]["Maj@4"])
    assert not list(folder.rglob("part-*"))


def test_a_stop_in_a_later_set_loses_nothing(tiny, tmp_path, mine, monkeypatch):
    keys = *SMALL_EVAL, *second(mine), "command=evaluate"
    whole = results(run(tiny(), tmp_path / "whole", *keys))
    sample, sampled = GroupSampler.sample, []

    def counted(self, *arguments, **options):
        for group in sample(self, *arguments, **options):
            sampled.append(group)
            yield group
            if len(sampled) == 7:
                raise Interrupted

    monkeypatch.setattr(GroupSampler, "sample", counted)
    assert not (run(tiny(), tmp_path / "cut", *keys) / "results.json").exists()
    with pytest.raises(UserError, match=r"eval.sets.mine.samples \(6, now 2\)"):
        run(tiny(), tmp_path / "cut", *keys, "eval.sets.mine.samples=2")
    moved = mine.rename(tmp_path / "moved.jsonl")
    moved.write_text((text := moved.read_text()).replace("3+3", "3+4"))
    with pytest.raises(UserError, match="the content of eval"):
        run(tiny(), tmp_path / "cut", *keys, f"eval.sets.mine.path={moved}")
    moved.write_text(text)
    assert results(run(tiny(), tmp_path / "cut", *keys, f"eval.sets.mine.path={moved}")) == whole
    assert len(sampled) == 5 + 4


def test_sets_as_objects_in_sft(tiny, tmp_path, caplog):
    keys = "command=sft", "sft.holdout=2", "sft.batch_size=2", "train.steps=1", *SMALL_EVAL
    config = configure(tiny(), tmp_path, *keys)
    config.eval.sets = {"late": {"samples": 2}, "gone": {"name": "arithmetic"}}
    with caplog.at_level(logging.WARNING):
        found = trainer.train(config, eval_data={"early": ROWS[:3], "late": ROWS[3:]}).results
    assert {label: one["samples"] for label, one in found["sets"].items()} == {"early": 12, "late": 2}
    assert "NLL" in found and "Pass@2" in found["baseline"]["mean"] and "gone are left out" in caplog.text


def test_a_fault_in_a_later_set_is_named_before_weights_load(tiny, tmp_path, mine, monkeypatch):
    monkeypatch.setattr("trainer.model.build.load_model", lambda *_, **__: pytest.fail("weights were loaded"))
    with pytest.raises(UserError, match="eval.sets.mine.answer_column"):
        run(tiny(), tmp_path / "run", *SMALL_EVAL, *second(mine), "eval.sets.mine.answer_column=gold")
    mine.write_text(mine.read_text() + json.dumps({"problem": "x " * 2000, "answer": "1"}))
    with pytest.raises(UserError, match="eval.sets.mine: 1 of 5 prompts are longer"):
        run(tiny(), tmp_path / "run", *SMALL_EVAL, *second(mine))
