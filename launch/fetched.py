"""Keep `fetch` from replacing a user's files, by listing in the folder what it has downloaded."""

import json
from pathlib import Path

from evaluation.files.ownership import check_replaceable, is_ours, record_with
from evaluation.metrics.results import FORMAT_VERSION, write_json
from trainer.runs.folder import read_record

LIST = ".tether-fetched.json"
REMEDY = "name another folder with --out"


def claim_downloads(out: Path, names: list[str]) -> None:
    """Refuse unless each file is new, or came from an earlier fetch."""
    listing = out / LIST
    check_replaceable({listing: record_with("files")}, REMEDY)
    known = set(json.loads(listing.read_bytes())["files"] if listing.exists() else ())
    check_replaceable({out / name: lambda path: _in_run(path, out) for name in names if name not in known}, REMEDY)
    out.mkdir(parents=True, exist_ok=True)
    write_json(listing, {"format_version": FORMAT_VERSION, "files": sorted({*known, *names})})


def _in_run(path: Path, out: Path) -> bool:
    """The first release kept no list, so its downloads are known by the run or the preflight around them."""
    folders = [folder for folder in path.parents if folder.is_relative_to(out)]
    if path.suffix == ".log":  # a sweep's log lies beside its job
        folders.append(path.with_suffix(""))
    if "preflight" in (path.stem, path.parent.name):
        return any(is_ours(folder / "preflight.json", record_with("passed", "checks")) for folder in folders)
    return any("run" in (read_record(folder) or {}) for folder in folders)
