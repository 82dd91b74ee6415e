"""Hand a checked plan to `hydra.main`, which runs the job or the sweep with its callbacks, launcher and sweeper."""

import contextlib
import functools
import importlib
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from rewards.errors import UserError
from trainer.api import execute
from trainer.checks import check_files
from trainer.cli.compose import Plan, file_lines, is_choice, read_overrides, resolve
from trainer.cli.contest import Batch, ContestLauncher, with_arms
from trainer.cli.files import CONF, ENV, Files, config_loader, merge_files, offer_no_experiment, one_line, own_hydra
from trainer.cli.forking import quickest_start
from trainer.cli.launcher import Sweep, check_launcher, stopping_joblib
from trainer.cli.objective import check_objective, sweeper_direction
from trainer.cli.overrides import OPEN_KEY
from trainer.cli.records import job_records, sweep_records, unresolved
from trainer.cli.sweep import exit_status, print_summary
from trainer.keys import literal, quoted
from trainer.runs.defaults import carry_open
from trainer.system.process import tune_process


def check_can_run(plan: Plan) -> None:
    """The checks that need this machine, or that printing a config can do without."""
    for job in (with_arms(plan, warn=True) if plan.is_contest else plan).jobs:
        check_files(job.config)
    check_launcher(plan)
    check_objective(plan)


def run_one(plan: Plan, folder: Path, is_main: bool) -> int:
    (job,) = plan.jobs
    job.tree.output_dir = literal(str(folder))
    with config_loader(plan.files):
        config = carry_open(job.config, resolve(job.tree)[0])
    refusals = []

    def task(_: DictConfig) -> None:  # `config` is Hydra's, with `when` and `former` applied
        tune_process()
        try:
            execute(config)
        except UserError as error:  # Hydra would add a line of its own
            refusals.append(error)

    # Hydra makes the folder that it is given, and that is for the first rank to do.
    own = [quoted("hydra.run.dir", str(folder))] if is_main else ["hydra.run.dir=.", "hydra/job_logging=none"]
    with job_records(job, folder) if is_main else contextlib.nullcontext():
        _main(task, plan.files, [*_in_hydras_words(plan), *own, "hydra.output_subdir=null", "hydra.mode=RUN"])
        if refusals:
            raise refusals[0]
    return 0


def run_many(plan: Plan, folder: Path) -> int:
    sweep = Sweep(replace(plan, jobs=[]), folder)
    with sweep_records(plan, folder):
        try:
            _multirun(sweep, plan, folder)
        finally:
            if outcomes := sweep.outcomes(plan):
                print_summary(plan, folder, outcomes)
    return exit_status(outcomes)


def run_contest(plan: Plan, folder: Path) -> int:
    config, own = plan.jobs[0].config, plan.launcher == "tether"
    start = quickest_start() if own and not config.contest.dry_run else None
    from trainer.commands import contest

    def hand_over(batch: Batch) -> None:
        with sweep_records(plan, folder):
            _multirun(batch, plan, folder, f"+when.job=range(0,{len(batch.plan.jobs)})")  # it only counts the jobs

    launcher = ContestLauncher(plan, folder, None if own else hand_over, start)
    contest.run(carry_open(config, replace(config, output_dir=str(folder))), launcher)
    return 0


def _multirun(sweep: Sweep, plan: Plan, folder: Path, *more: str) -> None:
    own = [quoted("hydra.sweep.dir", str(folder)), "hydra.sweep.subdir=${job_folder:}", "hydra.output_subdir=null"]
    own += ["hydra.sweeper.params=null"] if plan.tree.hydra.sweeper.get("params") else []  # they are in the plan
    own += ["hydra.job.env_copy=[]"]  # Hydra would write the values into multirun.yaml, and jobs inherit them anyway
    own += [f"hydra.sweeper.direction={direction}"] if (direction := sweeper_direction(plan)) else []
    try:
        with stopping_joblib(sweep) if plan.launcher == "joblib" else contextlib.nullcontext():
            _main(sweep, plan.files, ["--multirun", *_in_hydras_words(plan), *own, *more, "hydra.mode=MULTIRUN"])
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit"):
            raise
        raise UserError(f"{str(error).splitlines()[0]}; the logs are in {folder / '.submitit'}") from None


def show_configs(plan: Plan, options: Namespace) -> int:
    """--cfg. Hydra's own would show neither `when` nor `former` applied, and refuses -m."""
    documents = []
    with config_loader(plan.files):
        for job in plan.jobs:
            shown = asdict(job.config) if options.resolve else unresolved(job)
            if options.cfg != "job":
                resolve(job.tree, plan.is_sweep)
                section = OmegaConf.to_container(job.tree.hydra, resolve=options.resolve, enum_to_str=True)
                shown = {"hydra": section, **(shown if options.cfg == "all" else {})}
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
    """--info, --shell-completion, --hydra-help and --version."""
    files = Files(tuple(options.config_dir), options.config_path or CONF, options.config_name)
    lines = options.overrides
    if options.info:
        with config_loader(files):
            overrides = read_overrides(OverridesParser.create(), lines)
            lines = _in_hydras_words(Plan([], None, False, options.config_dir, files, overrides))
    try:
        _main(lambda _: None, files, [*lines, *options.ask_hydra])
    except ValueError as error:  # such as an unknown shell
        raise UserError(one_line(error)) from None
    return 0


def _main(task: Callable[[DictConfig], Any], files: Files, arguments: list[str]) -> None:
    typed, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        with own_hydra(files), env_override({"HYDRA_FULL_ERROR": "1"}):  # errors come to us, and not to the screen
            offer_no_experiment(arguments)
            if isinstance(task, Sweep):
                sys.path.append(str(Path(__file__).with_name("plugins")))
                Plugins.instance().register(importlib.import_module("hydra_plugins.tether").ProcessLauncher)
                OmegaConf.register_new_resolver("job_folder", task.job_folder, replace=True)
            hydra.main(config_path=str(files.path), config_name=files.name, version_base="1.3")(task)()
    except HydraException as error:
        raise UserError(one_line(error)) from None
    finally:
        sys.argv = typed


def _in_hydras_words(plan: Plan) -> list[str]:
    """The overrides as Hydra's stricter rules want them."""
    with config_loader(plan.files):
        merge = functools.cache(merge_files)
        lines = [ENV]
        for item in plan.overrides:
            if item.is_hydra_override() or is_choice(item, plan.files):
                lines += file_lines([item], plan.files, merge)
            elif not _needs_a_job(item, plan):
                lines.append("++" * _may_be_new(item) + str(item.input_line).lstrip("+"))
    return lines


def _may_be_new(item: Override) -> bool:
    key = item.key_or_group
    if item.is_add() or item.is_force_add() or OPEN_KEY.fullmatch(key) or key == "curriculum.stages":
        return True
    # Hydra first composes a sweep with the default method, which lacks the keys of the swept ones.
    return not item.is_sweep_override() and (key.startswith("method.") or isinstance(item.value(), dict))


def _needs_a_job(item: Override, plan: Plan) -> bool:
    """A stage may exist only once a swept choice or a `when` is applied. Jobs get such keys from the plan."""
    if item.is_sweep_override() or not re.match(r"curriculum\.stages\.", item.key_or_group):
        return False
    return plan.is_sweep or (plan.tree is not None and "curriculum.stages" in str(plan.tree.when))
