"""The rollouts that a run keeps, read back as a user would read them, and the report's view of one problem."""

import shutil
import time
from argparse import Namespace
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from transformers import AutoTokenizer

from evaluation.commands import report
from evaluation.files.rollouts import step_files
from rewards import Verdict
from rewards.errors import UserError
from tests.parts import SMALL_EVAL, configure, letters, metrics, results, run
from tests.seams.support import IDEAS
from trainer.collect.rollout import Rollout
from trainer.data.curriculum import Stage
from trainer.model import describe_model
from trainer.runs import rollouts
from trainer.runs.space import measure_space
from trainer.types import Completion, Episode, Group, Problem


def read(folder):
    return pd.read_parquet(folder / "rollouts")


def made(step, text="4", **completion):
    completions = [Completion((1, 2), [3, 4, 5], **completion) for _ in range(2)]
    group = Group(Problem("<i>", "2+2", "4"), completions, [text] * 2, [Verdict("4", True)] * 2, [1.0, float("nan")])
    return Rollout(Stage(1, 1, 99, [], 0, 1, 2, 3), step, 0, drawn=[group], groups=[group])


def write(folder, steps, gigabytes=1.0, **parts):
    writer = rollouts.RolloutWriter(folder, gigabytes)
    for step in steps:
        writer.add(made(step, **parts))
    writer.wait()


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    keys = ["method=dr_grpo", "reward.functions=[tests.parts.odd_golds_only]", "rollout.resample=2", *IDEAS["replay"]]
    return run(tiny(), tmp_path_factory.mktemp("run"), *keys)


def test_the_rows_are_what_the_run_sampled_and_learned_from(tiny, finished):
    table = read(finished)
    assert table.dropped.any() and table.replayed.any() and not table.duplicated(["step", "group", "sample"]).any()
    assert table.advantage.isna().equals(table.dropped) and table.token_advantages.isna().all()
    for row in metrics(finished):
        step = table[table.step == row["step"]]
        fresh, kept = step[~step.replayed], step[~step.dropped]
        assert (len(fresh), len(kept)) == (4 * row["prompts_drawn"], 16)
        assert (fresh.reward.mean(), fresh.length.mean()) == pytest.approx((row["reward"], row["completion_length"]))
        assert np.allclose(kept.advantage, kept.reward - kept.groupby("group").reward.transform("mean"))
    assert np.allclose(table["reward/odd_golds_only"], letters(table.completion) * (table.gold.astype(int) % 2))
    tokenizer, whole = AutoTokenizer.from_pretrained(tiny()), table[table.truncated]
    assert [tokenizer.decode(ids) for ids in whole.ids] == list(whole.completion)
    assert "One problem over time" in (finished / "report.html").read_text()


@pytest.mark.slow
def test_advantages_for_each_token_are_kept(tiny, tmp_path):
    table = read(run(tiny(), tmp_path / "ppo", "method=ppo", "method.gamma=0.5", "method.whiten=false"))
    for row in table[table.step == 1].itertuples():  # The value head starts at zero, which leaves discounted rewards.
        assert np.allclose(row.token_advantages, row.reward * 0.5 ** np.arange(row.length)[::-1])
        assert row.advantage == pytest.approx(row.token_advantages.mean())
    table = read(run(tiny(), tmp_path / "own", *IDEAS["by_token"]))
    assert list(table.token_advantages.map(len)) == list(table.length) and table.advantage.notna().all()


def test_odd_text_episodes_and_shuffled_rewards_share_one_table(tmp_path):
    write(tmp_path, [1], text="\ud83d\x00")
    turns = Episode([{"role": "tool", "content": "7"}])
    write(tmp_path, [2], episode=turns, trained=[True, False, True])
    shuffled = made(3)
    shuffled.drawn[0] = replace(shuffled.drawn[0], rewards=[0.0, 1.0], dealt={0: 1, 1: 0})
    assert rollouts.as_table(shuffled)["reward"].to_pylist() == [1.0, 0.0]
    table = read(tmp_path)
    assert list(table.completion[::2]) == ["\\ud83d\x00", "[tool] 7"] and list(table.trained[2]) == [True, False, True]
    assert list(table.reward.isna()) == [False, True] * 2


def test_the_bound_thins_whole_steps_evenly(tmp_path, caplog):
    write(tmp_path, [1])
    bound = 6.5 * step_files(tmp_path)[1].stat().st_size
    write(tmp_path, range(2, 18), bound / 1e9)
    assert list(step_files(tmp_path)) == [1, 4, 8, 12, 16, 17] and caplog.text.count("thinned") == 1
    assert sum(path.stat().st_size for path in (tmp_path / "rollouts").iterdir()) <= bound
    write(tmp_path, [18], 1e-9)
    assert "step 18 are not kept" in caplog.text and len(step_files(tmp_path)) == 6


def test_the_disk_check_counts_them(tiny, tmp_path):
    def needed(gigabytes):
        config = configure(tiny(), tmp_path, f"checkpoint.rollouts_gb={gigabytes}")
        return measure_space(config, describe_model(config.model), "fused", 10**6).needed

    assert needed(2) - needed(0) == 2e9


def test_a_folder_of_the_user_is_left_alone(tmp_path, caplog):
    write(tmp_path, [1], 0)
    (tmp_path / "rollouts").mkdir()
    (mine := tmp_path / "rollouts/step-000001.parquet").write_text("mine")
    with pytest.raises(UserError, match="checkpoint.rollouts_gb=0"):
        write(tmp_path, [1])
    rollouts.RolloutWriter(tmp_path, 0).rewind(0)
    (tmp_path / "metrics.jsonl").write_text("{}\n")  # A run that has begun must be able to go on.
    write(tmp_path, [1])
    assert list(mine.parent.iterdir()) == [mine] and mine.read_text() == "mine" and "left alone" in caplog.text


@pytest.mark.slow
def test_a_kill_leaves_no_gap_and_no_duplicate_even_on_a_slow_disk(tiny, tmp_path, monkeypatch):
    from trainer.runs import saving

    keys = ["train.steps=5", "checkpoint.every=2"]
    whole, as_table, save = run(tiny(), tmp_path / "whole", *keys), rollouts.as_table, saving.write_checkpoint

    def copy_around_saves(folder, state, keep):  # A copy holds what a kill at that moment would leave.
        shutil.copytree(folder.parent, tmp_path / f"before-{state['step']}")
        save(folder, state, keep)
        shutil.copytree(folder.parent, tmp_path / f"after-{state['step']}")

    with monkeypatch.context() as patch:
        patch.setattr(rollouts, "as_table", lambda rollout: time.sleep(1) or as_table(rollout))
        patch.setattr(saving, "write_checkpoint", copy_around_saves)
        run(tiny(), tmp_path / "slow", *keys)
    for name in ("after-2", "before-4"):
        pd.testing.assert_frame_equal(read(run(tiny(), tmp_path / name, *keys)), read(whole))


@pytest.mark.slow
def test_a_fork_has_the_rollouts_and_the_curve_of_its_parent(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.commands.train.plan_curve", lambda *_: (1, 10))
    keys = [*SMALL_EVAL, "train.steps=4", "checkpoint.every=2"]
    parent = run(tiny(), tmp_path / "parent", *keys)
    keys.append(f"train.fork={parent}/checkpoints/step-2")
    same = run(tiny(), tmp_path / "same", *keys)
    pd.testing.assert_frame_equal(read(same), read(parent))
    assert results(same) == results(parent) and results(same)["curve"]["steps"] == [0, 1, 2, 3, 4]
    assert "forked from parent/checkpoints/step-2" in (same / "report.html").read_text()

    other = run(tiny(), tmp_path / "other", *keys, "reward.functions=[tests.parts.constant]", "eval.max_new_tokens=4")
    table = read(other)
    assert table["reward/letters"].notna().equals(table.step <= 2)
    assert table["reward/constant"].notna().equals(table.step > 2)
    assert results(other)["curve"]["steps"] == [0, 2, 3, 4]


def test_the_report_follows_a_chosen_problem_and_keeps_text_as_text(tmp_path, finished):
    folder = shutil.copytree(finished, tmp_path / "copy")
    write(folder, [1, 2], text="<script>alert(1)</script>")
    report.run(Namespace(folder=folder, watch=False, every=None, problem="<i>"))
    page = (folder / "report.html").read_text()
    assert page.count("&lt;script&gt;alert(1)") == 2 and "<code>&lt;i&gt;</code> was drawn in 2 of the 2" in page
    with pytest.raises(UserError, match="no training problem '7'; its ids look like '<i>'"):
        report.run(Namespace(folder=folder, watch=False, every=None, problem="7"))
