"""Check and read `sweep.objective`, which is the metric that a job returns to the sweeper."""

import re
from enum import Enum
from pathlib import Path
from typing import Any

from evaluation.files.keys import flatten
from evaluation.files.runs import read_lines
from rewards.errors import UserError
from trainer.cli.compose import Plan
from trainer.cli.sweep import read_results
from trainer.config import Config, suggest

# Each pattern is matched against a metric's whole name, less any prefix such as `mean.` or `sets.aime24.`.
DIRECTIONS = {
    "maximize": r"\w+@\d+|Reward|reward(/[^/]+)?|correct|gain",
    "minimize": r"NLL|loss|teacher_kl|truncated|unanswered|unscored|timeouts|nonfinite|constant_groups|time/\w+",
}


def check_objective(plan: Plan) -> None:
    """Refuse an objective that no job will measure, before any job has been paid for."""
    for job in plan.jobs if plan.is_sweep else ():
        name = job.config.sweep.objective
        if name is None and plan.searches:
            raise UserError("this sweeper needs a metric from each job; name one, as in sweep.objective=Pass@1")
        if name is not None and (fault := _unmeasured(name, job.config)):
            raise UserError(f"sweep.objective={name}: {fault}")
    if (direction := sweeper_direction(plan)) not in (None, *DIRECTIONS):
        raise UserError(f"hydra.sweeper.direction must be minimize or maximize, not {direction}")


def sweeper_direction(plan: Plan) -> str | None:
    """Return the user's direction for Optuna, or else the one in which the objective gets better."""
    direction = plan.hydra["sweeper"].get("direction") if plan.searches else None
    if not isinstance(direction, Enum):  # Only Optuna's own default is an Enum.
        return direction
    name = str(plan.jobs[0].config.sweep.objective)
    for direction, metrics in DIRECTIONS.items():
        if re.fullmatch(rf"(.+\.)?({metrics})", name):
            return direction
    raise UserError(
        f"sweep.objective={name} may be better high or low; set hydra.sweeper.direction to maximize or minimize"
    )


def read_objective(name: str, run_folder: Path) -> float:
    """Read the metric from results.json, or else from the last step in metrics.jsonl that has it."""
    file = run_folder / "metrics.jsonl"
    values: dict[str, Any] = {}
    for row in read_lines(file, growing=True) if file.exists() else ():
        values |= row
    if not (results := read_results(run_folder)):
        raise UserError(f"sweep.objective={name}: {run_folder} has no results; run the sweep again to finish it")
    numbers = {
        key: value for key, value in (values | flatten(results, deep=True)).items() if type(value) in (int, float)
    }
    if name not in numbers:
        raise UserError(f"sweep.objective={name}: no such metric{suggest(name, numbers)} (of {', '.join(numbers)})")
    return float(numbers[name])


def _unmeasured(name: str, config: Config) -> str | None:
    """Say why a job with this config would not measure the metric, if that can be known beforehand."""
    from trainer.runs.kept_models import metric_names

    if config.command not in ("train", "evaluate", "sft"):
        return f"command={config.command} has no metric to return"
    if name == "NLL" and config.command != "sft":
        return "only command=sft measures it"
    if "@" not in name or ("." in name and not name.startswith(("mean.", "sets."))):
        return None
    if not (config.eval.name or config.eval.path) or (config.command == "sft" and not config.sft.evaluate):
        return "it needs an evaluation; choose a set with eval= or eval.path"
    names = metric_names(config.eval)
    return None if name in names else f"eval.samples={config.eval.samples} gives {', '.join(names)}"
