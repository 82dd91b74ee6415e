"""Edited code and columns: a resume stops, and neither a comparison nor a contest pools the runs."""

import json
import shutil
import sys

import pytest
import yaml

from evaluation.files.runs import Run, load_run
from evaluation.stats.arms import group_seeds
from rewards.errors import UserError
from tests.parts import configure, metrics, run
from trainer.config import Config, TrainConfig, comparison_facts
from trainer.contest.folder import ContestFolder
from trainer.objects import Objects
from trainer.runs.edits import hash_code
from trainer.runs.folder import RunFolder
from trainer.types import Problem

CODE = """
from trainer.methods import GRPO

def score(completions, level, **_):
    return [len(text) * 1 + each for text, each in zip(completions, level)]

class Method(GRPO):
    def advantages(self, rewards):
        return rewards * 2

def tool():
    return 3

class Env:
    def reset(self, hint):
        return 4
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new="", **cells):
        (tmp_path / "edited.py").write_text(CODE.replace(old, new))
        (tmp_path / "judge.py").write_text("def right(completion):\n    return 5 > 0\n".replace(old, new))
        row = {"problem": "Go.", "answer": "1", "level": 1, "note": "a"} | cells
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        sys.modules.pop("edited", None)

    write()
    yield write
    sys.modules.pop("edited", None)


@pytest.mark.slow
def test_a_resume_stops_at_an_edit_until_it_is_accepted(tiny, tmp_path, write):
    def go(*overrides):
        own = [f"data.path={tmp_path}/rows.jsonl", "reward.functions=[edited.score]", "rollout.prompts=2"]
        return run(tiny(), tmp_path / "run", *own, "train.steps=3", *overrides)

    folder = go("train.stop_after=1")
    write("* 1", "* -100")
    with pytest.raises(UserError, match=r"of edited that the reward edited.score uses.*train.accept_edits=true"):
        go()
    write(level=2)
    with pytest.raises(UserError, match="differs in the column 'level' of data. Undo"):
        go()
    write("def score", "# A comment.\ndef  score", note="b")
    go("train.stop_after=2")
    assert "edits" not in load_run(folder).config["run"]
    write("* 1", "* -100")
    go("train.accept_edits=true")
    assert [row["reward"] > 0 for row in metrics(go())] == [True, True, False]
    assert load_run(folder).config["run"]["edits"] == [{"step": 2, "changed": ["reward:edited.score:edited"]}]

    record = load_run(folder).config  # A run of the last release has no hashes.
    del record["run"]["hashes"], record["train"]["accept_edits"]
    (folder / "config.yaml").write_text(yaml.safe_dump(record))
    write()
    assert len(metrics(go("train.steps=4"))) == 4

    (folder / "config.yaml").write_text(yaml.safe_dump(record))
    write(answer="2")  # That release may also have read another gold from the same file.
    with pytest.raises(UserError, match="content of data.*CHANGELOG.md.*train.accept_edits=true"):
        go("train.steps=5")
    go("train.steps=5", "train.accept_edits=true")
    assert load_run(folder).config["run"]["edits"][-1] == {"step": 4, "changed": ["content:data:"]}
    write(answer="3")
    with pytest.raises(UserError, match="differs in the content of data.*the column 'gold'"):
        go("train.steps=5", "train.accept_edits=true")


def test_an_edit_stops_a_run_that_has_taken_a_step_and_before_that_may_cost_its_baseline(tmp_path):
    def start(method, verifier, step=0, accept=False):
        hashes = {"method:mine.M:mine": method, "verifier:mine.right:mine": verifier}
        facts = {"steps": 2, "sampler": "builtin", "weights": [], "kernels": {"optimizer": "adamw"}, "hashes": hashes}
        folder = RunFolder(Config(output_dir=str(tmp_path), train=TrainConfig(accept_edits=accept)), facts)
        try:
            folder.claim()
            folder.rewind(step)
        finally:
            folder.release()

    start("a", "a")
    (baseline := tmp_path / "eval/step-0/results.json").parent.mkdir(parents=True)
    baseline.write_text('{"Pass@1": 0}')
    start("b", "a")
    assert baseline.exists()
    start("b", "b")
    assert not baseline.exists() and "edits" not in load_run(tmp_path).config["run"]
    (tmp_path / "metrics.jsonl").write_text("{}\n")
    with pytest.raises(UserError, match="of mine that the method mine.M uses.*train.accept_edits=true"):
        start("c", "b", step=1)
    start("c", "b", step=1, accept=True)
    start("c", "b", step=1)
    assert load_run(tmp_path).config["run"]["edits"] == [{"step": 1, "changed": ["method:mine.M:mine"]}]


def test_every_kind_of_code_has_a_hash_of_its_own(tiny, write):
    config = configure(tiny(), "unused")
    config.reward.functions, config.method = ["rewards.correctness", "edited.score"], {"_target_": "edited.Method"}
    config.rollout.tools, config.rollout.env = ["edited.tool"], "edited.Env"

    def hashes(verifier="maths", **cells):
        columns = {"level": 1, "hint": 1, "note": 1} | cells
        return hash_code(config, Objects(), {"data": [Problem("p", "", "1", columns=columns, verifier=verifier)]})

    def differences(before, after):
        return [key for key in before if before[key] != after[key]]

    first, verified = hashes(), hashes("judge.right")
    assert differences(first, hashes(hint=2, note=2)) == ["column:data:hint"]
    for number, name in enumerate(["reward:edited.score", "method:edited.Method", "tool:edited.tool"], start=1):
        write(f" {number}", " 99")
        assert differences(first, hashes()) == [f"{name}:edited"]
    write("4", "99")
    assert differences(first, hashes()) == ["environment:edited.Env:edited"]
    write("5", "99")
    assert differences(verified, hashes("judge.right")) == ["verifier:judge.right:judge"]


def test_a_comparison_pools_only_the_seeds_of_one_version(tmp_path):
    def arms(*facts):
        run = {"method": "grpo", "comparison": comparison_facts(Config())}
        configs = [{"command": "train", "seed": n, "run": run | one} for n, one in enumerate(facts)]
        found = group_seeds([Run(tmp_path, config, {"finished": True}) for config in configs])
        return {arm.name: [one.config["seed"] for one in arm.runs] for arm in found}

    old, new = ({"hashes": {"reward:mine.score:mine": digest}} for digest in "ab")
    assert arms(old, {}, old) == {"grpo": [0, 1, 2]}
    assert arms(old, new, old, {}) == {
        "reward score in mine=a": [0, 2],
        "reward score in mine=b": [1],
        "reward score in mine=unknown": [3],
    }
    assert list(arms(new, new | {"edits": [{"step": 5}]})) == ["edited after step=none", "edited after step=5"]
    assert len(arms(*({"hashes": {"column:data:level": digest}} for digest in "ab"))) == 2


def test_a_contest_stops_at_an_edit_until_one_side_of_it_is_deleted(tmp_path):
    def add(name, hashes):
        (folder := tmp_path / name).mkdir(parents=True)
        record = {"format_version": 1, "train": {"holdout": None}, "run": {"hashes": hashes}}
        (folder / "config.yaml").write_text(yaml.safe_dump(record))
        (folder / "metrics.jsonl").write_text("{}\n")

    contest = ContestFolder(tmp_path)
    contest.register({}, {})
    add("tuning/a", {"method:mine.M:mine": "1"})
    add("tuning/other", {})
    contest.check_inputs()
    contest.record["scores"] = {"tuning/a/eval/step-1": 1.0, "tuning/other/eval/step-1": 2.0}
    add("final/a", {"method:mine.M:mine": "2"})
    with pytest.raises(
        UserError, match="the method mine.M uses. Undo it and delete final/a there, or keep it and delete tuning/a,"
    ):
        contest.check_inputs()
    shutil.rmtree(tmp_path / "tuning/a")
    contest.check_inputs()
    assert contest.record["scores"] == {"tuning/other/eval/step-1": 2.0}
