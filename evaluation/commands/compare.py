"""The `compare` command: say which of several runs is better, and whether the difference is more than noise."""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evaluation.files.runs import CONTEST_FILE, Run, find_runs
from evaluation.files.writing import check_replaceable, is_page
from evaluation.metrics.names import headline, unit
from evaluation.pages import comparison as page
from evaluation.pages.samples import problem_texts
from evaluation.pages.text import print_tables, write_csv, write_markdown
from evaluation.stats.comparison import Comparison, compare, compare_contest
from evaluation.stats.contest import Contest
from evaluation.stats.paired import intervals
from rewards.errors import UserError

METRIC_COLUMNS = [
    *("arm", "against", "metric", "value", "low", "high"),
    *("seeds", "seed_sd", "seed_low", "seed_high", "verdict", "unit", "both_low", "both_high"),
]
AFRESH = "with no allowance for its rounds, rematches or diverged runs. For its own verdicts, compare it alone."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run, a sweep, a contest or a scored folder"
    )
    parser.add_argument("--out", default="comparison.html", help="the page, with CSV and Markdown (%(default)s)")
    parser.add_argument("--against", metavar="NAME", help="compare every arm with this one, named as in the table")
    parser.add_argument("--set", metavar="LABEL", help="of several eval sets, the one shown in full, or `mean`")


def run(args: argparse.Namespace) -> None:
    out = Path(args.out).expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out {out} must name an HTML file, such as comparison.html")
    folders = [folder.expanduser() for folder in args.runs]
    contests = {folder: Contest(folder) for folder in folders if (folder / CONTEST_FILE).is_file()}
    runs = _gather(folders, contests)
    if any(out.resolve() == folder.resolve() / "report.html" for folder in (*contests, *(one.folder for one in runs))):
        raise UserError(f"--out {out} is that run's own report; choose another name")
    markdown, metrics_csv = out.with_suffix(".md"), out.with_suffix(".csv")
    problems_csv = out.with_name(f"{out.stem}-problems.csv")
    outputs = {out: is_page, markdown: _is_our_markdown, metrics_csv: _is_metrics_csv}
    if any(one.after.has_verdicts for one in runs if one.after):
        outputs[problems_csv] = _is_problems_csv
    check_replaceable(outputs, "choose another name with --out")

    if len(folders) == len(contests) == 1 and not (args.against or args.set):
        result = compare_contest(*contests.values())
    else:
        result = compare(runs, args.against, args.set)
        result.notes.extend(f"The arms of {folder} are judged afresh here, {AFRESH}" for folder in contests)
    tables = [page.summary_table(result), page.differences_table(result, headline(result.metrics))]
    tables += page.set_tables(result)
    notes, texts = [*result.notes, page.HOW_TO_READ], problem_texts(result.reference)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_markdown(markdown, tables, notes)
    write_csv(metrics_csv, _metric_rows(result))
    if result.reference.has_verdicts:
        write_csv(problems_csv, _problem_rows(result, texts))
    page.write_comparison(out, result, texts, problems_csv.name)
    print_tables(tables, [*notes, f"Wrote {', '.join(map(str, outputs))}"])


def _gather(folders: list[Path], contests: dict[Path, Contest]) -> list[Run]:
    """Load the runs in all the folders. A run that is named twice counts once. A contest gives its arms' final runs."""
    runs: dict[Path, Run] = {}
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder; name runs, sweeps, or folders written by `tether score`")
        if (contest := contests.get(folder)) and not contest.finished:
            raise UserError(f"the contest in {folder} is unfinished; resume it, or watch it with `tether report`")
        found = [run for arm in contest.arms for run in arm.runs] if contest else find_runs(folder)
        if not any(one.after for one in found):
            why = "no evaluated run; let it finish, or use command=evaluate" if found else "no run; check the path"
            raise UserError(f"{folder} holds {why}")
        runs |= {one.folder.resolve(): one for one in found}
    return list(runs.values())


def _metric_rows(result: Comparison) -> Iterator[list[Any]]:
    """Yield the header, each arm's own metrics, and then the differences from other arms and from step 0."""
    yield METRIC_COLUMNS
    for name, own in result.scores.items():
        for metric, interval in intervals(own).items():
            by_seed = own[metric].by_seed
            spread = float(by_seed.std(ddof=1)) if len(by_seed) > 1 else None
            row = [name, "", metric, own[metric].value, *interval, len(by_seed), spread, None, None, "", unit(metric)]
            yield [*row, None, None]
    paired = [(pair.first.name, pair.second.name, pair.differences) for pair in result.pairs]
    for name, against, by_metric in paired + [(name, "step 0", gains) for name, gains in result.gains.items()]:
        for metric, one in by_metric.items():
            problems, seeds = (ends or (None, None) for ends in (one.interval, one.gap.seed_interval()))
            row = [name, against, metric, one.value, *problems, None, None, *seeds, one.verdict, unit(metric, True)]
            yield [*row, *one.gap.interval()]


def _problem_rows(result: Comparison, texts: dict[str, str]) -> Iterator[list[Any]]:
    yield ["problem_id", "problem", *(f"{arm.name} {what}" for arm in result.arms for what in ("correct", "samples"))]
    for item, row in result.reference.items.items():
        counts = [count for arm in result.arms for count in arm.tally(item)]
        yield [row["problem_id"], texts.get(row["problem_id"], ""), *counts]


def _is_our_markdown(path: Path) -> bool:
    text = path.read_text(encoding="utf-8")
    return text.startswith(f"### {page.SUMMARY_TITLE}\n") and text.rstrip().endswith(page.LAST_NOTE)


def _is_metrics_csv(path: Path) -> bool:
    return _header(path) in [METRIC_COLUMNS[:end] for end in (None, -2, -3)]  # Earlier releases wrote fewer columns.


def _is_problems_csv(path: Path) -> bool:
    header = _header(path)
    counts = [name.rpartition(" ")[1:] for name in header[2:]]
    pairs = [(" ", "correct"), (" ", "samples")] * max(1, len(counts) // 2)
    return header[:2] == ["problem_id", "problem"] and counts == pairs


def _header(path: Path) -> list[str]:
    with path.open(encoding="utf-8", newline="") as file:
        return next(csv.reader(file), [])
