"""Rows from a local file, the Hub or the generator, limited and filtered."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from evaluation.tables import find_column, read_rows
from rewards.errors import UserError
from trainer.config import DataConfig, SourceConfig
from trainer.data import arithmetic
from trainer.downloads import download, one_line

log = logging.getLogger(__name__)

ID_COLUMNS = ("unique_id", "problem_id", "prompt_id", "example_id", "id")


@dataclass(frozen=True)
class Row:
    id: str
    where: str  # the source and the row's number, for messages
    cells: dict[str, Any]  # every column of the table; None where the row lacks it


@dataclass(frozen=True)
class Table:
    key: str  # the config group, for messages
    name: str
    columns: list[str]
    rows: list[Row]

    def column(self, usual: Sequence[str], chosen: str | None = None, setting: str = "") -> str | None:
        """The column that the key `setting` chose, which must exist, or else the first with a usual name."""
        try:
            found = find_column(self.columns, usual, chosen)
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from error
        if chosen and found is None:
            raise self.lacks(f"column {chosen!r}", f"correct {self.key}.{setting}")
        return found

    def lacks(self, what: str, remedy: str) -> UserError:
        return UserError(f"{self.name} has no {what} (its columns are {', '.join(self.columns)}); {remedy}")


def load_table(source: SourceConfig, key: str) -> Table:
    if source.limit is not None and source.limit < 1:
        raise UserError(f"{key}.limit={source.limit} leaves no rows; set it to 1 or more, or to null")
    name = source.path or str(source.name)
    numbered = list(islice(read_source(source, key), source.limit))
    if not numbered:
        raise UserError(f"{name} has no rows; point {key}.path or {key}.name at data that has some")
    blank = dict.fromkeys(column for _, cells in numbered for column in cells)
    ids = row_ids([cells for _, cells in numbered], find_column(list(blank), ID_COLUMNS))
    rows = [Row(id, f"{name}, row {n}", blank | cells) for id, (n, cells) in zip(ids, numbered, strict=True)]
    table = Table(key, name, list(blank), rows)
    return filtered(table, source.filter) if isinstance(source, DataConfig) and source.filter else table


def read_source(source: SourceConfig, key: str) -> Iterable[tuple[int, dict[str, Any]]]:
    if source.path is not None:
        return read_rows(source.path)
    if source.name is None:
        raise UserError(f"{key} names no source; set {key}.path to a file or {key}.name to a Hub set")
    if source.name == "arithmetic":
        if source.split not in arithmetic.SPLITS:
            raise UserError(f"{key}.split={source.split}: arithmetic has only {' and '.join(arithmetic.SPLITS)}")
        return enumerate(arithmetic.generate(source.split), 1)
    return enumerate(read_hub(source.name, source.subset, source.split, key), 1)


def read_hub(name: str, subset: str | None, split: str, key: str) -> Iterable[dict[str, Any]]:
    if Path(name).is_file():
        raise UserError(f"{key}.name={name} is a file; give it as {key}.path")
    import datasets

    try:
        return download(lambda: datasets.load_dataset(name, subset, split=split), key, name)
    except UserError:
        raise
    except (ValueError, OSError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{key}.name={name} did not load ({one_line(error)}); check {key}.name, {key}.subset and {key}.split"
        ) from error


def row_ids(rows: list[dict[str, Any]], column: str | None) -> list[str]:
    """The data's own ids if they tell all rows apart, else positions, which no blank line or format changes."""
    own = [row.get(column) for row in rows] if column else []
    ids = [str(id) for id in own if id not in (None, "")]
    return ids if len(set(ids)) == len(rows) else [str(n) for n in range(1, len(rows) + 1)]


def filtered(table: Table, wanted: dict[str, list[Any]]) -> Table:
    rows = table.rows
    for name, values in wanted.items():
        column = str(table.column((), name, "filter"))
        keep = {label(value, column) for value in values}
        rows = [row for row in rows if label(row.cells[column], column) in keep]
        present = {label(row.cells[column], column) for row in table.rows}
        if not rows:
            raise UserError(
                f"{table.key}.filter keeps none of the {len(table.rows)} rows of {table.name} ({name} holds "
                f"{', '.join(sorted(present)[:12])}); change it, or raise {table.key}.limit, which applies first"
            )
        if absent := keep - present:
            log.warning("%s.filter: no row of %s has %s %s", table.key, table.name, name, ", ".join(sorted(absent)))
    return replace(table, rows=rows)


def label(value: Any, column: str) -> str:
    """A cell in the form that filters compare: 3, 3.0, "3" and, in the column `level`, "Level 3" are one."""
    return str(value).strip().casefold().removeprefix(f"{column.casefold()} ").removesuffix(".0")
