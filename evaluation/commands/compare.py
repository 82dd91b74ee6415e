"""`python -m evaluation compare`: which of these runs is better, and is the difference more than noise?"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evaluation.files import ownership
from evaluation.files.runs import Run, find_runs
from evaluation.pages import browse, export, plots
from evaluation.pages.curves import AGAINST_K, TITLES, curve, duration
from evaluation.pages.page import Section, Table, write_page
from evaluation.pages.plots import COLOURS, Chart, Series
from evaluation.stats.arms import Arm, differing
from evaluation.stats.comparison import MAX_ALL_PAIRS, Comparison, Pair, compare
from evaluation.stats.paired import Scores, change, headline, intervals, number, unit
from rewards.errors import UserError

MAX_LISTED = 25  # problems gained, and problems lost, for each pair
BANDS = "Lines are means over seeds, and bands their range."
HOW_TO_READ = (
    "A difference is the first arm minus the second, paired by problem and averaged over seeds. It is within noise "
    "unless its 95% intervals over problems and over seeds both leave out zero. " + ownership.LAST_NOTE
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run, a sweep or a scored folder")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("comparison.html"),
        help="the page; CSV and Markdown go beside it (%(default)s)",
    )
    parser.add_argument("--against", metavar="NAME", help="compare every arm with this one, named as in the table")
    parser.add_argument("--set", metavar="LABEL", help="of several eval sets, the one shown in full, or `mean`")


def run(args: argparse.Namespace) -> None:
    out = Path(args.out).expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out {out} must name an HTML file, such as comparison.html")
    runs = _gather([Path(folder).expanduser() for folder in args.runs])
    if any(out.resolve() == one.folder.resolve() / "report.html" for one in runs):
        raise UserError(f"--out {out} is that run's own report; choose another name")
    tests = {
        out: ownership.is_page,
        out.with_suffix(".md"): ownership.is_comparison_markdown,
        out.with_suffix(".csv"): ownership.is_metrics_csv,
    }
    if any(one.after.has_verdicts for one in runs if one.after):
        tests[out.with_name(f"{out.stem}-problems.csv")] = ownership.is_problems_csv
    ownership.check_replaceable(tests, "choose another name with --out")
    result = compare(runs, args.against, getattr(args, "set", None))
    tables = [table for table in (_summary(result), _differences(result, headline(result.metrics))) if table.rows]
    tables += _every_set(result)
    notes = [*result.notes, HOW_TO_READ]
    files = list(tests)
    out.parent.mkdir(parents=True, exist_ok=True)
    export.write_markdown(files[1], tables, notes)
    export.write_csv(files[2], _metric_rows(result))
    texts = _texts(result)
    if result.arms[0].after[0].has_verdicts:
        export.write_csv(files[3], _problem_rows(result, texts))
    _write_page(out, result, texts)
    export.print_tables(tables, [*notes, f"Wrote {', '.join(map(str, files))}"])


def _gather(folders: list[Path]) -> list[Run]:
    runs: dict[Path, Run] = {}
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder; name runs, sweeps, or folders written by `evaluation score`")
        found = find_runs(folder)
        if not any(one.after for one in found):
            why = "no evaluated run; let it finish, or use command=evaluate" if found else "no run; check the path"
            raise UserError(f"{folder} holds {why}")
        runs |= {one.folder.resolve(): one for one in found}
    return list(runs.values())


def _with_spread(cell: Scores) -> str:
    return number(cell.metric, cell.value) + ("" if cell.spread is None else f" ± {number(cell.metric, cell.spread)}")


def _summary(result: Comparison) -> Table:
    metrics, rows = headline(result.metrics), []
    for arm in result.arms:
        shown = [_with_spread(result.scores[arm.name][metric]) for metric in metrics]
        gain = result.gains.get(arm.name, {}).get(metrics[0])
        since = f"{change(gain.metric, gain.value)}, {gain.direction}" if gain else "–"
        seconds = sum(row.get("time/step") or 0 for one in arm.runs for row in one.history) / len(arm.runs)
        rows.append([arm.name, str(len(arm.runs)), *shown, since, duration(seconds) if seconds else "–"])
    columns = ["Arm", "Seeds", *metrics, f"{metrics[0]} since step 0", "Training time"]
    return Table(columns, rows, ownership.SUMMARY_TITLE)


def _differences(result: Comparison, metrics: list[str]) -> Table:
    rows = []
    for metric in metrics:
        for pair in result.pairs:
            one = pair.differences[metric]
            spans = [change(metric, interval) for interval in (one.interval, one.seed_interval)]
            rows.append([pair.name, metric, change(metric, one.value), *spans, one.verdict])
    over = "examples" if metrics == ["NLL"] else "problems"
    return Table(["Pair", "Metric", "Difference", f"95%, {over}", "95%, seeds", "Verdict"], rows, "Paired differences")


def _metric_rows(result: Comparison) -> Iterator[list[Any]]:
    yield list(ownership.METRIC_COLUMNS)
    for name, cells in result.scores.items():
        for cell, interval in zip(cells.values(), intervals(cells).values(), strict=True):
            values = [cell.value, *interval, len(cell.totals), cell.spread, None, None]
            yield [name, "", cell.metric, *values, "", unit(cell.metric)]
    paired = [(pair.first.name, pair.second.name, pair.differences) for pair in result.pairs]
    for name, against, by_metric in paired + [(name, "step 0", gains) for name, gains in result.gains.items()]:
        for metric, one in by_metric.items():
            seeds = one.seed_interval or (None, None)
            yield [name, against, metric, one.value, *one.interval, None, None, *seeds, one.verdict, unit(metric, True)]


def _tally(arm: Arm, key: tuple[str, int]) -> tuple[int, int]:
    """A problem's correct samples and all its samples, over an arm's seeds."""
    return sum(one.items[key]["correct"] for one in arm.after), sum(one.items[key]["samples"] for one in arm.after)


def _problem_rows(result: Comparison, texts: dict[str, str]) -> Iterator[list[Any]]:
    yield ["problem_id", "problem", *(f"{arm.name} {what}" for arm in result.arms for what in ("correct", "samples"))]
    for key, row in result.arms[0].after[0].items.items():
        counts = [count for arm in result.arms for count in _tally(arm, key)]
        yield [row["problem_id"], texts.get(row["problem_id"], ""), *counts]


def _gained_and_lost(result: Comparison, pair: Pair, texts: dict[str, str]) -> Table:
    items = result.arms[0].after[0].items
    tallies: dict[tuple[str, int], np.ndarray] = defaultdict(lambda: np.zeros((2, 2), dtype=int))
    for key in items:  # copies of a problem count under the first
        tallies[key[0], 0] += [_tally(pair.first, key), _tally(pair.second, key)]
    rows, counts = [], []
    for word, side in (("gained", 0), ("lost", 1)):
        keys = [key for key, both in tallies.items() if both[side][0] and not both[1 - side][0]]
        keys.sort(key=lambda key: -tallies[key][side][0])
        counts.append(f"{len(keys)} {word}" + (f" ({MAX_LISTED} listed)" if len(keys) > MAX_LISTED else ""))
        for key in keys[:MAX_LISTED]:
            name = items[key]["problem_id"]
            rows.append([word, *(f"{right}/{n}" for right, n in tallies[key]), str(name), texts.get(name, "")])
    title = f"{pair.first.name} against {pair.second.name}: {', '.join(counts)}"
    return Table(["Change", pair.first.name, pair.second.name, "Id", "Problem"], rows, title, folded=True)


def _result_charts(result: Comparison) -> list[Chart]:
    charts = []
    for kind, title in AGAINST_K.items():
        if len(metrics := [metric for metric in result.metrics if metric.startswith(kind)]) > 1:
            ks, series = [int(metric.removeprefix(kind)) for metric in metrics], []
            for name, cells in result.scores.items():
                seeds = [cells[metric].by_seed for metric in metrics]
                low, high = [min(values) for values in seeds], [max(values) for values in seeds]
                series.append(Series(name, ks, [values.mean() for values in seeds], low, high))
            charts.append(plots.lines(title, series, "k", log_x=True))
    if result.pairs:
        metric = result.metrics[0]
        found = [pair.differences[metric] for pair in result.pairs]
        low, high = [one.interval[0] for one in found], [one.interval[1] for one in found]
        forest = Series("", [pair.name for pair in result.pairs], [one.value for one in found], low, high)
        charts.append(
            plots.intervals(f"Difference in {metric}, {unit(metric, True)}", forest, "with its paired 95% interval")
        )
    return charts


def training_charts(arms: list[Arm], supervised: bool) -> list[Chart]:
    charts = []
    rl = ("teacher_kl", "reward", "entropy", "completion_length", "grad_norm", "truncated", "time/step")
    for key in ("loss", "grad_norm", "time/step") if supervised else rl:
        found = enumerate(curve(arm.runs, key, arm.name) for arm in arms)
        if series := [replace(one, colour=COLOURS[i % len(COLOURS)]) for i, one in found if one]:
            charts.append(plots.lines(TITLES[key], series))
    return charts


def _run_tables(result: Comparison) -> list[Table]:
    metrics, arms = headline(result.metrics), result.arms
    rows = [
        [arm.name, str(one.config.get("seed", "–")), str(one.results.get("step", "–"))]
        + [number(metric, result.scores[arm.name][metric].by_seed[i]) for metric in metrics]
        + [str(one.folder)]
        for arm in arms
        for i, one in enumerate(arm.runs)
    ]
    tables = [Table(["Arm", "Seed", "Step", *metrics, "Folder"], rows)]
    taught = [(arm, one) for arm in arms for one in arm.runs if "teacher_kl" in one.results]
    if rows := [[arm.name, str(one.config["seed"]), *_teacher_kl(one)] for arm, one in taught]:
        tables.append(Table(["Arm", "Seed", "Before", "After"], rows, "Held-out KL to the teacher, nats a token"))
    if rows := [[key, *(arm.settings.get(key, "–") for arm in arms)] for key in differing(arms)]:
        tables.append(Table(["Key", *(arm.name for arm in arms)], rows, "Settings that differ"))
    return tables


def _teacher_kl(run: Run) -> list[str]:
    return [number("KL", one["teacher_kl"]) if one else "–" for one in (run.results.get("baseline"), run.results)]


def _every_set(result: Comparison) -> list[Table]:
    """By the first metric of each set that the runs share, and of their mean."""
    if not result.sets:
        return []
    first = {label: one.metrics[0] for label, one in result.sets.items()}
    columns = [f"{label} {metric}" for label, metric in first.items()]
    rows = [
        [arm.name, *(_with_spread(one.scores[arm.name][first[label]]) for label, one in result.sets.items())]
        for arm in result.arms
    ]
    tables = [Table(["Arm", *columns], rows, "Every set, mean ± standard deviation between seeds")]
    paired = {label: _differences(one, [first[label]]) for label, one in result.sets.items()}
    if rows := [[label, *row] for label, table in paired.items() for row in table.rows]:
        tables.append(Table(["Set", *next(iter(paired.values())).columns], rows, "Paired differences by set"))
    return tables


def sections(
    result: Comparison, texts: dict[str, str] | None = None, counts_file: str = "", training: bool = True
) -> list[Section]:
    first, main = result.arms[0].after[0], headline(result.metrics)
    texts = _texts(result) if texts is None else texts
    rest = _differences(result, [metric for metric in result.metrics if metric not in main])
    paired = [replace(_differences(result, main), title=""), replace(rest, title="At other k", folded=True)]
    return [
        Section("", charts=_result_charts(result), tables=[_summary(result)]),
        Section("Paired differences", HOW_TO_READ, tables=[table for table in paired if table.rows]),
        Section("Every set", "The mean counts each set the same, whatever its size.", tables=_every_set(result)),
        Section("Training", BANDS, charts=training_charts(result.arms, result.metrics == ["NLL"]) if training else []),
        Section(
            "Problems gained and lost",
            "Gained: the first arm solved it at least once and the second never did. Lost: the reverse."
            + (f" Every problem's counts are in {counts_file}." if counts_file else ""),
            tables=[_gained_and_lost(result, pair, texts) for pair in result.pairs if first.has_verdicts],
        ),
        Section("Runs", tables=_run_tables(result)),
    ]


def _texts(result: Comparison) -> dict[str, str]:
    return {} if result.metrics == ["NLL"] else browse.problem_texts(result.arms[0].after[0])


def _write_page(out: Path, result: Comparison, texts: dict[str, str]) -> None:
    first = result.arms[0].after[0]
    names = [arm.name for arm in result.arms]
    title = " vs ".join(names) if len(names) <= MAX_ALL_PAIRS else f"{len(names)} arms compared"
    runs = sum(len(arm.runs) for arm in result.arms)
    facts = [f"{runs} run{'s' * (runs > 1)}", f"{len(first.items):,} {'examples' if first.is_nll else 'problems'}"]
    models = {arm.settings.get("model.name") for arm in result.arms}
    facts += [Path(model).name for model in models if model and len(models) == 1]
    write_page(out, title, sections(result, texts, f"{out.stem}-problems.csv"), facts, result.notes)
