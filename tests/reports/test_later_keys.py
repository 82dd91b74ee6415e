"""A key that a later release adds does not part old and new seeds of one recipe."""

from copy import deepcopy
from dataclasses import asdict
from pathlib import Path

import pytest

import rewards
from evaluation.files.keys import flatten
from evaluation.files.runs import Run
from evaluation.files.upgrade import FORMER_SWITCHES, upgrade
from evaluation.stats import arms
from trainer.api.names import function_name
from trainer.config import Config, StageConfig, comparison_facts, defaults_of
from trainer.methods import Quatro

# The keys of the first release. This never changes.
RELEASED = {
    "model": "name revision stop_tokens fast",
    "hardware": """device precision attention optimizer gradient_checkpointing strategy sample_rows cache_gb
        cuda_graphs compile native""",
    "data": "name subset split path limit problem_column answer_column filter",
    "eval": """name subset split path limit problem_column answer_column samples every max_new_tokens temperature
        top_p similarity threshold""",
    "prompt": "style system thinking max_tokens shots",
    "optim": "name lr betas eps weight_decay max_grad_norm schedule warmup",
    "adapter": "name rank alpha dropout targets merge",
    "curriculum": "stages stop_after",
    "rollout": "prompts group_size max_new_tokens temperature top_p top_k stop resample mask_truncated",
    "train": "steps epochs minibatches micro_batch_tokens max_seconds deadline max_nonfinite log_every",
    "reward": "answer functions weights clamp workers timeout",
    "kl": "beta target gain",
    "sft": "batch_size holdout max_length split_seed test_split test_path",
    "diagnose": "batch checkpoint",
    "checkpoint": "every keep final",
    "wandb": "mode project group",
    "sweep": "parallel",
    "hub": "repo private",
    "stage": "steps data filter prompts group_size max_new_tokens max_prompt_tokens",
}
DEFAULTS = flatten(asdict(Config(method={})), deep=True)
LATER = [key for key in DEFAULTS if "." in key and key.split(".")[1] not in RELEASED.get(key.split(".")[0], "").split()]
CONFIG = Path("config.yaml")


def new(changes=None):
    """Give the record that a run with these dotted keys writes today."""
    config = Config()
    for key, value in (changes or {}).items():
        section, name = key.split(".")
        keys = getattr(config, section)
        (keys if isinstance(keys, dict) else vars(keys))[name] = value
    return asdict(config) | {"run": {"method": "quatro", "prompts": {}, "comparison": comparison_facts(config)}}


def old(*lacking):
    """Give the record of a default run from before these keys, and before records said how to compare them."""
    record = new()
    del record["run"]["comparison"]
    for key in lacking:
        section, name = key.split(".")
        del record[section][name]
    return record


def names(*records):
    configs = [upgrade(deepcopy(record), CONFIG) | {"seed": seed} for seed, record in enumerate(records)]
    runs = [Run(Path(f"run{config['seed']}"), config, {"finished": True}) for config in configs]
    return [arm.name for arm in arms.group_seeds(runs)]


@pytest.mark.parametrize("key", LATER)
def test_old_and_new_seeds_are_one_arm(key):
    assert names(old(key), new()) == names(new(), old(key)) == ["quatro"]


def test_a_folder_that_lacks_a_key_is_read_as_having_its_default():
    later = {key: DEFAULTS[key] for key in LATER}
    read = defaults_of(later) | flatten(upgrade(old(*LATER), CONFIG), deep=True)
    assert later and {key: read[key] for key in later} == later | FORMER_SWITCHES


@pytest.mark.parametrize("key", ["data.skip_invalid", "eval.unique", "reward.keep_stop", "reward.keep_opening"])
def test_another_value_is_another_arm(key):
    leaf = key.split(".")[1]
    assert names(old(*LATER), new({key: True}), new()) == [f"{leaf}=false", f"{leaf}=true"]


def test_keys_to_come():
    assert names(new(), new() | {"tools": {"path": None, "on": False}}) == ["quatro"]
    changed = new() | {"tools": {"turns": 0}}
    changed["run"]["comparison"]["defaults"]["tools.turns"] = None
    assert names(new(), changed) == ["turns=null", "turns=0"]


def test_an_entry_of_a_mapping_is_never_taken_for_a_default():
    filtered = {"data.filter": {"level": [1]}}
    earlier = new(filtered)
    del earlier["run"]["comparison"]
    assert names(old(), new(filtered)) == names(new(), earlier) == ["level=null", "level=[1]"]


def test_later_keys_of_stages_and_methods():
    stage = asdict(StageConfig(steps=2))
    first = {name: value for name, value in stage.items() if name in RELEASED["stage"].split()}
    assert names(*(new({"curriculum.stages": [one]}) for one in (first, stage | {"to_come": None}))) == ["quatro"]
    before = old("method.stabiliser")
    assert Quatro().stabiliser and defaults_of(flatten(new()))["method.stabiliser"]
    assert names(before, new(), new({"method.stabiliser": False})) == ["stabiliser=true", "stabiliser=false"]
    assert not any("null" in name for name in names(before, old()))  # Neither record knows the default.


def test_a_moved_verifier_gets_its_new_name_wherever_it_is_stored():
    was, now = "rewards.puzzles.Countdown#f41cb5a1", "".join(function_name(rewards.countdown))
    assert upgrade(new({"reward.verifier": was}), CONFIG)["reward"]["verifier"] == now
    assert upgrade({"measured": {"verifier": was}}, Path("results.json")) == {"measured": {"verifier": now}}
