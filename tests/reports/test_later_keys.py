"""A key that a later release adds does not part old and new seeds of one recipe."""

from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from evaluation.files.keys import LATER_DEFAULTS, defaults_of
from evaluation.files.runs import Run, flatten
from evaluation.stats import arms
from trainer.cli.files import CONF
from trainer.config import Config, Stage

# The keys of the first release. This never changes.
RELEASED = {
    "model": "name revision stop_tokens fast",
    "hardware": """device precision attention optimizer gradient_checkpointing strategy sample_rows cache_gb
        cuda_graphs compile native""",
    "method": """_target_ average center clip_high clip_low delta divergence min_advantage ratio ratio_cap
        stabiliser support_size weighting""",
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
    "methods": "cispo dapo dppo dr_grpo grpo gspo importance_sampling quatro score_centering",
}
DEFAULTS = flatten(asdict(Config()))
LATER = [key for key in DEFAULTS if "." in key and key.split(".")[1] not in RELEASED.get(key.split(".")[0], "").split()]


def run(seed, settings):
    config = {"run": {"method": "quatro"}} | settings | {"seed": seed}
    return Run(Path(f"run{seed}"), config, {"finished": True})


def names(*settings):
    return [arm.name for arm in arms.group_seeds([run(seed, one) for seed, one in enumerate(settings)])]


@pytest.mark.parametrize("key", LATER)
def test_old_and_new_seeds_are_one_arm(key):
    old = {name: value for name, value in DEFAULTS.items() if name != key}
    assert names(old, DEFAULTS) == names(DEFAULTS, old) == ["quatro"], f"add {key} to LATER_DEFAULTS"


def test_a_folder_that_lacks_a_key_is_read_as_having_its_default():
    later = {key: DEFAULTS[key] for key in LATER}
    assert later and defaults_of(later) == later, "a run from before these keys would not resume; see LATER_DEFAULTS"


@pytest.mark.parametrize("key", ["data.skip_invalid", "eval.unique", "reward.keep_stop", "reward.keep_opening"])
def test_another_value_is_another_arm(key):
    old, leaf = {name: value for name, value in DEFAULTS.items() if name not in LATER}, key.split(".")[1]
    assert names(old, DEFAULTS | {key: True}, DEFAULTS) == [f"{leaf}=false", f"{leaf}=true"]


def test_keys_to_come(monkeypatch):
    assert names(DEFAULTS, DEFAULTS | {"tools.path": None, "tools.on": False}) == ["quatro"]
    assert names(DEFAULTS, DEFAULTS | {"tools.turns": 0}) == ["turns=null", "turns=0"]
    monkeypatch.setitem(LATER_DEFAULTS, "method.on", True)
    assert names(DEFAULTS, DEFAULTS | {"method.on": True}, DEFAULTS | {"method.on": False}) == ["on=true", "on=false"]


def test_later_keys_of_stages_and_methods():
    stage = asdict(Stage(steps=2))
    old = {name: value for name, value in stage.items() if name in RELEASED["stage"].split()}
    assert names(*(DEFAULTS | {"curriculum.stages": [one]} for one in (old, stage | {"to_come": None}))) == ["quatro"]
    for method in RELEASED["methods"].split():
        keys = yaml.safe_load((CONF / f"method/{method}.yaml").read_text())
        for name in keys.get("method", keys).keys() - set(RELEASED["method"].split()):
            assert f"method.{name}" in LATER_DEFAULTS
