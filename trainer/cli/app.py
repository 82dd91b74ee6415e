"""Hand a checked plan to `hydra.main`, which runs the job or the sweep with its callbacks, launcher and sweeper."""

import contextlib
import copy
import functools
import importlib
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from evaluation.files.keys import flatten
from rewards.errors import UserError
from trainer.api import execute
from trainer.cli.compose import Plan, compose_job, interpolating
from trainer.cli.contest import ContestLauncher, with_arms
from trainer.cli.files import ENV, Files, composing, one_line, using_hydra
from trainer.cli.launcher import Sweep, check_launcher, stopping_joblib
from trainer.cli.objective import check_objective, sweeper_direction
from trainer.cli.overrides import is_for_hydra, merging_lines, read_overrides
from trainer.cli.records import job_records, sweep_records, unresolved
from trainer.cli.sweep import Program, exit_status, new_python, preloaded, print_summary
from trainer.config import check_files, quoted, schema
from trainer.system.process import tune_process


def check_can_run(plan: Plan) -> None:
    """Make the checks that need this machine, and that printing a config can do without."""
    for job in with_arms(plan).jobs:
        check_files(job.config)
    check_launcher(plan)
    check_objective(plan)


def run_one(plan: Plan, folder: Path, is_main: bool) -> int:
    with composing(plan.files):  # Interpolations may refer to the folder, which had no name yet if it is fresh.
        job = compose_job(plan, plan.overrides, output=str(folder))
    refusals = []

    def task(_: DictConfig) -> None:  # Hydra's own config lacks the values of `when`.
        tune_process()
        try:
            execute(job.config)
        except UserError as error:  # Hydra would print a line of its own before the error's.
            refusals.append(error)

    # Hydra makes the folder that it is given, and only the first rank may do that.
    own = [quoted("hydra.run.dir", str(folder))] if is_main else ["hydra.run.dir=.", "hydra/job_logging=none"]
    with job_records(job, folder) if is_main else contextlib.nullcontext():
        _hydra_main(task, plan.files, [*_in_hydras_words(plan.overrides, plan.files), *own, "hydra.mode=RUN"])
        if refusals:
            raise refusals[0]
    return 0


def run_many(plan: Plan, folder: Path) -> int:
    sweep = Sweep(plan, folder)
    try:
        _multirun(sweep)
    finally:
        if outcomes := sweep.outcomes():
            print_summary(folder, outcomes)
    return exit_status(outcomes)


def run_contest(plan: Plan, folder: Path, main: Program) -> int:
    """Run a contest. A trial that starts as a fork of this process calls `main`."""
    config, is_own = copy.deepcopy(plan.jobs[0].config), plan.launcher == "tether"
    config.output_dir = str(folder)
    program = preloaded(main) if is_own and not config.contest.dry_run else new_python
    from trainer.commands import contest

    def hand_over(batch: Plan) -> None:
        _multirun(Sweep(batch, folder, by_number=True), f"+job_number=range(0,{len(batch.jobs)})")

    contest.run(config, ContestLauncher(plan, folder, None if is_own else hand_over, program))
    return 0


def show_configs(plan: Plan, options: Namespace) -> int:
    """Answer --cfg. Hydra's own answer would lack `when` and the defaults that follow other keys, and refuses -m."""
    documents = []
    with composing(plan.files):
        for job in plan.jobs:
            shown: Any = asdict(job.config) if options.resolve else unresolved(job)
            if options.cfg != "job":
                section = interpolating(job.tree).hydra if options.resolve else OmegaConf.create(job.tree["hydra"])
                hydras = OmegaConf.to_container(section, resolve=options.resolve, enum_to_str=True)
                shown = {"hydra": hydras, **(shown if options.cfg == "all" else {})}
            documents.append(shown)
    if options.package not in (None, "_global_"):
        try:
            documents = [functools.reduce(dict.__getitem__, options.package.split("."), one) for one in documents]
        except (KeyError, TypeError):
            raise UserError(f"--package: the config has no {options.package}") from None
        print(f"# @package {options.package}\n" if isinstance(documents[0], dict) else "", end="")
    print(yaml.safe_dump_all(documents, sort_keys=False).removesuffix("...\n"), end="")
    return 0


def ask_hydra(options: Namespace) -> int:
    """Let Hydra answer --info, --shell-completion, --hydra-help or --version."""
    lines = options.overrides
    if options.info:
        with composing(options.files):
            lines = _in_hydras_words(read_overrides(lines), options.files)
    try:
        _hydra_main(lambda _: None, options.files, [*lines, *options.ask_hydra])
    except ValueError as error:  # Hydra raises this for an unknown shell, for example.
        raise UserError(one_line(error)) from None
    return 0


def _multirun(sweep: Sweep, *more: str) -> None:
    plan, folder = sweep.plan, sweep.folder
    own = [quoted("hydra.sweep.dir", str(folder)), "hydra.mode=MULTIRUN"]
    own += ["hydra.sweeper.params=null"] if plan.hydra["sweeper"].get("params") else []  # The plan holds them.
    own += [f"hydra.sweeper.direction={direction}"] if (direction := sweeper_direction(plan)) else []
    own.append("hydra.sweep.subdir='${job_folder:${hydra.job},${hydra.overrides}}'")
    OmegaConf.register_new_resolver("job_folder", lambda *nodes: sweep.job(*nodes).name, replace=True)
    lines = _in_hydras_words(plan.overrides, plan.files)
    if any(line.lstrip("+").startswith("experiment=") and "'null'" in line for line in lines):
        ConfigStore.instance().store("null", {}, group="experiment", package="_global_")  # Hydra cannot choose null.
    sys.path.append(str(Path(__file__).with_name("plugins")))
    Plugins.instance().register(importlib.import_module("hydra_plugins.tether").ProcessLauncher)
    stopping = stopping_joblib(sweep) if plan.launcher == "joblib" else contextlib.nullcontext()
    try:
        with sweep_records(plan, folder), stopping:
            _hydra_main(sweep, plan.files, ["--multirun", *lines, *own, *more])
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit"):
            raise
        raise UserError(f"{str(error).splitlines()[0]}; the logs are in {folder / '.submitit'}") from None


def _hydra_main(task: Callable[[DictConfig], Any], files: Files, arguments: list[str]) -> None:
    # conf/hydra/env/tether.yaml merges these defaults, so that callbacks, sweepers and completion see every key.
    ConfigStore.instance().store("defaults", schema(), group="tether", package="_global_")
    typed, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        with using_hydra(files), env_override({"HYDRA_FULL_ERROR": "1"}):  # Hydra then raises errors, not prints them.
            hydra.main(config_path=str(files.path), config_name=files.name, version_base="1.3")(task)()
    except HydraException as error:
        raise UserError(one_line(error)) from None
    finally:
        sys.argv = typed


def _in_hydras_words(overrides: list[Override], files: Files) -> list[str]:
    """Rewrite the overrides for Hydra's stricter rules, and keep Hydra from writing a job's records or its secrets."""
    lines, known = [ENV], flatten(schema())
    with composing(files):
        for item in overrides:
            key, line = item.key_or_group, str(item.input_line)
            if is_for_hydra(item, files):
                lines += merging_lines([item], files)
            elif item.is_sweep_override():  # Optuna names a parameter as it is written, so it gets no needless +.
                is_known = not line.startswith("+") and (key in known or key.startswith("method."))
                lines.append(line if is_known else "++" + line.lstrip("+"))
            elif not item.is_delete() and not key.startswith("curriculum.stages."):
                lines.append("++" + line.lstrip("+"))  # A stage is left out, since it may exist only in some jobs.
    return [*lines, "hydra.output_subdir=null", "hydra.job.env_copy=[]"]
