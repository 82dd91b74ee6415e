"""Files whose golds, verifier or rows could be read in a wrong way without any error."""

import csv
import json
import logging

import pytest

from rewards.errors import UserError
from trainer.config import DataConfig, RewardConfig
from trainer.data import load_problems, sources

OWN = "tests.verifiers.examples.even_length"


def load(folder, rows, form="jsonl", reward=None, delimiter=",", **settings):
    path = folder / f"rows.{form}"
    if form == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
    return load_problems(DataConfig(path=str(path), **settings), "data", reward=reward)


@pytest.mark.parametrize("verifier", ["maths", OWN])
@pytest.mark.parametrize(
    ("cells", "form"),
    [
        ({"answer": "Two pairs make <<2*2=4>>4.\n#### 4"}, "jsonl"),
        ({"solution": r"Each pair has two, so there are \boxed{4} in all."}, "jsonl"),
        ({"response": "Each pair has two socks in it.\nThe answer is: 4"}, "jsonl"),
        ({"solution": "4"}, "jsonl"),
        ({"answer": 1, "reward_model": {"style": "rule", "ground_truth": "4"}}, "jsonl"),
        ({"final_answer": "B", "reward_model": {"style": "rule", "ground_truth": "4"}}, "csv"),
        ({"answer": "4", "reward_model": {"style": "model", "ground_truth": None}}, "jsonl"),
        ({"answer": "4", "reward_model": "a judge's name"}, "jsonl"),
    ],
)
def test_the_grader_and_a_verifier_get_the_same_gold(tmp_path, cells, form, verifier):
    (problem,) = load(tmp_path, [{"question": "How many socks are in two pairs?", **cells}], form, verifier=verifier)
    assert problem.gold == "4"


def test_a_chosen_column_wins_over_verls(tmp_path):
    row = {"question": "Which?", "answer": "1", "reward_model": {"ground_truth": "B"}}
    assert load(tmp_path, [row], answer_column="answer")[0].gold == "1"


def test_a_countdown_file_is_graded_as_countdown(tmp_path):
    rows = [{"prompt": "Make 11 from 2, 3 and 5.", "nums": [2, 3, 5], "target": 11}]
    (puzzle,), (plain,) = load(tmp_path, rows), load(tmp_path, rows, answer_column="target")
    assert (puzzle.verifier, puzzle.gold, plain.verifier, plain.gold) == ("rewards.countdown", "", "maths", "11")


def test_the_more_specific_verifier_wins(tmp_path):
    general, rows = RewardConfig(verifier=OWN), [{"problem": "1 + 1?", "answer": "2"}]
    assert load(tmp_path, rows, reward=general)[0].verifier == OWN
    assert load(tmp_path, rows, reward=general, verifier="maths")[0].verifier == "maths"
    assert load_problems(DataConfig("countdown", size=1), "data", reward=general)[0].verifier == "rewards.countdown"
    assert load_problems(DataConfig("countdown", size=1, verifier=OWN), "data")[0].verifier == OWN


@pytest.mark.parametrize("gold", ["2,5", "1,375", "-0,25", "1.250", "1.250,5", "1 250,5", "12,5%", "7,5 cm", "1,5E-07"])
def test_a_number_with_two_readings_is_refused_among_semicolons(tmp_path, gold):
    rows = [{"problem": "First?", "answer": "7"}, {"problem": "Second?", "answer": gold}]
    with pytest.raises(UserError, match="row 3: the gold .* has two readings"):
        load(tmp_path, rows, "csv", delimiter=";")
    assert load(tmp_path, rows, "csv")[1].gold == gold


@pytest.mark.parametrize("gold", ["2.5", "2, 5", "1,2,3", "(2,5)", "0.125", "1.1250", "1,000,000"])
def test_other_numbers_are_read_among_semicolons(tmp_path, gold):
    (problem,) = load(tmp_path, [{"problem": "2,5", "answer": gold, "weight": "0,5"}], "csv", delimiter=";")
    assert (problem.text, problem.gold) == ("2,5", gold)


def test_a_decimal_point_elsewhere_settles_the_reading(tmp_path):
    rows = [{"problem": "First?", "answer": "4.375"}, {"problem": "Second?", "answer": "2.5"}]
    assert [problem.gold for problem in load(tmp_path, rows, "csv", delimiter=";")] == ["4.375", "2.5"]


def test_a_lost_backslash_is_restored(tmp_path, caplog):
    rows = [{"problem": "What is 3 \times 1/6?", "answer": "\frac{1}{2}"}, {"problem": "Line\nbreak", "answer": "1"}]
    mended, whole = load(tmp_path, rows, "csv")
    assert (mended.text, mended.gold, whole.text) == (r"What is 3 \times 1/6?", r"\frac{1}{2}", "Line\nbreak")
    assert "lost in 1 of 2 rows, and is restored" in caplog.text
    assert load(tmp_path, rows, "csv", mend_backslashes=False)[0].text == "What is 3 \times 1/6?"

    (slip,) = load(tmp_path, [{"problem": "Is \\pi \neq x + 3 \times 1?", "answer": "1"}])
    assert slip.text == r"Is \pi \neq x + 3 \times 1?"
    (worked,) = load(tmp_path, [{"problem": "Half?", "solution": "It must be that \\boxed{\frac{1}{2}}."}], "csv")
    assert worked.gold == r"\frac{1}{2}"


@pytest.mark.parametrize("name", ["metadata.json", "manifest.json", "about/train_stats.json"])
def test_a_file_that_describes_the_set_is_not_data(tmp_path, name):
    (tmp_path / "about").mkdir()
    (tmp_path / name).write_text(json.dumps({"rows": 2, "authors": ["A"], "files": [{"name": "problems.csv"}]}))
    (tmp_path / "problems.csv").write_text("problem,answer\n1 + 1?,2\n")
    (tmp_path / "one.json").write_text(json.dumps({"problem": "2 + 2?", "answer": "4"}))
    assert sorted(problem.gold for problem in load_problems(DataConfig(path=str(tmp_path)), "data")) == ["2", "4"]


def test_a_long_load_says_how_far_it_is(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(sources, "NOTICE_SECONDS", -1.0)
    caplog.set_level(logging.INFO)
    load(tmp_path, [{"problem": f"{n} + 1?", "answer": n + 1} for n in range(3)])
    assert "rows.jsonl: 2 rows so far" in caplog.text and "rows.jsonl: 2 of 3 rows so far" in caplog.text
