"""Turn a launch's options into the job to ask for, and refuse beforehand what would fail on the rented machine."""

import hashlib
import logging
import os
import re
import sys
from argparse import Namespace
from dataclasses import dataclass
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from launch.budget import gpu_count
from launch.requirements import job_requirements, servers
from launch.shipping import Shipment, gather, named_code
from rewards import RewardMix
from rewards.errors import UserError
from rewards.user_code.loading import add_search_folder, resolve
from trainer.cli.arguments import parse_arguments
from trainer.cli.compose import Plan
from trainer.cli.files import CONF
from trainer.config import LAUNCH, Config, check_files, free_keys
from trainer.envs.session import load_world
from trainer.runs.kept_models import choose_metric
from trainer.runs.tracking import wandb_variables

log = logging.getLogger(__name__)

INPUTS, OUTPUTS = "/tether/inputs", "/tether/outputs"  # The job finds the bucket's folders at these paths.
# These trackers keep their store outside the run's folder, so a job needs one of these variables to name a server.
TRACKERS = {"mlflow": ("MLFLOW_TRACKING_URI",), "trackio": ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL")}


@dataclass
class Request:
    name: str
    flavor: str
    image: str
    timeout: int  # The time-out is in seconds.
    command: list[str]  # This command starts launch/job.py, which passes `arguments` on to the trainer.
    arguments: list[str]
    env: dict[str, str]
    shipment: Shipment
    requirements: list[str]


def check_plan(plan: Plan, flavor: str) -> None:
    if (plan.is_sweep or plan.is_contest) and (plan.launcher != "tether" or plan.searches):
        raise UserError("a launch sweeps a grid on one machine; leave out hydra/launcher and hydra/sweeper")
    for folder in (*plan.files.own_folders, Path.cwd()):
        add_search_folder(folder)
    for job in plan.jobs:
        config = job.config
        check_files(config)
        choose_metric(config)
        _check_hardware(config, flavor)
        if config.command in ("diagnose", "preflight") and gpu_count(flavor) > 1 and not plan.is_sweep:
            raise UserError(f"command={config.command} uses one GPU, but {flavor} has several; choose another flavor")
        for key, name in named_code(config):
            resolve(name, key, classes=True)
        RewardMix(config.reward.functions, config.reward.weights, config.reward.clamp, args=config.reward.args)
        load_world(config.rollout, {})


def build_request(options: Namespace, arguments: list[str], plan: Plan, timeout: int, secrets: list[str]) -> Request:
    overrides, configs = parse_arguments(arguments).overrides, [job.config for job in plan.jobs]
    name = options.name or _default_name(plan, overrides)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,79}", name):
        raise UserError(f"{name!r} cannot name a launch; give --name with up to 80 letters, digits, - and _")
    # The job sets the folder itself.
    overrides = [line for line in overrides if not re.match(r"\+*(output_dir|hydra\.(run|sweep)\.dir)=", line)]
    for section, server in (pair for config in configs for pair in servers(config).items()):
        if server.key_variable and server.key_variable not in secrets:
            raise UserError(f"the job needs the variable that {section}.key_variable names; pass it with --secret")
    for tracker, names in TRACKERS.items():
        if any(tracker in config.track.to for config in configs) and not set(names) & set(secrets):
            raise UserError(f"track.to: {tracker} would log to the job's disk, which is lost; add --secret {names[0]}")
    shipment = gather(plan, overrides, options.include)
    env = {name: value for name, value in wandb_variables().items() if name != "WANDB_API_KEY"}
    requirements = job_requirements(configs, wandb="WANDB_API_KEY" in secrets or "WANDB_MODE" in env)
    requirements = _with_users(requirements, options.install, shipment.imports)

    command = ["python3", "-P", f"{INPUTS}/code/launch/job.py", f"--inputs={INPUTS}", f"--folder={shipment.folder}"]
    command += [f"--output={OUTPUTS}/{name}", f"--timeout={timeout}", *(f"--secret={secret}" for secret in secrets)]
    if deadlines := [config.train.deadline for config in configs if config.train.deadline]:
        command.append(f"--not-after={min(deadlines)}")
    gpus, trainer_arguments = gpu_count(options.flavor), list(shipment.arguments)
    many = plan.is_sweep or plan.is_contest
    if many and configs[0].sweep.parallel > gpus > 0:
        raise UserError(f"sweep.parallel={configs[0].sweep.parallel}, but {options.flavor} has {gpus} GPU; lower it")
    if gpus > 1 and not many:
        command.append(f"--ranks={gpus}")
    elif gpus > 1 and configs[0].sweep.parallel == 1:
        trainer_arguments.append(f"sweep.parallel={gpus}")
    image = options.image or f"python:{sys.version_info.major}.{sys.version_info.minor}"
    return Request(name, options.flavor, image, timeout, command, trainer_arguments, env, shipment, requirements)


def user_secrets(names: list[str]) -> dict[str, str]:
    """Return the variables that --secret names, and wandb's key if there is a login."""
    for name in names:
        if "=" in name:  # The error does not repeat the value, since it may be logged.
            raise UserError("--secret takes the name of an environment variable, not NAME=VALUE")
        if name not in os.environ:
            raise UserError("--secret takes the name of an environment variable, and one that you gave is not set")
    key = wandb_variables().get("WANDB_API_KEY")
    return {name: os.environ[name] for name in names} | ({"WANDB_API_KEY": key} if key else {})


def _default_name(plan: Plan, overrides: list[str]) -> str:
    """The same overrides give the same name, whatever the flavor and the cap, so a second launch resumes.

    Keys that may change on a resume, such as train.steps, play no part in the name.
    """
    if plan.folder:
        return plan.folder.name
    learnt = sorted(line for line in overrides if line.partition("=")[0].lstrip("+") not in free_keys(LAUNCH))
    if plan.files.primary != CONF / "config.yaml":
        learnt.append(os.path.relpath(plan.files.primary))
    digest = hashlib.sha256(repr((plan.is_sweep, learnt)).encode()).hexdigest()[:8]
    words = [line.partition("=")[2] for line in overrides if line.startswith("experiment=")]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', words[-1]).strip('-_')[:40] if words else 'tether'}-{digest}"


def _check_hardware(config: Config, flavor: str) -> None:
    hardware = config.hardware
    if hardware.device == "cuda" and not gpu_count(flavor):
        raise UserError(f"hardware.device=cuda, but --flavor {flavor} has no GPU; use hardware=auto or a GPU flavor")
    if hardware.device == "cpu" and gpu_count(flavor):
        raise UserError(f"hardware.device=cpu would leave the GPU of {flavor} idle; use hardware=auto or a CPU flavor")
    if flavor.startswith("t4") and (hardware.precision == "bf16" or hardware.attention.startswith("flash")):
        raise UserError(f"--flavor {flavor} has neither bf16 nor FlashAttention; use hardware=auto or hardware=v100")


def _with_users(requirements: list[str], wanted: list[str], imports: set[str]) -> list[str]:
    """Add the --with requirements, which replace Tether's own for the same package."""
    try:
        lines = {canonicalize_name(Requirement(line).name): line for line in (*requirements, *wanted)}
    except InvalidRequirement as error:
        raise UserError(f"--with takes a requirement such as nltk==3.9: {str(error).splitlines()[0]}") from None
    providers = packages_distributions() if imports else {}
    for module in sorted(imports):
        if not any(canonicalize_name(name) in lines for name in providers.get(module, [module])):
            log.warning("your code imports %s, which the job may not have; add it with --with or --include", module)
    return list(lines.values())
