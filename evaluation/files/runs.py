"""Read back the folders that training and scoring write."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from evaluation.metrics.results import FORMAT_VERSION, KINDS, REWARD
from rewards.errors import UserError

Row = dict[str, Any]
MEAN = "mean"  # of several sets
TEACHER_FILE = "teacher.json"  # the part of an evaluation's summary that is measured before the rest
CURVE_FOLDER = "eval/curve"  # holds a `step-N` folder for each point of the default curve
RAW_FOLDER = "eval/no-template"  # holds the evaluation of the starting model without its chat template
DIVERGED_FILE = "diverged.json"  # in the folder of a run whose updates stopped being finite


@dataclass(frozen=True)
class Evaluation:
    """One evaluation: a summary from results.json, and the files behind it."""

    folder: Path  # the run's, to which the summary's file names are relative
    summary: Row

    @property
    def is_nll(self) -> bool:
        return "NLL" in self.summary and not {"Pass@1", REWARD} & self.summary.keys()  # an SFT run may have both

    @property
    def is_reward(self) -> bool:
        return REWARD in self.summary

    @property
    def has_verdicts(self) -> bool:
        return "Pass@1" in self.summary

    @property
    def metrics(self) -> list[str]:
        if self.is_nll:
            return ["NLL"]
        if self.is_reward:
            return [REWARD]
        names = [key for key in self.summary if key.startswith(KINDS)]
        return sorted(names, key=lambda name: (KINDS.index(name.rstrip("0123456789")), int(name.partition("@")[2])))

    @property
    def samples_file(self) -> Path:
        return self.folder / self.summary["samples_file"]

    @cached_property
    def parts(self) -> dict[str, "Evaluation"]:
        """The sets that this is the mean of, if it is one."""
        return {label: Evaluation(self.folder, one) for label, one in self.summary.get("parts", {}).items()}

    @cached_property
    def items(self) -> dict[tuple[str, int], Row]:
        """Problems, or SFT examples, by a name that pairs them across runs whatever their order or ids."""
        if self.parts:
            rows = ((label, key, row) for label, part in self.parts.items() for key, row in part.items.items())
            return {
                (f"{label}/{key}", copy): row | {"set": label, "problem_id": f"{label}/{row['problem_id']}"}
                for label, (key, copy), row in rows
            }
        path = self.folder / self.summary["nll_file"] if self.is_nll else self.samples_file.with_name("problems.jsonl")
        seen: Counter[str] = Counter()
        items = {}
        for row in read_lines(path):
            key = row["example_id" if self.is_nll else "key"]
            items[key, seen[key]] = row  # a set may hold the same problem twice
            seen[key] += 1
        return items

    @property
    def distinct(self) -> int:
        """The number of problems, counting the copies of one once."""
        return len({key for key, _ in self.items})


@dataclass(frozen=True)
class Run:
    """A training run, an evaluation or a scored folder. What it lacks is empty."""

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
        """The labels of its eval sets and of their mean. Empty if it has only one."""
        return [*self.results.get("sets", ()), *([MEAN] if self.results.get(MEAN) else [])]

    def on(self, label: str) -> "Run":
        """The run as it would be had it one eval set: this one of `sets`."""

        def chosen(summary: Row) -> Row:
            sets = summary["sets"]
            if label != MEAN:  # the first set is labelled by its file, which may be renamed between two evaluations
                return sets.get(label) or next(iter(sets.values()))
            counts = {key: sum(one[key] for one in sets.values()) for key in ("problems", "samples")}
            parts = {name: sets.get(name) or next(iter(sets.values())) for name in self.results["sets"]}
            return summary[MEAN] | counts | {"parts": parts, "measured": summary["measured"]}

        results = {key: self.results[key] for key in ("step", "finished") if key in self.results} | chosen(self.results)
        return Run(
            self.folder, self.config, results | ({"baseline": chosen(self.before.summary)} if self.before else {})
        )

    def by_nll(self) -> "Run":
        """An SFT run as it would be had it measured no Pass@k."""

        def trimmed(summary: Row) -> Row:
            kept = {
                key: value
                for key, value in summary.items()
                if "@" not in key and key not in ("intervals", "sets", MEAN, REWARD)
            }
            return kept | ({"baseline": trimmed(kept["baseline"])} if kept.get("baseline") else {})

        return Run(self.folder, self.config, trimmed(self.results)) if "NLL" in self.results else self

    @property
    def finished(self) -> bool:
        return bool(self.results) and self.results.get("finished", True)

    @property
    def progress(self) -> str:
        """The last step that it logged, and of how many."""
        step = self.history[-1]["step"] if self.history else self.results.get("step", 0)
        steps = self.config.get("run", {}).get("steps")
        return f"{step:,} of {steps:,}" if steps else f"{step:,}"

    def so_far(self) -> "Run":
        """A run that is still going, or was killed, with the results of its first and latest whole evaluations."""
        if self.results or not (found := self.evaluations()):
            return self

        def summary(step: int) -> Row:
            teacher = self.folder / f"eval/step-{step}" / TEACHER_FILE
            extra = json.loads(teacher.read_bytes()) if teacher.exists() else {}
            return rebased(found[step] | extra, f"eval/step-{step}")

        last = max(found)
        baseline = {"baseline": summary(0)} if last and 0 in found else {}
        results = summary(last) | {"step": last, "finished": False} | baseline
        return Run(self.folder, self.config, with_best_start(results, self.folder))

    @property
    def method(self) -> str:
        """The method of an RL run, else the command."""
        command = self.config.get("command", "score")
        return self.config["run"]["method"] if command == "train" else command

    @cached_property
    def history(self) -> list[Row]:
        """The rows of metrics.jsonl, with the last one of any step that a resume repeated."""
        path = self.folder / "metrics.jsonl"
        rows = {row["step"]: row for row in read_lines(path, growing=True)} if path.exists() else {}
        return [rows[step] for step in sorted(rows)]

    def evaluations(self) -> dict[int, Row]:
        """The summary of every evaluation up to the one in results.json, by step."""
        paths = {int(path.parent.name[5:]): path for path in self.folder.glob("eval/step-*[0-9]/results.json")}
        return {step: read_record(paths[step]) for step in sorted(paths) if step <= self.results.get("step", step)}


def rebased(summary: Row, folder: str) -> Row:
    """A summary that was written in `folder`, with its files named from outside it."""
    paths = {key: f"{folder}/{name}" for key, name in summary.items() if key.endswith("_file")}
    sets = {label: rebased(one, folder) for label, one in summary.get("sets", {}).items()}
    return summary | paths | ({"sets": sets} if sets else {})


def read_curve(folder: Path) -> dict[int, Row]:
    """The summary of each point of a run's default curve, by step."""
    paths = {int(path.parent.name[5:]): path for path in folder.glob(f"{CURVE_FOLDER}/step-*[0-9]/results.json")}
    return {step: read_record(paths[step]) for step in sorted(paths)}


def with_best_start(results: Row, folder: Path) -> Row:
    """Add to each set's summary the better of the starting scores with and without the chat template, if both exist."""
    raw = rebased(read_record(folder / RAW_FOLDER / "results.json"), RAW_FOLDER)
    if not raw or not results.get("baseline"):
        return results

    def added(after: Row, chat: Row, raw: Row) -> Row:
        if not all("Pass@1" in one for one in (after, chat, raw)):
            return after
        best = max(chat["Pass@1"], raw["Pass@1"])
        start = {"Pass@1": best, "gain": after["Pass@1"] - best}
        start |= {"with_template": chat["Pass@1"], "without_template": raw["Pass@1"]}
        return after | {"best_start": start | {key: raw[key] for key in ("samples_file",) if key in raw}}

    sides = results, results["baseline"], raw
    more = {}
    if all("sets" in one for one in sides):
        each = zip(results["sets"], *(one["sets"].values() for one in sides), strict=True)
        more = {"sets": {label: added(*summaries) for label, *summaries in each}}
    if all(one.get(MEAN) for one in sides):
        more[MEAN] = added(*(one[MEAN] for one in sides))
    return added(*sides) | more


def is_run(folder: Path) -> bool:
    return (folder / "results.json").is_file() or (folder / "config.yaml").is_file()


def load_run(folder: Path) -> Run:
    if not is_run(folder):
        raise UserError(f"{folder} has no results.json or config.yaml; name the folder of a run or of scored samples")
    return Run(folder, read_record(folder / "config.yaml"), read_record(folder / "results.json"))


def find_runs(folder: Path) -> list[Run]:
    """The run in `folder`, or else the runs below it. A run's own eval/ and checkpoints/ are not searched."""
    if is_run(folder):
        return [load_run(folder)]
    children = sorted(child for child in folder.iterdir() if child.is_dir() and not child.name.startswith("."))
    return [run for child in children for run in find_runs(child)]


def flatten(tree: Any, prefix: str = "", *, deep: bool = False) -> Row:
    """{"a": {"b": 1}} as {"a.b": 1}.

    `deep` gives every key that an override can name: it enters lists of mappings by index, and keeps empty mappings.
    """
    if deep and isinstance(tree, list) and tree and all(isinstance(item, dict) for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict) or (deep and not tree):
        return {prefix.removesuffix("."): tree}
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.", deep=deep))
    return flat


def show(value: Any) -> str:
    """A setting as it would be typed."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def read_lines(path: Path, growing: bool = False) -> Iterator[Row]:
    """Stream one of our JSONL files. The last line of a `growing` one may be half written."""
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


def read_record(path: Path) -> Row:
    import yaml

    if not path.exists():
        return {}
    try:
        record = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except (ValueError, yaml.YAMLError):
        record = None
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise UserError(f"{path} is damaged or was not written by Tether; restore it, or leave its folder out")
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has the newer format_version {record['format_version']}; upgrade Tether")
    return record
