"""One run's report.html: its results before and after training, its curves, and samples to browse."""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from evaluation.files.keys import flatten
from evaluation.files.runs import Run, describe_edits, load_run, show
from evaluation.metrics.names import duration, repeats_note
from evaluation.pages import plots
from evaluation.pages.curves import TITLES, curve
from evaluation.pages.page import Table, Tile, write_page
from evaluation.pages.plots import COLOURS, Chart, Series
from evaluation.pages.results import CATEGORIES, Results, default_curve, set_charts, set_tables
from evaluation.pages.rollouts import problem_over_time
from evaluation.pages.samples import choose_samples
from evaluation.pages.text import shared_note, start_note

ACTIVITIES = {"time/sample": "sampling", "time/grade": "grading", "time/update": "updating"}
UNREAD = ("contest.", "run.comparison.")


def write_report(folder: Path) -> Path:
    """Write report.html in the folder of a run, an evaluation or scored samples, from what the folder holds."""
    return write_run(load_run(Path(folder)).so_far())


def write_run(run: Run, refresh: float | None = None, problem_id: str | None = None) -> Path:
    logged = list(dict.fromkeys(key for row in run.history for key in row))
    trust = [key for key in logged if key.startswith("trust/") and key != "trust/delta"]
    if run.method == "sft":
        main, details = ["loss", "entropy"], ["grad_norm", "lr"]
    else:
        main = ["teacher_kl", "reward", "entropy", "completion_length"]
        details = ["loss", "correct", "truncated", "constant_groups", "env/failed", "grad_norm", "lr"]
        details += ["lag", "time/idle_slots"]
        details += parts if len(parts := [key for key in logged if key.startswith("reward/")]) > 1 else []
    results = Results(run) if run.after else None
    sets = {label: Results(run.on(label)) for label in run.sets}
    return write_page(
        run.folder / "report.html",
        "run.html",
        refresh,
        run=run,
        title=_title(run),
        facts=_facts(run),
        warnings=list(_warnings(run)),
        tiles=(results.tiles() if results else []) + _time_tile(run),
        overview=_curves(run, main) + default_curve(run) + (results.charts() if results else []) + _time(run, logged),
        set_charts=set_charts(run, sets),
        set_tables=set_tables(sets) if sets else [],
        trust=_curves(run, [*trust, "kl", "kl_beta"]),
        results=[results.table(), *map(results.category_table, CATEGORIES)] if results else [],
        start_note=start_note(start) if (start := run.results.get("best_start")) else "",
        training=_curves(run, ["time/step", *details]),
        problems=choose_samples(run.after, run.before) if run.after and not run.after.is_nll else [],
        followed=problem_over_time(run, problem_id),
        settings=_settings(run),
    )


def _title(run: Run) -> str:
    if not run.config:
        return os.path.basename(os.path.abspath(run.folder))
    return f"{run.method} · {Path(run.config['model']['name']).name}"


def _facts(run: Run) -> list[str]:
    config = flatten(run.config)
    facts = [config.get("run.hardware.precision"), f"seed {config['seed']}" if config else "scored samples"]
    for source, verb in (("data", "trained on"), ("eval", "evaluated on")):
        name = config.get(f"{source}.path") or config.get(f"{source}.name")
        if name and (run.history if source == "data" else run.after and not run.after.is_nll):
            facts.append(f"{verb} {Path(name).name}")
    if "forked_at" in config and (fork := config["train.fork"]):
        facts.append(f"forked from {Path(*Path(fork).parts[-3:])}")
    counts = ("problems", "samples", "examples", "tokens")
    facts += [f"{run.results[key]:,} {key}" for key in counts if key in run.results]
    return [fact for fact in facts if fact]


def _warnings(run: Run) -> Iterator[str]:
    if not run.finished:
        yield _unfinished(run)
    if run.after is None:
        yield "This run was not evaluated" + ("." if run.finished else " so far.")
    elif run.after.distinct < len(run.after.items):
        yield repeats_note(len(run.after.items), run.after.distinct)
    sets = run.results.get("sets") or {"": run.results}
    for label, one in sets.items():
        if (one.get("truncated") or 0) > 0.1:
            where = f" on {label}" if label else ""
            yield f"{one['truncated']:.0%} of the samples{where} were cut off at the length limit."
        if (start := one.get("best_start")) and start["without_template"] > start["with_template"]:
            yield f"{label}{': ' * bool(label)}{start_note(start)} The rest of the gain may be format alone."
    if run.results.get("shared_problems"):
        yield shared_note(run.results)
    in_evaluation = sum(one.get("timeouts") or 0 for one in sets.values())
    for where, count in (("training", run.total("grader_timeouts")), ("the evaluation", in_evaluation)):
        if count:
            yield f"{count:,} verdicts in {where} took longer than reward.timeout, and count as wrong answers."
    for edit in run.config.get("run", {}).get("edits", ()):
        yield f"After step {edit['step']:,}, there was a change to {describe_edits(edit['changed'])}."
    if run.results.get("cut"):
        yield f"{run.results['cut']:,} examples were cut at sft.max_length."


def _unfinished(run: Run) -> str:
    if (run.folder / "results.json").exists():
        return f"This run is unfinished: it stopped at step {run.progress}. The same command resumes it."
    files = [path for name in ("metrics.jsonl", "config.yaml") if (path := run.folder / name).exists()]
    last = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(max(path.stat().st_mtime for path in files)))
    scores = f" Its results are those of step {run.results['step']:,}." if run.after else ""
    return (
        f"This run is unfinished: it is still going, or stopped at step {run.progress}, and last logged at {last}."
        f"{scores} If it has stopped, the same command resumes it."
    )


def _curves(run: Run, metrics: list[str]) -> list[Chart]:
    """Chart each of the metrics that the run has logged. The KL from the old policy is drawn with its bound."""
    charts = []
    for metric in metrics:
        if line := curve([run], metric):
            bound = curve([run], "trust/delta", "δ") if metric == "trust/kl" else None
            drawn = [line, replace(bound, colour=COLOURS[1], dashed=True)] if bound else [line]
            charts.append(plots.lines(TITLES.get(metric, metric), drawn))
    return charts


def _time_tile(run: Run) -> list[Tile]:
    if not run.history:
        return []
    seconds, steps = run.total("time/step"), run.history[-1]["step"]
    return [Tile("Training time", duration(seconds), f"{steps:,} steps, {duration(seconds / len(run.history))} each")]


def _time(run: Run, logged: list[str]) -> list[Chart]:
    if not (spent := {name: run.total(key) for key, name in ACTIVITIES.items() if key in logged}):
        return []
    spent["other"] = max(0, run.total("time/step") - sum(spent.values()))
    return [plots.bars("Where the time went", [Series("", list(spent), list(spent.values()))], "seconds")]


def _settings(run: Run) -> list[Table]:
    """Tabulate the settings, without the keys of a contest and the table for comparisons, which no run reads."""
    config = {key: value for key, value in flatten(run.config).items() if not key.startswith(UNREAD)}
    return [
        Table(["Key", "Value"], [[key, show(value)] for key, value in keys.items()], title, folded=True)
        for title, keys in (("How it was measured", flatten(run.results.get("measured") or {})), ("Config", config))
    ]
