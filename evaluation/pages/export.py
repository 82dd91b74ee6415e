"""Tables for a terminal, a document and a spreadsheet. In each of them text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from evaluation.metrics.results import atomic_writer
from evaluation.pages.page import Table


def print_tables(tables: Sequence[Table], notes: Sequence[str]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column
    from rich.table import Table as RichTable

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a log file has no edge to wrap at
    for table in tables:
        columns = [Column(column, overflow="fold") for column in table.columns]
        grid = RichTable(*columns, title=table.title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
        for row in table.rows:
            grid.add_row(*row)
        console.print(grid)
    for note in notes:
        console.print(note, soft_wrap=True)


def write_markdown(path: Path, tables: Sequence[Table], notes: Sequence[str]) -> None:
    blocks = []
    for table in tables:
        head, *body = ("| " + " | ".join(map(_markdown, row)) + " |" for row in (table.columns, *table.rows))
        blocks += [f"### {_markdown(table.title)}", "\n".join([head, "|---" * len(table.columns) + "|", *body])]
    blocks += map(_markdown, notes)
    _write(path, "\n\n".join(blocks) + "\n")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([_cell(value) for value in row] for row in rows)
    _write(path, text.getvalue())


def _write(path: Path, text: str) -> None:
    """Whole or not at all, since half a file would not be known as ours the next time."""
    with atomic_writer(path) as file:
        file.write(text.encode(errors="backslashreplace").decode())


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; an apostrophe in front stops it."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return round(value, 6) if isinstance(value, float) else value


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&$~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
