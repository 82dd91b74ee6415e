"""Collect the checks' results, print them as a table, and write preflight.json."""

import logging
import textwrap
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evaluation.files.writing import check_replaceable, record_with, write_json
from rewards.errors import UserError
from trainer.diagnose.record import valid_json
from trainer.system.hardware import is_out_of_memory

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # It is pass, fail, warn or info, or skip for a check that does not apply.
    detail: str
    metrics: dict[str, Any] = field(default_factory=dict)


def judge(name: str, good: bool, detail: str, remedy: str, otherwise: str = "fail", **metrics: Any) -> Check:
    """Make a check that passes if `good`. Otherwise it has the status `otherwise`, and names the remedy."""
    return Check(name, "pass", detail, metrics) if good else Check(name, otherwise, f"{detail}; {remedy}", metrics)


class Checklist:
    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.facts: dict[str, Any] = {}

    def add(self, *checks: Check) -> None:
        for check in checks:
            log.info("Checked %s: %s", check.name, check.status)
            self.checks.append(check)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Record an error that would have ended the run as a failed check, so that the other checks still run."""
        try:
            yield
        except UserError as error:
            self.add(Check(name, "fail", str(error)))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self.add(Check(name, "fail", "out of memory; use adapter=lora or hardware.gradient_checkpointing=true"))

    def conclude(self, folder: Path, command: str) -> None:
        failed = [check.name for check in self.checks if check.status == "fail"]
        width = max(len(check.name) for check in self.checks)
        print(f"\nPreflight for command={command}")
        for check in self.checks:
            head = f"{check.status.upper()}  {check.name:<{width}}  "
            indents: dict[str, Any] = {"initial_indent": head, "subsequent_indent": " " * len(head)}
            print(textwrap.fill(check.detail, 120, break_on_hyphens=False, **indents), flush=True)
        record = {"format_version": FORMAT_VERSION, "passed": not failed, "command": command, **self.facts}
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "preflight.json", valid_json({**record, "checks": [*map(_stored, self.checks)]}))
        if failed:
            raise UserError(f"preflight failed: {', '.join(failed)}; see the table, or {folder / 'preflight.json'}")
        log.info("Preflight passed: %s", folder / "preflight.json")


def check_folder(folder: Path) -> None:
    """Refuse to overwrite a user's files that have the names of ours. An earlier preflight's may be replaced."""
    files = {
        folder / "preflight.json": record_with("passed", "checks"),
        folder / "preflight" / "batch.json": record_with("record_sha256"),
        folder / "preflight" / "batch.npz": _is_batch,
    }
    check_replaceable(files, "set another output_dir")


def _stored(check: Check) -> dict[str, Any]:
    return {"name": check.name, "status": check.status, "detail": check.detail, "figures": check.metrics}


def _is_batch(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as arrays:
        return {"format_version.npy", "support_ids.npy"} <= set(arrays.namelist())
