"""The folder of a diagnosis. Each part is written as soon as it is known, so a stop keeps all that came before."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from evaluation.files.writing import write_json
from rewards.errors import UserError
from trainer.config import Config
from trainer.diagnose.frozen import FORMAT_VERSION, save_arrays
from trainer.diagnose.rules import Arrays
from trainer.runs.build import explain_faults
from trainer.runs.folder import OURS, RunFolder

OUTPUTS = ("events.jsonl", "per-update.json", "sentinels.json", "batch.json", "batch.npz", "tensors", "config.yaml")


def refuse_several_ranks(command: str) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError(f"command={command} runs in one process; start it without torchrun or accelerate launch")


def _folder(config: Config, run: dict[str, Any]) -> RunFolder:
    return RunFolder(config, {**run, "steps": 1})


def is_done(config: Config, run: dict[str, Any]) -> bool:
    """Say whether this very diagnosis has finished in its folder, as when a sweep is repeated."""
    folder = _folder(config, run)
    return bool(folder.results().get("finished")) and folder.holds_same_config()


@contextmanager
def open_record(config: Config, run: dict[str, Any], started: float) -> Iterator[Record]:
    folder = _folder(config, run)
    if taken := [name for name in (*OUTPUTS, *OURS) if (folder.path / name).exists()]:
        raise UserError(f"{folder.path} already holds a diagnosis or a run ({taken[0]}); set another output_dir")
    try:
        with explain_faults("fix it, and run again with another output_dir"):
            folder.claim()
            yield Record(folder.path, folder.record, started)
    finally:
        folder.release()


class Record:
    def __init__(self, path: Path, config: dict[str, Any], started: float) -> None:
        self.path, self.config, self.started = path, config, started
        self.updates: list[dict[str, Any]] = []
        self.sentinels: list[dict[str, Any]] = []
        self.results: dict[str, Any] = {"format_version": FORMAT_VERSION, "finished": False, "updates": 0}

    def begin(self) -> None:
        """Write the first files. With results.json there, training will not take this folder for a run to resume."""
        (self.path / "tensors").mkdir()
        (self.path / "config.yaml").write_text(yaml.safe_dump(self.config, sort_keys=False))
        write_json(self.path / "results.json", self.results)
        write_json(self.path / "per-update.json", self.updates)
        self.event("start", format_version=FORMAT_VERSION, **self.config["run"])

    def event(self, kind: str, **facts: Any) -> None:
        row = {"event": kind, "seconds": round(time.monotonic() - self.started, 3), **facts}
        with (self.path / "events.jsonl").open("a") as file:
            print(json.dumps(valid_json(row)), file=file)

    def add_update(self, entry: dict[str, Any], arrays: Arrays) -> None:
        name = f"tensors/update-{entry['update']}.npz"
        save_arrays(self.path / name, arrays)
        self.updates.append(valid_json({"format_version": FORMAT_VERSION, **entry, "tensors": name}))
        write_json(self.path / "per-update.json", self.updates)
        self.event("update", **{key: entry[key] for key in ("update", "loss", "grad_norm", "tokens", "removed")})

    def add_sentinels(self, update: int, rows: list[dict[str, Any]], arrays: Arrays) -> None:
        name = f"tensors/sentinels-{update}.npz"
        save_arrays(self.path / name, arrays)
        entry = {"format_version": FORMAT_VERSION, "update": update, "sentinels": rows, "tensors": name}
        self.sentinels.append(valid_json(entry))
        write_json(self.path / "sentinels.json", self.sentinels)
        self.event("sentinels", update=update, sentinels=rows)

    def end(self, stopped: str | None) -> None:
        self.results |= {"finished": stopped is None, "updates": len(self.updates), "stopped": stopped}
        write_json(self.path / "results.json", self.results)
        self.event("end", **self.results)

    def arrays(self, entry: dict[str, Any]) -> Arrays:
        with np.load(self.path / entry["tensors"]) as arrays:
            return dict(arrays)


def valid_json(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
