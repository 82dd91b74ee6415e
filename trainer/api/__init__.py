"""The Python API. The command line calls `execute` too. Importing this loads neither torch nor Hydra."""

from __future__ import annotations

import copy
import importlib
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rewards.errors import UserError
from rewards.verifiers import Verifier
from trainer.api.edits import keys_set_by_user, remember_overrides, typed_copy
from trainer.api.folders import output_folder
from trainer.api.isolation import isolated, isolated_libraries
from trainer.api.objects import Data, EvalData, Rewards, adopt_objects, adopt_verifier, warn_of_unused
from trainer.api.world import MakeEnv, Tools, adopt_world
from trainer.checks import check_config, check_files
from trainer.config import Config
from trainer.methods import Method
from trainer.runs import defaults
from trainer.runs.objects import Objects, OnStep

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    results: dict[str, Any]  # the content of results.json; empty if the run was stopped before it wrote one
    folder: Path


def load_config(*overrides: str, config_dir: Folder | Sequence[Folder] | None = None) -> Config:
    """The checked config of a command line with these overrides, such as "method=gspo" and "optim.lr=2e-6".

    `config_dir` is --config-dir, one folder or several. They join `sys.path`, so that their modules can be named.
    """
    from trainer.cli.compose import compose_plan

    for override in overrides:
        if not isinstance(override, str) or override.startswith("-"):
            raise UserError(f"load_config takes overrides one by one, such as 'seed=1', not {override!r}")
        if override.lstrip("+").startswith(("hydra/launcher", "hydra/sweeper", "hydra/callbacks", "hydra.callbacks")):
            raise UserError(f"{override} needs Hydra to run the job; start it from the command line")
    folders = [config_dir] if isinstance(config_dir, str | os.PathLike) else config_dir or []
    options = [f"--config-dir={os.fspath(folder)}" for folder in folders]
    # What is unread, and what is lacking, depends on the objects too.
    plan = compose_plan(["--run", *options, *overrides], warn=False, awaits_objects=True)
    sys.path.extend(str(folder) for folder in plan.config_dirs if str(folder) not in sys.path)
    (job,) = plan.jobs
    remember_overrides(job.config, job.given)
    return job.config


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
) -> Result:
    """Train with RL, or with SFT under `command=sft`. The same call on the same `output_dir` resumes.

    Each object takes the place of what the config names. `config` itself is left as it is.

    rewards: a function in TRL's form, a list of them, or a dict from metric name to function.
    data, eval_data: a `datasets.Dataset` or a list of dicts. For several eval sets, a dict of those by label.
    method: an instance, such as `trainer.methods.GSPO()` or one of your own class.
    on_step: called after each step with its row of metrics.jsonl.
    tools: a list of typed functions that the model may call.
    env: an environment's class, or a function that makes one.
    verifier: `fn(completion, **columns) -> bool`, which decides what is correct. It runs in other processes.
    """
    return _call("train", config, rewards, data, eval_data, method, on_step, tools=tools, env=env, verifier=verifier)


def evaluate(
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
) -> Result:
    """Sample and score `config.model.name` on `eval_data`, or else on the config's eval set.

    It takes the same objects as `train`, and warns of those that it has no use for.
    """
    return _call("evaluate", config, rewards, data, eval_data, method, on_step, tools=tools, env=env, verifier=verifier)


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
    path = Path(config.output_dir, "results.json")  # under several ranks, the command has put rank 0's folder there
    return Result(json.loads(path.read_text()) if path.exists() else {}, path.parent)


def _call(
    function: str,
    original: Config,
    rewards: Rewards | None,
    data: Data | None,
    eval_data: EvalData | None,
    method: Method | None,
    on_step: OnStep | None,
    *,
    tools: Tools | None,
    env: MakeEnv | None,
    verifier: Verifier | None,
) -> Result:
    config = defaults.carry_open(original, typed_copy(original))
    user_keys = keys_set_by_user(original, config)
    if function == "train" and config.command not in ("train", "sft", "evaluate"):
        raise UserError(f"trainer.train runs command=train or sft; for command={config.command} use the command line")
    if function == "evaluate" or config.command == "evaluate":
        config.command = function
    with isolated():
        objects = adopt_objects(config, rewards, data, eval_data, method, on_step)
        objects = replace(objects, world=adopt_world(config, tools, env), verifiers=adopt_verifier(config, verifier))
        defaults.settle(config, Path(config.output_dir).expanduser() if config.output_dir else None)
        check_config(config)
        warn_of_unused(config, objects, user_keys)
        with isolated_libraries():
            return execute(config, objects)
