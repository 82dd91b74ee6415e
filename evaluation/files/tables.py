"""Read users' tables row by row. No type is guessed, so `025` and `NA` stay the text that they are."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from evaluation.files.cells import find_column
from evaluation.files.json_text import parse_json, reason
from evaluation.files.shards import FORMATS, find_shards, format_of
from evaluation.files.sheets import Rows, read_csv, read_workbook
from rewards.errors import UserError

JSON_FORMATS = (".jsonl", ".ndjson", ".json")
MAX_ROW_CHARS = 100_000_000  # One line of JSONL or CSV may hold all the completions of a problem.
MAX_JSON_BYTES = 1_000_000_000  # A .json file is read whole, while the other formats are streamed.
_NAMES = ("problem", "question", "prompt", "answer", "gold", "solution", "completion", "messages")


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
    """Yield (number, row). The number is the line in JSONL and CSV, the row in a workbook, and else counts from 1."""
    if not path.is_dir() and format_of(path) not in FORMATS:
        raise UserError(f"{path}: the name does not say the format; save or rename it as one of {', '.join(FORMATS)}")
    try:
        for number, row in _read_saved(path) if path.is_dir() else _read_format(path, names, sheets):
            if not isinstance(row, dict):
                raise UserError(f'{path}, row {number}: expected named columns, such as {{"problem": "..."}}')
            yield number, row
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be read: {error}") from error


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows of a `datasets.Dataset` as plain values. Reading in batches is several times faster."""
    for batch in dataset.with_format(None).iter(1000):
        yield from (dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True))


def _read_format(path: Path, names: Sequence[str], sheets: Sequence[str | None]) -> Rows:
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
            lines = _lines(io.TextIOWrapper(file, "utf-8-sig", newline=""), path)
            yield from read_csv(lines, path, names, MAX_ROW_CHARS)


def _open(path: Path) -> Any:
    """Open the file for its bytes, and decompress them if its name has the suffix of a compression."""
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


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise UserError(f"{path}, row {number}: the line passes the limit of {MAX_ROW_CHARS:,} characters")
        if "\0" in line and number == 1:
            raise UserError(f"{path} is not UTF-8 text; save it as UTF-8")
        yield line


def _read_jsonl(file: TextIO, path: Path) -> Rows:
    for number, line in enumerate(_lines(file, path), 1):
        line = line.removeprefix("\ufeff").strip()  # Files that were joined by `cat` keep their byte-order marks.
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
    while part := file.read(1 << 20):  # A compressed file's size is known only as it is read.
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
        # The `to_json` of datasets writes JSONL, whatever the file is called.
        return _read_jsonl(io.StringIO(text, newline=None), path)
    except ValueError as error:
        raise UserError(f"{path} is nested too deeply to be a table") from error
    if isinstance(data, dict) and (key := find_column(data, ["data", "rows", "examples", "samples", "problems"])):
        data = data[key] if isinstance(data[key], list) and all(isinstance(row, dict) for row in data[key]) else data
    if isinstance(data, dict) and data and all(isinstance(value, dict | list) for value in data.values()):
        raise UserError(f'{path} is not an array of rows; save it as [{{...}}, {{...}}] (pandas: orient="records")')
    return enumerate(data if isinstance(data, list) else [data], 1)


def _read_parquet(file: Any, path: Path) -> Rows:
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
