"""Read users' tables row by row. No type is guessed, so `025` and `NA` stay the text that they are."""

import ast
import bz2
import gzip
import io
import json
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from evaluation.files.json_text import parse_json, reason
from evaluation.files.limits import MAX_JSON_BYTES, MAX_ROW_CHARS
from evaluation.files.shards import FORMATS, find_shards, format_of
from evaluation.files.sheets import LocalNumber, Rows, SheetDate, plain_name, read_csv, read_workbook
from evaluation.files.sheets import log as log
from rewards.errors import UserError

JSON_FORMATS = (".jsonl", ".ndjson", ".json")
_NAMES = ("problem", "question", "prompt", "answer", "gold", "solution", "completion", "messages")
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED})[,\s]*+)+\]")
_SPREADSHEET_ERRORS = {"#N/A", "#VALUE!", "#DIV/0!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}


def read_rows(path: str | Path) -> Rows:
    """Yield (number, row). The number is the line in JSONL and CSV, a workbook's row, or else the position from 1."""
    return ((number, row) for _, number, row in read_shards(path))


def read_shards(
    path: str | Path, names: Sequence[str] = _NAMES, split: str | None = None, subset: str | None = None
) -> Iterator[tuple[Path, int, dict[str, Any]]]:
    """Yield (file, number, row) from a file, a folder or a pattern. `names` are the columns that a header may have."""
    row = None
    for file in find_shards(Path(path).expanduser(), split, names):
        for number, row in read_file(file, names, (subset, split)):
            yield file, number, row
    if row is None:
        raise UserError(f"{path} has no rows")


def read_file(path: Path, names: Sequence[str] = _NAMES, sheets: Sequence[str | None] = ()) -> Rows:
    if not path.is_dir() and format_of(path) not in FORMATS:
        raise UserError(f"{path}: the name does not say the format; save or rename it as one of {', '.join(FORMATS)}")
    try:
        for number, row in _read(path, names, sheets):
            if not isinstance(row, dict):
                raise UserError(f'{path}, row {number}: expected named columns, such as {{"problem": "..."}}')
            yield number, row
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be read: {error}") from error


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """The rows of a `datasets.Dataset` as plain values. Batches are several times faster than single rows."""
    for batch in dataset.with_format(None).iter(1000):
        yield from (dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True))


def find_column(columns: Iterable[str], usual: Sequence[str], chosen: str | None = None) -> str | None:
    """The column called `chosen`, or without one the first of `usual` that exists; None if there is none.

    Letter case does not matter, nor whether words are joined by a space, a hyphen or an underscore.
    """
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
        return format(Decimal(str(value)), "f")  # LaTeX would read the e of 1e-07 as Euler's number
    text = str(value).strip()
    if text in _SPREADSHEET_ERRORS:
        raise UserError(f"the gold is the spreadsheet error {text}; put the answer in its place")
    return text or None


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


def _read(path: Path, names: Sequence[str], sheets: Sequence[str | None]) -> Rows:
    if path.is_dir():
        yield from _read_saved(path)
        return
    form = format_of(path)
    with _open(path) as file:
        if form == ".parquet":
            yield from _read_parquet(file, path)
        elif form == ".xlsx":
            yield from read_workbook(file, path, names, sheets)
        elif form == ".json":
            yield from _read_json(file, path)
        elif form in JSON_FORMATS:
            yield from _read_jsonl(io.TextIOWrapper(file, "utf-8-sig"), path)
        else:
            yield from read_csv(_lines(io.TextIOWrapper(file, "utf-8-sig", newline=""), path), path, names)


def _open(path: Path) -> Any:
    """The file's bytes, unpacked as its name says."""
    suffix = path.suffix.lower()
    if suffix in (".zst", ".zstd", ".lz4"):
        import pyarrow

        return pyarrow.input_stream(str(path), compression="lz4" if suffix == ".lz4" else "zstd")
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if not name.startswith("__MACOSX") and name[-1] != "/"]
            if len(members) != 1:
                raise UserError(f"{path} holds {len(members)} files; unpack it and name the folder")
            return archive.open(members[0])
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    return openers.get(suffix, open)(path, "rb")


def _read_jsonl(file: TextIO, path: Path) -> Rows:
    for number, line in enumerate(_lines(file, path), 1):
        line = line.removeprefix("\ufeff").strip()  # files joined by `cat` keep their byte-order marks
        if not line:
            continue
        try:
            row = parse_json(line)
        except ValueError as error:
            raise UserError(
                f"{path}, row {number}: not valid JSON ({reason(error)}); "
                "JSONL has one object a line, and an array belongs in a .json file"
            ) from error
        if isinstance(row, list):
            raise UserError(f"{path}, row {number}: an array, but JSONL has one object a line; name the file .json")
        yield number, row


def _read_json(file: Any, path: Path) -> Rows:
    whole = bytearray()
    while part := file.read(1 << 20):  # the size on disk says nothing of a packed file
        whole += part
        if len(whole) > MAX_JSON_BYTES:
            raise UserError(f"{path} passes the limit of {MAX_JSON_BYTES:,} bytes for JSON; save it as JSONL")
    text = whole.decode("utf-8-sig")
    del whole
    try:
        data = parse_json(text.rstrip() or "[]")
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UserError(f"{path}, line {error.lineno}: not valid JSON ({reason(error)}); fix it there") from error
        data = None
    except ValueError as error:
        raise UserError(f"{path} is nested too deeply to be a table") from error
    if data is None:  # datasets' to_json writes JSON lines whatever the file is called
        yield from _read_jsonl(io.StringIO(text, newline=None), path)
        return
    if isinstance(data, dict) and (key := find_column(data, ["data", "rows", "examples", "samples", "problems"])):
        data = data[key] if isinstance(data[key], list) and all(isinstance(row, dict) for row in data[key]) else data
    if isinstance(data, dict) and data and all(isinstance(value, dict | list) for value in data.values()):
        raise UserError(f'{path} is not an array of rows; save it as [{{...}}, {{...}}] (pandas: orient="records")')
    yield from enumerate(data if isinstance(data, list) else [data], 1)


def _read_parquet(file: Any, path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(batch_size=64, use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file ({str(error).splitlines()[0]}); save it again") from error


def _read_saved(folder: Path) -> Rows:
    import datasets

    try:
        yield from enumerate(dataset_rows(datasets.load_from_disk(str(folder))), 1)
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{folder} is not a whole save_to_disk folder ({error!r:.100}); save it again") from error
