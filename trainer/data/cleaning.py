"""Rows that are invalid or repeat another: refused, or left out and counted."""

import logging
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from evaluation.files.json_text import DOUBLE_THEM, lost_backslash, restore_backslashes
from rewards.errors import UserError
from trainer.config import SourceConfig
from trainer.data.golds import answer_column, stated_answer
from trainer.data.sources import Row, Table, counted_rows

log = logging.getLogger(__name__)
T = TypeVar("T")

HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell one, and no tokenizer takes it


def read_valid(
    table: Table, source: SourceConfig, read: Callable[[Row], T | None], columns: Sequence[str | None]
) -> list[T]:
    """What `read` makes of each row, but for None. `columns` are those whose text it uses."""
    answers = answer_column(table, source.answer_column)
    used = [column for column in dict.fromkeys(columns) if column]
    items, faults = [], []
    suspect_rows: dict[str, str] = {}
    for row in counted_rows(table.rows, f"Checking {table.name}"):
        try:
            for column in used:
                cell = row.cells[column]
                if lost := lost_backslash(cell, is_answer=(is_answer := column == answers and is_bare(cell))):
                    damage = f"{row.where}: `{column}` has {lost}"
                    if lost.grave and (row.typed or source.skip_invalid):
                        raise UserError(f"{damage}; {DOUBLE_THEM}")
                    suspect_rows.setdefault(row.id, damage)
                    if source.mend_backslashes:
                        row.cells[column] = restore_backslashes(cell, is_answer)
            if (item := read(row)) is not None:
                items.append(item)
        except UserError as error:
            faults.append(str(error))
    counted = f"{len(faults)} of {len(table.rows)} rows"
    if faults and not items:
        raise UserError(faults[0] + (f" ({table.key}.skip_invalid would leave no rows)" if faults[1:] else ""))
    if faults and not source.skip_invalid:
        raise UserError(f"{faults[0]}, or set {table.key}.skip_invalid=true to leave out the invalid ones ({counted})")
    if faults:
        log.warning("Skipped %s as invalid; the first is %s", counted, faults[0])
    if suspect_rows:
        first = next(iter(suspect_rows.values()))
        outcome = "and is restored" if source.mend_backslashes else "and stays lost"
        message = "A backslash was lost in %d of %d rows, %s; the first is %s"
        log.warning(message, len(suspect_rows), len(table.rows), outcome, first)
    return items


def is_bare(cell: Any) -> bool:
    """Whether an answer cell holds the answer alone, and not a worked solution or a reply."""
    return len(text := str(cell)) < 200 and stated_answer(text) is None


def check_characters(text: str, where: str) -> None:
    if not text.isascii() and (half := HALF_CHARACTER.search(text)):
        raise UserError(f"{where}: the text holds {half[0]!a}, which is half of a character; correct the row")


def without_repeats(items: list[T], table: Table, identity: Callable[[T], Hashable]) -> list[T]:
    first: dict[Hashable, T] = {}
    for item in items:
        first.setdefault(identity(item), item)
    if repeats := table.copies + len(items) - len(first):
        log.warning("%s.unique left out %d repeats of %s and kept %d rows", table.key, repeats, table.name, len(first))
    return list(first.values())
