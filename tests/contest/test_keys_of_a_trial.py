"""The keys that a contest's runs are made of, each in a run of its own."""

import math

import pytest

from rewards.errors import UserError
from tests import parts
from trainer.collect.advantages import shuffle_rewards
from trainer.data.curriculum import Stage
from trainer.data.holdout import hold_out
from trainer.data.tasks import Task
from trainer.types import Group, Problem


def tasks(*texts):
    return [Task(Problem(str(number), text, "1"), (1,)) for number, text in enumerate(texts)]


def split(texts, count, test=()):
    (stage,), held = hold_out([Stage(1, 1, 1, tasks(*texts), 0, 1, 1, 1)], count, tasks(*test))
    return [task.problem.text for task in stage.tasks], [problem.text for problem in held]


def test_a_held_out_problem_takes_its_copies_along_and_no_test_problem_stays():
    texts = [f"sum {number}" for number in range(8)]
    trained, held = split([*texts, *(f"SUM  {number}" for number in range(8))], 3, test=["Sum 0"])
    numbers = [{text[-1] for text in part} for part in (trained, held)]
    assert (len(trained), len(held)) == (8, 3) and numbers[0] | numbers[1] == set("1234567")
    assert held == split(texts[::-1], 3, test=["Sum 0"])[1]
    with pytest.raises(UserError, match="nothing to train on"):
        split(texts, 8)


def test_an_environments_rows_of_one_text_are_told_apart_by_their_columns():
    rows = [Task(Problem(str(level), "Let us play.", "", columns={"level": level}), ()) for level in range(6)]
    (stage,), held = hold_out([Stage(1, 1, 1, rows * 2, 0, 1, 1, 1)], 2, rows[:1], by_columns=True)
    trained, held = {task.problem.id for task in stage.tasks}, {problem.id for problem in held}
    assert (len(trained), len(held)) == (3, 2) and trained | held == set("12345")


def test_shuffling_deals_the_same_rewards_to_the_completions_that_had_one():
    group = Group(Problem("", "", ""), [], [], [], [math.nan, *map(float, range(7))])
    shuffle_rewards(group, seed=0)
    assert math.isnan(group.rewards[0]) and group.rewards[1:] != sorted(group.rewards[1:]) == [*range(7)]


@pytest.mark.slow
def test_a_run_that_stops_and_goes_on_keeps_its_schedule(tiny, tmp_path):
    keys = *parts.SMALL_EVAL, "train.steps=4", "optim.schedule=linear", "train.holdout=3", "train.baseline=false"
    whole = parts.run(tiny(), tmp_path / "whole", *keys)
    folder = parts.run(tiny(), tmp_path / "run", *keys, "train.stop_after=1", "checkpoint.models=none")
    assert (parts.results(folder)["problems"], parts.results(folder)["finished"]) == (3, False)
    assert not (folder / "model").exists() and [path.name for path in folder.glob("eval/*")] == ["step-1"]
    parts.assert_same_run(parts.run(tiny(), folder, *keys), whole)


@pytest.mark.slow
def test_shuffled_rewards_change_the_update_and_not_what_is_logged(tiny, tmp_path):
    plain, shuffled = (
        parts.metrics(parts.run(tiny(), tmp_path / n, f"reward.shuffle={n}"))[0] for n in ("false", "true")
    )
    assert plain["grad_norm"] != shuffled["grad_norm"]
    assert all(plain[key] == shuffled[key] for key in ("reward", "batch_sha256", "constant_groups"))
