"""One folder's report.html: results before and after, training curves, and samples to browse."""

import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluation.files.edits import describe_edits
from evaluation.files.runs import Evaluation, Run, flatten, load_run, read_curve, show
from evaluation.metrics.results import PERCENT, REWARD, repeats_note, shared_note, start_note
from evaluation.pages import browse, plots
from evaluation.pages.curves import AGAINST_K, TITLES, curve, duration
from evaluation.pages.page import Section, Table, Tile, write_page
from evaluation.pages.plots import COLOURS, GREY, Chart, Series
from evaluation.pages.sets import sets_table
from evaluation.stats.paired import Difference, change, differences, headline, intervals, number, scores, span

MAX_CATEGORIES = 20  # subjects or levels
PHASES = {"time/sample": "sampling", "time/grade": "grading", "time/update": "updating"}


def write_report(folder: Path) -> Path:
    """Write report.html in the folder of a run, an evaluation or scored samples, from what the folder holds."""
    return write_run(load_run(Path(folder)).so_far())


def write_run(run: Run, refresh: float | None = None) -> Path:
    changes = _changes(run)
    trust = [key for key in _logged(run) if key.startswith("trust/") and key != "trust/delta"]
    parts = [key for key in _logged(run) if key.startswith("reward/")]
    details = ["correct", "truncated", "constant_groups", "env/failed", "grad_norm", "lr"] + (
        parts if len(parts) > 1 else []
    )
    if run.method == "sft":
        main, details = ["loss", "entropy"], ["grad_norm", "lr"]
    else:
        main, details = ["teacher_kl", "reward", "entropy", "completion_length"], ["loss", *details]
    sections = [
        Section(
            "",
            tiles=_tiles(run, changes),
            charts=_curves(run, main) + _default_curve(run) + _result_charts(run) + _time(run),
        ),
        _every_set(run),
        Section("Trust region", charts=_curves(run, [*trust, "kl", "kl_beta"])),
        _results(run, changes),
        Section("Training", charts=_curves(run, ["time/step", *details])),
        _samples(run),
        Section("Settings", tables=_settings(run)),
    ]
    return write_page(run.folder / "report.html", _title(run), sections, _facts(run), _warnings(run), refresh)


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
    counts = ("problems", "samples", "examples", "tokens")
    facts += [f"{run.results[key]:,} {key}" for key in counts if key in run.results]
    return [fact for fact in facts if fact]


def _warnings(run: Run) -> list[str]:
    warnings = []
    if not run.finished:
        warnings.append(_unfinished(run))
    if run.after is None:
        warnings.append("This run was not evaluated" + ("." if run.finished else " so far."))
    elif run.after.distinct < len(run.after.items):
        warnings.append(repeats_note(len(run.after.items), run.after.distinct))
    for label, one in (run.results.get("sets") or {"": run.results}).items():
        if (one.get("truncated") or 0) > 0.1:
            where = f" on {label}" if label else ""
            warnings.append(f"{one['truncated']:.0%} of the samples{where} were cut off at the length limit.")
    if run.results.get("shared_problems"):
        warnings.append(shared_note(run.results))
    for label, one in (run.results.get("sets") or {"": run.results}).items():
        if (start := one.get("best_start")) and start["without_template"] > start["with_template"]:
            warnings.append(f"{label}{': ' * bool(label)}{start_note(start)} The rest of the gain may be format alone.")
    each_set = (run.results.get("sets") or {"": run.results}).values()
    late = {"training": sum(row.get("grader_timeouts") or 0 for row in run.history)}
    late["the evaluation"] = sum(one.get("timeouts") or 0 for one in each_set)
    for where, count in late.items():
        if count:
            warnings.append(
                f"{count:,} verdicts in {where} took longer than reward.timeout, and count as wrong answers."
            )
    for edit in run.config.get("run", {}).get("edits", ()):
        warnings.append(f"After step {edit['step']:,}, there was a change to {describe_edits(edit['changed'])}.")
    if run.results.get("cut"):
        warnings.append(f"{run.results['cut']:,} examples were cut at sft.max_length.")
    return warnings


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


def _changes(run: Run) -> dict[str, Difference]:
    after, before = run.after, run.before
    if after is None or before is None or after.items.keys() != before.items.keys():
        return {}
    shared = [metric for metric in after.metrics if metric in before.metrics]
    return differences(scores([after], shared), scores([before], shared))


def _sides(run: Run) -> list[tuple[str, str, Evaluation]]:
    """The label, colour and evaluation of "before" and "after", or of the only one."""
    sides = [("before", GREY, run.before), ("after" if run.before else "", COLOURS[0], run.after)]
    return [(label, colour, one) for label, colour, one in sides if one]


def _value(one: Evaluation, metric: str) -> str:
    return number(metric, one.summary[metric]) if one.summary.get(metric) is not None else "–"


def _intervals(one: Evaluation) -> Mapping[str, Sequence[float]]:
    """The stored intervals, unless a release that took copies of a problem for new problems stored them."""
    if (
        one.parts
        or one.summary.get("intervals")
        and one.distinct == one.summary.get("distinct_problems", len(one.items))
    ):
        return one.summary["intervals"]
    return intervals(scores([one], one.metrics))


def _tiles(run: Run, changes: dict[str, Difference]) -> list[Tile]:
    tiles = []
    if run.after:
        for metric in headline(run.after.metrics):
            detail = tone = ""
            percent = "%" if metric.startswith(PERCENT) else ""
            if run.before and (gain := changes.get(metric)):
                tone = gain.direction if gain.direction in ("better", "worse") else ""
                unit, gained = "In points: " if percent else "", number(metric, gain.value, signed=True)
                detail = f"{unit}{gained} from {_value(run.before, metric)}, {gain.direction}"
                if metric == "Pass@1" and (start := run.results.get("best_start")):
                    detail, tone = _from_best_start(run, run.after, start, detail, tone)
            elif "intervals" in run.results:
                detail = f"95% interval {span(metric, _intervals(run.after)[metric])}"
            tiles.append(Tile(metric, _value(run.after, metric) + percent, detail, tone))
    if test := run.results.get("test"):
        tiles.append(Tile("Test NLL", _value(Evaluation(run.folder, test), "NLL"), f"{test['examples']:,} examples"))
    if run.after and not run.after.is_nll and "NLL" in run.results:
        detail = f"from {_value(run.before, 'NLL')}" if run.before else ""
        tiles.append(Tile("Held-out NLL", _value(run.after, "NLL"), detail))
    if "teacher_kl" in run.results:
        detail = f"from {_value(run.before, 'teacher_kl')}; " if run.before else ""
        detail += f"95% interval {span('teacher_kl', run.results['teacher_kl_interval'])}"
        tiles.append(Tile("Held-out KL to the teacher", number("teacher_kl", run.results["teacher_kl"]), detail))
    if run.history:
        seconds = sum(row.get("time/step") or 0 for row in run.history)
        detail = f"{run.history[-1]['step']:,} steps, {duration(seconds / len(run.history))} each"
        tiles.append(Tile("Training time", duration(seconds), detail))
    return tiles


def _from_best_start(run: Run, after: Evaluation, start: dict[str, Any], detail: str, tone: str) -> tuple[str, str]:
    """The detail and tone of the Pass@1 tile, which measures the gain from the better of the two starting scores."""
    chat, raw = (number("Pass@1", start[key]) for key in ("with_template", "without_template"))
    if start["without_template"] <= start["with_template"]:
        return f"{detail}. Without the chat template it started at {raw}", tone
    before = Evaluation(run.folder, start)
    gain = differences(scores([after], ["Pass@1"]), scores([before], ["Pass@1"]))["Pass@1"]
    detail = f"In points: {number('Pass@1', gain.value, signed=True)} from {raw} without the chat template, "
    tone = gain.direction if gain.direction in ("better", "worse") else ""
    return f"{detail}{gain.direction}. With the template it started at {chat}", tone


def _logged(run: Run) -> list[str]:
    return list(dict.fromkeys(key for row in run.history for key in row))


def _curves(run: Run, keys: list[str]) -> list[Chart]:
    charts = []
    for key in keys:
        if series := curve([run], key):
            bound = curve([run], "trust/delta", "δ") if key == "trust/kl" else None
            drawn = [series, replace(bound, colour=COLOURS[1], dashed=True)] if bound else [series]
            charts.append(plots.lines(TITLES.get(key, key), drawn))
    return charts


def _time(run: Run) -> list[Chart]:
    spent = {name: sum(row.get(key) or 0 for row in run.history) for key, name in PHASES.items() if key in _logged(run)}
    if not spent:
        return []
    spent["other"] = max(0, sum(row.get("time/step") or 0 for row in run.history) - sum(spent.values()))
    return [plots.bars("Where the time went", [Series("", list(spent), list(spent.values()))], "seconds")]


def _default_curve(run: Run) -> list[Chart]:
    """It has problems and samples of its own, so the whole evaluations are not drawn on it."""
    points = read_curve(run.folder)
    if len(points) < 2:
        return []
    first = Evaluation(run.folder, next(iter(points.values())))
    metric = first.metrics[0]
    series = Series("", list(points), [point[metric] for point in points.values()])
    if first.is_nll:
        return [plots.lines("NLL through training", [series])]
    low, high = zip(*(point["intervals"][metric] for point in points.values()), strict=True)
    size = f"{first.summary['problems']:,} problems × {first.summary['samples'] // first.summary['problems']}"
    return [plots.lines(f"{metric} through training, on {size}", [replace(series, low=low, high=high)])]


def _result_charts(run: Run) -> list[Chart]:
    if run.after is None:
        return []
    charts = []
    for kind, title in AGAINST_K.items():
        series = []
        for label, colour, one in _sides(run):
            if names := [metric for metric in one.metrics if metric.startswith(kind)]:
                low, high = zip(*map(_intervals(one).__getitem__, names), strict=True)
                ks = [int(name.removeprefix(kind)) for name in names]
                series.append(Series(label, ks, [one.summary[name] for name in names], low, high, colour))
        if any(len(one.x) > 1 for one in series):  # k = 1 alone is no curve
            charts.append(plots.lines(title, series, "k", log_x=True))
    charts += _breakdown(run, "subject") + _breakdown(run, "level")
    metric = run.after.metrics[0]
    progress = {step: summary[metric] for step, summary in run.evaluations().items()}
    if run.before:
        progress |= {0: run.before.summary[metric], run.results["step"]: run.results[metric]}
    if len(progress) > (
        1 if run.after.is_nll and not read_curve(run.folder) else 2
    ):  # Pass@k already shows before and after
        steps = sorted(progress)
        charts.append(
            plots.lines(f"{metric} through training", [Series("", steps, [progress[step] for step in steps])])
        )
    return charts


def _by_category(one: Evaluation, column: str) -> dict[str, list[float]]:
    """Each problem's Pass@1 or reward, by subject or level. Past MAX_CATEGORIES the smallest are pooled."""
    groups = defaultdict(list)
    if all(row.get(column) is None for row in one.items.values()):
        return {}
    for row in one.items.values():
        name = "unknown" if row.get(column) is None else browse.clip(str(row[column]), 200)
        groups[name].append(row["reward"] if one.is_reward else 100 * row["correct"] / row["samples"])
    names = sorted(groups, key=lambda name: (-len(groups[name]), name))
    pooled = [value for name in names[MAX_CATEGORIES:] for value in groups[name]]
    # Padding sorts level 2 before level 10.
    order = sorted(
        names[:MAX_CATEGORIES], key=lambda name: [word.zfill(9) if word.isdigit() else word for word in name.split()]
    )
    return {name: groups[name] for name in order} | (
        {f"{len(names) - MAX_CATEGORIES} others": pooled} if pooled else {}
    )


def _breakdown(run: Run, column: str) -> list[Chart]:
    series = []
    for label, colour, one in _sides(run):
        if groups := _by_category(one, column):
            means = [sum(values) / len(values) for values in groups.values()]
            series.append(Series(label, list(groups), means, colour=colour))
    metric, scale = (REWARD, "reward") if REWARD in run.results else ("Pass@1", "%")
    return [plots.bars(f"{metric} by {column}", series, scale)] if series else []


def _every_set(run: Run) -> Section:
    if not run.sets:
        return Section("Every set")
    views = {label: run.on(label) for label in run.sets}
    tables = [sets_table(run)]
    for label, view in list(views.items())[1:]:
        tables.append(replace(_results(view, _changes(view)).tables[0], title=f"Every metric: {label}", folded=True))
    note = f"The mean counts each set the same, whatever its size. The page's other results are on {run.sets[0]}."
    return Section("Every set", note, charts=_set_charts(run, views), tables=tables)


def _set_charts(run: Run, views: dict[str, Run]) -> list[Chart]:
    sides = {label: _sides(view) for label, view in views.items() if "Pass@1" in view.results}
    if not sides:
        return []
    bars = [
        Series(side[0][0], list(sides), [one.summary["Pass@1"] for _, _, one in side], colour=side[0][1])
        for side in zip(*sides.values(), strict=True)
    ]
    charts = [plots.bars("Pass@1 by set", bars, "%")]
    if len(steps := run.evaluations()) > 2:
        earlier = [Run(run.folder, run.config, summary) for summary in steps.values()]
        lines = [Series(label, list(steps), [one.on(label).results["Pass@1"] for one in earlier]) for label in sides]
        charts.append(plots.lines("Pass@1 through training, by set", lines))
    return charts


def _results(run: Run, changes: dict[str, Difference]) -> Section:
    if run.after is None:
        return Section("Results")
    sides = _sides(run)
    labels = [label.capitalize() or "Value" for label, _, _ in sides]
    bounds, first = _intervals(run.after), run.after.metrics[0]
    rows = []
    for metric in run.after.metrics:
        row = [metric, *(_value(one, metric) for _, _, one in sides), span(metric, bounds[metric])]
        if gain := changes.get(metric):
            row += [change(metric, gain.value), change(metric, gain.interval), gain.direction]
        rows.append(row)
    for name in run.results.get("reward_parts", ()):
        values = [one.summary["reward_parts"].get(name) for _, _, one in sides]
        rows.append([f"reward/{name}", *("–" if value is None else number(REWARD, value) for value in values)])
    for key, form in (
        dict.fromkeys(("truncated", "unanswered", "unscored", "failed"), ".1%") | {"timeouts": ","}
    ).items():
        if all(one.summary.get(key) is not None for _, _, one in sides):
            rows.append([key.capitalize(), *(format(one.summary[key], form) for _, _, one in sides)])
    columns = ["Metric", *labels, "95% interval"] + (["Change", "Paired 95% interval", "Verdict"] if changes else [])
    tables = [Table(columns, [row + [""] * (len(columns) - len(row)) for row in rows])]
    for column in ("subject", "level"):
        groups = [_by_category(one, column) for _, _, one in sides]
        if groups[-1] and groups[0].keys() == groups[-1].keys():
            rows = [
                [name, str(len(values)), *(number(first, sum(side[name]) / len(side[name])) for side in groups)]
                for name, values in groups[-1].items()
            ]
            tables.append(Table([column.capitalize(), "Problems", *labels], rows, f"{first} by {column}", folded=True))
    unit = "held-out examples, weighted by their tokens" if run.after.is_nll else "problems"
    note = f"Intervals are bootstraps over {unit}. They don't cover the spread between seeds."
    if start := run.results.get("best_start"):
        note += f" The table's scores are all with the template. {start_note(start)}"
    return Section("Results", note, tables=tables)


def _samples(run: Run) -> Section:
    if run.after is None or run.after.is_nll:
        return Section("Samples")
    problems = browse.choose_samples(run.after, run.before)
    kinds, count = (
        ("the best and the worst", "mean reward")
        if run.after.is_reward
        else ("both correct and wrong ones", "correct samples")
    )
    note = (
        f"Showing {sum(len(problem.samples) for problem in problems):,} of "
        f"{sum(one.summary['samples'] for _, _, one in _sides(run)):,} samples, from {len(problems):,} of "
        f"{run.results['problems']:,} problems, chosen to include {kinds}. "
        f"Each line starts with the problem's {count}{', before → after' if run.before else ''}. "
        f"The whole set is in {run.results['samples_file']}."
    )
    return Section("Samples", note, problems=problems)


def _settings(run: Run) -> list[Table]:
    config = {name: keys for name, keys in (run.config or {}).items() if name != "contest"}  # no run reads those
    trees = {"How it was measured": run.results.get("measured"), "Config": config}
    return [
        Table(["Key", "Value"], [[key, show(value)] for key, value in flatten(tree).items()], title, folded=True)
        for title, tree in trees.items()
        if tree
    ]
