"""A contest's folder: its design, which is stored before the first run, and what its runs have left there."""

import json
import logging
import shutil
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evaluation.files.keys import flatten, matches_any
from evaluation.files.runs import CONTEST_FILE, VERDICTS_FILE, Run, describe_edits, edited, read_record
from evaluation.files.writing import FORMAT_VERSION, check_replaceable, is_page, record_with, write_json
from evaluation.stats.looks import Looks
from rewards.errors import UserError
from trainer.config import SEEDS, Config, defaults_of, free_keys
from trainer.contest.tuning import DIVERGED
from trainer.runs.folder import begun_record, has_progress

log = logging.getLogger(__name__)

PARTS = ("tuning", "start", "final")
# No verdict depends on these keys. A budget decides only how far a contest gets, and its looks allow for any end.
INCIDENTAL = ("contest.dry_run", "contest.keep_models", "contest.max_*", "contest.hourly_price", "train.baseline")
BINDING = ("contest.*", "seed", "eval.path", "eval.sets.*")  # A comparison ignores these keys, but a design must not.
INPUTS = {"weights": "starting weights", "data_sha256": "training data", "eval_sha256": "test problems"}
CHANGEABLE = ("contest.*", "hardware.*")  # A change in these keys keeps the existing runs valid, and the page says so.


def design_keys(config: Config) -> dict[str, Any]:
    """Select the keys that decide what a contest finds."""
    free, keys = free_keys(SEEDS), flatten(asdict(config))
    decisive = [key for key in keys if matches_any(key, BINDING) or not matches_any(key, free)]
    return {key: keys[key] for key in decisive if not matches_any(key, INCIDENTAL)}


class ContestFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record: dict[str, Any] = {}
        self._checked: set[Path] = set()

    def held(self) -> AbstractContextManager[Any]:
        """Check that the folder holds nothing but a contest, and lock it for the length of a `with` block."""
        if not (self.path / CONTEST_FILE).exists():
            names = ("config.yaml", "results.json", "report.html", VERDICTS_FILE, *PARTS)
            if taken := [name for name in names if (self.path / name).exists()]:
                raise UserError(f"{self.path} holds {taken[0]} but no contest; set another output_dir")
        ours = {CONTEST_FILE: record_with("design"), VERDICTS_FILE: record_with("winners"), "report.html": is_page}
        ours[".lock"] = lambda path: not path.stat().st_size
        check_replaceable({self.path / name: test for name, test in ours.items()}, "set another output_dir")
        try:
            return FileLock(self.path / ".lock", timeout=0).acquire()
        except Timeout:
            raise UserError(f"another process is using {self.path}; wait for it, or set another output_dir") from None

    def register(
        self,
        design: dict[str, Any],
        recipes: dict[str, dict[str, Any]],
        seeds: Sequence[int] = (),
        looks: Looks | None = None,
    ) -> None:
        """Take up this design, and note how it differs from the stored one. `recipes` has each arm's own keys."""
        begun = [run for run in self._runs() if has_progress(run)]
        self.record = {"format_version": FORMAT_VERSION, "design": design, "recipes": recipes, "seeds": list(seeds)}
        self.record |= {"looks": looks and asdict(looks), "out_of_budget": False}
        self.record |= {"changes": [], "scores": {}, "inputs": {}, "hashes": {}, "spent": {}}
        if not begun:
            return
        stored = read_record(self.path / CONTEST_FILE)
        changed = _differences(stored["design"], design)
        for name in recipes.keys() & stored["recipes"].keys():
            own = _differences(stored["recipes"][name], recipes[name])
            changed |= {f"{key} of {name}": values for key, values in own.items()}
        if refused := {key: values for key, values in changed.items() if not matches_any(key, CHANGEABLE)}:
            # The error also lists the contest's own keys, or restoring the others would start a changed design.
            refused |= {key: values for key, values in changed.items() if key.startswith("contest.")}
            listed = "; ".join(f"{key} ({before!r}, now {after!r})" for key, (before, after) in refused.items())
            raise UserError(
                f"{self.path} holds a contest that differs in {listed}. Restore these to resume it, or set another "
                "output_dir"
            )
        tested = any(any(run.glob("eval/*/*")) for run in begun if not run.is_relative_to(self.path / "tuning"))
        self.record |= {key: stored[key] for key in ("changes", "scores", "inputs", "hashes", "spent")}
        # The looks that were planned hold however many seeds follow, so more seeds change nothing.
        was, first = stored.get("seeds", []), looks and stored["looks"] and stored["looks"]["first"]
        goes_on = first and first <= len(seeds) and all(old == new for old, new in zip(was, seeds, strict=False))
        # A list of seeds that leaves out some that have been run changes the design, and must be asked for.
        if goes_on and (lost := [seed for seed in was[len(seeds) :] if self.path / f"start/seed={seed}" in begun]):
            if design["contest.seeds"] is None:
                raise UserError(
                    f"{self.path} has results on {len(seeds) + len(lost)} seeds, but this command allows only "
                    f"{len(seeds)}; set contest.seeds to at least that many, or give it a budget again"
                )
            goes_on = False
        if goes_on and tested and "contest.min_seeds" not in changed:
            self.record["looks"] = stored["looks"]
        if goes_on or was == list(seeds):
            changed.pop("contest.seeds", None)
        self.record["recipes"] = stored["recipes"] | recipes
        for key, (before, after) in changed.items():
            log.warning("The design changes, and the page will say so: %s was %r, and is now %r", key, before, after)
            when = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
            self.record["changes"].append({"key": key, "was": before, "now": after, "time": when, "tested": tested})

    def check_inputs(self) -> None:
        """Check that every run has read the same weights and data as the first, since a file may change meanwhile."""
        strays, changed = [], set()
        for run in self._runs():
            if run in self._checked or (stored := begun_record(run)) is None:
                continue
            facts = stored["run"]
            if stored["train"]["holdout"]:  # A trial's own hashes are of its training and validation problems.
                facts = {"weights": facts["weights"], **facts.get("before_holdout", {})}
            first = self.record["inputs"]
            if own := {key for key in INPUTS if key in facts and first.setdefault(key, facts[key]) != facts[key]}:
                strays.append(str(run.relative_to(self.path)))
                changed |= own
            else:
                self._checked.add(run)
        if strays:
            raise UserError(
                f"the {' and the '.join(name for key, name in INPUTS.items() if key in changed)} have changed since "
                f"{self.path} began. Restore them and delete {', '.join(strays)} there, or set another output_dir"
            )
        self._check_code()

    def _check_code(self) -> None:
        """Check that every run has used the same code. The user may delete the runs on either side of an edit."""
        hashes, scores = self.record["hashes"], self.record["scores"]
        for run in [run for run in hashes if not (self.path / run).exists()]:  # Forget the runs that were deleted.
            del hashes[run]
            for key in [key for key in scores if key.startswith(f"{run}/")]:
                del scores[key]
        # First find the runs whose code changed within them, or since one of their scores was stored.
        edits: dict[str, list[str]] = {}
        for folder in self._runs():
            run = str(folder.relative_to(self.path))
            if stored := begun_record(folder):
                own = stored["run"].get("hashes", {})
                mixed = [key for edit in stored["run"].get("edits", ()) for key in edit["changed"]]
                if any(key.startswith(f"{run}/") for key in scores):
                    mixed += edited(hashes.get(run, {}), own)
                edits[run], hashes[run] = mixed, hashes.get(run, own) if mixed else own
        # Then compare each run with the runs that were seen before it.
        first: dict[str, str] = {}
        for run, own in hashes.items():
            edits[run] = edits.get(run, []) + edited(first, own)
            first = own | first
        if changed := list(dict.fromkeys(key for keys in edits.values() for key in keys)):
            later = [run for run, keys in edits.items() if keys]
            earlier = [run for run, own in hashes.items() if run not in later and own.keys() & set(changed)]
            raise UserError(
                f"since {self.path} began, there was a change to {describe_edits(changed)}. Undo it and delete "
                f"{', '.join(later)} there, or keep it and delete {', '.join(earlier or later)}, or set "
                "another output_dir"
            )

    def save(self, **state: Any) -> None:
        self.record |= state
        write_json(self.path / CONTEST_FILE, self.record)

    def score(self, run: str, step: int, metric: str) -> float | None:
        """Give a run's score after this step, or None if it has not been evaluated there yet.

        The record keeps it, since a run that has lost its checkpoint starts again and deletes its evaluations.
        """
        scores, key = self.record["scores"], f"{run}/eval/step-{step}"
        if key in scores:
            return scores[key]
        if (score := self.measured(run, step, metric)) is None:
            return DIVERGED if self._run(run).diverged else None
        return scores.setdefault(key, score)

    def measured(self, run: str, step: int, metric: str) -> float | None:
        file = self.path / run / "eval" / f"step-{step}" / "results.json"
        if (summary := read_record(file)) and metric not in summary:
            raise UserError(
                f"contest.metric={metric} is not in {file}; a task with a verifier has Pass@k, and one with rewards "
                "alone has Reward"
            )
        return summary.get(metric)

    def ended(self, run: str) -> bool:
        stored = self._run(run)
        return stored.diverged or stored.finished

    def steps_done(self, whole: int) -> dict[str, int]:
        """Count the steps of each trial that has a score, and of each final run that has ended, under any design."""
        done: dict[str, int] = {}
        for run, _, step in (key.rpartition("/eval/step-") for key in self.record["scores"]):
            done[run] = max(done.get(run, 0), int(step))
        return done | dict.fromkeys(filter(self.ended, self.names("final")), whole)

    def names(self, part: str = "") -> list[str]:
        """Name the runs that have begun, in one of the `PARTS` or in all."""
        return [name for run in self._runs() if (name := str(run.relative_to(self.path))).startswith(part)]

    def remove_checkpoints(self, runs: Iterable[str]) -> None:
        for run in runs:
            shutil.rmtree(self.path / run / "checkpoints", ignore_errors=True)

    def last_error(self, run: str) -> str:
        """Quote the last line of a run's log file. Jobs that run side by side print their errors only there."""
        file = self.path / f"{run}.log"
        lines = file.read_text(errors="replace").strip().splitlines() if file.exists() else []
        return f" ({lines[-1].removeprefix('error: ')[:500]}; see {file})" if lines else ""

    def _run(self, run: str) -> Run:
        """Load only a run's results, since this is asked often and its config is slow to parse."""
        return Run(self.path / run, {}, read_record(self.path / run / "results.json"))

    def _runs(self) -> list[Path]:
        return [file.parent for part in PARTS for file in sorted(self.path.glob(f"{part}/**/config.yaml"))]


def _differences(stored: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    before, after = defaults_of(new) | stored, json.loads(json.dumps(new))
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}
