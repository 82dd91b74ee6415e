"""The default curve: a small evaluation, the same at every point, that takes a small share of the run's time."""

import logging
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from evaluation.files.runs import CURVE_FOLDER, Evaluation, read_curve
from trainer.collect.evaluator import Evaluate, Summary
from trainer.system.disk import numbered
from trainer.system.ranks import Ranks

log = logging.getLogger(__name__)

SHARE = 0.05  # All the points together may take this share of the work of training.
FEWEST = 16  # A point with fewer samples than this would show only noise.


def plan_curve(steps: int, work: float, fewest: int) -> tuple[int, int] | None:
    """Return the steps between points and the samples of each, or None if the run is too short for a curve.

    `work` is the cost of all the run's training, counted in samples of an evaluation. The first and the last step
    are points too.
    """
    points = int(SHARE * work) // fewest
    if points < 3 or steps < 2:
        return None
    # A point takes as long as its longest sample, however few it has, so a long run has ten steps or more between two.
    every = max(min(10, math.ceil(steps / 4)), math.ceil(steps / 20), math.ceil(steps / (points - 1)))
    return every, int(SHARE * work) // (math.ceil(steps / every) + 1)


@dataclass
class Curve:
    """Every rank makes the same calls."""

    run_folder: Path
    every: int
    samples: int
    evaluation: Callable[[int], Evaluate]  # This returns an evaluation that takes at most so many samples.
    ranks: Ranks

    def rewind(self, step: int) -> None:
        """Remove the points that are about to be made again. A run that is extended keeps the size of its points."""

        def earlier_size() -> int | None:
            for later, folder in numbered(self.run_folder / CURVE_FOLDER).items():
                if later > step or step == 0:
                    shutil.rmtree(folder)
            return next((point.get("samples") for point in read_curve(self.run_folder).values()), None)

        self.samples = self.ranks.on_main(earlier_size) or self.samples

    def inherit(self, parent: Path, step: int) -> None:
        """Copy a parent's points up to a fork, on rank 0, if they were measured just as this run's first point was."""
        first = read_curve(self.run_folder).get(0, {})
        for number, point in read_curve(parent).items():
            if 0 < number <= step and all(point.get(key) == first.get(key) for key in ("measured", "samples")):
                place = f"{CURVE_FOLDER}/step-{number}"
                shutil.copytree(parent / place, self.run_folder / place)

    def measure(self, step: int) -> dict[str, float]:
        """Make the point of this step unless it is there already, and return its metric."""
        folder = self.run_folder / CURVE_FOLDER / f"step-{step}"
        if self.ranks.on_main((folder / "results.json").exists):
            return {}
        summary = self.evaluation(self.samples)(folder)
        metric = next(iter(summary.get("intervals", ["NLL"])))
        log.info("Step %d, curve: %s %.4g", step, metric, summary[metric])
        return {f"eval/curve/{metric}": summary[metric]}


def tracked_points(folder: Path) -> dict[int, dict[str, float]]:
    """Return the curve's points as `Curve.measure` gave them, by step."""
    curve = curve_results(folder).get("curve", {"steps": [], "values": []})
    points = zip(curve["steps"], curve["values"], strict=True)
    return {step: {f"eval/curve/{curve['metric']}": value} for step, value in points}


def curve_results(folder: Path) -> Summary:
    """Return the curve as a run's results.json holds it."""
    if not (points := read_curve(folder)):
        return {}
    first = next(iter(points.values()))
    metric = Evaluation(folder, first).metrics[0]
    size = {key: first[key] for key in ("problems", "samples", "examples") if key in first}
    values = [point[metric] for point in points.values()]
    return {"curve": {"metric": metric, **size, "steps": list(points), "values": values}}
