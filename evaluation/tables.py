"""Read users' tables row by row. No type is guessed, so `025` and `NA` stay the text that they are."""

import ast
import csv
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from evaluation.limits import MAX_JSON_BYTES, MAX_ROW_CHARS
from rewards.errors import UserError

log = logging.getLogger(__name__)

Rows = Iterator[tuple[int, dict[str, Any]]]

_DECIMAL_COMMA = re.compile(r"-?\d+,(?:\d{1,2}|\d{4,})|-?0,\d+|-?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED})[,\s]*+)+\]")
_SPREADSHEET_ERRORS = {"#N/A", "#VALUE!", "#DIV/0!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}


def read_rows(path: str | Path) -> Rows:
    """Yield (number, row). The number is the line in JSONL and CSV, and the position from 1 in JSON and Parquet."""
    path = Path(path).expanduser()
    reader = _READERS.get(path.suffix.lower())
    if path.is_dir():
        raise UserError(f"{path} is a folder; name a file in it")
    if not path.exists():
        raise UserError(f"{path}: no such file; check the path, which is relative to {Path.cwd()}")
    if reader is None:
        raise UserError(f"{path}: the name does not say the format; save or rename it as one of {', '.join(_READERS)}")
    count = 0
    try:
        for number, row in reader(path):
            if not isinstance(row, dict):
                raise UserError(f'{path}, row {number}: expected named columns, such as {{"problem": "..."}}')
            count += 1
            yield number, row
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}") from error
    if not count:
        raise UserError(f"{path} has no rows")


def find_column(columns: Iterable[str], usual: Sequence[str], chosen: str | None = None) -> str | None:
    """The column called `chosen`, or without one the first of `usual` that exists; None if there is none.

    Letter case does not matter, nor whether words are joined by a space, a hyphen or an underscore.
    """
    columns = list(columns)
    if chosen in columns:
        return chosen
    for name in [chosen] if chosen else usual:
        found = [column for column in columns if _plain(column) == _plain(name)]
        if len(found) > 1:
            raise UserError(f"the columns {found[0]!r} and {found[1]!r} could both be {name!r}; rename one")
        if found:
            return found[0]
    return None


def gold_text(value: Any) -> str | None:
    """A cell as a gold answer, or None if it is empty. The caller adds the row to a UserError from here."""
    if isinstance(value, str) and _PRINTED_LIST.fullmatch(value.strip()):
        value = [_unquote(item) for item in re.findall(_QUOTED, value)]  # a list as pandas writes it to CSV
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
    if isinstance(value, float | Decimal):
        return format(Decimal(str(value)), "f")  # LaTeX would read the e of 1e-07 as Euler's number
    text = str(value).strip()
    if text in _SPREADSHEET_ERRORS:
        raise UserError(f"the gold is the spreadsheet error {text}; put the answer in its place")
    return text or None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _unquote(literal: str) -> str:
    try:
        return ast.literal_eval(re.sub(r"\\\\|\\(?=[A-Za-z])", r"\\\\", literal))  # \frac holds no form feed
    except (SyntaxError, ValueError):
        return literal[1:-1]


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise UserError(f"{path}, row {number}: the line passes the limit of {MAX_ROW_CHARS:,} characters")
        if "\0" in line and number == 1:
            raise UserError(f"{path} is not UTF-8 text; save it as UTF-8")
        yield line


def _read_jsonl(path: Path) -> Rows:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(_lines(file, path), 1):
            line = line.removeprefix("\ufeff").strip()  # files joined by `cat` keep their byte-order marks
            if not line:
                continue
            try:
                row = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{path}, row {number}: not valid JSON ({getattr(error, 'msg', error)}); "
                    "JSONL has one object a line with backslashes doubled, and an array belongs in a .json file"
                ) from error
            if isinstance(row, list):
                raise UserError(f"{path}, row {number}: an array, but JSONL has one object a line; name the file .json")
            yield number, row


def _read_json(path: Path) -> Rows:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} passes the limit of {MAX_JSON_BYTES:,} bytes for JSON; save it as JSONL or Parquet")
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig").rstrip() or "[]", strict=False)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}); mend it there") from error
        data = None
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a table") from error
    if data is None:  # datasets' to_json writes JSON lines whatever the file is called
        yield from _read_jsonl(path)
        return
    if isinstance(data, dict) and (key := find_column(data, ["data", "rows", "examples", "samples", "problems"])):
        data = data[key] if isinstance(data[key], list) and all(isinstance(row, dict) for row in data[key]) else data
    if isinstance(data, dict) and data and all(isinstance(value, dict | list) for value in data.values()):
        raise UserError(f'{path} is not an array of rows; save it as [{{...}}, {{...}}] (pandas: orient="records")')
    yield from enumerate(data if isinstance(data, list) else [data], 1)


def _read_csv(path: Path) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARS)
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = _lines(file, path)
        skipped = 0
        for first in lines:
            if first.strip(' ,;"\t\r\n') and not re.fullmatch(r"sep=.\s*", first):  # Excel's note of the separator
                break
            skipped += 1
        else:
            return
        delimiter = _delimiter(first, path)
        spaced = first.count(delimiter + " ") == first.count(delimiter)
        reader = csv.reader(chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        number, warned = skipped + 1, delimiter != ";"
        try:
            header = [name.strip() for name in next(reader)]
            names = [name for name in header if name]
            if twice := [name for name in names if names.count(name) > 1]:
                raise UserError(f"{path}: the header has the column {twice[0]!r} twice; rename one")
            needed = header.index(names[-1]) + 1 if names else 0
            number = skipped + reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    if len(cells) < needed or any(cell.strip() for cell in cells[needed:]):
                        raise UserError(
                            f"{path}, row {number}: {len(cells)} cells under a header of {needed}; the header must "
                            f"be the first line, and a cell that holds {delimiter!r} needs double quotes"
                        )
                    row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
                    warned = warned or _warn_of_decimal_comma(row, f"{path}, row {number}")
                    yield number, row
                number = skipped + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{path}, row {number}: not valid CSV ({error}); check its double quotes") from error


def _delimiter(header: str, path: Path) -> str:
    """The header alone decides, because maths is full of commas and semicolons."""
    bare = re.sub(r'"[^"]*"', "", header)
    best, second, _ = sorted("\t;,", key=bare.count, reverse=True)
    if bare.count(best) == bare.count(second) > 0:
        raise UserError(f"{path}: the header is split by {best!r} as often as by {second!r}; put its names in quotes")
    if not bare.count(best):
        raise UserError(
            f"{path}: the first line, {header.strip()[:60]!r}, has no comma, semicolon or tab; "
            "it must be the header, with nothing above it"
        )
    return best


def _warn_of_decimal_comma(row: dict[str, str], where: str) -> bool:
    """Spreadsheets that separate by semicolons write 0.5 as 0,5, which is also how maths sets write two roots."""
    for name, cell in row.items():
        if _DECIMAL_COMMA.fullmatch(cell):
            log.warning(
                f"{where}: {cell!r} in column {name!r} may have a decimal comma or a thousands point, "
                "which are not read as such; if it does, save numbers in the form 1234.5"
            )
            return True
    return False


def _read_parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = table.iter_batches(batch_size=64, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file ({str(error).splitlines()[0]}); save it again") from error


_READERS = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
