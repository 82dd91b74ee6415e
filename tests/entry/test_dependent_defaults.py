"""The defaults that follow other keys, and what a run, a sweep or a contest that has begun keeps."""

import json
import pickle
import shlex
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

import trainer
from rewards.errors import UserError
from trainer.cli.compose import compose_jobs, compose_plan
from trainer.config import Config
from trainer.contest.design import plan_contest
from trainer.contest.folder import design_keys
from trainer.runs.defaults import with_command


def compose(line):
    (config,) = compose_jobs(shlex.split(line))
    return config


def begin(folder, config, former=False):
    """Write the folder of a run that has made a step. A `former` one is from before these defaults."""
    record = asdict(config) | {"format_version": 1, "run": {}}
    if former:
        del record["train"]["keep_shared"], record["reward"]["former_verifiers"], record["data"]["mend_backslashes"]
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(record))
    (folder / "metrics.jsonl").write_text('{"step": 1}\n')


@pytest.fixture
def called(monkeypatch):
    """Make `trainer.train` and `trainer.evaluate` return the config that they would run."""
    monkeypatch.setattr("trainer.api.execute", lambda config, objects: config)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("line", "rate"),
    [
        ("", 1e-6),
        ("adapter=lora", 1e-5),
        ("adapter.name=qlora optim=muon", 1e-5),
        ("adapter=lora optim.name=dimuon", 3e-4),
        ("command=sft", 1e-5),
        ("command=sft adapter=lora", 1e-4),
        ("adapter=lora optim.lr=1e-6", 1e-6),
        ("experiment=staged_grpo", 5e-6),
        ("experiment=budget adapter=lora", 1e-5),
    ],
)
def test_the_rate_suits_the_adapter_and_the_optimiser_unless_it_is_chosen(line, rate):
    assert compose(line).optim.lr == rate


@pytest.mark.slow
def test_a_value_in_a_file_that_another_builds_on_is_chosen(tmp_path):
    (tmp_path / "experiment").mkdir()
    for name, text in {"base": "optim: {lr: 1.0e-6}\neval: {max_new_tokens: 9}", "mine": "defaults: [base]"}.items():
        (tmp_path / f"experiment/{name}.yaml").write_text(f"# @package _global_\n{text}")
    config = compose(f"--config-dir {tmp_path} experiment=mine adapter=lora")
    assert (config.optim.lr, config.eval.max_new_tokens) == (1e-6, 9)


@pytest.mark.slow
def test_other_keys_see_the_default_that_is_used():
    assert compose("adapter=lora 'output_dir=runs/${optim.lr}'").output_dir.endswith("runs/1e-05")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("make", [trainer.load_config, Config])
def test_the_defaults_follow_edits_by_hand(called, make):
    config = make()
    config.adapter.name, config.rollout.max_new_tokens = "lora", 3500
    ran = trainer.train(config)
    assert (ran.optim.lr, ran.eval.max_new_tokens, config.optim.lr) == (1e-5, 3500, 1e-6)
    assert with_command(config, "sft").optim.lr == 1e-4
    config.optim.lr, config.eval.max_new_tokens = 1e-6, 2000  # a rate that is set counts, even if it is no change
    ran = trainer.train(config)
    assert (ran.optim.lr, ran.eval.max_new_tokens) == (1e-6, 2000)


def test_a_pickled_config_keeps_its_open_keys_and_its_chosen_ones(called):
    config = trainer.load_config()
    config.eval.max_new_tokens = 3000
    config = pickle.loads(pickle.dumps(config))
    config.adapter.name, config.rollout.max_new_tokens = "lora", 3500
    ran = trainer.train(config)
    assert (ran.optim.lr, ran.eval.max_new_tokens) == (1e-5, 3000)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("line", "tokens"),
    [
        ("rollout.max_new_tokens=256", 3000),
        ("curriculum.stages=[{steps:1},{steps:1,max_new_tokens:8000}]", 8000),
        ("experiment=quickstart rollout.max_new_tokens=64", 64),
        ("rollout.max_new_tokens=8000 eval.max_new_tokens=3000", 3000),
    ],
)
def test_an_evaluation_has_as_much_room_as_training(line, tokens):
    sets = compose(f"{line} eval.sets.more.name=arithmetic").eval.every_set().values()
    assert [one.max_new_tokens for one in sets] == [tokens] * 2


def test_an_environments_rewards_count_unless_others_are_listed(called):
    both = ["rewards.correctness", "rewards.environment"]
    assert compose("rollout.env=my.Game").reward.functions == both
    assert trainer.train(trainer.load_config(), env="my.Game").reward.functions == both
    assert trainer.train(trainer.load_config(), env="my.Game", rewards=both[:1]).reward.functions == both[:1]
    config = trainer.load_config("reward.functions=[rewards.environment]")
    assert trainer.train(config, env="my.Game").reward.functions == both[1:]
    with pytest.raises(UserError, match="there is no environment"):
        trainer.train(config)


NEW = "adapter=lora rollout.max_new_tokens=3500 rollout.env=my.Game"
FORMER = f"{NEW} optim.lr=1e-6 eval.max_new_tokens=3000 reward.functions=[rewards.correctness]"


def dependent(config):
    return config.optim.lr, config.eval.max_new_tokens, len(config.reward.functions), config.train.keep_shared


def test_a_run_keeps_what_it_began_with(called, tmp_path):
    begin(tmp_path / "run", compose(FORMER), former=True)
    config = trainer.load_config(*NEW.split())
    config.output_dir = str(tmp_path / "run")
    resumed = compose(f"{NEW} output_dir={config.output_dir}")
    assert dependent(resumed) == dependent(trainer.train(config)) == (1e-6, 3000, 1, True)
    assert resumed.reward.former_verifiers and not resumed.data.mend_backslashes
    resumed.output_dir = str(tmp_path / "another")
    assert dependent(trainer.train(resumed)) == (1e-5, 3500, 2, False)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("former", [True, False])
def test_the_later_jobs_of_a_sweep_are_like_its_first(tmp_path, former):
    begin(tmp_path / "seed=0", compose(FORMER), former)
    _, waiting = compose_plan([*NEW.split(), "-m", "seed=0,1", f"output_dir={tmp_path}"]).jobs
    (in_its_process,) = compose_jobs(waiting.overrides)
    assert dependent(waiting.config) == ((1e-6, 3000, 1, True) if former else (1e-5, 3500, 2, False))
    if former:
        assert dependent(in_its_process) == dependent(waiting.config)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("stored", "centres"), [(1e-6, ["1e-06"] * 3), (None, ["1e-06", "1e-05", "0.0003"])], ids=["former", "new"]
)
def test_each_arm_of_a_contest_is_tuned_around_its_own_rate(tmp_path, stored, centres):
    arms = 'contest.methods=[grpo,"grpo adapter=lora","grpo adapter=lora optim=dimuon"]'
    line = f"command=contest train.steps=8 '{arms}'"
    config = compose(line)
    begin(tmp_path / "tuning/grpo/seed=1", config, former=bool(stored))
    design = design_keys(config) | {"optim.lr": stored}
    (tmp_path / "contest.json").write_text(json.dumps({"format_version": 1, "design": design}))
    config = compose(f"{line} output_dir={tmp_path}")
    assert [arm.grid["optim.lr"][2] for arm in plan_contest(config).arms] == centres
    assert config.train.keep_shared == bool(stored)


@pytest.mark.parametrize(
    ("stored", "line", "expected"),
    [
        ((2.5e-5, 25), "", (2.5e-5, 25)),
        ((2.5e-5, 25), "train.steps=50", (2.5e-5, 50)),
        ((2.5e-5, 25), f"--config-dir {Path(__file__).parents[2]}/examples experiment=show_working", (2.5e-5, 25)),
        ((3e-6, 25), "optim.lr=3e-6", (3e-6, 25)),
        ((2.5e-5, 25), "optim.lr=1e-5", (1e-5, 25)),  # The run's folder then refuses this rate.
        ((1e-5, 25), "", (1e-5, 36)),
        ((2.5e-5, 36), "optim.lr=2.5e-5", (2.5e-5, 36)),
    ],
)
def test_a_folder_keeps_the_former_values_of_its_preset(stored, line, expected, tmp_path, caplog):
    begun = Config()
    begun.optim.lr, begun.train.steps = stored
    begin(tmp_path / "seed=0", begun)
    single = compose(f"experiment=quickstart {line} output_dir='\"{tmp_path}/seed=0\"'")
    old, new = compose_jobs(shlex.split(f"-m experiment=quickstart {line} seed=0,1 output_dir={tmp_path}"))
    assert (single.optim.lr, single.train.steps) == (old.optim.lr, old.train.steps) == expected
    assert ("keeps the values it began with" in caplog.text) == (expected[1] != 36)
    fresh = compose(f"experiment=quickstart {line}")
    assert (new.optim, new.train) == (fresh.optim, fresh.train)


def test_an_evaluation_asks_a_model_as_its_run_did(called, tmp_path):
    trained = compose(
        r"""prompt=few_shot data=gsm8k 'prompt.system="Say \${x}."' reward.answer=boxed rollout.stop=[END] """
        "rollout.max_new_tokens=5000"
    )
    begin(tmp_path / "run", trained)
    line = f"command=evaluate model.name={tmp_path}/run/model"
    by_hand = trainer.load_config()
    by_hand.model.name = tmp_path / "run/checkpoints/step-1"
    for config in compose(line), trainer.evaluate(by_hand):
        assert (config.prompt, config.data, config.rollout.stop) == (trained.prompt, trained.data, ["END"])
        assert (config.reward.answer, config.eval.max_new_tokens) == ("boxed", 5000)
    chosen = compose(f"{line} prompt=chat reward.answer=marked")
    assert (chosen.prompt, chosen.reward.answer, chosen.rollout.stop) == (Config().prompt, "marked", ["END"])


@pytest.mark.slow
def test_a_models_record_does_not_choose_the_code_that_runs(tmp_path):
    for name, tool in {"shipped": "trainer.envs.calculator", "own": "my.search"}.items():
        begin(tmp_path / name, compose(f"rollout.tools=[{tool}]"))
        (tmp_path / name / "model").mkdir()
    assert compose(f"command=evaluate model.name={tmp_path}/shipped/model").rollout.tools == ["trainer.envs.calculator"]
    with pytest.raises(UserError, match=r"Add 'rollout.tools=\[my.search\]'"):
        trainer.evaluate(trainer.load_config(f"model.name={tmp_path}/own/model", f"output_dir={tmp_path}/out"))
