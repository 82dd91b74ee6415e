import csv
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from rewards import is_correct
from rewards.errors import UserError
from trainer.config import DataConfig, EvalConfig
from trainer.data import load_problems
from trainer.types import Problem

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}]


@pytest.fixture
def load(tmp_path):
    def load(rows, **keys):
        path = tmp_path / "rows [1].jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return load_problems(DataConfig(name="not/used", path=str(path), **keys), "data")

    return load


@pytest.mark.parametrize(
    "row, gold, solution",
    [
        ({"Problem": "p", "ANSWER": "025"}, "025", None),
        ({"problem": "p", "answer": 0}, "0", None),
        ({"problem": "p", "answer": "1", "solution": r"\boxed{2}"}, "1", r"\boxed{2}"),
        ({"problem": "p", "solution": r"\boxed{1} so \boxed{\frac{1}{2}}"}, r"\frac{1}{2}", ...),
        ({"problem": "p", "solution": r"It is $\boxed 2$."}, "2", ...),
        ({"problem": "p", "solution": "#### Step 1\nIt is \\boxed{2}"}, "2", ...),
        ({"question": "p", "answer": "So 2*500=<<2*500=1000>>1000\n#### 1,000"}, "1,000", "So 2*500=1000\n#### 1,000"),
        ({"original_question": "o", "query": "p", "response": "\\boxed{1}\n#### 2\nThe answer is: x"}, "x", ...),
        ({"query": "p", "response": r"So it is 3. The answer is: \sqrt{9}"}, r"\sqrt{9}", ...),
        ({"question": "p", "context": None, "solution": ["a", "b"], "final_answer": ["$2n$"]}, "$2n$", "a"),
        ({"prompt": "p", "solution": "$1$"}, "$1$", None),
        ({"prompt": "p", "reward_model": {"style": "rule", "ground_truth": "7"}}, "7", None),
    ],
)
def test_each_way_to_the_gold(load, row, gold, solution):
    (problem,) = load([row])
    assert (problem.text, problem.gold, problem.columns) == ("p", gold, row)
    assert problem.solution == (row.get("solution", row.get("response")) if solution is ... else solution)


def test_every_format_gives_the_same_problems(tmp_path):
    golds = ["025", "27.0", "1,000,000", "1/2", "NA", "1.10"]
    rows = [{"Question": f'Say "{gold}";\tnow, é', "Answer": gold, "Extra": "007"} for gold in golds]
    (tmp_path / "a.jsonl").write_bytes(("\r\n\r\n".join(map(json.dumps, rows))).encode("utf-8-sig"))
    (tmp_path / "a.json").write_text(json.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    for name, delimiter in (("a.csv", ","), ("b.csv", ";"), ("a.tsv", "\t")):
        with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    expected = [Problem(str(n), row["Question"], row["Answer"], columns=row) for n, row in enumerate(rows, 1)]
    for path in tmp_path.iterdir():
        assert load_problems(EvalConfig(path=str(path)), "eval") == expected, path


@pytest.mark.parametrize("cell", [CHAT, json.dumps(CHAT)])
def test_conversational_prompt(load, cell):
    (problem,) = load([{"problem": "bare", "prompt": cell, "answer": "2"}])
    assert (problem.text, problem.messages) == ("1+1?", CHAT)


def test_chosen_columns(load):
    (problem,) = load([{"problem": "no", "answer": "no", "Q": "p", "A": "1"}], problem_column="q", answer_column="A")
    assert (problem.text, problem.gold) == ("p", "1")


GOOD = {"problem": "p", "answer": "1"}


@pytest.mark.parametrize(
    "rows, keys, message",
    [
        ([GOOD, {"problem": "p"}], {}, "row 2: no gold"),
        ([GOOD, GOOD | {"answer": " ", "solution": r"\boxed{1}"}], {}, "row 2: no gold"),
        ([GOOD, GOOD | {"answer": "Work\n#### "}], {}, "row 2: no gold"),
        ([GOOD, GOOD | {"answer": ["1", "2"]}], {}, "row 2: the gold is a list"),
        ([GOOD, GOOD | {"answer": "1" * 3000}], {}, "row 2: the gold answer has"),
        ([GOOD, GOOD | {"problem": "p" * 300_000}], {}, "row 2: the problem has"),
        ([GOOD, GOOD | {"problem": ""}], {}, "row 2: no problem text"),
        ([GOOD | {"problem": repr(CHAT)}], {}, "row 1: .*not JSON"),
        ([GOOD | {"problem": CHAT[:1]}], {}, "row 1: .*user turn"),
        ([{"text": "p", "answer": "1"}], {}, "columns are text, answer.*data.problem_column"),
        ([{"problem": "p"}], {}, "data.answer_column"),
        ([{"problem": "p", "solution": "Add them up and you get 5."}], {}, "marks no final answer"),
        ([GOOD], {"answer_column": "gone"}, "'gone'.*data.answer_column"),
        ([GOOD], {"filter": {"level": [1]}}, "'level'.*data.filter"),
        ([GOOD | {"level": 2}], {"filter": {"level": [1]}}, "keeps none.*level holds 2"),
        ([{"messages": [*CHAT, {"role": "assistant", "content": "2"}]}], {}, "command=sft"),
        ([], {}, "no rows"),
    ],
)
def test_bad_input_is_named(load, rows, keys, message):
    with pytest.raises(UserError, match=message) as caught:
        load(rows, **keys)
    assert "\n" not in str(caught.value)


def test_goldless_solutions_are_skipped_and_announced(load, caplog):
    rows = [{"problem": "p", "solution": rf"So \boxed{{{gold}}}"} for gold in ("1", "", "3")]
    assert [(problem.id, problem.gold) for problem in load(rows)] == [("1", "1"), ("3", "3")]
    assert re.search("Skipped 1 of 3 rows.*row 2", caplog.text)


def test_limit_comes_before_the_filter(load):
    rows = [GOOD | {"Level": level} for level in ("Level 3", "Level 13", 3, 3.0, "Level ?", None, "3")]
    assert [problem.id for problem in load(rows, limit=6, filter={"level": [3]})] == ["1", "3", "4"]
    assert [problem.id for problem in load(rows, filter={"level": ["level 3"]})] == ["1", "3", "4", "7"]


def test_ids_are_unique(load):
    assert [problem.id for problem in load([GOOD | {"id": 7}, GOOD | {"id": 0}])] == ["7", "0"]
    assert [problem.id for problem in load([GOOD | {"id": 7}, GOOD | {"id": "7"}])] == ["1", "2"]


def test_arithmetic():
    pairs = {}
    for split in ("train", "test"):
        problems = load_problems(DataConfig(name="arithmetic", split=split), "data")
        assert problems[:9] == load_problems(DataConfig(name="arithmetic", split=split, limit=9), "data")
        assert len({problem.id for problem in problems}) == len(problems) > 300
        pairs[split] = set()
        for problem in problems:
            a, b = map(int, re.findall(r"\d+", problem.text))
            takes_away = re.search("eats|taken out|spent", problem.text)
            assert int(problem.gold) == (a - b if takes_away else a + b) >= 0 and max(a, b) <= 60
            assert problem.solution.endswith(f"\\boxed{{{problem.gold}}}")
            pairs[split].add(frozenset((a, b)))
    assert not pairs["train"] & pairs["test"]


@pytest.mark.parametrize(
    "name, count", [("math_train", 7498), ("math500", 500), ("gsm8k_train", 7473), ("olympiadbench", 100)]
)
def test_published_sets(test_data, name, count):
    problems = load_problems(DataConfig(path=str(test_data / f"{name}.jsonl")), "data")
    assert len({problem.id for problem in problems}) == len(problems) == count
    assert all(problem.solution and len(problem.gold) < 300 for problem in problems)
    if name == "gsm8k_train":
        assert all(re.fullmatch(r"-?[\d,]+", problem.gold) for problem in problems)
    if name != "olympiadbench":
        assert all(is_correct(problem.solution, problem.gold) for problem in problems[:50])


def test_golds_from_solutions_are_the_published_ones(test_data):
    path = str(test_data / "math500.jsonl")
    derived = load_problems(DataConfig(path=path, answer_column="solution"), "data")
    assert [problem.gold for problem in derived] == [problem.columns["answer"].strip() for problem in derived]


def test_an_instruction_keeps_its_input(load):
    (problem,) = load([{"Instruction": "Add these numbers.", "Input": "3 and 4", "answer": "7"}])
    assert problem.text == "Add these numbers.\n\n3 and 4"
