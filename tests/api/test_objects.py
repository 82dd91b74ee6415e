"""Objects do what the command line's names do, and have names that tell them apart."""

import copy
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from datasets import Dataset, DatasetDict

import rewards
import trainer
from evaluation.files.runs import load_run
from evaluation.stats.arms import group_seeds
from tests.parts import SMALL_EVAL, arguments, assert_same_run, letters, metrics, results, run
from trainer import UserError, methods
from trainer.api.objects import adopt_objects
from trainer.cli.files import CONF
from trainer.data import arithmetic
from trainer.runs.checkpoint import read_state

ROWS, HELD_OUT = arithmetic.generate("train")[:10], arithmetic.generate("test")[:5]


@pytest.fixture(scope="module")
def loaded(tiny):
    return trainer.load_config(*arguments(tiny(), "null", *SMALL_EVAL))


@pytest.fixture
def config(loaded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy.deepcopy(loaded)


def named(**objects):
    config = trainer.Config()
    adopt_objects(config, **dict.fromkeys(("rewards", "data", "eval_data", "method", "on_step")) | objects)
    return config


def scaled(scale):
    def reward(completions):
        return [scale * value for value in letters(completions)]

    return reward


def test_objects_give_the_run_that_names_give(tiny, config, tmp_path):
    before, seen = copy.deepcopy(config), []
    objects = {"data": Dataset.from_list(ROWS), "eval_data": HELD_OUT, "method": methods.GSPO()}
    result = trainer.train(
        config, rewards={"letters": lambda completions: letters(completions)}, **objects, on_step=seen.append
    )
    expected = run(tiny(), tmp_path / "names", *SMALL_EVAL, "method=gspo")
    assert_same_run(result.folder, expected)
    first, last = metrics(result.folder, times=True)
    scores = {f"eval/{name}": value for name, value in result.results.items() if "@" in name}
    assert result.results == results(expected) and seen == [first, last | scores]
    assert config == before and result.folder.is_relative_to(tmp_path / "outputs")

    config.model.name = result.folder / "model"
    scored = trainer.evaluate(config, eval_data=pd.DataFrame(HELD_OUT))
    samples = [(one.folder / one.results["samples_file"]).read_text() for one in (scored, result)]
    assert scored.folder != result.folder and samples[0] == samples[1]


@pytest.mark.slow
def test_a_run_with_objects_stops_resumes_and_compares(config, tmp_path, monkeypatch):
    @dataclass
    class Own:
        power: int = 1
        average, support_size = "token", 0

        def advantages(self, rewards):
            return (rewards - rewards.mean(1, keepdim=True)) ** self.power

        def loss(self, scores, batch):
            return -batch.spread(batch.advantages) * scores.logp

    def train(folder, scale=2, **changes):
        config.output_dir, config.eval.name = tmp_path / folder, None
        both = [lambda completions: scaled(scale)(completions), lambda gold: [len(text) for text in gold]]
        return trainer.train(config, **{"rewards": both, "data": ROWS, "method": Own()} | changes)

    with pytest.raises(ZeroDivisionError):
        train("a", on_step=lambda row: 1 / 0)
    assert read_state(tmp_path / "a/checkpoints/step-1")["step"] == 1
    for changes, key in [
        ({"scale": 3}, "reward.functions"),
        ({"data": ROWS[1:]}, "data.name"),
        ({"method": Own(3)}, "power"),
    ]:
        with pytest.raises(UserError, match=f"differs in .*{key}"):
            train("a", **changes)
    seen = []
    resumed = train("a", on_step=seen.append)
    assert [row["step"] for row in seen] == [2] and seen[0]["reward/lambda_1"] != seen[0]["reward/lambda_2"]
    assert_same_run(resumed.folder, train("whole").folder)

    config.seed = 1
    folders = [resumed.folder, train("seed").folder, train("other", scale=3).folder]
    assert [len(arm.runs) for arm in group_seeds([load_run(folder) for folder in folders])] == [2, 1]
    monkeypatch.setattr("trainer.model.build.load_model", None)
    assert train("seed").results == results(tmp_path / "seed")


@pytest.mark.slow
def test_sft_takes_rows_and_a_callback(tiny, tmp_path):
    keys, seen = ["command=sft", "sft.holdout=2", "sft.batch_size=2"], []
    config = trainer.load_config(*arguments(tiny(), tmp_path / "a", *keys, *SMALL_EVAL[1:]))
    result = trainer.train(config, data=ROWS, eval_data=HELD_OUT, on_step=seen.append)
    expected = run(tiny(), tmp_path / "b", *keys, *SMALL_EVAL)
    assert_same_run(result.folder, expected)
    assert result.results == results(expected) and "Pass@1" in result.results and len(seen) == 2


@pytest.mark.parametrize("file", sorted(CONF.glob("method/*.yaml")), ids=lambda file: file.stem)
def test_a_built_in_method_is_recorded_as_its_preset(file):
    preset = yaml.safe_load(file.read_text())
    preset = preset.get("method", preset)
    assert named(method=getattr(methods, preset["_target_"].rpartition(".")[2])()).method == preset


def test_functions_that_differ_have_names_that_differ():
    class Scaled:
        def __init__(self, scale):
            self.scale = scale

        def __call__(self, completions):
            return scaled(self.scale)(completions)

    def functions():
        settings = [
            scaled(1),
            scaled(2),
            scaled(np.float32(3)),
            scaled((1, 2)),
            Scaled(1),
            Scaled(2),
            Scaled(1).__call__,
        ]
        partials = [partial(letters, unit=1), partial(letters, unit=2)]
        defaults = [lambda completions, n=n: [n] for n in range(2)]
        return [*settings, *partials, *defaults, lambda gold: [0], lambda gold: [1], lambda prompts: [1]]

    first, second = ([named(rewards=one).reward.functions[0] for one in functions()] for _ in range(2))
    assert first == second and len(set(first)) == len(first)
    assert named(rewards={first[0]: letters}).reward.functions == first[:1]
    imported = named(rewards=[rewards.correctness, letters, "mine.reward"]).reward.functions
    assert imported == ["rewards.correctness", "tests.parts.letters", "mine.reward"]


def test_a_name_outlasts_the_functions_state_and_holds_no_secret():
    calls, count, key = [], 0, "secret"

    def reward():
        nonlocal count
        count += 1
        calls.append(key)

    before = named(rewards=reward).reward.functions
    reward()
    assert named(rewards=reward).reward.functions == before and key not in before[0].rpartition(".")[2]


def test_a_lambda_has_its_name_in_every_process():
    code = "print(function_name(lambda texts: [w for text in texts if text in {'a', 'b', 'c'}]))"
    names = [
        subprocess.check_output(
            [sys.executable, "-c", f"from trainer.api.names import function_name\n{start}\n{code}"],
            cwd=CONF.parent,
            env={"PYTHONHASHSEED": str(seed)},
        )
        for seed, start in enumerate(["w = 1", "w = 0\nw += 1", "w = 2"])
    ]
    assert names[0] == names[1] != names[2]


def test_rows_have_one_name_in_every_container():
    rows = [{"problem": "1+1?", "answer": 2, "tag": "a"}, {"answer": 4, "problem": "2+2?"}]
    arrays = [row | {"answer": np.int64(row["answer"])} for row in rows]
    forms = [rows, iter(rows), arrays, pd.DataFrame(rows), Dataset.from_list(rows).with_format("torch")]
    assert len({named(data=form).data.name for form in forms}) == 1
    assert named(data=[rows[0] | {"tag": "b"}, rows[1]]).data.name != named(data=rows).data.name


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"rewards": [3]}, "3 is not a function"),
        ({"rewards": []}, "reward.functions must be"),
        ({"rewards": {"a.b": letters}}, "name 'a.b'"),
        ({"rewards": [letters, letters]}, "twice"),
        ({"data": "mine.csv"}, "data.path"),
        ({"eval_data": DatasetDict()}, "eval_data=.*one split"),
        ({"data": []}, "no rows"),
        ({"data": [ROWS[0], "2+2?"]}, "row 2: expected named columns"),
        ({"data": [ROWS[0], {"problem": "2+2?"}]}, "row 2: no gold"),
        ({"method": "gspo"}, "method=gspo"),
        ({"method": methods.GSPO}, r"GSPO\(\)"),
        ({"method": object()}, "lacks .*advantages"),
        ({"on_step": []}, "on_step="),
    ],
)
def test_a_bad_object_is_named_and_leaves_nothing(config, tmp_path, objects, message):
    with pytest.raises(UserError, match=message):
        trainer.train(config, **objects)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("optim.lr", "1e-6", "optim.lr must be a number"),
        ("optim.lr", -1, "optim.lr must be 0 or more"),
        ("rollout.group_sise", 4, "did you mean rollout.group_size"),
        ("train.steps", 2.5, "whole number"),
        ("train.epochs", True, "whole number"),
        ("seed", None, "whole number"),
        ("rollout.stop", "</answer>", "must be a list"),
        ("reward.functions", [letters], "rewards="),
        ("method", methods.GSPO(), "method="),
        ("optim", {"lr": 1e-6}, "OptimConfig"),
        ("curriculum.stages", [{"step": 2}], "curriculum.stages.0.steps"),
        ("command", "diagnose", "command line"),
        ("data.name", "in-memory#12345678", "pass them again"),
    ],
)
def test_a_config_changed_by_hand_is_checked(config, key, value, message):
    section, _, name = key.rpartition(".")
    setattr(getattr(config, section) if section else config, name, value)
    with pytest.raises(UserError, match=message):
        trainer.train(config)


@pytest.mark.slow
def test_values_as_python_users_write_them(tiny, config, tmp_path):
    config.optim.lr, config.optim.betas, config.train.steps = np.float64(1e-3), (0.9, 0.95), np.int64(2)
    config.model.name, config.output_dir, config.rollout.temperature = Path(tiny()), tmp_path / "a", 1
    folders = trainer.train(config).folder, run(tiny(), tmp_path / "b", *SMALL_EVAL)
    first, second = ((folder / "config.yaml").read_text().replace(str(folder), "") for folder in folders)
    assert first == second


def test_warnings_of_unread_keys_know_of_the_objects(caplog, monkeypatch):
    monkeypatch.setattr("trainer.api.execute", lambda *_: None)
    config = trainer.load_config("eval=none", "eval.samples=4", "method=gspo")
    trainer.train(config, eval_data=HELD_OUT)
    assert not caplog.messages
    config.adapter.rank = 4
    trainer.train(config, method=methods.GRPO())
    assert [message.split()[0] for message in caplog.messages] == ["method=gspo", "eval.samples", "adapter.rank"]
    caplog.clear()
    trainer.evaluate(trainer.Config(), data=ROWS, rewards=letters, on_step=print)
    assert [message.split()[0] for message in caplog.messages] == ["rewards=", "data=", "on_step="]
    assert "eval_data=" in caplog.messages[1]
