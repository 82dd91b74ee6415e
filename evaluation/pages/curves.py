"""Training curves, for one run's report and for a comparison."""

import math
from collections import defaultdict
from collections.abc import Sequence

from evaluation.files.runs import Run
from evaluation.pages.plots import Series

TITLES = {
    "reward": "Reward",
    "correct": "Share correct",
    "entropy": "Entropy, nats a token",
    "completion_length": "Completion length, tokens",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "truncated": "Share truncated",
    "constant_groups": "Share of groups with equal rewards",
    "trust/kl": "KL from the old policy",
    "trust/lambda": "Multiplier λ",
    "trust/floored": "Share of groups floored",
    "trust/clipped": "Share clipped",
    "trust/masked": "Share masked",
    "trust/capped": "Share capped",
    "trust/sampler_gap": "Gap between sampler and trainer",
    "kl": "KL from the reference",
    "teacher_kl": "KL to the teacher, nats a token",
    "kl_beta": "KL penalty β",
    "time/step": "Seconds a step",
}
AGAINST_K = {"Pass@": "Pass@k, %", "Maj@": "Maj@k, %", "UCC@": "UCC@k, distinct solutions"}


def curve(runs: Sequence[Run], key: str, label: str = "") -> Series | None:
    """The mean of a metric over runs, with their range when there are several. None if it was never logged."""
    values: dict[int, list[float]] = defaultdict(list)
    for run in runs:
        for row in run.history:
            found = values[row["step"]]
            if isinstance(row.get(key), int | float) and math.isfinite(row[key]):
                found.append(row[key])
    if not any(values.values()):
        return None
    steps = sorted(values)
    columns = [values[step] or [math.nan] for step in steps]
    mean = [sum(column) / len(column) for column in columns]
    if len(runs) == 1:
        return Series(label, steps, mean)
    return Series(label, steps, mean, [min(column) for column in columns], [max(column) for column in columns])


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
