"""Check the rows of a table and the conversations in its cells. A bad row is refused, or left out and counted."""

import logging
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from evaluation.files.json_text import DOUBLE_THEM, lost_backslash, parse_json, reason, restore_backslashes
from rewards.errors import UserError
from trainer.config import SourceConfig
from trainer.data.golds import answer_column, stated_answer
from trainer.data.sources import Row, Table, counted_rows
from trainer.types import Messages

log = logging.getLogger(__name__)
T = TypeVar("T")

HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell half of a character, which no tokenizer takes.
ROLES = ("system", "developer", "user", "assistant", "tool")
WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")  # A conversation in a CSV cell starts so.


def read_valid(
    table: Table, source: SourceConfig, read: Callable[[Row], T | None], columns: Sequence[str | None]
) -> list[T]:
    """Apply `read` to each row, and keep the results that are not None. `columns` are those whose text it uses."""
    answers = answer_column(table, source.answer_column)
    used = [column for column in dict.fromkeys(columns) if column]
    items, faults = [], []
    suspect_rows: dict[str, str] = {}
    for row in counted_rows(table.rows, f"Checking {table.name}"):
        try:
            for column in used:
                cell = row.cells[column]
                is_answer = column == answers and _is_bare(cell)
                if lost := lost_backslash(cell, is_answer=is_answer):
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


def _is_bare(cell: Any) -> bool:
    """Say whether an answer cell holds the answer alone, and not a worked solution or a reply."""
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


def is_conversation(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and WRITTEN_OUT.match(cell) is not None)


def read_messages(cell: Any, where: str) -> Messages:
    if isinstance(cell, str):
        try:
            cell = parse_json(cell)
        except ValueError as error:
            raise UserError(
                f"{where}: the conversation is text but not JSON ({reason(error)}); fix it, or save the file as JSONL"
            ) from None
        if (lost := lost_backslash(cell)) and lost.grave:
            raise UserError(f"{where}: the conversation has {lost}; {DOUBLE_THEM}")
    if not isinstance(cell, list) or not cell:
        raise UserError(f"{where}: the conversation is empty or not a list of messages; correct or remove the row")
    messages = [_read_message(message, where) for message in cell]
    # Parquet gives every message and every call the keys of all the others, as nulls. Elsewhere a null is a value.
    if all("tool_calls" in message for message in cell):
        return [_without_nulls(message) for message in messages]
    return messages


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _read_message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise UserError(f"{where}: give each message a `content` and a `role`, one of {', '.join(ROLES)}")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise UserError(f"{where}: a {message['role']} message's `content` is not text; correct or remove the row")
    check_characters(content, where)
    return {key: value for key, value in message.items() if value is not None} | {"content": content}
