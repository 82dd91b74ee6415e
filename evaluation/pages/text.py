"""Results and tables for a terminal, a Markdown file and a spreadsheet. In each of them, a user's text stays text."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from evaluation.files.runs import MEAN, Row
from evaluation.files.writing import atomic_writer
from evaluation.metrics.names import KINDS, PERCENT, REWARD, change, number, repeats_note
from evaluation.pages.page import Table

SHARES = ("truncated", "unanswered", "unscored")  # A summary holds these as fractions of its samples.


def print_table(results: Row) -> None:
    """Print the metrics with their 95% intervals, before and after training if there is a baseline."""
    if "sets" in results:
        print(f"{next(iter(results['sets']))}:")
    if not (names := [name for name in results if name.startswith(KINDS) or name == REWARD]):
        return
    names += [name for name in SHARES if results.get(name) is not None]
    baseline = results.get("baseline")
    header = ["", "before", "after", "change"] if baseline else ["", "mean [95% interval]"]
    _print_rows([header, *([name, *_cells(name, results, baseline)] for name in names)])
    timeouts = f", {results['timeouts']:,} grader time-outs" if "timeouts" in results else ""
    print(f"{results['problems']:,} problems, {results['samples']:,} samples{timeouts}")
    if "best_start" in results:
        print(start_note(results["best_start"]))
    if results.get("shared_problems"):
        print(shared_note(results))
    if "teacher_kl" in results:
        values = [f"{one['teacher_kl']:.4f}" for one in (baseline, results) if one]
        print(f"KL to the teacher: {' → '.join(values)} nats a token")
    if "distinct_problems" in results:
        print(repeats_note(results["problems"], results["distinct_problems"]))
    if "sets" in results:
        print("\nEvery set:")
        rows = [[f"{label} {name}", *_cells(name, after, before)] for label, name, after, before in by_set(results)]
        _print_rows([header, *rows])
        for label, _, after, _ in by_set(results):
            if "best_start" in after:
                print(f"{label}: {start_note(after['best_start'])}")


def by_set(results: Row) -> Iterator[tuple[str, str, Row, Row | None]]:
    """Yield for each set, and then for their mean: its label, its first metric, its summary, and any baseline's."""
    after, before = ([*one.get("sets", {}).values(), one.get(MEAN)] for one in (results, results.get("baseline") or {}))
    for label, one, earlier in zip_longest([*results.get("sets", ()), MEAN], after, before):
        if one:
            yield label, next(iter(one["intervals"])), one, earlier


def start_note(start: Row) -> str:
    chat, raw, gain = start["with_template"], start["without_template"], change("Pass@1", start["gain"])
    scores = f"Before training, Pass@1 is {chat:.1f}% with the chat template and {raw:.1f}% without."
    return f"{scores} The gain over the better start is {gain}."


def shared_note(results: Row) -> str:
    outcome = "and were trained on" if results.get("shared_trained_on") else "and were left out of training"
    return f"{results['shared_problems']:,} evaluation problems are also in the training data, {outcome}."


def _cells(name: str, after: Row, before: Row | None) -> list[str]:
    """Write a metric before and after training, with its change. A share is written as a percentage, like Pass@1."""
    metric, scale = ("Pass@1", 100) if name in SHARES else (name, 1)

    def cell(summary: Row) -> str:
        value = number(metric, scale * summary[name]) + ("%" if metric.startswith(PERCENT) else "")
        bounds = ", ".join(number(metric, bound) for bound in summary["intervals"].get(name, []))
        return f"{value:>6}" + (f" [{bounds}]" if bounds else "")

    if before and before.get(name) is not None:
        return [cell(before), cell(after), change(metric, scale * (after[name] - before[name]))]
    return ["", cell(after), ""] if before else [cell(after)]


def _print_rows(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_tables(tables: Sequence[Table], notes: Sequence[str]) -> None:
    """Print tables that may be too wide for the terminal, and then the notes."""
    import rich.box
    import rich.console
    import rich.table

    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # A log file has no edge to wrap at.
    style: Row = {"title_justify": "left", "box": rich.box.SIMPLE_HEAD, "collapse_padding": True}
    for table in (table for table in tables if table.rows):
        columns = [rich.table.Column(column, overflow="fold") for column in table.columns]
        grid = rich.table.Table(*columns, title=table.title, **style)
        for row in table.rows:
            grid.add_row(*row)
        console.print(grid)
    for note in notes:
        console.print(note, soft_wrap=True)


def write_markdown(path: Path, tables: Sequence[Table], notes: Sequence[str]) -> None:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&$~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))

    blocks = []
    for table in (table for table in tables if table.rows):
        head, *body = ("| " + " | ".join(map(escaped, row)) + " |" for row in (table.columns, *table.rows))
        blocks += [f"### {escaped(table.title)}", "\n".join([head, "|---" * len(table.columns) + "|", *body])]
    with atomic_writer(path) as file:
        file.write("\n\n".join([*blocks, *map(escaped, notes)]) + "\n")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{value}"  # Without the apostrophe, a spreadsheet would run this text as a formula.
        return round(value, 6) if isinstance(value, float) else value

    with atomic_writer(path, shared=True) as file:
        csv.writer(file).writerows(map(cell, row) for row in rows)
