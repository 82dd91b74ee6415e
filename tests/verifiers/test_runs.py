import json
from dataclasses import replace
from pathlib import Path

import pytest

import trainer
from evaluation.__main__ import main
from rewards import Grader
from rewards.errors import UserError
from tests.parts import assert_same_run, configure, metrics, results, run
from trainer.config import DataConfig
from trainer.data import load_problems
from trainer.preflight.data import check_solutions

EXAMPLES = "tests.verifiers.examples"
EVAL = ["eval.samples=4", "eval.max_new_tokens=12", "eval.temperature=1"]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def letters(tmp_path):
    path = tmp_path / "letters.csv"
    path.write_text("prompt,letter\n" + "".join(f"Write {letter},{letter}\n" for letter in "abcdefgz"))
    return path


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("trainer.model.build.load_model", lambda *_, **__: pytest.fail("weights were loaded"))


def test_a_verifier_decides_reward_and_pass_at_k_without_a_gold(tiny, tmp_path, letters):
    own = f"reward.verifier={EXAMPLES}.has_letter", "reward.functions=[rewards.correctness]"
    long = "rollout.max_new_tokens=60", "eval.max_new_tokens=60", "train.keep_shared=true"
    folder = run(tiny(), tmp_path / "run", f"data.path={letters}", f"eval.path={letters}", *own, *EVAL, *long)
    assert all(0 < row["correct"] == row["reward"] < 1 for row in metrics(folder))
    samples = lines(folder / results(folder)["samples_file"])
    expected = [row["problem"][-1] in row["completion"] for row in samples]
    assert [row["correct"] for row in samples] == expected and any(expected)
    assert results(folder)["Pass@1"] == pytest.approx(100 * sum(expected) / len(expected))


@pytest.mark.slow
def test_each_set_has_its_own_verifier(tiny, tmp_path):
    sets = "data=countdown", "data.args.numbers=3", "eval=arithmetic", "eval.limit=4", "reward.answer=last_number"
    folder = run(tiny(), tmp_path, *sets, *EVAL)
    assert metrics(folder)[0]["unanswered"] == 1  # no noise is an expression
    assert results(folder)["unanswered"] < 1  # but some holds a number


def test_prompts_alone_train_on_rewards(tiny, tmp_path, letters):
    folder = run(tiny(), tmp_path / "run", f"data.path={letters}", f"reward.functions=[{EXAMPLES}.letter_share]")
    assert all(row["correct"] is None and row["reward"] > 0 and row["grad_norm"] > 0 for row in metrics(folder))


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["reward.functions=[rewards.correctness]"], "no answer column .* reward.verifier"),
        (["reward.functions=[rewards.correctness]", "reward.verifier=none"], "nothing to reward"),
        (["reward.verifier=rewards.countdown"], "needs the column 'target'"),
        (["reward.verifier=absent.check"], "cannot import absent"),
        (["reward.verifier=check"], "reward.verifier must be maths, none, or a dotted path"),
    ],
)
def test_faults_come_before_the_weights(tiny, tmp_path, letters, no_weights, overrides, message):
    with pytest.raises(UserError, match=message):
        run(tiny(), tmp_path / "run", f"data.path={letters}", *overrides)


def test_a_verifier_that_raises_saves_the_run_and_names_the_row(tiny, tmp_path, letters):
    own = f"data.path={letters}", f"reward.verifier={EXAMPLES}.fails_on_z", "rollout.prompts=2", "train.steps=4"
    with pytest.raises(UserError, match="fails_on_z failed on problem 8: ValueError: no z"):
        run(tiny(), tmp_path / "run", *own)
    steps = len(metrics(tmp_path / "run"))
    assert steps and (tmp_path / "run" / "checkpoints" / f"step-{steps}").is_dir()


def test_a_resume_notices_a_changed_column(tiny, tmp_path, letters):
    own = f"data.path={letters}", f"reward.verifier={EXAMPLES}.has_letter"
    run(tiny(), tmp_path / "run", *own, "train.steps=1")
    letters.write_text(letters.read_text().replace(",z", ",y"))
    with pytest.raises(UserError, match="the content of data"):
        run(tiny(), tmp_path / "run", *own)


def test_a_target_is_not_quietly_taken_for_the_gold(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,nums,target\nMake 5,"[2, 3]",5\n')
    for name in (None, "countdown"):
        (problem,) = load_problems(DataConfig(name, path=str(tmp_path / "a.csv")), "data")
        assert (problem.gold, problem.verifier) == ("", "rewards.countdown")


@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(path.stem for path in Path("conf/method").glob("*.yaml")))
def test_every_method_learns_from_a_verifier_and_resumes(tiny, tmp_path, method):
    own = [f"method={method}", f"reward.verifier={EXAMPLES}.even_length", "reward.functions=[rewards.correctness]"]
    own += [f"teacher.name={tiny()}", "method.reward_weight=1"] if method == "distill" else []
    whole = run(tiny(), tmp_path / "whole", *own)
    assert all(0 < row["correct"] == row["reward"] < 1 and row["updates"] for row in metrics(whole))
    run(tiny(), tmp_path / "parts", *own, "train.steps=1")
    assert_same_run(run(tiny(), tmp_path / "parts", *own), whole)


@pytest.mark.slow
def test_a_verifier_from_python_and_its_samples_scored_again(tiny, tmp_path):
    rows = [{"prompt": f"Write {letter}", "letter": letter} for letter in "abcd"]
    config = configure(tiny(), tmp_path / "run", "eval=arithmetic", *EVAL, "eval.max_new_tokens=60")
    config.train.keep_shared = True
    done = trainer.train(config, data=rows, eval_data=rows, verifier=lambda text, letter: letter in text)
    samples, again = str(done.folder / done.results["samples_file"]), tmp_path / "again"
    assert main(["score", samples, "--out", str(again), "--verifier", f"{EXAMPLES}.has_letter"]) == 0
    assert 0 < results(again)["Pass@1"] == done.results["Pass@1"] < 100


def test_preflight_asks_the_verifier_about_the_solutions():
    def check(problems):
        with Grader(workers=1) as grader:
            return check_solutions("solutions", problems, grader, "data", few_shot=False)

    problems = load_problems(DataConfig("countdown", size=5), "data")
    assert check(problems).status == "pass"
    assert check([replace(problem, solution=str(problem.columns["target"])) for problem in problems]).status == "fail"
    assert check([replace(problem, verifier=None) for problem in problems]).status == "skip"


@pytest.mark.slow
@pytest.mark.parametrize("own", [["data=countdown", "data.size=20"], ["reward.verifier=none"]])
def test_a_whole_preflight(tiny, tmp_path, own):
    folder = run(tiny(), tmp_path, "command=preflight", *own)
    statuses = {row["name"]: row["status"] for row in json.loads((folder / "preflight.json").read_text())["checks"]}
    expected = ("pass", "warn") if len(own) == 2 else ("skip", "skip")
    assert (statuses["reference solutions"], statuses["correct answers"]) == expected
