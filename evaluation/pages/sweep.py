"""A sweep's report.html: how far each run has come, and the comparison of those that have ended."""

import os
from pathlib import Path

from evaluation.commands import compare
from evaluation.files.runs import Run
from evaluation.pages.page import Section, Table, write_page
from evaluation.stats.arms import group_seeds
from evaluation.stats.comparison import compare as compare_runs
from evaluation.stats.paired import number
from rewards.errors import UserError


def write_sweep(folder: Path, runs: list[Run], refresh: float | None = None) -> Path:
    latest, ended = [one.so_far() for one in runs], [one for one in runs if one.after]
    sections, warnings = [], []
    if waiting := sum(not one.finished for one in runs):
        warnings.append(f"Unfinished: {waiting} of the {len(runs)} runs that have begun. Any verdict may yet change.")
    if ended:
        try:
            result = compare_runs(ended)
            sections = compare.sections(result, training=False)
            warnings += result.notes
        except UserError as error:
            warnings.append(f"The runs are not compared: {error}.")
    charts = compare.training_charts(group_seeds(runs), supervised=all(one.method == "sft" for one in runs))
    progress = Section("Progress", compare.BANDS if charts else "", charts=charts, tables=[_progress(folder, latest)])
    sections.insert(0 if waiting else 2, progress)
    facts = [f"{len(runs) - waiting} of {len(runs)} runs finished"]
    return write_page(folder / "report.html", os.path.basename(folder.resolve()), sections, facts, warnings, refresh)


def _progress(folder: Path, runs: list[Run]) -> Table:
    rows = []
    for one in runs:
        score = "–"
        if one.after:
            metric = one.after.metrics[0]
            values = [side.summary[metric] for side in (one.before, one.after) if side and metric in side.summary]
            score = f"{metric} {' → '.join(number(metric, value) for value in values)}"
            score += f" at step {one.results['step']:,}" if "step" in one.results else ""
        state = "finished" if one.finished else "unfinished"
        rows.append([one.folder.relative_to(folder).as_posix(), state, one.progress, score])
    return Table(["Run", "State", "Step", "Latest evaluation"], rows)
