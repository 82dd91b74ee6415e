"""Read a table of rows from local files, the Hub or a generator, and apply the limit and the filter."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from evaluation.files.cells import find_column
from evaluation.files.shards import format_of, is_saved
from evaluation.files.tables import JSON_FORMATS, read_shards
from rewards.errors import UserError
from trainer.config import IN_MEMORY, DataConfig, SourceConfig
from trainer.data import generated
from trainer.data.columns import CONTENT_COLUMNS, ID_COLUMNS
from trainer.data.hub import Located, numbered, read_set

log = logging.getLogger(__name__)
T = TypeVar("T")

Records = Sequence[dict[str, Any]]  # These are rows that a Python caller holds in memory.
NOTICE_SECONDS = 10.0


@dataclass(frozen=True)
class Row:
    id: str
    where: str  # Messages name the row by this source and number.
    cells: dict[str, Any]  # A row has every column of the table, with None where it lacks a cell.
    typed: bool = False  # The row is from the user's own JSON, where a backslash may have been typed once.


@dataclass(frozen=True)
class Table:
    key: str  # Messages name this section of the config.
    name: str
    columns: list[str]
    rows: list[Row]
    copies: int = 0  # `unique` left out this many rows while reading.

    def column(self, usual: Sequence[str], chosen: str | None = None, setting: str = "") -> str | None:
        """Return the column that the key `setting` chose, which must exist, or else the first with a usual name."""
        try:
            found = find_column(self.columns, usual, chosen)
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from error
        if chosen and found is None:
            raise self.lacks(f"column {chosen!r}", f"correct {self.key}.{setting}")
        return found

    def lacks(self, what: str, remedy: str) -> UserError:
        return UserError(f"{self.name} has no {what} (its columns are {', '.join(self.columns)}); {remedy}")


def counted_rows(rows: Iterable[T], what: str) -> Iterator[T]:
    """Yield the rows, and say every few seconds how many have passed. A log line also shows in a job's output."""
    total, notice = f" of {len(rows):,}" if isinstance(rows, Sized) else "", time.monotonic() + NOTICE_SECONDS
    for count, row in enumerate(rows):
        if time.monotonic() > notice:
            log.info("%s: %s%s rows so far", what, f"{count:,}", total)
            notice = time.monotonic() + NOTICE_SECONDS
        yield row


def load_table(source: SourceConfig, key: str, records: Records | None = None) -> Table:
    """Read the rows that `source` names. `records` are the rows that an in-memory `source.name` stands for."""
    if source.limit is not None and source.limit < 1:
        raise UserError(f"{key}.limit={source.limit} leaves no rows; set it to 1 or more, or to null")
    name = source.path or str(source.name)
    located = enumerate(counted_rows(_locate_rows(source, key, records), f"Reading {name}"), 1)
    copies = 0

    def without_copies(rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Drop copies while reading, since a set may hold a hundred of each row, and `limit` counts the rest."""
        nonlocal copies
        names, seen = [*_known_columns(source), *getattr(source, "filter", ())], set()
        matters = cache(lambda column: find_column([column], names))
        for position, row in rows:
            content = repr([cell for column, cell in row[2].items() if matters(column)])
            copies += content in seen
            if content not in seen:
                seen.add(content)
                yield position, row

    kept = dict(islice(without_copies(located) if source.unique else located, source.limit))
    if not kept:
        raise UserError(f"{name} has no rows; point {key}.path or {key}.name at data that has some")
    all_cells = [cells for _, _, cells in kept.values()]
    blank = dict.fromkeys(column for cells in all_cells for column in cells)
    ids = _row_ids(all_cells, find_column(list(blank), ID_COLUMNS), positions=kept.keys())
    is_json = cache(lambda file: file is not None and format_of(file) in JSON_FORMATS)
    rows = [
        Row(id, f"{file or name}, row {number}", blank | cells, is_json(file))
        for id, (file, number, cells) in zip(ids, kept.values(), strict=True)
    ]
    table = Table(key, name, list(blank), rows, copies)
    return _filtered(table, source.filter) if isinstance(source, DataConfig) and source.filter else table


def _known_columns(source: SourceConfig) -> list[str]:
    return [name for name in (*CONTENT_COLUMNS, source.problem_column, source.answer_column) if name]


def _locate_rows(source: SourceConfig, key: str, records: Records | None = None) -> Located:
    names = _known_columns(source)
    if source.path is not None:
        readme = Path(source.path, "README.md").expanduser()
        if readme.is_file() and b"\nconfigs:" in readme.read_bytes():  # The folder is a copy of a Hub set.
            return read_set(str(readme.parent), source.subset, source.split, key, names)
        return read_shards(source.path, names, source.split, source.subset)
    if source.name is None:
        raise UserError(f"{key} names no source; set {key}.path to a file or {key}.name to a Hub set")
    if source.name.startswith(IN_MEMORY):
        if records is None:
            raise UserError(f"{key}.name={source.name} stands for rows that were given in Python; pass them again")
        return numbered(records)
    if source.name in generated.SPLITS:
        return numbered(generated.generate(source, key))
    if is_saved(Path(source.name)) or Path(source.name, "dataset_dict.json").is_file():
        return read_shards(source.name, names, source.split)
    return read_set(source.name, source.subset, source.split, key, names)


def _row_ids(rows: list[dict[str, Any]], column: str | None, positions: Iterable[int]) -> list[str]:
    """Use the data's own ids if they tell all rows apart, and else positions, which no format changes."""
    own = [row.get(column) for row in rows] if column else []
    ids = [str(id) for id in own if id not in (None, "")]
    return ids if len(set(ids)) == len(rows) else [str(n) for n in positions]


def _filtered(table: Table, wanted: dict[str, list[Any]]) -> Table:
    rows = table.rows
    for name, values in wanted.items():
        column = str(table.column((), name, "filter"))
        keep = {_label(value, column) for value in values}
        rows = [row for row in rows if _label(row.cells[column], column) in keep]
        present = {_label(row.cells[column], column) for row in table.rows}
        if not rows:
            raise UserError(
                f"{table.key}.filter keeps none of the {len(table.rows)} rows of {table.name} ({name} holds "
                f"{', '.join(sorted(present)[:12])}); change it, or raise {table.key}.limit, which applies first"
            )
        if absent := keep - present:
            log.warning("%s.filter: no row of %s has %s %s", table.key, table.name, name, ", ".join(sorted(absent)))
    return replace(table, rows=rows)


def _label(value: Any, column: str) -> str:
    """Write a cell as filters compare it: 3, 3.0, "3" and, in the column `level`, "Level 3" are the same."""
    return str(value).strip().casefold().removeprefix(f"{column.casefold()} ").removesuffix(".0")
