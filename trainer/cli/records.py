"""The files that Hydra leaves in a folder. Left to itself it would write them over anything, before any check."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rewards.errors import UserError
from trainer.cli.compose import Job, Plan
from trainer.config import Config

log = logging.getLogger(__name__)

MARK = b"app_name: Tether"  # in the `hydra` section, from conf/hydra/env/tether.yaml
NAMES = ("hydra.yaml", "config.yaml", "overrides.yaml")  # the marked one is written first


def unresolved(job: Job) -> dict[str, Any]:
    """A job's config with its interpolations as they were written."""
    values: Any = OmegaConf.to_container(job.tree)
    if "${" not in str(values["output_dir"]) and job.config.output_dir:
        values["output_dir"] = job.config.output_dir
    return {item.name: values[item.name] for item in fields(Config)}


@contextlib.contextmanager
def job_records(job: Job, folder: Path) -> Iterator[None]:
    """Keep .hydra/ true to the run in `folder`: it changes only if the command got as far as writing its own record."""
    subdir = job.tree.hydra.output_subdir
    if subdir is None:
        yield
        return
    place, before = folder / subdir, _stamp(folder)
    # In a new run's folder they are there from the start, so that a killed run has them too.
    early = before is None and not place.exists()
    if early:
        _write(job, place)
    try:
        yield
    except UserError:
        before = _stamp(folder)  # a change may be the work of the process that holds the folder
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
    """A sweeper replaces these files, so they must be its own. A sweep that ran nothing leaves nothing."""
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
    """Changes when a command writes its record, which it does once nothing is left to refuse."""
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
    section: Any = OmegaConf.to_container(job.tree.hydra, enum_to_str=True)
    contents = ({"hydra": section}, unresolved(job), section["overrides"]["task"])
    try:
        place.mkdir(parents=True, exist_ok=True)
        for name, content in zip(NAMES, contents, strict=True):
            # Through OmegaConf, which quotes text such as 1e3 that it would read back as a number.
            (place / name).write_text(OmegaConf.to_yaml(content), encoding="utf-8")
    except OSError as error:
        raise UserError(f"output_dir: cannot write {place} ({error.strerror}); name another folder") from None
