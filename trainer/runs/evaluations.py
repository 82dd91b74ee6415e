"""A run's evaluations, each in `eval/step-N/`. One that has its results.json is finished, and is never repeated."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evaluation.files.runs import MEAN, TEACHER_FILE, rebased
from evaluation.metrics.results import REWARD, write_json
from trainer.runs.kept_models import KeptModels
from trainer.system.ranks import Ranks

log = logging.getLogger(__name__)

Summary = dict[str, Any]
Evaluate = Callable[[Path], Summary]  # fills an eval/step-N folder, and writes its results.json last


class Evaluations:
    def __init__(self, folder: Path, every: int | None, ranks: Ranks, models: KeptModels | None, baseline: bool = True):
        self.parent, self.every, self.ranks, self.models = folder, every or 0, ranks, models
        self.baseline = baseline

    def folder(self, step: int) -> Path:
        return self.parent / f"step-{step}"

    def scheduled(self, step: int) -> bool:
        return self.baseline if step == 0 else self.every > 0 and step % self.every == 0

    def stored(self, step: int) -> Summary:
        """On every rank, the summary that rank 0 finds. It is empty until the evaluation has finished."""
        return self.ranks.on_main(lambda: self._read(step))

    def measure(self, step: int, evaluate: Evaluate) -> tuple[dict[str, float], float]:
        """The headline metrics, and the seconds that they took."""
        folder, started = self.folder(step), time.monotonic()
        summary = evaluate(folder)
        seconds = time.monotonic() - started
        self.ranks.on_main(lambda: write_json(folder / "results.json", {**self._read(step), "seconds": seconds}))
        metrics = _metrics(summary)
        log.info("Step %d: %s", step, "  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        for label, one in (summary.get("sets", {}) | {MEAN: summary.get(MEAN, {})}).items():
            if found := _metrics(one):
                log.info("Step %d, %s: %s %.4g", step, label, *next(iter(found.items())))
                metrics |= {f"{label}/{name}": value for name, value in found.items()}
        return metrics, seconds

    def for_results(self, step: int) -> Summary:
        """A summary as the run's results.json holds it: paths from the run folder, and no times. For rank 0."""
        summary = self._read(step)
        summary.pop("seconds", None)
        return rebased(summary, f"eval/step-{step}")

    def _read(self, step: int) -> Summary:
        path, teacher = self.folder(step) / "results.json", self.folder(step) / TEACHER_FILE
        if not path.exists():
            return {}
        return json.loads(path.read_text()) | (json.loads(teacher.read_text()) if teacher.exists() else {})


def _metrics(summary: Summary) -> dict[str, float]:
    return {name: value for name, value in summary.items() if "@" in name or name in ("NLL", REWARD, "teacher_kl")}
