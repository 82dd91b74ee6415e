"""One training problem over time, from the rollouts that a run has kept."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from evaluation.files.rollouts import step_files
from evaluation.files.runs import Row, Run
from evaluation.pages import plots
from evaluation.pages.plots import Series
from rewards.errors import UserError

log = logging.getLogger(__name__)

MAX_STEPS = 12  # The page shows completions from this many of the problem's steps.
TEXTS = ["problem", "gold", "completion", "reward", "advantage", "correct", "truncated", "dropped", "length"]


def problem_over_time(run: Run, problem_id: str | None) -> dict[str, Any] | None:
    """Describe the problem with this id. Without one, take the problem that was drawn in the most steps."""
    last = run.history[-1]["step"] if run.history else 0
    files = {step: path for step, path in step_files(run.folder).items() if step <= last}
    rewards: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for step, path in files.items():
        for row in _read(path, ["reward"]):
            rewards[row["problem_id"]][step] += [] if row["reward"] is None else [row["reward"]]
    if problem_id is not None and problem_id not in rewards:
        hint = f"its ids look like {next(iter(rewards))!r}" if rewards else "it has kept no rollouts"
        raise UserError(f"--problem: {run.folder} has no training problem {problem_id!r}; {hint}")
    if not rewards:
        return None

    def interest(name: str) -> tuple[int, float]:
        values = [value for values in rewards[name].values() for value in values] or [0]
        return len(rewards[name]), max(values) - min(values)

    chosen = max(rewards, key=interest) if problem_id is None else problem_id
    steps, count = list(rewards[chosen]), min(len(rewards[chosen]), MAX_STEPS)
    shown = [steps[index * (len(steps) - 1) // max(count - 1, 1)] for index in range(count)]
    visits = [_visit(step, rows) for step in shown if (rows := _read(files[step], TEXTS, chosen))]
    scored = {step: values for step, values in rewards[chosen].items() if values}
    ranges = [(min(values), max(values)) for values in scored.values()]
    line = Series("", list(scored), list(map(fmean, scored.values())), ranges)
    charts = [plots.lines("Mean reward, with its range", [line])] if len(scored) > 1 else []
    return {"id": chosen, "drawn": len(steps), "kept": len(files), "last": last, "visits": visits, "charts": charts}


def _visit(step: int, rows: list[Row]) -> Row:
    """Sum up a problem's completions of one step, and pick the best and the worst of them."""
    ranked = sorted((row for row in rows if row["reward"] is not None), key=lambda row: -row["reward"])
    facts = [f"mean reward {fmean(row['reward'] for row in ranked):.3g}"] if ranked else []
    facts += [f"{sum(row['correct'] for row in rows)}/{len(rows)} correct"] if rows[0]["correct"] is not None else []
    facts.append(f"{fmean(row['length'] for row in rows):,.0f} tokens on average")
    return {"step": step, "facts": facts, "samples": ranked[:1] + ranked[1:][-1:] or rows[:1]}


def _read(path: Path, columns: Iterable[str], problem_id: str | None = None) -> list[Row]:
    """Read the completions that a step sampled. Replayed ones are left out, since they show earlier weights."""
    import pyarrow.parquet as pq

    try:
        rows = pq.ParquetFile(path).read(["problem_id", "replayed", *columns], use_threads=False).to_pylist()
    except FileNotFoundError:  # The run has just thinned this step out.
        return []
    except (OSError, ValueError) as error:
        log.warning("%s cannot be read, so the report leaves it out: %s", path, error)
        return []
    return [row for row in rows if not row["replayed"] and problem_id in (None, row["problem_id"])]
