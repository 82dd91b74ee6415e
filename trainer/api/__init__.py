"""The Python API. The command line calls `execute` too. Importing this loads neither torch nor Hydra."""

import copy
import importlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from evaluation.files.keys import flatten
from rewards.errors import UserError
from rewards.user_code.loading import add_search_folder
from rewards.verifiers import Verifier
from trainer.api.folders import output_folder
from trainer.api.isolation import isolated, isolated_libraries
from trainer.api.objects import Data, EvalData, MakeEnv, Rewards, Tools, adopt_objects, warn_of_unused
from trainer.config import Config, check_config, check_files, typed_config
from trainer.methods import Method
from trainer.objects import Objects, OnStep
from trainer.runs import defaults

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    results: dict[str, Any]  # This is the content of results.json, or empty if the run stopped before writing it.
    folder: Path


def load_config(*overrides: str, config_dir: Folder | Sequence[Folder] | None = None) -> Config:
    """Give the checked config of a command line with overrides such as "method=gspo" and "optim.lr=2e-6".

    `config_dir` is --config-dir, one folder or several. They join `sys.path`, so that their modules can be named.
    """
    from trainer.cli.library import compose_config

    for override in overrides:
        if not isinstance(override, str) or override.startswith("-"):
            raise UserError(f"load_config takes overrides one by one, such as 'seed=1', not {override!r}")
        if override.lstrip("+").startswith(("hydra/launcher", "hydra/sweeper", "hydra/callbacks", "hydra.callbacks")):
            raise UserError(f"{override} needs Hydra to run the job; start it from the command line")
    folders = [config_dir] if isinstance(config_dir, str | os.PathLike) else config_dir or []
    config = compose_config([*(f"--config-dir={os.fspath(folder)}" for folder in folders), *overrides])
    for folder in folders:
        add_search_folder(Path(folder).expanduser().resolve())
    return config


def train(
    config: Config,
    *,
    rewards: Rewards | None = None,
    data: Data | None = None,
    eval_data: EvalData | None = None,
    method: Method | None = None,
    on_step: OnStep | None = None,
    tools: Tools | None = None,
    env: MakeEnv | None = None,
    verifier: Verifier | None = None,
    selector: Any = None,
) -> Result:
    """Train with RL, or with SFT under `command=sft`. The same call on the same `output_dir` resumes.

    Each object takes the place of what the config names. `config` itself is left as it is.

    rewards: a function in TRL's form, a list of them, or a dict from metric name to function.
    data, eval_data: a `datasets.Dataset` or a list of dicts. For several eval sets, a dict of those by label.
    method: an instance, such as `trainer.methods.GSPO()` or one of your own class.
    on_step: called after each step with its row of metrics.jsonl, and the scores of the step's evaluation, if any.
    tools: a list of typed functions that the model may call.
    env: an environment's class, or a function that makes one.
    verifier: `fn(completion, **columns) -> bool`, which decides what is correct. It runs in other processes.
    selector: an instance that chooses each step's problems, such as `trainer.selection.Middling()`.
    """
    objects = {"rewards": rewards, "data": data, "eval_data": eval_data, "method": method, "on_step": on_step}
    return _call("train", config, **objects, tools=tools, env=env, verifier=verifier, selector=selector)


def evaluate(config: Config, **objects: Any) -> Result:
    """Sample and score `config.model.name` on `eval_data`, or else on the config's evaluation set.

    It takes the same keyword arguments as `train`, and warns of those that it has no use for.
    """
    return _call("evaluate", config, **objects)


def execute(config: Config, objects: Objects | None = None) -> Result:
    """Run a checked config's command in this process, in a fresh folder if `config.output_dir` is None."""
    config = copy.deepcopy(config)
    check_files(config)
    named = Path(config.output_dir).expanduser().absolute() if config.output_dir else None
    with output_folder(named, "outputs", make=os.environ.get("RANK", "0") == "0") as folder:
        config.output_dir = str(folder)
        command = importlib.import_module(f"trainer.commands.{config.command}")
        if objects is None:
            command.run(config)
        else:
            command.run(config, objects)
    path = Path(config.output_dir, "results.json")  # With several ranks, the command has put rank 0's folder there.
    return Result(json.loads(path.read_text()) if path.exists() else {}, path.parent)


def _call(function: str, original: Config, **given: Any) -> Result:
    if not isinstance(original, Config):
        raise UserError(f"config must come from trainer.load_config(...), and not be a {type(original).__name__}")
    config = defaults.carry_open(original, typed_config(original))
    user_keys = _keys_set_by_user(config)
    if function == "train" and config.command not in ("train", "sft", "evaluate"):
        raise UserError(f"trainer.train runs command=train or sft; for command={config.command} use the command line")
    if function == "evaluate" or config.command == "evaluate":
        config.command = function
    with isolated():
        objects = adopt_objects(config, **given)
        defaults.settle(config, Path(config.output_dir).expanduser() if config.output_dir else None)
        check_config(config)
        warn_of_unused(config, objects, user_keys)
        with isolated_libraries():
            return execute(config, objects)


def _keys_set_by_user(config: Config) -> dict[str, str]:
    """Give the keys of `load_config`'s overrides, each as it was written, and the keys that have been edited since."""
    before, now = flatten(config.history.loaded or asdict(Config()), deep=True), flatten(asdict(config), deep=True)
    return config.history.given | {key: key for key in now if "." in key and before.get(key) != now[key]}
