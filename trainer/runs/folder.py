"""The run folder: its lock, its record and its metrics, and whether a command may resume the run that it holds."""

import json
import logging
import math
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from evaluation.files.keys import flatten, matches_any
from evaluation.files.runs import DIVERGED_FILE, RAW_FOLDER, describe_edits, edited
from evaluation.files.writing import FORMAT_VERSION, atomic_writer, check_replaceable, is_page, write_json
from evaluation.metrics.names import REWARD
from rewards.errors import UserError
from trainer.config import RESUME, Config, comparison_facts, defaults_of, free_keys
from trainer.system.disk import numbered
from trainer.system.run_config import read_record
from trainer.types import Group

log = logging.getLogger(__name__)

OURS = (
    "metrics.jsonl",
    "results.json",
    "model",
    "adapter",
    "checkpoints",
    "eval",
    "report.html",
    "log_extra",
    DIVERGED_FILE,
)
FREE_KEYS = free_keys(RESUME)
NAMED_CODE = {
    "reward.functions": "reward",
    "reward.verifier": "verifier",
    "rollout.tools": "tool",
    "rollout.env": "environment",
}


class RunFolder:
    """Only rank 0 calls these methods."""

    def __init__(self, config: Config, run: dict[str, Any]) -> None:
        """`run` says what really runs. Its `steps`, `weights`, `data_sha256` and `eval_sha256` guard a resume."""
        assert config.output_dir is not None
        self.path = Path(config.output_dir)
        run = run | {"comparison": comparison_facts(config)}
        self.record = {**asdict(config), "format_version": FORMAT_VERSION, "run": run}
        if config.command in ("train", "sft") and config.train.fork:
            # A comparison tells forks from different steps apart by this.
            self.record["forked_at"] = Path(config.train.fork).name
        self._lock = FileLock(self.path / ".lock", timeout=0)
        self._edited: list[str] = []  # These keys of `run.hashes` differ from the stored run's.

    def claim(self) -> None:
        """Take the folder, unless another process has it or it holds another run. Nothing in it changes."""
        self.path.mkdir(parents=True, exist_ok=True)
        # Taking the lock empties its file.
        check_replaceable({self.path / ".lock": lambda path: not path.stat().st_size}, "set another output_dir")
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"another process is using {self.path}; wait for it, or set another output_dir") from None
        stored = self.stored_record()
        if stored and has_progress(self.path):
            self._edited = _edits(stored, self.record)
            self.record["run"] |= {key: stored["run"][key] for key in ["edits"] if key in stored["run"]}
        if stored is None:
            if taken := [name for name in ("config.yaml", ".export", *OURS) if (self.path / name).exists()]:
                raise UserError(f"{self.path} holds {taken[0]} but no Tether run; set another output_dir")
        elif differences := _differences(stored, self.record):
            if has_progress(self.path):
                differences += [describe_edits(self._edited)] if self._edited else []
                raise UserError(
                    f"{self.path} holds a run that differs in {'; '.join(differences)}. "
                    "Restore these to resume it, or set another output_dir"
                )
        elif self._edited and not self.record["train"]["accept_edits"] and self._has_more_than_a_baseline():
            roles = {edit.partition(":")[0] for edit in self._edited}
            keys = "".join(f" ({key})" for key, role in NAMED_CODE.items() if role in roles)
            raise UserError(
                f"{self.path} holds a run that differs in {describe_edits(self._edited)}{keys}. Undo the change to "
                "resume it, or set another output_dir. To go on with the change, as after a bug fix, set "
                "train.accept_edits=true"
            )
        elif stored["run"]["steps"] < self.record["run"]["steps"]:
            before, steps = stored["run"]["steps"], self.record["run"]["steps"]
            if self.results().get("finished") and before not in numbered(self.path / "checkpoints"):
                raise UserError(f"{self.path} kept no checkpoint of its last step; start a new run from its model/")
            log.warning("train.steps grows from %d to %d, which stretches the learning-rate schedule", before, steps)
        if stored and not (has_progress(self.path) or (self.path / "checkpoints").exists()):
            # It saved nothing yet, so a model here is somebody else's.
            check_replaceable({self.path / name: lambda _: False for name in ("model", "adapter")}, "move it away")
        if not self.finished():
            check_replaceable({self.path / "report.html": is_page}, "move it away")

    def _has_more_than_a_baseline(self) -> bool:
        return bool(metrics_lines(self.path) or self.results() or not self.record["run"]["steps"])

    def _take_edits(self, step: int) -> None:
        """Note where the code changed, and drop the evaluations that would mix the old code with the new."""
        log.warning("The run goes on after step %d with a change to %s", step, describe_edits(self._edited))
        if step:
            self.record["run"].setdefault("edits", []).append({"step": step, "changed": self._edited})
        only_training = all(key.startswith(("method:", "selector:", "reward:", "column:data:")) for key in self._edited)
        for number, folder in numbered(self.path / "eval").items():
            summary = folder / "results.json"
            rewarded = not summary.exists() or f'"{REWARD}"' in summary.read_text()
            if not summary.exists() or (number == step == 0 and (rewarded or not only_training)):
                shutil.rmtree(folder)
        if not (self.path / "eval/step-0").exists() or not (self.path / RAW_FOLDER / "results.json").exists():
            shutil.rmtree(self.path / RAW_FOLDER, ignore_errors=True)

    def release(self) -> None:
        self._lock.release()

    def finished(self) -> bool:
        results = self.results()
        return bool(results.get("finished")) and results["step"] == self.record["run"]["steps"]

    def holds_same_config(self) -> bool:
        """Say whether the folder was made from the same weights and keys, even keys that a resume may change."""
        stored = self.stored_record()
        if stored is None or stored["run"]["weights"] != self.record["run"]["weights"]:
            return False
        if _teacher(stored["run"]) != _teacher(self.record["run"]):
            return False
        before, after = both_settings({**stored, "run": None}, {**self.record, "run": None})
        unknown = set(stored["run"].get("unknown_keys", ()))  # An older record may not say what these were.
        return all(before.get(key) == after.get(key) for key in {*before, *after} - unknown)

    def results(self) -> dict[str, Any]:
        path = self.path / "results.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def write_metrics(self, lines: list[str]) -> None:
        with atomic_writer(self.path / "metrics.jsonl") as file:
            file.writelines(f"{line}\n" for line in lines)

    def rewind(self, step: int) -> None:
        """Write the record, and remove what came after `step`, since that is about to be made again."""
        if edits := self.record["run"].pop("edits", None):  # The steps that follow `step` all use today's code.
            kept = [edit | {"step": min(edit["step"], step)} for edit in edits]
            self.record["run"] |= {"edits": kept} if step else {}
        if self._edited:
            self._take_edits(step)
        with atomic_writer(self.path / "config.yaml") as file:
            yaml.safe_dump(self.record, file, sort_keys=False)
        self.write_metrics(metrics_lines(self.path)[:step])
        for name in ("results.json", "report.html", DIVERGED_FILE):
            (self.path / name).unlink(missing_ok=True)
        for later, folder in numbered(self.path / "eval").items():
            if later > step:
                shutil.rmtree(folder)
        for path in self.path.glob("log_extra/step-*.jsonl"):
            if (number := path.stem.removeprefix("step-")).isdigit() and int(number) > step:
                path.unlink()

    def log_extra(self, step: int, groups: Sequence[Group]) -> None:
        """Write what the reward functions recorded about a step's completions, if they recorded anything."""
        if groups := [group for group in groups if group.extra]:
            (self.path / "log_extra").mkdir(exist_ok=True)
            with atomic_writer(self.path / "log_extra" / f"step-{step}.jsonl") as file:
                for group in groups:
                    for index, text in enumerate(group.texts):
                        row = {"step": step, "problem_id": group.problem.id, "completion": text}
                        row |= {"reward": group.scored.get(index), **group.extra_of(index)}
                        print(json.dumps(row), file=file)

    def log(self, row: dict[str, Any]) -> None:
        valid = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
        with (self.path / "metrics.jsonl").open("a") as file:
            print(json.dumps(valid), file=file, flush=True)
            os.fsync(file.fileno())  # A checkpoint must never be ahead of the metrics.

    def mark_diverged(self, step: int) -> None:
        """Leave a mark, by which a contest tells a setting that fails from a fault of the machine."""
        write_json(self.path / DIVERGED_FILE, {"format_version": FORMAT_VERSION, "step": step})

    def stored_record(self) -> dict[str, Any] | None:
        stored = read_record(self.path)
        return stored if stored and "run" in stored else None  # Other programs also write a `format_version`.


def metrics_lines(folder: Path) -> list[str]:
    """Return the whole lines of metrics.jsonl. A kill may have cut the last one short."""
    path = folder / "metrics.jsonl"
    return path.read_text().split("\n")[:-1] if path.exists() else []


def has_progress(folder: Path) -> bool:
    return bool(metrics_lines(folder)) or any(folder.glob("eval/*/*.json*")) or (folder / "results.json").exists()


def begun_record(folder: Path) -> dict[str, Any] | None:
    """Return the record of the run in `folder`, if that run has anything to go on from."""
    stored = read_record(folder)
    return stored if stored and "run" in stored and has_progress(folder) else None


def _teacher(run: dict[str, Any]) -> list[str]:
    return run["teacher"]["weights"] if "teacher" in run else []


def _differences(stored: dict[str, Any], new: dict[str, Any]) -> list[str]:
    before, after = both_settings(stored, new)
    found = [
        f"{key} ({before.get(key)!r}, now {after.get(key)!r})"
        for key in dict.fromkeys([*before, *after])
        if _unhashed(key, before) != _unhashed(key, after) and not matches_any(key, FREE_KEYS)
    ]
    was, now = stored["run"], new["run"]
    if now["steps"] < was["steps"]:
        found.append(f"train.steps ({was['steps']}, now {now['steps']}; it may only grow)")
    if was["sampler"] != now["sampler"]:
        found.append(f"rollout.sampler ({was['sampler']}, now {now['sampler']}; a run keeps its sampler)")
    if not found:  # Otherwise the differences below would only repeat those of the keys.
        if not was.get("content_may_differ"):  # Otherwise `_edits` reports these.
            found += [f"the content of {name} ({name}.path, or the Hub set)" for name in _other_content(was, now)]
        if was["weights"] != now["weights"]:
            found.append(f"the weights of model.name (its revision or hash was {', '.join(was['weights'])})")
        if _teacher(was) != _teacher(now):
            found.append(f"the weights of teacher.name (its revision or hash was {', '.join(_teacher(was)) or 'null'})")
        if now["steps"] and was["kernels"]["optimizer"] != now["kernels"]["optimizer"]:
            found.append(f"hardware.optimizer ({was['kernels']['optimizer']}, now {now['kernels']['optimizer']})")
    return found


def _other_content(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [section for section in ("data", "eval") if was.get(f"{section}_sha256") != now.get(f"{section}_sha256")]


def _edits(stored: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """List the changes that `train.accept_edits` allows. The hash in a lambda's or closure's name counts too."""
    found = edited(stored["run"]["hashes"], new["run"].get("hashes", {}))
    if stored["run"].get("content_may_differ") and not _differences(stored, new):
        found += [f"content:{section}:" for section in _other_content(stored["run"], new["run"])]
    before, after = both_settings(stored, new)
    for key, role in NAMED_CODE.items():
        for was, now in zip(
            *(re.findall(r"([\w.]+)#(\w+)", str(one.get(key))) for one in (before, after)), strict=False
        ):
            if was != now and not any(edit.startswith(f"{role}:{now[0]}:") for edit in found):
                found.append(f"{role}:{now[0]}:{now[0].rpartition('.')[0]}")
    return found


def _unhashed(key: str, settings: dict[str, Any]) -> Any:
    return re.sub(r"#\w+", "#", str(settings.get(key))) if key in NAMED_CODE else settings.get(key)


def both_settings(stored: dict[str, Any], new: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return both runs' settings by dotted key. A key that is newer than the stored run counts as its default."""
    after = _settings(new)
    return defaults_of(after) | _settings(stored), after


def _settings(record: dict[str, Any]) -> dict[str, Any]:
    stages = dict(enumerate(record["curriculum"]["stages"]))
    flat = flatten({**record, "curriculum": {**record["curriculum"], "stages": stages}})
    flat.pop(f"curriculum.stages.{len(stages) - 1}.steps", None)  # The last stage may grow, as `train.steps` may.
    return flat
