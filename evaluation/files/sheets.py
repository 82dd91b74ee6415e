"""Read CSV files and Excel workbooks, whose header may stand under a title.

pandas does not serve here: it pads short rows, renames repeated columns, and gives no line numbers or cell formats.
"""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

from evaluation.files.cells import LocalNumber, SheetDate, plain_name
from rewards.errors import UserError

log = logging.getLogger(__name__)

Rows = Iterator[tuple[int, dict[str, Any]]]

TITLE_LINES = 50  # The header is looked for within this many lines.
# This matches a number with a decimal comma or a thousands point, such as 3,5 or 1.250 € or 1 250,5%.
_LOCAL_NUMBER = re.compile(
    r"\s*[-+]?(?:(?:\d+|\d{1,3}(?:[. \xa0\u202f]\d{3})+),\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:[Ee][-+]?\d+)?\s*[^\d,]{0,12}"
)
_DECIMAL_POINT = re.compile(r"\s*[-+]?(?:\d+\.(?:\d{1,2}|\d{4,})|(?:0|\d{4,})\.\d+)\s*")


def read_csv(lines: Iterator[str], path: Path, names: Sequence[str], longest_cell: int) -> Rows:
    """Yield (line number, row). `names` are the columns that the caller expects, which tell the header from a title."""
    csv.field_size_limit(longest_cell)
    top: list[str] = []
    for line in lines:  # Excel's line that names the separator counts as blank.
        top.append("" if re.fullmatch(r"sep=.\s*", line) else line)
        if len(top) > TITLE_LINES and line.strip(' ,;"\t\r\n'):
            break
    cells = [[cell.strip(' "\r\n') for cell in re.split("[,;\t]", line[:10_000])] for line in top]
    if (skipped := _header_index(cells, names, path)) is None:
        return
    first = top[skipped]
    delimiter = _delimiter(first, path)
    spaced = first.count(delimiter + " ") == first.count(delimiter)
    reader = csv.reader(chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    number, held = skipped + 1, []
    try:
        header = _header(next(reader), path)
        number = skipped + reader.line_num + 1
        for row_cells in reader:
            if any(cell.strip() for cell in row_cells):
                if len(row_cells) < len(header) or any(cell.strip() for cell in row_cells[len(header) :]):
                    raise UserError(
                        f"{path}, row {number}: {len(row_cells)} cells under a header of {len(header)} in line "
                        f"{skipped + 1}; a cell that holds {delimiter!r} needs double quotes"
                    )
                row = {name: cell for name, cell in zip(header, row_cells, strict=False) if name}
                if delimiter == ";":  # How such a file writes numbers is known only once it is read whole.
                    held.append((number, row))
                else:
                    yield number, row
            number = skipped + reader.line_num + 1
        yield from _with_local_numbers(held)
    except csv.Error as error:
        raise UserError(f"{path}, row {number}: not valid CSV ({error}); check its double quotes") from error


def _with_local_numbers(rows: list[tuple[int, dict[str, Any]]]) -> Rows:
    """Mark the numbers that have two readings, except in a column where another shows that the point is decimal."""
    settled = {name for _, row in rows for name, cell in row.items() if _DECIMAL_POINT.fullmatch(cell)}
    for number, row in rows:
        doubtful = [name for name, cell in row.items() if name not in settled and _LOCAL_NUMBER.fullmatch(cell)]
        yield number, row | {name: LocalNumber(row[name]) for name in doubtful}


def read_workbook(file: IO[bytes], path: Path, names: Sequence[str], wanted: Sequence[str | None]) -> Rows:
    """Read the first sheet that has one of the `wanted` names, or else the only sheet that holds a table."""
    import openpyxl

    try:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        named = [sheet for name in wanted if name for sheet in shown if plain_name(sheet.title) == plain_name(name)]
        tops = {sheet: list(islice(_sheet_rows(sheet), TITLE_LINES)) for sheet in named[:1] or shown}
        sheets = [sheet for sheet, top in tops.items() if any(_known(cells, names) > 1 for cells in top)]
        sheets = sheets or [sheet for sheet, top in tops.items() if any(map(any, top))]
        if len(sheets) > 1:
            raise UserError(
                f"{path} has tables in the sheets {', '.join(sheet.title for sheet in sheets)}; "
                "save one by itself, or in a config name it as `subset`"
            )
        if not sheets or (skipped := _header_index(tops[sheets[0]], names, path)) is None:
            return
        if len(shown) > 1:
            log.info("%s: reading the sheet %s", path, sheets[0].title)
        header = _header(tops[sheets[0]][skipped], path)
        for number, cells in islice(enumerate(_sheet_rows(sheets[0]), 1), skipped + 1, None):
            if any(cell.strip() for cell in cells):
                cells += [""] * (len(header) - len(cells))
                yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except UserError:
        raise
    except (BadZipFile, LookupError, SyntaxError, TypeError, ValueError) as error:
        remedy = "save it again with no password, or as .csv or .parquet"
        raise UserError(f"{path} is not a whole workbook ({error!s:.100}); {remedy}") from error


def _sheet_rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs record too small a range, which would cut the table.
    return ([_cell_text(cell.value, cell.number_format) for cell in row] for row in sheet.iter_rows())


def _cell_text(value: Any, form: str | None) -> str:
    """Recover what was typed from the cell's format, since 025, 50% and 1/3 are all stored as plain numbers."""
    if isinstance(value, date | time | timedelta):
        return SheetDate(str(value).removesuffix(" 00:00:00"))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value).replace("_x000D_", "\r")
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel shows 0.1 + 0.2 as 0.3.
    form = re.sub(r'"[^"]*"|\\.', "", form or "")
    if "%" in form:
        return f"{(number * 100).normalize():f}%"
    if "?/" in form and abs((fraction := Fraction(value).limit_denominator(10_000)) - value) < 1e-12:
        return str(fraction)
    return f"{number:f}".zfill(len(form) if re.fullmatch("0+", form) else 0)


def _known(cells: list[str], names: Sequence[str]) -> int:
    """Count the expected column names that stand in a row."""
    return len({plain_name(cell) for cell in cells} & {plain_name(name) for name in names})


def _header_index(rows: list[list[str]], names: Sequence[str], path: Path) -> int | None:
    """Find the header, which is the first row that has several cells and an expected name. Empty rows give None."""
    filled = [index for index, cells in enumerate(rows) if any(cell.strip() for cell in cells)]
    if not filled:
        return None
    wide = [index for index in filled if sum(bool(cell.strip()) for cell in rows[index]) > 1]
    # Two names are the surest sign, since a title may hold one name and a comma. One name counts only in the first
    # wide row: lower down, it may be a cell under a header of unusual names.
    sure = [index for index in wide if _known(rows[index], names) > 1]
    likely = [index for index in wide[:1] if _known(rows[index], names)]
    one_column = [index for index in filled if index < min(wide, default=len(rows)) and _known(rows[index], names)]
    index = (sure or likely or one_column or wide or filled)[0]
    if index != filled[0]:
        log.warning("%s: the header is in row %d, and what stands above it is taken for a title", path, index + 1)
    return index


def _header(cells: list[str], path: Path) -> list[str]:
    header = [name.strip() for name in cells]
    while header and not header[-1]:
        header.pop()
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{path}: the header has the column {twice[0]!r} twice; rename one")
    return header


def _delimiter(header: str, path: Path) -> str:
    """Choose the delimiter from the header alone, because the maths below it is full of commas and semicolons."""
    bare = re.sub(r'"[^"]*"', "", header)
    best, second, _ = sorted(",;\t", key=bare.count, reverse=True)
    if bare.count(best) == bare.count(second) > 0:
        raise UserError(f"{path}: the header is split by {best!r} as often as by {second!r}; put its names in quotes")
    if not bare.count(best) and not re.fullmatch(r'"?\w+"?\s*', header):  # A table may have one column.
        raise UserError(f"{path}: the header, {header.strip()[:60]!r}, has no comma, semicolon or tab; use one of them")
    return best
