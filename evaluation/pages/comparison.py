"""The page of a comparison, and the page of a sweep, which adds how far each run has come."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from evaluation.files.runs import Item, Row, Run
from evaluation.metrics.names import change, duration, headline, mean_and_spread, number, unit
from evaluation.pages import plots
from evaluation.pages.curves import TITLES, against_k, band, curve
from evaluation.pages.page import Table, write_page
from evaluation.pages.plots import COLOURS, Chart, Series
from evaluation.pages.samples import problem_texts
from evaluation.stats.arms import Arm, differing, group_seeds
from evaluation.stats.comparison import MAX_ALL_PAIRS, Comparison, Pair, compare
from rewards.errors import UserError

MAX_LISTED = 25  # Each pair lists up to this many problems gained, and as many lost.
SUMMARY_TITLE = "Results, mean ± standard deviation between seeds"
LAST_NOTE = "With one seed, the spread between seeds is unknown."
HOW_TO_READ = (
    "A difference is the first arm minus the second, paired by problem, and by seed if both have the same seeds. It is "
    "within noise unless the corrected interval leaves out zero. That interval covers problems and seeds at once, and "
    f"is widened for the number of pairs. {LAST_NOTE}"
)


def write_comparison(path: Path, result: Comparison, texts: dict[str, str], counts_file: str) -> None:
    """Write the page. `texts` holds each problem's text by id, and `counts_file` names the CSV file of all problems."""
    first, names = result.reference, [arm.name for arm in result.arms]
    title = " vs ".join(names) if len(names) <= MAX_ALL_PAIRS else f"{len(names)} arms compared"
    runs = sum(len(arm.runs) for arm in result.arms)
    facts = [f"{runs} run{'s' * (runs > 1)}", f"{len(first.items):,} {'examples' if first.is_nll else 'problems'}"]
    models = {arm.settings.get("model.name") for arm in result.arms}
    facts += [Path(model).name for model in models if model and len(models) == 1]
    content = _content(result, texts)
    content |= {"training": _training(result.arms, first.is_nll), "counts_file": counts_file}
    write_page(path, "comparison.html", title=title, facts=facts, warnings=result.notes, **content)


def write_sweep(folder: Path, runs: list[Run], refresh: float | None = None) -> Path:
    """Write the page of a sweep, which compares only the runs that have ended."""
    content, warnings = {}, []
    if waiting := sum(not run.finished for run in runs):
        warnings.append(f"Unfinished: {waiting} of the {len(runs)} runs that have begun. Any verdict may yet change.")
    if ended := [run for run in runs if run.after]:
        try:
            result = compare(ended)
            content = _content(result, problem_texts(result.reference))
            warnings += result.notes
        except UserError as error:
            warnings.append(f"The runs are not compared: {error}.")
    rows = [_progress(folder, run.so_far()) for run in runs]
    content |= {"progress": Table(["Run", "State", "Step", "Latest evaluation"], rows), "waiting": waiting}
    content["curves"] = _training(group_seeds(runs), all(run.method == "sft" for run in runs))
    title, facts = os.path.basename(folder.resolve()), [f"{len(runs) - waiting} of {len(runs)} runs finished"]
    page = folder / "report.html"
    return write_page(page, "comparison.html", refresh, title=title, facts=facts, warnings=warnings, **content)


def _content(result: Comparison, texts: dict[str, str]) -> Row:
    main = headline(result.metrics)
    rest = differences_table(result, [metric for metric in result.metrics if metric not in main])
    return {
        "charts": _result_charts(result),
        "summary": summary_table(result),
        "how_to_read": HOW_TO_READ,
        "paired": [replace(differences_table(result, main), title=""), replace(rest, title="At other k", folded=True)],
        "sets": set_tables(result),
        "problems": [_gained_and_lost(result, pair, texts) for pair in result.pairs if result.reference.has_verdicts],
        "runs": _run_tables(result),
    }


def summary_table(result: Comparison) -> Table:
    metrics, rows = headline(result.metrics), []
    for arm in result.arms:
        shown = [mean_and_spread(metric, result.scores[arm.name][metric].by_seed) for metric in metrics]
        gain = result.gains.get(arm.name, {}).get(metrics[0])
        since = f"{change(gain.metric, gain.value)}, {gain.direction}" if gain else "–"
        seconds = sum(run.total("time/step") for run in arm.runs) / len(arm.runs)
        rows.append([arm.name, str(len(arm.runs)), *shown, since, duration(seconds) if seconds else "–"])
    return Table(["Arm", "Seeds", *metrics, f"{metrics[0]} since step 0", "Training time"], rows, SUMMARY_TITLE)


def differences_table(result: Comparison, metrics: list[str]) -> Table:
    rows = []
    for metric in metrics:
        for pair in result.pairs:
            one = pair.differences[metric]
            cells = [
                change(metric, part) for part in (one.value, one.interval, one.gap.seed_interval(), one.gap.interval())
            ]
            rows.append([pair.name, metric, *cells, one.verdict])
    over = "examples" if result.reference.is_nll else "problems"
    return Table(
        ["Pair", "Metric", "Difference", f"95%, {over}", "95%, seeds", "Both, corrected", "Verdict"],
        rows,
        "Paired differences",
    )


def set_tables(result: Comparison) -> list[Table]:
    """Compare the arms by the first metric of each set that they share, and of the mean of the sets."""
    if not result.sets:
        return []
    columns, rows, paired = ["Arm"], {arm.name: [arm.name] for arm in result.arms}, []
    for label, one in result.sets.items():
        metric = one.metrics[0]
        columns.append(f"{label} {metric}")
        for name, row in rows.items():
            row.append(mean_and_spread(metric, one.scores[name][metric].by_seed))
        table = differences_table(one, [metric])
        paired += [[label, *row] for row in table.rows]
    return [
        Table(columns, list(rows.values()), "Every set, mean ± standard deviation between seeds"),
        Table(["Set", *table.columns], paired, "Paired differences by set"),
    ]


def _gained_and_lost(result: Comparison, pair: Pair, texts: dict[str, str]) -> Table:
    """List the problems that one arm of a pair solved at least once, and the other arm never solved."""
    items = result.reference.items
    tallies: dict[Item, np.ndarray] = defaultdict(lambda: np.zeros((2, 2), dtype=int))  # [arms, (correct, samples)]
    for item in items:  # The copies of a problem are added to its first copy.
        tallies[item[0], 0] += [pair.first.tally(item), pair.second.tally(item)]
    rows, counts = [], []
    for word, side in (("gained", 0), ("lost", 1)):
        found = [item for item, both in tallies.items() if both[side][0] and not both[1 - side][0]]
        found.sort(key=lambda item: -tallies[item][side][0])
        counts.append(f"{len(found)} {word}" + (f" ({MAX_LISTED} listed)" if len(found) > MAX_LISTED else ""))
        for item in found[:MAX_LISTED]:
            name = items[item]["problem_id"]
            rows.append([word, *(f"{right}/{n}" for right, n in tallies[item]), str(name), texts.get(name, "")])
    title = f"{pair.first.name} against {pair.second.name}: {', '.join(counts)}"
    return Table(["Change", pair.first.name, pair.second.name, "Id", "Problem"], rows or [["none"]], title, folded=True)


def _result_charts(result: Comparison) -> list[Chart]:
    by_arm = result.scores.items()
    charts = against_k([band(name, result.metrics, [one.by_seed for one in own.values()]) for name, own in by_arm])
    if result.pairs:
        metric = result.metrics[0]
        names, gaps = [pair.name for pair in result.pairs], [pair.differences[metric] for pair in result.pairs]
        points = Series("", names, [gap.value for gap in gaps], [one.gap.interval() for one in gaps])
        title = f"Difference in {metric}, {unit(metric, True)}"
        charts.append(plots.intervals(title, points, "with its corrected interval"))
    return charts


def _training(arms: list[Arm], supervised: bool) -> list[Chart]:
    charts = []
    in_rl = ("teacher_kl", "reward", "entropy", "completion_length", "grad_norm", "truncated", "time/step")
    for metric in ("loss", "grad_norm", "time/step") if supervised else in_rl:
        found = enumerate(curve(arm.runs, metric, arm.name) for arm in arms)
        if series := [replace(line, colour=COLOURS[index % len(COLOURS)]) for index, line in found if line]:
            charts.append(plots.lines(TITLES[metric], series))
    return charts


def _run_tables(result: Comparison) -> list[Table]:
    metrics, arms = headline(result.metrics), result.arms
    runs, taught = [], []
    for arm in arms:
        for index, run in enumerate(arm.runs):
            seed, step = str(run.config.get("seed", "–")), str(run.results.get("step", "–"))
            values = [number(metric, result.scores[arm.name][metric].by_seed[index]) for metric in metrics]
            runs.append([arm.name, seed, step, *values, str(run.folder)])
            if "teacher_kl" in run.results:
                sides = run.results.get("baseline") or {}, run.results
                taught.append([arm.name, seed, *(number("KL", side.get("teacher_kl")) for side in sides)])
    settings = [[key, *(arm.settings.get(key, "–") for arm in arms)] for key in differing(arms)]
    return [
        Table(["Arm", "Seed", "Step", *metrics, "Folder"], runs),
        Table(["Arm", "Seed", "Before", "After"], taught, "Held-out KL to the teacher, nats a token"),
        Table(["Key", *(arm.name for arm in arms)], settings, "Settings that differ"),
    ]


def _progress(folder: Path, run: Run) -> list[str]:
    score = "–"
    if run.after:
        metric = run.after.metrics[0]
        values = [side.summary[metric] for side in (run.before, run.after) if side and metric in side.summary]
        score = f"{metric} {' → '.join(number(metric, value) for value in values)}"
        score += f" at step {run.results['step']:,}" if "step" in run.results else ""
    state = "finished" if run.finished else "unfinished"
    return [run.folder.relative_to(folder).as_posix(), state, run.progress, score]
