"""The curves that several pages share: logged metrics against the step, and results against k."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from evaluation.files.runs import Row, Run
from evaluation.pages.plots import Chart, Series, lines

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


def by_step(runs: Sequence[Run], value: Callable[[Run, Row], Any]) -> Any:
    """Tabulate a value of each logged step, in a DataFrame [steps, runs]. All but finite numbers become NaN."""
    import pandas as pd

    columns = {index: {row["step"]: value(run, row) for row in run.history} for index, run in enumerate(runs)}
    table = pd.DataFrame(columns).sort_index().apply(pd.to_numeric, errors="coerce").astype(float)
    return table.where(np.isfinite(table))


def band(label: str, x: Sequence[Any], values: Any) -> Series:
    """Make a line of the means over seeds, with their range. `values` is [points, seeds], and may hold NaN."""
    values = np.ma.masked_invalid(np.asarray(values, dtype=float))
    mean, low, high = (side(axis=1).filled(np.nan).tolist() for side in (values.mean, values.min, values.max))
    return Series(label, list(x), mean, list(zip(low, high, strict=True)) if values.shape[1] > 1 else None)


def curve(runs: Sequence[Run], metric: str, label: str = "") -> Series | None:
    """Make the line of a logged metric, averaged over the runs. Return None if no run has a value of it."""
    if not any(metric in row for run in runs for row in run.history):
        return None
    table = by_step(runs, lambda _, row: row.get(metric))
    return band(label, table.index, table) if table.count().any() else None


def against_k(series: Sequence[Series], kinds: Sequence[str] = tuple(AGAINST_K), suffix: str = "") -> list[Chart]:
    """Chart each kind of metric against k. The series have names such as "Pass@4" for their `x`."""

    def of_kind(one: Series, kind: str) -> Series:
        places = [place for place, metric in enumerate(one.x) if metric.startswith(kind)]
        ks, ranges = [int(one.x[i].removeprefix(kind)) for i in places], one.ranges and [one.ranges[i] for i in places]
        return replace(one, x=ks, y=[one.y[i] for i in places], ranges=ranges)

    charts = []
    for kind in kinds:
        parts = [part for one in series if (part := of_kind(one, kind)).x]
        if any(len(part.x) > 1 for part in parts):  # k = 1 alone makes no curve.
            charts.append(lines(AGAINST_K[kind] + suffix, parts, "k", log_x=True))
    return charts


# The names below have moved, and go once their users import the new ones.
from evaluation.metrics.names import duration  # noqa
