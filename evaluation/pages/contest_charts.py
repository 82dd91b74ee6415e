"""The charts of a contest's page. A method has one colour in all of them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from evaluation.files.runs import Row, Run
from evaluation.pages import plots
from evaluation.pages.curves import TITLES, curve
from evaluation.pages.plots import COLOURS, GREY, Chart, Series
from evaluation.stats.contest import Contest, Entrant, Family
from evaluation.stats.paired import unit

LR = "optim.lr"
Spend = Callable[[Run, Row], float]  # what one step of a run took


def _thousands_of_tokens(run: Run, row: Row) -> float:
    """Over all that was drawn, with what dynamic sampling threw away."""
    stages = run.config["curriculum"]["stages"]
    size = (stages and stages[row["stage"] - 1]["group_size"]) or run.config["rollout"]["group_size"]
    return row["completion_length"] * row["prompts_drawn"] * size / 1000


SPENDING: dict[str, Spend] = {
    "steps": lambda run, row: 1,
    "thousands of sampled tokens": _thousands_of_tokens,
    "seconds": lambda run, row: row["time/step"],
}


def verdict_chart(family: Family) -> Chart:
    low, high = zip(*(match.gap.interval(match.comparisons) for match in family.matches), strict=True)
    names, axis = [match.label for match in family.matches], "difference"
    if len(names) > 1 and len(sides := {match.sides for match in family.matches}) == 1:  # room is short
        names, axis = [match.shared for match in family.matches], " − ".join(*sides)
    forest = Series("", names, [match.gap.value for match in family.matches], low, high)
    title = family.title or f"Difference in {family.metric}"
    return plots.intervals(title, forest, f"{axis}, {unit(family.metric, True)}")


def result_charts(contest: Contest) -> list[Chart]:
    charts = []
    for kind, title in (("Pass@", "Pass@k, %"), ("UCC@", "UCC@k, distinct solutions")):
        metrics = [metric for metric in contest.reference.metrics if metric.startswith(kind)]
        ks = [int(metric.removeprefix(kind)) for metric in metrics]
        for heat, entrants in contest.heats.items() if len(ks) > 1 else ():
            series = [
                _styled(contest, one, _band(ks, np.array([one.values[metric].mean(1) for metric in metrics]).T))
                for one in (contest.start, *entrants)
            ]
            charts.append(plots.lines(" · ".join(filter(None, [title, heat])), series, "k", log_x=True))
    return charts


def tuning_charts(contest: Contest) -> list[Chart]:
    """Rival arms in their first round, where no setting has been dropped, and then each arm in every round."""
    first_rounds, charts = defaultdict(list), []
    for arm in contest.record["tuning"]:
        rounds = [_by_rate(arm["trials"], steps) for steps in arm["rounds"]]
        if series := [one for one in rounds if one.x]:
            charts.append(plots.lines(arm["arm"], series, "learning rate", log_x=True))
            label, colour = f"{arm['method']} {series[0].label}", _colour(contest, arm["method"])
            first_rounds[arm["arm"].removeprefix(arm["method"])].append(replace(series[0], label=label, colour=colour))
    overview = [
        plots.lines(f"Validation {contest.metric}{shared}", series, "learning rate", log_x=True)
        for shared, series in first_rounds.items()
    ]
    return [*overview, *charts]


def training_charts(contest: Contest, entrants: Sequence[Entrant]) -> list[Chart]:
    charts = []

    def add(title: str, line: Callable[[Entrant], Series | None], axis: str) -> None:
        if series := [_styled(contest, one, found) for one in entrants if (found := line(one))]:
            charts.append(plots.lines(title, series, axis))

    correct = any(row.get("correct") is not None for one in entrants for row in one.runs[0].history)
    key = "correct" if correct else "reward"
    for axis, spend in SPENDING.items():
        add(f"{TITLES[key]} in training", partial(_against, key=key, spend=spend), axis)
    if contest.finished and entrants[0].runs[0].config["eval"]["every"]:
        for axis, spend in SPENDING.items():
            add(f"Test {contest.metric}", partial(_tested, contest, spend=spend), axis)
    for key in ("entropy", "completion_length", "grad_norm"):
        add(TITLES[key], partial(_against, key=key, spend=SPENDING["steps"]), "steps")
    return charts


def _by_rate(trials: Sequence[Row], steps: int) -> Series:
    """The best score at each learning rate, over the grid's other keys. One that diverged leaves a gap."""
    found = defaultdict(list)
    for trial in trials:
        if trial["steps"] == steps:
            found[float(trial["setting"][LR])].append(trial["score"])
    rates = sorted(found)
    best = [max((score for score in found[rate] if score is not None), default=math.nan) for rate in rates]
    return Series(f"after {steps} step{'s' * (steps > 1)}", rates, best)


def _against(one: Entrant, key: str, spend: Spend) -> Series | None:
    """A training curve, against what the runs had spent on average by each step."""
    if (series := curve(one.runs, key)) is None:
        return None
    spent = defaultdict(list)
    for run in one.runs:
        for row in run.history:
            spent[row["step"]].append(spend(run, row))
    return replace(series, x=list(accumulate(float(np.mean(spent[step])) for step in series.x)))


def _tested(contest: Contest, one: Entrant, spend: Spend) -> Series | None:
    pairs = [(start, run) for start, run in zip(contest.start.runs, one.runs, strict=True) if run.finished]
    if not pairs:
        return None
    summaries = [{0: start.results} | run.evaluations() for start, run in pairs]
    steps = sorted(set.intersection(*map(set, summaries)))
    spent = np.mean([[0, *accumulate(spend(run, row) for row in run.history)] for _, run in pairs], axis=0)
    return _band(spent[steps].tolist(), np.array([[own[step][contest.metric] for step in steps] for own in summaries]))


def _band(x: Sequence[float], by_seed: np.ndarray) -> Series:
    return Series("", x, by_seed.mean(0).tolist(), by_seed.min(0).tolist(), by_seed.max(0).tolist())


def _styled(contest: Contest, one: Entrant, series: Series) -> Series:
    if one is contest.start:
        return replace(series, label="start", colour=GREY, dashed=True)
    if one.is_control:
        return replace(series, label="control", colour=COLOURS[-1], dashed=True)
    return replace(series, label=one.method, colour=_colour(contest, one.method))


def _colour(contest: Contest, method: str) -> str:
    methods = list(dict.fromkeys(arm["method"] for arm in contest.record["tuning"]))
    return COLOURS[methods.index(method) % (len(COLOURS) - 1)]  # the last is the control's
