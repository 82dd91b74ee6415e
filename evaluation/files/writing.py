"""Write Tether's files safely: each one whole or not at all, and never over a user's file of the same name.

Tether recognises its own files by their content, so it needs no list of what it wrote.
"""

import csv
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rewards.errors import UserError

FORMAT_VERSION = 1  # Every record that Tether stores carries this number.

Test = Callable[[Path], bool]  # A test tells from a file's content whether Tether wrote it.


@contextmanager
def atomic_writer(path: Path, *, shared: bool = False) -> Iterator[TextIO]:
    """Open a file that replaces `path` once it is whole. Several processes may write a `shared` path at once."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial" if shared else f".{path.name}.partial")
    try:
        # Text that came from JSON may hold half a surrogate pair, which UTF-8 cannot encode.
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, data: Any) -> None:
    with atomic_writer(Path(path)) as file:
        file.write(json.dumps(data, indent=2) + "\n")


def check_replaceable(files: Mapping[Path, Test], remedy: str) -> None:
    """Raise a UserError unless each of the files is absent or passes its test."""
    if foreign := [str(path) for path, test in files.items() if os.path.lexists(path) and not is_ours(path, test)]:
        raise UserError(f"this would replace {', '.join(foreign)}, which Tether did not write; {remedy}")


def is_ours(path: Path, test: Test) -> bool:
    try:
        return path.is_file() and not path.is_symlink() and test(path)
    except (ValueError, RecursionError, csv.Error):
        return False


def record_with(*keys: str) -> Test:
    """Make a test for a JSON object that has these keys and a format version."""
    return lambda path: _has(json.loads(path.read_bytes()), ("format_version", *keys))


def rows_with(*keys: str) -> Test:
    """Make a test for a JSONL file in which every row has these keys."""

    def test(path: Path) -> bool:
        with path.open("rb") as file:
            return path.stat().st_size > 0 and all(_has(json.loads(line), keys) for line in file)

    return test


def is_page(path: Path) -> bool:
    text = path.read_bytes()
    return text.startswith(b"<!doctype html>") and b'<div class="brand">Tether</div>' in text


def _has(record: Any, keys: tuple[str, ...]) -> bool:
    return isinstance(record, dict) and all(key in record for key in keys)
