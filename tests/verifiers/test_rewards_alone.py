"""Rows to which no reward applies, `log_extra`, and sets on which nothing counts as correct."""

import json
import math
from statistics import fmean, stdev

import pytest
import torch

from evaluation.__main__ import main
from rewards import RewardMix
from rewards.errors import UserError
from tests.contest import support
from tests.parts import assert_same_run, configure, metrics, results, run
from tests.verifiers.examples import patchy
from trainer import methods
from trainer.collect.advantages import assign_advantages
from trainer.collect.build import build_evaluator
from trainer.config import why_unread
from trainer.data.prompts import Prompter
from trainer.runs.beginning import plan_runtime
from trainer.types import Completion, Group, Problem

EXAMPLES = "tests.verifiers.examples"
ALONE = ["reward.verifier=none", f"reward.functions=[{EXAMPLES}.patchy]", "eval=arithmetic", "eval.limit=6"]
ALONE += ["eval.samples=6", "eval.max_new_tokens=12", "eval.temperature=1"]
METHODS = [kind for kind in vars(methods).values() if hasattr(kind, "advantages") and kind is not methods.Method]
NAN = math.nan


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def advantages(method, *rewards):
    groups = [Group(Problem("", "", ""), [Completion((1,), [2]) for _ in row], [], [], row) for row in rewards]
    assign_advantages(groups, method)
    return [[completion.advantage for completion in group.completions] for group in groups]


def test_a_row_without_a_reward_is_outside_the_mean_and_the_deviation():
    mean, spread = fmean([5, 6, 10]), stdev([5, 6, 10]) + 1e-4
    (found,) = advantages(methods.GRPO(), [5, NAN, 6, 10])
    assert found == pytest.approx([(5 - mean) / spread, 0, (6 - mean) / spread, (10 - mean) / spread])


@pytest.mark.parametrize("kind", METHODS)
def test_every_method_sees_the_smaller_group(kind):
    rows = [1, NAN, 0, 3], [NAN] * 4, [NAN, 2, NAN, NAN], [4, NAN, 4, 4], [0, 1, 2, 4]
    (a, b, c), whole = (kind().advantages(torch.tensor([row]).double())[0].tolist() for row in ([1, 0, 3], rows[-1]))
    # PPO has a baseline of its own, so it also gets the reward of a lone completion, and equal rewards.
    lone, equal = ([0, 2, 0, 0], [4, 0, 4, 4]) if kind is methods.PPO else ([0] * 4, [0] * 4)
    assert advantages(kind(), *rows) == [pytest.approx([a, 0, b, c]), [0] * 4, lone, equal, pytest.approx(whole)]


def test_log_extra_of_the_wrong_length_is_reported(caplog):
    def logs(completions, log_extra):
        log_extra("short", [1])
        for text in completions:
            log_extra("text", [text])
        return [0, 0]

    rows, extra = {name: ["a", "b"] for name in ("prompts", "completions", "row_names")}, {}
    RewardMix(["x.logs"], given={"x.logs": logs})(**rows, correct=[False] * 2, columns={}, extra=extra)
    assert extra == {"logs/text": ["a", "b"]} and "logs/short has 1 values for 2" in caplog.text


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    return run(tiny(), tmp_path_factory.mktemp("alone"), *ALONE, "checkpoint.models=best")


def test_steps_record_their_extra_columns_and_leave_rows_out(alone):
    for row in metrics(alone):
        drawn = lines(alone / "log_extra" / f"step-{row['step']}.jsonl")
        expected = patchy([one["completion"] for one in drawn], lambda *_: None)
        assert len(drawn) == 16 and [one["reward"] for one in drawn] == expected
        assert all(one["patchy/length"] == len(one["completion"]) for one in drawn)
        assert row["reward"] == pytest.approx(fmean(value for value in expected if value is not None))
        assert row["unscored"] == expected.count(None) / 16 > 0 and row["correct"] is None and row["updates"]


def test_the_held_out_reward_takes_the_place_of_pass_at_k(alone):
    after = results(alone)
    for summary in (after["baseline"], after):
        by_problem = {}
        for row in lines(alone / summary["samples_file"]):
            (value,) = patchy([row["completion"]], lambda *_: None)
            by_problem.setdefault(row["problem_id"], []).extend([] if value is None else [value])
        low, high = summary["intervals"]["Reward"]
        assert low < summary["Reward"] == pytest.approx(fmean(map(fmean, by_problem.values()))) and high > low
        assert not any("@" in key for key in summary)
    page = (alone / "report.html").read_text()
    assert f"{after['Reward']:.4f}" in page and "Pass@" not in page and "<b>wrong" not in page
    assert after["best"]["metric"] == "Reward"


@pytest.mark.slow
def test_resume_compare_and_the_other_commands(tiny, tmp_path, alone, capsys):
    run(tiny(), tmp_path / "resumed", *ALONE, "train.steps=1")
    resumed = run(tiny(), tmp_path / "resumed", *ALONE)
    assert_same_run(resumed, alone)
    assert lines(resumed / "log_extra/step-2.jsonl") == lines(alone / "log_extra/step-2.jsonl")

    scored = run(alone / "model", tmp_path / "scored", *ALONE, "command=evaluate")
    assert results(scored)["Reward"] == results(alone)["Reward"]
    other = run(tiny(), tmp_path / "other", *ALONE, "method=gspo")
    assert main(["compare", str(alone), str(other), "--out", str(tmp_path / "both.html")]) == 0
    assert f"{results(other)['Reward']:.4f}" in (tmp_path / "both.md").read_text()
    doubled = run(tiny(), tmp_path / "doubled", *ALONE, "reward.weights=[2]", "command=evaluate")
    assert main(["compare", str(alone), str(doubled), "--out", str(tmp_path / "no.html")]) == 1
    assert "measured differently: reward.weights" in capsys.readouterr().err

    tuned = results(run(tiny(), tmp_path / "sft", *ALONE, "command=sft", "sft.batch_size=2"))
    assert {"NLL", "Reward"} <= tuned.keys() & tuned["baseline"].keys()
    assert results(run(tiny(), tmp_path / "study", *ALONE, "command=diagnose"))["sha256"]


@pytest.mark.slow
def test_a_set_with_a_verifier_beside_one_without(tiny, tmp_path):
    sets = "eval.verifier=none", "eval.sets.sums={name:arithmetic,limit:3,samples:2}"
    found = results(run(tiny(), tmp_path, *ALONE[1:], *sets, "train.steps=1"))
    assert "Reward" in found and "Pass@2" in found["sets"]["sums"] and (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_faults_of_a_reward_in_an_evaluation(tiny, tmp_path):
    with pytest.raises(UserError, match="no reward function applies to any"):
        run(tiny(), tmp_path / "never", *ALONE, f"reward.functions=[{EXAMPLES}.never]")
    (path := tmp_path / "letters.csv").write_text("prompt,letter\nWrite a,a\nWrite z,z\n")
    own = f"eval.path={path}", f"reward.functions=[{EXAMPLES}.fails_on_z_prompts]", "command=evaluate"
    with pytest.raises(UserError, match="fails_on_z_prompts failed on 2: ZeroDivisionError"):
        run(tiny(), tmp_path / "fails", *ALONE, *own)


def test_an_evaluation_reads_the_rewards_only_if_it_may_measure_them(tiny):
    def unread(*overrides):
        return why_unread(configure(tiny(), "unused", "command=evaluate", *overrides), "reward.functions")

    assert unread("eval=arithmetic") and not unread("eval=arithmetic", "eval.verifier=none")
    assert not unread("eval=none", "eval.name=me/prompts")


def test_rewards_beside_a_file_with_answers_are_not_ignored_in_silence(tiny, tmp_path, caplog):
    (path := tmp_path / "sums.csv").write_text("problem,answer\n1+1,2\n")
    runtime = plan_runtime(
        configure(tiny(), tmp_path / "run", "command=evaluate", f"eval.path={path}", "eval.max_new_tokens=4")
    )
    build_evaluator(runtime, Prompter(runtime.config.prompt, runtime.model.info.tokenizer))
    assert "reward.functions has no effect" in caplog.text


@pytest.mark.slow
def test_a_validation_set_is_measured_as_the_training_data_is(tiny, tmp_path):
    own = "data.verifier=none", "train.holdout=3", "train.steps=1", "checkpoint.models=best"
    found = results(run(tiny(), tmp_path, *ALONE[1:], *own))
    assert found["best"]["metric"] == "Reward" and "Pass@1" not in found


@pytest.mark.slow
def test_distillation_on_prompts_alone(tiny, tmp_path):
    found = results(run(tiny(), tmp_path, *ALONE, "method=distill", f"teacher.name={tiny()}", "train.steps=1"))
    assert {"Reward", "teacher_kl"} <= found.keys()


@pytest.mark.slow
def test_a_contest_by_reward(tiny, tmp_path):
    own = "reward.verifier=none", "reward.functions=[tests.parts.letters]", "contest.metric=Reward", "train.steps=1"
    small = "contest.methods=[grpo,copy]", "contest.lrs=[1e-2]", "contest.seeds=2", "rollout.group_size=8"
    folder = support.run(support.arguments(tiny(), tmp_path, *own, *small))
    assert support.verdicts(folder)["metric"] == "Reward" and "Reward" in (folder / "report.html").read_text()
