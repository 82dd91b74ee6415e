"""The files that Hydra leaves in a folder. Hydra alone would write them over anything, and before any check."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from omegaconf import OmegaConf

from rewards.errors import UserError
from trainer.cli.compose import Job, Plan
from trainer.cli.overrides import Tree, refers_to
from trainer.config import schema

log = logging.getLogger(__name__)

MARK = b"app_name: Tether"  # conf/hydra/env/tether.yaml puts this line into the `hydra` section.
NAMES = ("hydra.yaml", "config.yaml", "overrides.yaml")  # The file with the mark is written first.


def unresolved(job: Job) -> Tree:
    """Return a job's config with its interpolations as they were written, and the user's keys that they read."""
    values = {name: value for name, value in job.tree.items() if name not in ("hydra", "when")}
    unread = {name for name in values.keys() - schema().keys() if not refers_to(str(values), name)}
    values = {name: value for name, value in values.items() if name not in unread}
    return values if "${" in str(values["output_dir"]) else values | {"output_dir": job.config.output_dir}


@contextlib.contextmanager
def job_records(job: Job, folder: Path) -> Iterator[None]:
    """Keep .hydra/ true to the run in `folder`. It changes only if the command gets as far as writing its record."""
    if job.tree["hydra"]["output_subdir"] is None:
        yield
        return
    place, before = folder / job.tree["hydra"]["output_subdir"], _stamp(folder)
    # A new run's folder has the files from the start, so that a run that is killed has them too.
    if early := before is None and not place.exists():
        _write(job, place)
    try:
        yield
    except UserError:
        before = _stamp(folder)  # A change may be the work of another process, which holds the folder.
        raise
    finally:
        if early and _stamp(folder) is None:
            with contextlib.suppress(OSError):
                for name in NAMES:
                    (place / name).unlink()
                place.rmdir()
        elif not early and _stamp(folder) != before:
            _write(job, place)


@contextlib.contextmanager
def sweep_records(plan: Plan, folder: Path) -> Iterator[None]:
    """Refuse to let a sweeper replace another program's files. A sweep that ran no job leaves no file."""
    marks = {"multirun.yaml": MARK} | ({"optimization_results.yaml": b"name: "} if plan.searches else {})
    for name, mark in marks.items():
        if (folder / name).exists() and not _holds(folder / name, mark):
            raise UserError(f"{folder} holds a {name} that Tether did not write; move it, or set another output_dir")
    try:
        yield
    finally:
        if os.listdir(folder) == ["multirun.yaml"]:
            (folder / "multirun.yaml").unlink()


def _stamp(folder: Path) -> tuple[int, int] | None:
    """The stamp changes when a command writes its record, which it does once nothing is left to refuse."""
    for name in ("config.yaml", "preflight.json"):
        with contextlib.suppress(OSError):
            status = (folder / name).stat()
            return status.st_ino, status.st_mtime_ns
    return None


def _holds(file: Path, mark: bytes) -> bool:
    return file.is_file() and mark in file.read_bytes()


def _write(job: Job, place: Path) -> None:
    taken = place.is_file() or any((place / name).exists() for name in NAMES)
    if taken and not _holds(place / "hydra.yaml", MARK):
        log.warning("%s is not Tether's, and is left as it is", place)
        return
    contents = ({"hydra": job.tree["hydra"]}, unresolved(job), job.tree["hydra"]["overrides"]["task"])
    try:
        place.mkdir(parents=True, exist_ok=True)
        for name, content in zip(NAMES, contents, strict=True):
            OmegaConf.save(OmegaConf.create(content), place / name)  # OmegaConf quotes a text such as 1e3.
    except OSError as error:
        raise UserError(f"output_dir: cannot write {place} ({error.strerror}); name another folder") from None
