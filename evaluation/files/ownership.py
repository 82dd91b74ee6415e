"""Tell Tether's files from a user's files of the same name, by content, so that every release's output is known."""

import csv
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rewards.errors import UserError

Test = Callable[[Path], bool]

METRIC_COLUMNS = (
    *("arm", "against", "metric", "value", "low", "high"),
    *("seeds", "seed_sd", "seed_low", "seed_high", "verdict", "unit"),
)
SUMMARY_TITLE = "Results, mean ± standard deviation between seeds"
LAST_NOTE = "With one seed, the spread between seeds is unknown."


def check_replaceable(files: Mapping[Path, Test], remedy: str) -> None:
    """Refuse unless each of the files is absent or passes its test."""
    if foreign := [str(path) for path, test in files.items() if os.path.lexists(path) and not is_ours(path, test)]:
        raise UserError(f"this would replace {', '.join(foreign)}, which Tether did not write; {remedy}")


def is_ours(path: Path, test: Test) -> bool:
    try:
        return path.is_file() and not path.is_symlink() and test(path)
    except (ValueError, RecursionError, csv.Error):
        return False


def record_with(*keys: str) -> Test:
    """A JSON object with these keys, and the version of its format."""
    return lambda path: _has(json.loads(path.read_bytes()), ("format_version", *keys))


def rows_with(*keys: str) -> Test:
    """JSONL whose every row has these keys."""

    def test(path: Path) -> bool:
        with path.open("rb") as file:
            return path.stat().st_size > 0 and all(_has(json.loads(line), keys) for line in file)

    return test


def is_page(path: Path) -> bool:
    text = path.read_bytes()
    return text.startswith(b"<!doctype html>") and b'<div class="brand">Tether</div>' in text


def is_comparison_markdown(path: Path) -> bool:
    text = path.read_text(encoding="utf-8")
    return text.startswith(f"### {SUMMARY_TITLE}\n") and text.rstrip().endswith(LAST_NOTE)


def is_metrics_csv(path: Path) -> bool:
    return _header(path) in (METRIC_COLUMNS, METRIC_COLUMNS[:-1])  # the first release had no unit


def is_problems_csv(path: Path) -> bool:
    header = _header(path)
    counts = [name.rpartition(" ")[1:] for name in header[2:]]
    pairs = [(" ", "correct"), (" ", "samples")] * max(1, len(counts) // 2)
    return header[:2] == ("problem_id", "problem") and counts == pairs


def _header(path: Path) -> tuple[str, ...]:
    with path.open(encoding="utf-8", newline="") as file:
        return tuple(next(csv.reader(file), ()))


def _has(record: Any, keys: tuple[str, ...]) -> bool:
    return isinstance(record, dict) and all(key in record for key in keys)
