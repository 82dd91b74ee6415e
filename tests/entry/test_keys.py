"""Every fact of a key stands on its field, so adding a key changes one file."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest

import rewards
from evaluation.files.keys import flatten
from evaluation.metrics.clusters import SIMILARITIES
from rewards.errors import UserError
from trainer.config import CHOICES, KEYS, LAUNCH, Config, check_config, check_value, free_keys, typed_config
from trainer.config.table import _list_keys

ROOT = Path(__file__).resolve().parents[2]

NEW_FIELDS = """
    patience: Count = key(3, "How long to wait", unread=[NO_STEPS])
    chatter: str = key("low", "How much to say", choices=("low", "high"), may_differ=PER_LAUNCH)
"""
# `begin` writes a run's folder after its first step, or claims that folder to resume it.
WRITE = """
import sys
from pathlib import Path
from trainer.config import Config
from trainer.runs.folder import RunFolder, metrics_lines

def begin(name, seed=0, **train):
    config = Config(output_dir=name, seed=seed)
    vars(config.train).update(train)
    facts = {"method": "quatro", "steps": 2, "weights": [], "sampler": "builtin", "kernels": {"optimizer": "fused"}}
    folder = RunFolder(config, facts | {"hashes": {}})
    try:
        folder.claim()
        if not metrics_lines(folder.path):
            folder.rewind(0)
            folder.log({"step": 1})
    finally:
        folder.release()
"""
USE = """
import pytest, trainer
from docs import keys
from evaluation.files.runs import load_run
from evaluation.stats.arms import group_seeds
from trainer.config import LAUNCH, free_keys, keys_help, why_unread

assert Path(trainer.__file__).is_relative_to(Path.cwd())
config = trainer.load_config("train.patience=5", "command=evaluate")
assert config.train.patience == 5
assert why_unread(config, "train.patience") and not why_unread(Config(), "train.patience")
mistakes = {"patience=0": "train.patience must be 1 or more", "chatter=hihg": "did you mean high"}
for override, said in mistakes.items():
    with pytest.raises(trainer.UserError, match=said):
        trainer.load_config(f"train.{override}")
assert "patience" in keys_help() and "| `train.patience` | `3` | How long to wait |" in keys.page()
assert "train.chatter" in free_keys(LAUNCH) and "train.patience" not in free_keys(LAUNCH)

begin("old", chatter="high")
with pytest.raises(trainer.UserError, match=r"differs in train.patience \\(3, now 5\\)"):
    begin("old", patience=5)

def arms(*folders):
    runs = [load_run(Path(folder)) for folder in folders]
    return {arm.name.removesuffix(" (unfinished)"): len(arm.runs) for arm in group_seeds(runs)}

begin("same", seed=1, chatter="high")
begin("other", seed=2, patience=5)
assert arms("old", "same") == arms("same", "old") == {"quatro": 2}
assert arms("old", "other") == {"patience=3": 1, "patience=5": 1}
"""


@pytest.mark.slow
def test_adding_a_key_changes_one_file(tmp_path):
    def python(code, path):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
        done = subprocess.run(
            [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert not done.returncode, done.stderr

    python(WRITE + "begin('old')", [ROOT])
    for package in ("trainer", "conf"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    file, head = tmp_path / "trainer/config/training.py", "class TrainConfig(Section):"
    file.write_text(file.read_text().replace(head, head + NEW_FIELDS))
    python(WRITE + USE, [tmp_path, ROOT])


def test_a_key_without_a_description_is_refused():
    @dataclass
    class Bare:
        steps: int = 0

    with pytest.raises(ValueError, match=r"declare bare\.steps as `key\(default, description\)`"):
        _list_keys(Bare(), "bare.")


def test_every_number_has_a_range():
    numbers = [name.replace("*", "0") for name, key in KEYS.items() if re.search(r"\b(int|float)\b", str(key.type))]
    may_be_negative = ("reward.weights", "reward.clamp", "judge.scale")
    numbers = [name for name in numbers if name not in may_be_negative]
    assert {"seed", "kl.target", "curriculum.stages.0.prompts"} <= set(numbers)
    for name in numbers:
        with pytest.raises(UserError, match=rf"{re.escape(name)} must be (. or more|above .)"):
            check_value(name, [-1, -1] if name in ("optim.betas", "contest.lrs", "contest.updates") else -1)


def test_a_config_is_checked_key_by_key():
    config = Config()
    for key, value in flatten(asdict(config)).items():
        if type(value) in (int, float) and not key.startswith("method."):
            section, _, name = key.rpartition(".")
            owner = getattr(config, section) if section else config
            setattr(owner, name, -1)
            with pytest.raises(UserError, match=re.escape(key)):
                check_config(config)
            setattr(owner, name, value)


def test_the_command_line_may_give_a_number_as_text_but_not_a_switch():
    config = typed_config({"train": {"steps": "5"}, "data": {"subset": 2024}, "optim": {"lr": 1}})
    assert (config.train.steps, config.data.subset, repr(config.optim.lr)) == (5, "2024", "1.0")
    with pytest.raises(UserError, match="train.steps must be a whole number, not true"):
        typed_config({"train": {"steps": True}})


def test_the_choices_are_those_of_the_packages_that_use_them():
    assert set(CHOICES["reward.answer"]) == set(rewards.ANSWER_MODES)
    assert set(CHOICES["eval.similarity"]) == set(SIMILARITIES)


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs/config.md").read_text()
    assert [key for key in flatten(asdict(Config()), deep=True) if f"`{key}`" not in manual] == []


def test_the_keys_that_name_a_launch_are_those_of_the_release():
    """If one of these keys joined the name, a user's next launch would start a new run in place of resuming."""
    released = """curriculum.stop_after hardware hardware.cache_gb hardware.gradient_checkpointing hardware.kernels
        hardware.pass_tokens hardware.sample_rows hardware.strategy train.accept_edits train.max_seconds
        train.micro_batch_tokens train.steps train.stop_after"""
    assert sorted(free_keys(LAUNCH)) == released.split()
