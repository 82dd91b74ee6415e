"""The curves that several pages share: logged metrics against the step, and results against k."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from evaluation.files.runs import Run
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
    "trust/stale_gap": "Gap on stale tokens",
    "trust/stale_capped": "Share of stale weights capped",
    "lag": "Lag of a trained token, steps",
    "time/idle_slots": "Share of sampler slots idle",
    "kl": "KL from the reference",
    "teacher_kl": "KL to the teacher, nats a token",
    "kl_beta": "KL penalty β",
    "time/step": "Seconds a step",
}
AGAINST_K = {"Pass@": "Pass@k, %", "Maj@": "Maj@k, %", "UCC@": "UCC@k, distinct solutions"}


def band(label: str, x: Sequence[Any], values: Any) -> Series:
    """Make a line of the means over seeds, with their range. `values` is [points, seeds], and may hold NaN."""
    values = np.ma.masked_invalid(np.asarray(values, dtype=float))
    mean, low, high = (side(axis=1).filled(np.nan).tolist() for side in (values.mean, values.min, values.max))
    return Series(label, list(x), mean, list(zip(low, high, strict=True)) if values.shape[1] > 1 else None)


def curve(runs: Sequence[Run], metric: str, label: str = "") -> Series | None:
    """Make the line of a logged metric, averaged over the runs. Return None if no run has a value of it."""
    logged = [{row["step"]: row.get(metric) for row in run.history} for run in runs]
    steps = sorted({step for own in logged for step in own})
    values = [[own[step] if isinstance(own.get(step), int | float) else np.nan for own in logged] for step in steps]
    return band(label, steps, values) if np.isfinite(np.array(values)).any() else None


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
