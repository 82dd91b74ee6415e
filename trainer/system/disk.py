"""File operations that run folders, checkpoints and exports share."""

import hashlib
import os
from pathlib import Path


def numbered(parent: Path) -> dict[int, Path]:
    """Return the `step-N` folders in `parent` by N, oldest first."""
    found = (path for path in parent.glob("step-*") if path.name[5:].isdecimal())
    return dict(sorted((int(path.name[5:]), path) for path in found))


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(*paths: Path) -> None:
    """Wait until these files, or the entries of these folders, would survive a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
