"""Find the columns of a user's table, and check what its cells hold."""

import ast
import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from rewards.errors import UserError

# These limits are far above real use. They bound the time and memory that a bad file can take.
MAX_PROBLEM_CHARS = 200_000
MAX_COMPLETION_CHARS = 1_000_000

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED})[,\s]*+)+\]")  # pandas writes a list to CSV in this form.
_SPREADSHEET_ERRORS = {"#N/A", "#VALUE!", "#DIV/0!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}


class SheetDate(str):
    """A cell that a spreadsheet holds as a date or a time, as it does when someone types 1/2 or 3:4."""


class LocalNumber(str):
    """A cell such as 3,5 or 1.125 in a CSV file with semicolons, where the comma may be the decimal mark."""


def plain_name(name: str) -> str:
    """Drop what does not matter in a column's name: letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", name).casefold()


def find_column(columns: Iterable[str], usual: Sequence[str], chosen: str | None = None) -> str | None:
    """Find the `chosen` column or, if none was chosen, the first of the `usual` names that the table has."""
    columns = list(columns)
    if chosen in columns:
        return chosen
    for name in [chosen] if chosen else usual:
        found = [column for column in columns if plain_name(column) == plain_name(name)]
        if len(found) > 1:
            raise UserError(f"the columns {found[0]!r} and {found[1]!r} could both be {name!r}; rename one")
        if found:
            return found[0]
    return None


def check_length(text: str, limit: int, what: str) -> None:
    """Refuse a text that is longer than `limit`. The message begins with `what`, such as "row 3: the problem"."""
    if len(text) > limit:
        raise UserError(f"{what} has {len(text):,} characters and the limit is {limit:,}; shorten or remove it")


def gold_text(value: Any) -> str | None:
    """Read a cell as a gold answer, or return None if it is empty. The caller adds the row's number to any error."""
    if isinstance(value, str) and _PRINTED_LIST.fullmatch(value.strip()):
        value = [_unquote(item) for item in re.findall(_QUOTED, value)]
    if isinstance(value, list | tuple):
        if len(value) > 1:
            raise UserError(
                f"the gold is a list of {len(value)}, which could be alternatives or parts of one answer; "
                'write one text, such as "2, 3"'
            )
        return gold_text(value[0]) if value else None
    if isinstance(value, dict | bytes):
        raise UserError(f"the gold is of type {type(value).__name__}; write it as text or a number")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, SheetDate):
        raise UserError(f"the spreadsheet turned the gold into the date or time {value}; format it as text, and retype")
    if isinstance(value, LocalNumber):
        raise UserError(
            f"the gold {value.strip()} has two readings in a file with semicolons, where a comma is often decimal and "
            "a point parts thousands; write numbers as 3.5, 1125 or 1.1250 and lists as `3, 5`, or save it as .xlsx"
        )
    if isinstance(value, float) and math.isinf(value):
        raise UserError("the gold is too large for a number; write it as text")
    if isinstance(value, float | Decimal):
        return format(Decimal(str(value)), "f")  # LaTeX would read the e of 1e-07 as Euler's number.
    text = str(value).strip()
    if text in _SPREADSHEET_ERRORS:
        raise UserError(f"the gold is the spreadsheet error {text}; put the answer in its place")
    return text or None


def _unquote(literal: str) -> str:
    """Read a Python string literal, in which a backslash before a letter begins LaTeX and not an escape."""
    try:
        return ast.literal_eval(re.sub(r"\\\\|\\(?=[A-Za-z])", r"\\\\", literal))
    except (SyntaxError, ValueError):
        return literal[1:-1]
