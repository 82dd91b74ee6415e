"""An environment's arguments, and the seeds that it gets in place of data."""

import json

import pytest

import trainer
from rewards.errors import UserError
from tests.contest import support as contest
from tests.envs.support import CHAT, ECHO
from tests.parts import assert_same_run, configure, metrics, results, run, run_arguments
from trainer.cli.compose import compose_jobs
from trainer.config import Config
from trainer.envs import Step
from trainer.runs.beginning import plan_runtime

MATH, MATH_500 = Config().data.name, Config().eval.name
ENV = "rollout.env=tests.envs.test_arguments.Pays"
SHORT = [*CHAT, "hardware=cpu", "hardware.kernels=torch", "rollout.prompts=2", "rollout.group_size=2", "train.steps=1"]
SHORT += [
    "train.minibatches=1",
    "rollout.max_new_tokens=99",
    "eval.max_new_tokens=99",
    "eval.samples=2",
    "eval.limit=3",
]
SHORT += [one for one in ECHO if one.startswith("rollout.stop")]


class Pays:
    def __init__(self, amount=1, notes=()):
        self.amount = float(amount)
        if notes:
            notes.pop()  # This would fail for the second episode, if episodes shared the list.

    def reset(self, seed):
        return f"Seed {seed}"

    def step(self, reply):
        return Step(reward=self.amount)


class Varies(Pays):
    def step(self, reply):
        return Step(reward=self.amount * len(reply))


class Needy(Pays):
    def __init__(self, amount):
        super().__init__(amount)


class Hints(Pays):
    def reset(self, problem):
        return " Be careful."


class Silent(Pays):
    def reset(self):
        return None


def other(name):
    return f"rollout.env=tests.envs.test_arguments.{name}"


def samples(folder):
    return [json.loads(line) for line in (folder / results(folder)["samples_file"]).read_text().splitlines()]


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([ENV, "rollout.env_args.amuont=2"], "unknown key rollout.env_args.amuont.*did you mean amount"),
        ([ENV, "eval=seeds", "eval.env_args.amuont=2"], "unknown key eval.env_args.amuont"),
        ([ENV, "rollout.env_args.amount=much"], "could not be made: ValueError.*'amount': 'much'"),
        ([ENV, "rollout.env_args.amount='db://db/x?sig=hunter22'"], "^(?!.*hunter22).*Its arguments were"),
        ([other("Needy")], "'amount'.*set it in rollout.env_args"),
        ([other("Hints"), "data=seeds"], "'problem'.*set data= or data.path"),
        ([other("Silent"), "eval=seeds"], "gave no text.*set eval= or eval.path"),
        (["data=seeds"], "name one in rollout.env"),
    ],
)
def test_a_mistake_shows_before_any_weights_load(tiny, overrides, message):
    with pytest.raises(UserError, match=message):
        plan_runtime(configure(tiny("qwen2"), "unused", *CHAT, *overrides))


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("overrides", "data", "held_out"),
    [
        ([], MATH, MATH_500),
        ([ENV], "seeds", "seeds"),
        ([ENV, "command=evaluate"], "seeds", "seeds"),
        ([ENV, "data=seeds"], "seeds", "seeds"),
        ([ENV, "command=sft", "sft.evaluate=true"], MATH, "seeds"),
        ([ENV, "eval=none"], "seeds", None),
        ([ENV, "eval=math500"], "seeds", MATH_500),
        ([ENV, "data=math"], MATH, MATH_500),
        ([ENV, "data.path=rows.csv"], MATH, MATH_500),
        ([ENV, "experiment=quickstart"], "arithmetic", "arithmetic"),
    ],
)
def test_seeds_replace_only_sets_that_nobody_chose(overrides, data, held_out):
    (config,) = compose_jobs(overrides)
    assert (config.data.name, config.eval.name) == (data, held_out)


def test_a_run_needs_no_data_and_evaluates_with_its_own_arguments(tiny, tmp_path):
    given = [ENV, "rollout.env_args={amount:2,notes:[a]}", "eval.env_args.amount=5"]
    folder = run_arguments([*SHORT, f"model.name={tiny('qwen2')}", *given], tmp_path)
    assert metrics(folder)[0]["reward"] == 2 and results(folder)["Reward"] == 5
    assert results(folder)["measured"]["sampling"]["env_args"] == {"amount": 5, "notes": ["a"]}
    assert {sample["transcript"][0]["content"] for sample in samples(folder)} == {"Seed 1", "Seed 3", "Seed 5"}


@pytest.mark.slow
def test_in_python_training_and_evaluation_share_no_seed(tiny, tmp_path):
    seen = []

    class Noting(Pays):
        def reset(self, seed):
            seen.append(seed)
            return "Go."

    sizes = ["data.size=6", "train.steps=3", "rollout.env_args.amount=3", f"output_dir={tmp_path}"]
    done = trainer.train(trainer.load_config(*SHORT, f"model.name={tiny('qwen2')}", *sizes), env=Noting)
    held_out = {int(sample["problem_id"]) for sample in samples(done.folder)}
    assert len(held_out) == 3 and len(set(seen) - held_out) == 6 and done.results["Reward"] == 3


@pytest.mark.slow
def test_a_run_and_a_sweep_that_began_on_math_go_on_with_it(tiny, tmp_path):
    job = run(tiny("qwen2"), tmp_path / "seed=0", *CHAT, ENV, "train.steps=1")
    record = (job / "config.yaml").read_text().replace("name: arithmetic", f"name: {MATH}")
    (job / "config.yaml").write_text(record.replace("  env_args: {}\n", ""))
    assert compose_jobs([ENV, "eval=none", f"output_dir={job}"])[0].data.name == MATH
    jobs = compose_jobs(["-m", "seed=0,1", ENV, "eval=none", f"output_dir={tmp_path}"])
    assert [config.data.name for config in jobs] == [MATH, MATH]


@pytest.mark.slow
def test_a_resume_is_exact_and_needs_the_same_arguments(tiny, tmp_path):
    line = [*SHORT, f"model.name={tiny('qwen2')}", other("Varies"), "train.steps=2", "rollout.env_args.amount=2"]
    run_arguments([*line, "train.stop_after=1"], tmp_path / "cut")
    with pytest.raises(UserError, match=r"rollout.env_args.amount \(2, now 3\)"):
        run_arguments([*line, "rollout.env_args.amount=3"], tmp_path / "cut")
    assert_same_run(run_arguments(line, tmp_path / "cut"), run_arguments(line, tmp_path / "whole"))

    again = [*SHORT, "command=evaluate", f"model.name={tmp_path}/cut/model", other("Varies")]
    with pytest.raises(UserError, match="Add 'rollout.env_args={amount:2}'"):
        run_arguments(again, tmp_path / "refused")
    folder = run_arguments([*again, "rollout.env_args.amount=2"], tmp_path / "again")
    assert results(folder)["Reward"] == results(tmp_path / "cut")["Reward"]


@pytest.mark.slow
def test_a_preflight_takes_seeds(tiny, tmp_path, capsys):
    run_arguments([*SHORT, f"model.name={tiny('qwen2')}", other("Varies"), "command=preflight"], tmp_path)
    assert "training step" in capsys.readouterr().out


@pytest.mark.slow
def test_the_arms_of_a_contest_may_train_with_their_own_arguments(tiny, tmp_path):
    arms = "contest.methods=[grpo,'grpo rollout.env_args.amount=9']"
    line = [*SHORT, f"model.name={tiny('qwen2')}", ENV, "command=contest", arms, "contest.metric=Reward"]
    line += ["contest.lrs=[1e-5]", "contest.widen=0", "contest.seeds=2", "contest.control=false"]
    line += [f"output_dir={tmp_path}", "contest.holdout=4"]
    with pytest.raises(UserError, match="set eval.env_args.amount"):
        contest.run(line)
    contest.run([*line, "eval.env_args.amount=4"])
    runs = [file.parent for file in tmp_path.rglob("metrics.jsonl") if file.stat().st_size]
    assert {(metrics(one)[0]["reward"], results(one)["Reward"]) for one in runs} == {(1, 4), (9, 4)}
