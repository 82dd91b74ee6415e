import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rewards.errors import UserError
from tests.entry.conftest import ROOT
from trainer import load_config
from trainer.config import Config

APP = """
import logging, hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from trainer import UserError, load_config

load_config()
assert not HydraConfig.initialized() and not OmegaConf.has_resolver("now") and not logging.getLogger().handlers
store = ConfigStore.instance()
store.store(name="config", node={"width": 3, "at": "${now:}", "name": "${hydra:job.name}"})
store.store(group="method", name="gspo", node={"theirs": 1})

def state():
    root = logging.getLogger()
    return HydraConfig.get().job.name, hydra.version.getbase(), [*store.repo], [*root.handlers], root.level

@hydra.main(config_name="config", version_base="1.2")
def main(own):
    OmegaConf.register_new_resolver("now", lambda: "theirs", replace=True)
    before = state()
    config = load_config("method=gspo", "wandb.group=${hydra:job.name}")
    assert "theirs" not in config.method and config.wandb.group == "tether"
    assert state() == before and (own.at, own.name) == ("theirs", "app")
    assert hydra.compose("config", ["width=4"]).width == 4
    try:
        load_config("sed=1")
    except UserError as error:
        assert "did you mean seed" in str(error)
        print("ran")

load_config()
assert not HydraConfig.initialized() and not OmegaConf.has_resolver("now") and not logging.getLogger().handlers
main()
"""


def test_the_dataclasses_defaults_are_the_command_lines():
    assert load_config() == Config()


def test_a_choice_inherits_nothing_from_the_default_one(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/mine.yaml").write_text("path: mine.csv")
    config = load_config("data=mine", "prompt=raw", "method=gspo", config_dir=[tmp_path])
    assert (config.data.name, config.prompt.system) == (None, None) and "delta" not in config.method


def test_inside_another_hydra_program_neither_disturbs_the_other(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    command = [sys.executable, "-W", "error::UserWarning", "app.py"]
    done = subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("ran\n", "")


def test_threads_get_their_own_configs():
    def load(seed):
        own = {"config_dir": ROOT / "examples"} if seed % 2 else {}
        return load_config(f"seed={seed}", "method=rloo" if own else "method=gspo", **own)

    with ThreadPoolExecutor(4) as pool:
        configs = list(pool.map(load, range(4)))
    assert [(config.seed, config.method["_target_"][-4:]) for config in configs] == [*enumerate(["GSPO", "RLOO"] * 2)]


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("optim.lr=-1", "optim.lr must be"),
        ("seed=0,1", "several values"),
        ("hydra/launcher=joblib", "from the command line"),
        ("-m", "one by one"),
        (["seed=1"], "one by one"),
    ],
)
def test_mistakes_are_named(override, said):
    with pytest.raises(UserError, match=said):
        load_config(override)


@pytest.mark.slow
def test_a_config_built_in_python_trains_and_another_methods_run_resumes(tiny, tmp_path):
    from trainer.commands import train

    config = Config(output_dir=str(tmp_path / "default"))
    config.model.name, config.data.name, config.eval.name = str(tiny()), "arithmetic", None
    config.rollout.prompts, config.rollout.max_new_tokens, config.train.steps = 2, 4, 1
    config.hardware.device, config.hardware.kernels, config.wandb.mode = "cpu", "torch", "disabled"
    train.run(config)
    config.method, config.output_dir = load_config("method=gspo").method, str(tmp_path / "gspo")
    for steps in (1, 2):
        config.train.steps = steps
        train.run(config)
    assert [len(file.read_text().splitlines()) for file in sorted(tmp_path.glob("*/metrics.jsonl"))] == [1, 2]
