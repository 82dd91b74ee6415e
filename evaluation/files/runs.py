"""The one reader of the folders that training, scoring and contests write."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from evaluation.files.upgrade import upgrade
from evaluation.files.writing import FORMAT_VERSION
from evaluation.metrics.names import KINDS, REWARD
from rewards.errors import UserError

Row = dict[str, Any]
Item = tuple[str, int]  # A problem's key, and which copy of that problem this is within its set.
MEAN = "mean"  # This label stands for the mean of several evaluation sets.
TEACHER_FILE = "teacher.json"  # It holds the KL to the teacher, which is measured before the rest of an evaluation.
CURVE_FOLDER = "eval/curve"  # It holds a `step-N` folder for each point of the default curve.
RAW_FOLDER = "eval/no-template"  # It holds the evaluation of the starting model without its chat template.
DIVERGED_FILE = "diverged.json"  # It marks a run whose updates stopped being finite.
CONTEST_FILE, VERDICTS_FILE = "contest.json", "verdicts.json"


@dataclass(frozen=True)
class Evaluation:
    """One evaluation: a summary from results.json, and the files behind it."""

    folder: Path  # The file names in the summary are relative to this folder.
    summary: Row

    @property
    def is_nll(self) -> bool:
        """An SFT run that has measured both is judged by Pass@k or its reward, and not by NLL."""
        return "NLL" in self.summary and not self.has_verdicts and not self.is_reward

    @property
    def is_reward(self) -> bool:
        return REWARD in self.summary

    @property
    def has_verdicts(self) -> bool:
        return "Pass@1" in self.summary

    @property
    def metrics(self) -> list[str]:
        if self.is_nll or self.is_reward:
            return ["NLL" if self.is_nll else REWARD]
        names = [key for key in self.summary if key.startswith(KINDS)]
        return sorted(names, key=lambda name: (KINDS.index(name.rstrip("0123456789")), int(name.partition("@")[2])))

    @property
    def samples_file(self) -> Path:
        return self.folder / self.summary["samples_file"]

    @cached_property
    def parts(self) -> dict[str, "Evaluation"]:
        """If this evaluation is the mean of several sets, these are the sets, by label."""
        return {label: Evaluation(self.folder, one) for label, one in self.summary.get("parts", {}).items()}

    @cached_property
    def items(self) -> dict[Item, Row]:
        """The row of each problem or SFT example. The keys pair rows across runs, whatever their order or ids."""
        if self.parts:
            return {
                (f"{label}/{key}", copy): row | {"set": label, "problem_id": f"{label}/{row['problem_id']}"}
                for label, part in self.parts.items()
                for (key, copy), row in part.items.items()
            }
        path = self.folder / self.summary["nll_file"] if self.is_nll else self.samples_file.with_name("problems.jsonl")
        copies: Counter[str] = Counter()
        items = {}
        for row in read_lines(path):
            key = row["example_id" if self.is_nll else "key"]
            items[key, copies[key]] = row
            copies[key] += 1
        return items

    @property
    def distinct(self) -> int:
        """The number of problems, in which all the copies of a problem count as one."""
        return len({key for key, _ in self.items})


@dataclass(frozen=True)
class Run:
    """A training run, an evaluation or a folder of scored samples. A record that its folder lacks is empty."""

    folder: Path
    config: Row
    results: Row

    @cached_property
    def after(self) -> Evaluation | None:
        return Evaluation(self.folder, self.results) if {"Pass@1", "NLL", REWARD} & self.results.keys() else None

    @cached_property
    def before(self) -> Evaluation | None:
        return Evaluation(self.folder, self.results["baseline"]) if self.results.get("baseline") else None

    @property
    def sets(self) -> list[str]:
        """The labels of the run's evaluation sets and of their mean. A run with a single set has no labels."""
        return [*self.results.get("sets", ()), *([MEAN] if self.results.get(MEAN) else [])]

    @property
    def method(self) -> str:
        """The method of an RL run. Any other run is named by its command."""
        command = self.config.get("command", "score")
        return self.config["run"]["method"] if command == "train" else command

    @property
    def finished(self) -> bool:
        return bool(self.results) and self.results.get("finished", True)

    @property
    def diverged(self) -> bool:
        return (self.folder / DIVERGED_FILE).exists()

    @property
    def progress(self) -> str:
        """The last step that the run logged, as in "120 of 500"."""
        step = self.history[-1]["step"] if self.history else self.results.get("step", 0)
        steps = self.config.get("run", {}).get("steps")
        return f"{step:,} of {steps:,}" if steps else f"{step:,}"

    @cached_property
    def history(self) -> list[Row]:
        """The rows of metrics.jsonl. A step that a resume repeated has only its last row."""
        path = self.folder / "metrics.jsonl"
        rows = {row["step"]: row for row in read_lines(path, growing=True)} if path.exists() else {}
        return [rows[step] for step in sorted(rows)]

    def total(self, metric: str) -> float:
        """Sum a logged metric over all steps."""
        return sum(row.get(metric) or 0 for row in self.history)

    def evaluations(self) -> dict[int, Row]:
        """Read the summary of every evaluation up to the one in results.json, by step."""
        return _read_steps(self.folder / "eval", self.results.get("step", math.inf))

    def on(self, label: str) -> "Run":
        """View the run as if it had only one evaluation set. The label is one of `sets`."""

        def view(summary: Row, label: str) -> Row:
            sets = summary["sets"]
            if label != MEAN:  # The first set is labelled by its file, which may be renamed between two evaluations.
                return sets.get(label) or next(iter(sets.values()))
            counts = {key: sum(one[key] for one in sets.values()) for key in ("problems", "samples")}
            parts = {name: view(summary, name) for name in self.results["sets"]}
            return summary[MEAN] | counts | {"parts": parts, "measured": summary["measured"]}

        state = {key: self.results[key] for key in ("step", "finished") if key in self.results}
        baseline = {"baseline": view(self.before.summary, label)} if self.before else {}
        return replace(self, results=state | view(self.results, label) | baseline)

    def by_nll(self) -> "Run":
        """View an SFT run as if it had measured only NLL."""

        def view(summary: Row) -> Row:
            dropped = ("intervals", "sets", MEAN, REWARD)
            kept = {key: value for key, value in summary.items() if "@" not in key and key not in dropped}
            return kept | ({"baseline": view(kept["baseline"])} if kept.get("baseline") else {})

        return replace(self, results=view(self.results)) if "NLL" in self.results else self

    def so_far(self) -> "Run":
        """Give a run that is still going, or was killed, the results of its first and its latest whole evaluation."""
        if self.results or not (found := self.evaluations()):
            return self

        def summary(step: int) -> Row:
            teacher = self.folder / f"eval/step-{step}" / TEACHER_FILE
            extra = json.loads(teacher.read_bytes()) if teacher.exists() else {}
            return rebased(found[step] | extra, f"eval/step-{step}")

        last = max(found)
        baseline = {"baseline": summary(0)} if last and 0 in found else {}
        results = summary(last) | {"step": last, "finished": False} | baseline
        if "shared_problems" in (facts := self.config.get("run", {})):
            results["shared_problems"] = facts["shared_problems"]
            results |= {"shared_trained_on": True} if facts["eval_problems_trained_on"] else {}
        return replace(self, results=with_best_start(results, self.folder))


def is_run(folder: Path) -> bool:
    return (folder / "results.json").is_file() or (folder / "config.yaml").is_file()


def load_run(folder: Path) -> Run:
    if not is_run(folder):
        raise UserError(f"{folder} has no results.json or config.yaml; name the folder of a run or of scored samples")
    return Run(folder, read_record(folder / "config.yaml"), read_record(folder / "results.json"))


def find_runs(folder: Path) -> list[Run]:
    """Load the run in `folder`, or else all the runs below it. A run's own sub-folders are not searched."""
    if is_run(folder):
        return [load_run(folder)]
    children = sorted(child for child in folder.iterdir() if child.is_dir() and not child.name.startswith("."))
    return [run for child in children for run in find_runs(child)]


def read_record(path: Path, may_be_foreign: bool = False) -> Row:
    """Read a config.yaml, a results.json or a contest.json, in today's format. An absent file gives an empty record.

    With `may_be_foreign`, so does another program's file. A file that cannot be parsed is always an error.
    """
    if not path.exists():
        return {}
    try:
        record = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except (ValueError, yaml.YAMLError):
        record, may_be_foreign = None, False
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        if may_be_foreign:
            return {}
        raise UserError(f"{path} is damaged or was not written by Tether; restore it, or use another folder")
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has the newer format_version {record['format_version']}; upgrade Tether")
    return upgrade(record, path)


def read_contest(folder: Path) -> Row:
    return read_record(folder / CONTEST_FILE)


def read_lines(path: Path, growing: bool = False) -> Iterator[Row]:
    """Stream one of Tether's JSONL files. The last line of a file that is still `growing` may be half written."""
    if not path.is_file():
        raise UserError(f"{path} is missing; copy the whole folder, or evaluate again")
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield json.loads(line)
            except ValueError:
                if not growing or line.endswith(b"\n"):
                    raise UserError(f"{path}, line {number}, is damaged; restore the file, or run again") from None


def read_curve(folder: Path) -> dict[int, Row]:
    """Read the summary of each point of a run's default curve, by step."""
    return _read_steps(folder / CURVE_FOLDER)


def _read_steps(folder: Path, last: float = math.inf) -> dict[int, Row]:
    paths = {int(path.parent.name.removeprefix("step-")): path for path in folder.glob("step-*[0-9]/results.json")}
    return {step: read_record(paths[step]) for step in sorted(paths) if step <= last}


def rebased(summary: Row, folder: str) -> Row:
    """Put `folder` before each file name in a summary that was written there, so that it can be stored above it."""
    paths = {key: f"{folder}/{name}" for key, name in summary.items() if key.endswith("_file")}
    sets = {label: rebased(one, folder) for label, one in summary.get("sets", {}).items()}
    return summary | paths | ({"sets": sets} if sets else {})


def with_best_start(results: Row, folder: Path) -> Row:
    """Add `best_start` to each set's summary, if the starting model was scored with and without its chat template."""

    def added(after: Row, chat: Row, raw: Row) -> Row:
        sides, more = (after, chat, raw), {}
        if all("Pass@1" in one for one in sides):
            best = max(chat["Pass@1"], raw["Pass@1"])
            start = {"Pass@1": best, "gain": after["Pass@1"] - best}
            start |= {"with_template": chat["Pass@1"], "without_template": raw["Pass@1"]}
            more["best_start"] = start | {key: raw[key] for key in ("samples_file",) if key in raw}
        if all("sets" in one for one in sides):
            each = zip(after["sets"], *(one["sets"].values() for one in sides), strict=True)
            more["sets"] = {label: added(*summaries) for label, *summaries in each}
        if all(one.get(MEAN) for one in sides):
            more[MEAN] = added(*(one[MEAN] for one in sides))
        return after | more

    raw = rebased(read_record(folder / RAW_FOLDER / "results.json"), RAW_FOLDER)
    return added(results, results.get("baseline") or {}, raw)


def edited(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Compare two runs' `run.hashes`, and list the user's code and the columns that were edited in between.

    The keys are `ROLE:NAME:MODULE` and `column:SET:NAME`. A key that one run lacks is no edit: that run did not use it.
    """
    return [key for key, digest in after.items() if before.get(key, digest) != digest]


def split_edit(key: str) -> tuple[str, str, str]:
    """Split a key from `edited` into its three parts. A column's name may hold a colon, and so may a function's."""
    role, _, rest = key.partition(":")
    name, _, part = rest.partition(":") if role == "column" else rest.rpartition(":")
    return role, name, part


def describe_edits(keys: Iterable[str]) -> str:
    """Put the keys from `edited` into words. The key `content:SET:` stands for a change in a set's prompts or golds."""

    def describe(role: str, name: str, part: str) -> str:
        if role == "column":
            return f"the column {part!r} of {name}"
        if role == "content":
            return f"the content of {name} (its file changed, or this release reads it better; see CHANGELOG.md)"
        return f"the code or data of {part} that the {role} {name} uses"

    return "; ".join(describe(*split_edit(key)) for key in keys)


def show(value: Any) -> str:
    """Write a config value as a user would type it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
