"""Find the data files that a path stands for: one file, the files in a folder, or those that match a pattern."""

import glob
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from evaluation.files.cells import plain_name
from rewards.errors import UserError

log = logging.getLogger(__name__)

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
LARGEST_NOTE = 2**20  # A JSON file of more bytes than this is taken for data, and not for a description of the set.
_METADATA = {f"{n}.json" for n in ("metadata", "dataset_info", "dataset_infos", "dataset_dict", "config", "state")}
_SPLITS = {"training": "train", "testing": "test", "eval": "test", "evaluation": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation") | {"train": "train", "test": "test"}


def format_of(path: Path) -> str:
    """Return the suffix that names the file's format, as in `.csv` for `a.csv.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def is_saved(folder: Path) -> bool:
    """Tell whether the `save_to_disk` of datasets wrote one table in this folder."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def matches(path: Path) -> list[Path]:
    """Expand the path as a pattern, unless it exists as it is: a real name may hold brackets."""
    if path.exists():
        return [path]
    base = next(parent for parent in path.parents if parent.exists())
    return [base / name for name in glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)]


def find_shards(path: Path, split: str | None = None, names: Sequence[str] = ()) -> list[Path]:
    """List the files and `save_to_disk` folders, in numerical order. Of several splits, only `split` is listed.

    `names` are the columns that a row may have, which tell a file of one row from a file that describes the set.
    """
    if path.is_file() or is_saved(path):
        return [path]
    if (path / "dataset_dict.json").is_file():
        return [_saved_split(path, split)]
    if not (found := matches(path)):
        raise UserError(f"{path}: no such file or folder; check the path, which is relative to {Path.cwd()}")
    shards = sorted({shard for match in found for shard in _tables(match)}, key=_by_number)
    if not shards:
        raise UserError(f"{path} holds no data files; their names must end in one of {', '.join(FORMATS)}")
    if names and 0 < len(notes := {shard for shard in shards if _describes(shard, names)}) < len(shards):
        log.warning("Left out %d JSON files that hold no rows, such as %s", len(notes), min(notes))
        shards = [shard for shard in shards if shard not in notes]
    if path.is_dir():
        shards = _of_split(shards, path, split)
    stems: dict[str, Path] = {}
    for shard in shards:
        stem = str(shard).lower().rpartition(format_of(shard) or "\0")[0] or str(shard)
        if (twin := stems.setdefault(stem, shard)) != shard:
            raise UserError(f"{twin} and {shard.name} look like copies; choose by a pattern, such as *{twin.suffix}")
    return shards


def _tables(path: Path) -> Iterator[Path]:
    if is_saved(path) or (path.is_file() and format_of(path) in FORMATS and path.name not in _METADATA):
        if not path.name.startswith("~$"):  # Excel names its lock on an open workbook in this way.
            yield path
    elif path.is_dir():
        for child in path.iterdir():
            is_our_output = (child / "results.json").exists() and (child / "report.html").exists()
            if not child.name.startswith((".", "__")) and not is_our_output:
                yield from _tables(child)
    elif path.name not in _METADATA and path.suffix.lower() != ".md" and not path.name.startswith(("_", "LICENSE")):
        log.warning("%s is left out: it is none of %s", path, ", ".join(FORMATS))


def _describes(path: Path, names: Sequence[str]) -> bool:
    """Tell whether the file is one JSON object, such as a metadata.json, that neither is a row nor lists any."""
    if path.suffix.lower() != ".json" or not path.is_file() or path.stat().st_size > LARGEST_NOTE:
        return False
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):  # The table's reader names the fault, or finds JSON lines.
        return False
    if not isinstance(content, dict):
        return False
    listed = [value[0] for value in content.values() if isinstance(value, list) and value]
    known = set(map(plain_name, names))
    return not any(plain_name(key) in known for row in (content, *listed) if isinstance(row, dict) for key in row)


def _by_number(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))] + [str(path)]


def _saved_split(folder: Path, split: str | None) -> Path:
    try:
        splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder}: its dataset_dict.json is damaged; save the set again") from error
    if split not in splits and len(splits) != 1:
        raise _which_split(folder, splits, split)
    return folder / str(split if split in splits else splits[0])


def _of_split(shards: list[Path], folder: Path, split: str | None) -> list[Path]:
    """Keep the files of one split, so that training never takes the test files that lie beside its own."""
    wanted = _SPLITS.get(split or "", split)
    splits = {shard: _split_of(shard.relative_to(folder), split) for shard in shards}
    if len(set(splits.values())) == 1:
        return shards
    kept = [shard for shard in shards if wanted and splits[shard] == wanted]
    if not kept:
        raise _which_split(folder, sorted({name or "files of no split" for name in splits.values()}), split)
    if others := [shard for shard in shards if not splits[shard]]:
        log.warning("%s: left out %d files whose names give no split, such as %s", folder, len(others), others[0].name)
    log.info("%s: reading the split %s, which is %d of its %d files", folder, split, len(kept), len(shards))
    return kept


def _split_of(name: Path, asked: str | None) -> str | None:
    if asked and asked not in _SPLITS and re.search(rf"(?<![a-zA-Z]){re.escape(asked)}(?![a-zA-Z])", str(name)):
        return asked
    words = [word for word in re.findall("[a-z]+", str(name).lower()) if word in _SPLITS]
    return _SPLITS[words[-1]] if words else None


def _which_split(folder: Path, splits: list[str], split: str | None) -> UserError:
    remedy = f" but no split {split!r}; set `split` to one, or" if split else ";"
    return UserError(f"{folder} holds {', '.join(splits)}{remedy} name the files by their own path or a pattern")
