import dataclasses
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hydra.utils import get_class
from omegaconf import OmegaConf

from rewards.errors import UserError
from trainer import methods
from trainer.config import Config
from trainer.methods import protocol
from trainer.methods.build import build_method

ROOT = Path(__file__).parents[2]
FILES = sorted((ROOT / "conf" / "method").glob("*.yaml"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_each_yaml_holds_every_key_at_the_class_default(path):
    config = OmegaConf.to_container(OmegaConf.load(path))
    keys = config.get("method", config)
    kind = get_class(keys.pop("_target_"))
    assert kind.__name__.lower() == path.stem.replace("_", "")
    assert keys == {field.name: field.default for field in dataclasses.fields(kind)}
    assert protocol.allows_truncated_draws(kind()) == (path.stem != "score_centering")
    assert (config.get("rollout", {}).get("resample", 0) > 0) == (path.stem == "dapo")


def test_every_key_refuses_a_wrong_type_by_name(method):
    for field in dataclasses.fields(method):
        wrong = ["0.1x", [1], {"a": 1}, math.nan, math.inf, 1 if field.type is bool else True]
        for value in wrong:
            with pytest.raises(UserError, match=rf"^method\.{field.name} [^\n]*$"):
                dataclasses.replace(method, **{field.name: value})


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (methods.Quatro, {"delta": 0}),
        (methods.Quatro, {"delta": None}),
        (methods.Quatro, {"min_advantage": 5}),
        (methods.GSPO, {"clip_low": -0.1}),
        (methods.DAPO, {"clip_low": 1.2}),
        (methods.DrGRPO, {"clip_high": -1}),
        (methods.CISPO, {"ratio_cap": 0.2}),
        (methods.DPPO, {"delta": -1}),
        (methods.DPPO, {"support_size": 20}),
        (methods.DPPO, {"support_size": 0, "divergence": "topk_kl"}),
        (methods.ScoreCentering, {"support_size": 2.5}),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(kind, arguments):
    with pytest.raises(UserError, match=rf"^method\.{next(iter(arguments))} "):
        kind(**arguments)


@pytest.mark.parametrize("shape", [(8,), (3, 1)])
def test_rewards_must_come_in_groups(method, shape):
    with pytest.raises(UserError, match=r"\[groups, N\]"):
        method.advantages(torch.zeros(shape))


def test_arguments_are_checked_without_torch():
    code = "import sys, trainer.methods; trainer.methods.Quatro(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize("kind", ["loss", "reward"])
def test_a_hook_under_its_old_name_is_refused(kind):
    method = type("Mine", (methods.Quatro,), {f"{kind}_figures": lambda *_: {}})()
    with pytest.raises(UserError, match=rf"Mine has {kind}_figures\(\).*rename it to {kind}_metrics"):
        build_method(Config(), method)
