"""The names of the metrics, and how their values are written for a reader."""

from collections.abc import Sequence

import numpy as np

KINDS = ("Pass@", "Maj@", "UCC@")  # The metrics that depend on k are shown in this order.
PERCENT = ("Pass@", "Maj@")
REWARD = "Reward"  # This is the only metric of a set in which no answer counts as correct.


def reported_ks(n: int) -> list[int]:
    """List the values of k that are reported for n samples: 1, 2, 4 and so on, and then n itself."""
    return sorted({1 << power for power in range(n.bit_length())} | {n})


def headline(metrics: Sequence[str]) -> list[str]:
    """Choose the first metric, and each kind of metric at its largest k. Maj@1 and UCC@1 only repeat Pass@1."""
    largest = {metric.partition("@")[0]: metric for metric in metrics if metric not in ("Maj@1", "UCC@1")}
    return list(dict.fromkeys([metrics[0], *largest.values()]))


def number(metric: str, value: float | None, signed: bool = False) -> str:
    """Write a value with as many digits as suit its metric."""
    digits = {"Pass": 1, "Maj": 1, "UCC": 2}.get(metric.partition("@")[0], 4)
    return "–" if value is None else f"{value:{'+' if signed else ''}z.{digits}f}"


def span(metric: str, interval: Sequence[float] | None, signed: bool = False) -> str:
    return " to ".join(number(metric, end, signed) for end in interval) if interval else "–"


def change(metric: str, gap: float | Sequence[float] | None) -> str:
    """Write a difference, or its interval. A difference between percentages is in points, and says so."""
    text = number(metric, gap, signed=True) if isinstance(gap, float | int) else span(metric, gap, signed=True)
    return f"{text} points" if gap is not None and metric.startswith(PERCENT) else text


def mean_and_spread(metric: str, by_seed: np.ndarray) -> str:
    """Write the mean over seeds and, if there are several seeds, their standard deviation."""
    spread = f" ± {number(metric, by_seed.std(ddof=1))}" if len(by_seed) > 1 else ""
    return number(metric, by_seed.mean()) + spread


def unit(metric: str, difference: bool = False) -> str:
    if metric.startswith(PERCENT):
        return "points" if difference else "%"
    return "reward" if metric == REWARD else "solutions" if metric.startswith("UCC@") else "nats"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def repeats_note(problems: int, distinct: int) -> str:
    return f"The {problems:,} problems are copies of {distinct:,} distinct ones, and the intervals are over those."
