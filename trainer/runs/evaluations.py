"""A run's evaluations, each in `eval/step-N/`. One that has its results.json is finished, and is never repeated."""

import json
import logging
import time
from pathlib import Path

from evaluation.files.runs import MEAN, TEACHER_FILE, rebased
from evaluation.files.writing import write_json
from evaluation.metrics.names import REWARD
from trainer.collect.evaluator import Evaluate, Summary
from trainer.system.disk import numbered
from trainer.system.ranks import Ranks

log = logging.getLogger(__name__)


class Evaluations:
    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.parent, self.ranks = folder, ranks

    def folder(self, step: int) -> Path:
        return self.parent / f"step-{step}"

    def stored(self, step: int) -> Summary:
        """Give every rank the summary that rank 0 finds. It is empty until the evaluation has finished."""
        return self.ranks.on_main(lambda: self._read(step))

    def measure(self, step: int, evaluate: Evaluate) -> tuple[dict[str, float], float]:
        """Make the evaluation of a step, and return its `scores` and the seconds that it took."""
        folder, started = self.folder(step), time.monotonic()
        summary = evaluate(folder)
        seconds = time.monotonic() - started
        self.ranks.on_main(lambda: write_json(folder / "results.json", {**self._read(step), "seconds": seconds}))
        log.info("Step %d: %s", step, "  ".join(f"{name} {value:.4g}" for name, value in _metrics(summary).items()))
        for label, found in _by_set(summary).items():
            log.info("Step %d, %s: %s %.4g", step, label, *next(iter(found.items())))
        return scores(summary), seconds

    def tracked(self) -> dict[int, dict[str, float]]:
        """Return the scores of every finished evaluation, by step."""
        return {step: scores(self._read(step)) for step in numbered(self.parent)}

    def for_results(self, step: int) -> Summary:
        """Return a summary as the run's results.json holds it, with paths from the run folder and with no times."""
        summary = self._read(step)
        summary.pop("seconds", None)
        return rebased(summary, f"eval/step-{step}")

    def _read(self, step: int) -> Summary:
        path, teacher = self.folder(step) / "results.json", self.folder(step) / TEACHER_FILE
        if not path.exists():
            return {}
        return json.loads(path.read_text()) | (json.loads(teacher.read_text()) if teacher.exists() else {})


def scores(summary: Summary) -> dict[str, float]:
    """Name an evaluation's headline metrics as the trackers and `on_step` get them."""
    sets = {f"{label}/{name}": value for label, one in _by_set(summary).items() for name, value in one.items()}
    return {f"eval/{name}": value for name, value in (_metrics(summary) | sets).items()}


def _by_set(summary: Summary) -> dict[str, dict[str, float]]:
    sets = summary.get("sets", {}) | {MEAN: summary.get(MEAN, {})}
    return {label: found for label, one in sets.items() if (found := _metrics(one))}


def _metrics(summary: Summary) -> dict[str, float]:
    return {name: value for name, value in summary.items() if "@" in name or name in ("NLL", REWARD, "teacher_kl")}
