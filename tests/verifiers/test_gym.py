import json
import os
import re
import subprocess
import sys
from collections import Counter

import pytest

from evaluation.files.json_text import as_json
from rewards import reasoning_gym
from rewards.errors import UserError
from rewards.tasks import gym
from rewards.tasks.gym import UNCHECKABLE
from trainer.config import IN_MEMORY, DataConfig, EvalConfig
from trainer.data import load_examples, load_problems
from trainer.data.generated import like_training

library = pytest.importorskip("reasoning_gym")
SMALL = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}  # 200 problems in all
RUN_AS_PYTHON = ["string_insertion", "spiral_matrix", "binary_matrix", "n_queens", "countdown", "puzzle24"]
RUN_AS_PYTHON += ["simple_integration", "intermediate_integration", "polynomial_multiplication"]
CONSTANTS = ["0", "1", "24", "8*3*1*1", "True", "No", "None", "[]", "{}", "[[]]", "x", ".", "nan", "inf", "infeasible"]


def row(task, **args):
    return gym.create_dataset(task, args, 1)[0] | {"task": task, "args": args}


def test_splits_share_nothing_and_follow_the_arguments(caplog):
    data = DataConfig("reasoning_gym", task="chain_sum", args=SMALL)
    train = load_problems(data, "data")
    test = load_problems(like_training(EvalConfig("reasoning_gym", args={"seed": 7}), data), "eval")
    texts = [problem.text for problem in train + test]
    assert len(test) > 5 and 180 < len(set(texts)) == len(texts) <= 200
    assert f"only {len(train)} of the 5000" in caplog.text
    for problem in train + test:
        left, sign, right = problem.text.split()[-4:-1]
        total = int(left) + int(sign + right)
        assert reasoning_gym(f"So: <answer> {total} </answer>", **problem.columns)
        assert not reasoning_gym(f"<answer>{total + 1}</answer>", **problem.columns)


def test_only_full_marks_are_correct_and_any_solution_earns_them():
    puzzle = row("countdown")
    puzzle["metadata"] |= {"numbers": [2, 3, 4], "target": 10}
    assert reasoning_gym("<answer>2*3 + 4</answer>", **puzzle) and reasoning_gym(r"\boxed{3*4 - 2}", **puzzle)
    assert gym.score("2+3+4", "countdown", {}, puzzle) > 0 and not reasoning_gym("<answer>2+3+4</answer>", **puzzle)
    assert not reasoning_gym("<think><answer>2*3 + 4</answer></think> I give up", **puzzle)


def test_the_scorer_has_the_tasks_arguments():
    puzzle = row("puzzle24") | {"metadata": {"numbers": [2, 10, 2, 10]}}
    assert reasoning_gym("<answer>10+10+2+2</answer>", **puzzle)
    assert not reasoning_gym("<answer>10+10+2+2</answer>", **puzzle | {"args": {"max_value": 9}})


@pytest.mark.parametrize(
    ("task", "reference", "metadata", "right", "wrong"),
    [
        ("puzzle24", "", {"numbers": [7, 7, 2, 1]}, ["(7*7 - 1)/2"], ["8*3*1*1", "7*7/2*1", "7*7//2*1"]),
        ("coin_flip", "0.3125", {}, ["5/16", "0.3125"], ["0", "0.3"]),
        ("coin_flip", "0.00003", {}, ["0.00003"], ["0"]),
        ("complex_arithmetic", "1 + 2i", {"result": (1, 2)}, ["1 + 2i"], ["nan", "NaN + 2i"]),
        ("simple_integration", "", {"variable": "x", "integrand": "1/(1 + x**2)"}, ["arctan(x) + C"], ["arcsin(x)"]),
        ("intermediate_integration", "", {"variable": "x", "integrand": "exp(x) + 2*x"}, ["e^x + x^2"], ["e^x"]),
    ],
)
def test_scorers_that_misjudge_are_corrected(task, reference, metadata, right, wrong):
    entry = {"task": task, "args": {}, "question": "", "answer": reference, "metadata": metadata}
    assert [reply for reply in right + wrong if reasoning_gym(f"<answer>{reply}</answer>", **entry)] == right


@pytest.mark.slow
def test_every_reference_integral_is_evaluated_and_accepted():
    weights = {"problem_types": ["log_inverse_trig", "radical"], "problem_type_weights": [0.5, 0.5]}
    problems = load_problems(
        DataConfig("reasoning_gym", task="intermediate_integration", args=weights, size=30), "data"
    )
    assert len(problems) == 30 and all(reasoning_gym(problem.solution, **problem.columns) for problem in problems)


@pytest.mark.slow
@pytest.mark.parametrize("task", sorted(set(library.factory.DATASETS) - {"composite", *UNCHECKABLE}))
def test_no_constant_or_echoed_reply_solves_a_task(task):
    """A reply that is the reference itself is right, so only other replies that a scorer accepts are counted."""
    entries, accepted = list(gym.create_dataset(task, {}, 4)), Counter()
    for entry in entries:
        lines = [line.strip(" -*") for line in entry["question"].splitlines() if line.strip(" -*")]
        echoes = [entry["question"], " ".join(re.findall(r"\d+", entry["question"])), *lines[:8], *lines[-8:]]
        others = [str(other["answer"]) for other in entries]
        for number, reply in enumerate([*CONSTANTS, *others, *echoes]):
            if reply.casefold() != str(entry["answer"]).casefold():
                accepted[number] += gym.score(reply, task, {}, entry) >= gym.FULL_MARKS
    assert max(accepted.values()) < 3


@pytest.mark.parametrize("task", RUN_AS_PYTHON)
def test_an_answer_is_never_run(task, tmp_path):
    entry, mark = row(task), tmp_path / "ran"
    answer = f"open({str(mark)!r}, 'w').close()"
    assert reasoning_gym(f"<answer>{entry['answer']}</answer>", **entry)
    assert not reasoning_gym(f"<answer>{answer}</answer>", **entry) and not mark.exists()
    library.get_score_answer_fn(task)(answer, entry)
    assert mark.exists()  # which the library alone does


def test_a_mixture_uses_each_tasks_scorer():
    args = {"datasets": [{"name": "n_queens", "config": {"n": 5, "max_remove": 2}}, {"name": "gcd", "weight": 2}]}
    entries = list(gym.create_dataset("composite", args, 8))
    assert {entry["metadata"]["source_dataset"] for entry in entries} == {"n_queens", "gcd"}
    assert all(reasoning_gym(f"<answer>{one['answer']}</answer>", "composite", args, **one) for one in entries)


@pytest.mark.parametrize(
    "task, args, message",
    [
        (None, {}, "set data.task"),
        pytest.param("propositional_logic", {}, "cannot be graded, since any consequence", marks=pytest.mark.slow),
        ("gcd", {"size": 3}, "set data.size"),
        ("chain_sum", {"terms": 2}, "data.task=chain_sum.* has no argument 'terms'; it has min_terms"),
        pytest.param("chainsum", {}, "no task 'chainsum'; choose one of .*chain_sum", marks=pytest.mark.slow),
        pytest.param("chain_sum", {"min_terms": "2"}, "min_terms must be like 2", marks=pytest.mark.slow),
        pytest.param("chain_sum", {"min_terms": 9}, "max_terms must be >= min_terms", marks=pytest.mark.slow),
    ],
)
def test_bad_settings(task, args, message):
    with pytest.raises(UserError, match=message):
        load_problems(DataConfig("reasoning_gym", task=task, args=args), "data")


@pytest.mark.slow
def test_tuning_is_prompted_as_rl_is():
    source = DataConfig("reasoning_gym", task="gcd", size=3)
    examples = load_examples(source)
    assert [example.problem for example in examples] == load_problems(source, "data")
    assert all(reasoning_gym(example.turns[0]["content"], **example.problem.columns) for example in examples)
    with pytest.raises(UserError, match="no reference answers"):
        load_examples(DataConfig("reasoning_gym", task="graph_color", size=3))


@pytest.mark.slow
def test_another_process_sees_the_same_problems():
    program = """
from trainer.config import DataConfig
from trainer.data import load_problems
for task in ("list_functions", "acre"):
    print(load_problems(DataConfig("reasoning_gym", task=task, size=3), "data"))
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("task", sorted(set(library.factory.DATASETS) - {"composite"}))
def test_every_task_loads_and_accepts_its_own_answer(task):
    source = DataConfig(f"{IN_MEMORY}rows", verifier="rewards.reasoning_gym")
    (problem,) = load_problems(source, "data", [row(task)])
    for columns in (problem.columns, json.loads(json.dumps(as_json(problem.columns)))):
        assert not reasoning_gym("<answer>@@</answer>", **columns)
        assert columns["answer"] is None or reasoning_gym(f"<answer>\n{columns['answer']}\n</answer>", **columns)
