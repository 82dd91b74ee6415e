"""Read sets as `datasets` lays them out, on the Hub or in a folder.

`datasets` says which files make up a split. Text files are then read here, because it guesses their types: it reads
the answer 025 as 25.0, NA as nothing and 2024-01-02 as a time.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from evaluation.files.shards import FORMATS, format_of
from evaluation.files.tables import dataset_rows, read_file
from rewards.errors import UserError
from trainer.system.downloads import download, one_line

log = logging.getLogger(__name__)

# A row comes with the user's own file, if there is one, and with its number.
Located = Iterator[tuple[Path | None, int, dict[str, Any]]]
TEXT_BUILDERS = ("csv", "json")
CARD_OPTIONS = ("field", "names", "column_names", "skiprows", "usecols")  # Only `datasets` can apply these.


def numbered(rows: Iterable[dict[str, Any]]) -> Located:
    """Number rows that come from no file of the user's."""
    return ((None, number, row) for number, row in enumerate(rows, 1))


def read_set(name: str, subset: str | None, split: str, key: str, names: Sequence[str]) -> Located:
    if Path(name).is_file():
        raise UserError(f"{key}.name={name} is a file; give it as {key}.path")
    import datasets

    try:
        if Path(name).is_dir() and (files := _text_files(name, subset)):
            return _read_split(files, split, names)
        dataset = download(lambda: datasets.load_dataset(name, subset, split=split), key, name)
        rows: Iterable[dict[str, Any]] = dataset_rows(dataset)
        if dataset.info.builder_name in TEXT_BUILDERS:
            folder = _snapshot(name, dataset)
            if folder and (files := _text_files(str(folder), subset)):
                rows = (row for _, _, row in _read_split(files, split, names))
            else:
                log.warning("%s: `datasets` guessed its types, so 025 may be 25; %s.path keeps text as text", name, key)
        return numbered(rows)
    except UserError:
        raise
    except (ValueError, OSError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{key}.name={name} did not load ({one_line(error)}); check {key}.name, {key}.subset and {key}.split"
        ) from error


def _snapshot(name: str, dataset: Any) -> Path | None:
    """Find where the Hub's cache keeps the files that `dataset` was made from. Asking the Hub fails offline."""
    from huggingface_hub import constants

    commits = [Path(file["filename"]).parent.name for file in dataset.cache_files[:1]]
    snapshots = Path(constants.HF_HUB_CACHE, "--".join(["datasets", *name.split("/")]), "snapshots")
    return next((snapshots / commit for commit in commits if (snapshots / commit).is_dir()), None)


def _text_files(folder: str, subset: str | None) -> dict[str, list[Path]] | None:
    """List each split's files, if they are all plain CSV or JSON."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(folder, subset)
    except FileNotFoundError:  # A cache may have lost the files that a prepared set came from.
        return None
    config = builder.config
    if builder.name not in TEXT_BUILDERS or any(getattr(config, option, None) for option in CARD_OPTIONS):
        return None
    if getattr(config, "sep", ",") not in ",;\t" or config.encoding not in (None, "utf-8"):
        return None
    files = {str(split): [Path(file) for file in paths] for split, paths in config.data_files.items()}
    return files if all(format_of(file) in FORMATS for paths in files.values() for file in paths) else None


def _read_split(files: dict[str, list[Path]], split: str, names: Sequence[str]) -> Located:
    """Read one split, which may be a slice or a sum, such as train[:10%]+test."""
    from datasets import ReadInstruction

    def rows(name: str) -> Located:
        return ((file, number, row) for file in files[name] for number, row in read_file(file, names))

    if split in files:
        return rows(split)
    split = "+".join(files) if split == "all" else split
    whole = {name: list(rows(name)) for name in files if name in re.findall(r"[\w.]+", split)}
    if not whole:
        raise ValueError(f"it has no split {split!r}, only {', '.join(files)}")
    parts = ReadInstruction.from_spec(split).to_absolute({name: len(found) for name, found in whole.items()})
    return (row for part in parts for row in whole[part.splitname][part.from_ : part.to])
