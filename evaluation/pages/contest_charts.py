"""The charts of a contest's page. A method has the same colour in all of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from evaluation.files.runs import Row, Run
from evaluation.metrics.names import unit
from evaluation.pages import plots
from evaluation.pages.curves import TITLES, against_k, band, curve
from evaluation.pages.plots import COLOURS, GREY, Chart, Series
from evaluation.stats.contest import VERDICT, Contest, Entrant, Family
from evaluation.stats.verdicts import EQUAL, IDENTICAL, OPEN, WIN

# The opening chart has this label and this colour for each kind of verdict.
VERDICT_KEYS = {WIN: ("one is ahead", COLOURS[0]), EQUAL: ("equal", COLOURS[2]), OPEN: ("undecided", GREY)}


def _thousands_of_tokens(run: Run, row: Row) -> float:
    """Count all that a step sampled, including the groups that dynamic sampling threw away."""
    stages = run.config["curriculum"]["stages"]
    size = (stages and stages[row["stage"] - 1]["group_size"]) or run.config["rollout"]["group_size"]
    return row["completion_length"] * row["prompts_drawn"] * size / 1000


# Curves are drawn against each of these costs. The function gives the cost of one step of a run.
COSTS: dict[str, Callable[[Run, Row], float]] = {
    "steps": lambda run, row: 1,
    "thousands of sampled tokens": _thousands_of_tokens,
    "seconds": lambda run, row: row["time/step"],
}


def answer_chart(contest: Contest, family: Family) -> Chart:
    """Chart each pair's difference and interval, coloured by its verdict. A rematch has a row of its own."""
    rows = []
    for match in (match for match in family.matches if match.verdict != IDENTICAL):
        kind = match.verdict if match.verdict in (WIN, EQUAL) else OPEN
        rows += [(match.label, match.gap, kind), *([("in the rematch", match.rematch, kind)] if match.rematch else [])]
    names, gaps, kinds = zip(*rows, strict=True)
    points = Series("", names, [gap.value for gap in gaps], [gap.interval() for gap in gaps])
    margin = contest.margin if family.section == VERDICT else None
    axis = f"difference, {unit(family.metric, True)}" + (f"; the margin of ±{margin:g} is shaded" if margin else "")
    colours = [VERDICT_KEYS[kind][1] for kind in kinds]
    chart = plots.intervals(family.title or f"Difference in {family.metric}", points, axis, colours, margin, wide=True)
    return replace(chart, legend=[key for kind, key in VERDICT_KEYS.items() if kind in kinds])


def verdict_chart(family: Family) -> Chart:
    matches = family.matches
    names, axis = [match.label for match in matches], "difference"
    if len(names) > 1 and len(sides := {match.sides for match in matches}) == 1:  # The axis can name the sides for all.
        names, axis = [match.shared for match in matches], " − ".join(*sides)
    ranges = [match.gap.interval() for match in matches]
    points = Series("", names, [match.gap.value for match in matches], ranges)
    title = family.title or f"Difference in {family.metric}"
    return plots.intervals(title, points, f"{axis}, {unit(family.metric, True)}")


def result_charts(contest: Contest) -> dict[tuple[str, str], Chart]:
    """Chart Pass@k and UCC@k against k, with the starting model. The keys are the kind of chart and the condition."""
    metrics, charts = contest.reference.metrics, {}
    for name, kind in (("pass-at-k", "Pass@"), ("ucc-at-k", "UCC@")):
        for condition, entrants in contest.conditions.items():
            series = [
                _styled(contest, one, band("", metrics, [one.values[metric].mean(1) for metric in metrics]))
                for one in (contest.start, *entrants)
            ]
            for chart in against_k(series, [kind], f" · {condition}" if condition else ""):
                charts[name, condition] = chart
    return charts


def tuning_charts(contest: Contest) -> list[Chart]:
    """Chart rival arms together in the first round, where no setting is dropped yet, and then each arm's rounds."""
    first_rounds, charts = defaultdict(list), []
    for arm in contest.record["tuning"]:
        if series := [line for steps in arm["rounds"] if (line := _by_rate(arm["trials"], steps)).x]:
            charts.append(plots.lines(arm["arm"], series, "learning rate", log_x=True))
            label, colour = f"{arm['method']} {series[0].label}", _colour(contest, arm["method"])
            first_rounds[arm["arm"].removeprefix(arm["method"])].append(replace(series[0], label=label, colour=colour))
    overview = [
        plots.lines(f"Validation {contest.metric}{condition}", series, "learning rate", log_x=True)
        for condition, series in first_rounds.items()
    ]
    return [*overview, *charts]


def training_charts(contest: Contest, entrants: Sequence[Entrant]) -> dict[tuple[str, str], Chart]:
    """Chart the entrants' curves. The keys are the metric and the cost that it is drawn against."""
    has_verdicts = any(row.get("correct") is not None for one in entrants for row in one.runs[0].history)
    metric = "correct" if has_verdicts else "reward"
    titles = TITLES | {"training": f"{TITLES[metric]} in training", "test": f"Test {contest.metric}"}
    lines = {("training", cost): [_logged(one, metric, cost) for one in entrants] for cost in COSTS}
    if contest.finished and entrants[0].runs[0].config["eval"]["every"]:
        lines |= {("test", cost): [_tested(contest, one, cost) for one in entrants] for cost in COSTS}
    for metric in ("entropy", "completion_length", "grad_norm"):
        lines[metric, "steps"] = [_logged(one, metric, "steps") for one in entrants]
    return {
        (name, cost): plots.lines(titles[name], series, cost)
        for (name, cost), own in lines.items()
        if (series := [_styled(contest, one, line) for one, line in zip(entrants, own, strict=True) if line])
    }


def _by_rate(trials: Sequence[Row], steps: int) -> Series:
    """Make a line of the best score at each learning rate in one round. A rate that diverged leaves a gap."""
    import pandas as pd

    own = [trial for trial in trials if trial["steps"] == steps]
    rates = [float(trial["setting"]["optim.lr"]) for trial in own]
    best = pd.Series([trial["score"] for trial in own], rates, dtype=float).groupby(level=0).max()
    return Series(f"after {steps} step{'s' * (steps > 1)}", list(best.index), list(best))


def _logged(one: Entrant, metric: str, cost: str) -> Series | None:
    line = curve(one.runs, metric)
    return line and _against(line, one.runs, cost)


def _tested(contest: Contest, one: Entrant, cost: str) -> Series | None:
    """Make a line of an entrant's score on the test set, at the steps where all its finished runs were evaluated."""
    if not (pairs := [(start, run) for start, run in zip(contest.start.runs, one.runs, strict=False) if run.finished]):
        return None
    by_seed = [{0: start.results} | run.evaluations() for start, run in pairs]
    steps = sorted(set.intersection(*map(set, by_seed)))
    line = band("", steps, [[summaries[step][contest.metric] for summaries in by_seed] for step in steps])
    return _against(line, [run for _, run in pairs], cost)


def _against(line: Series, runs: Sequence[Run], cost: str) -> Series:
    """Replace each step of a line by what the runs had spent by then, on average."""
    import pandas as pd

    costs = [{"step": row["step"], "cost": COSTS[cost](run, row)} for run in runs for row in run.history]
    spent = pd.DataFrame(costs).groupby("step")["cost"].mean().cumsum()
    return replace(line, x=[spent.get(step, 0.0) for step in line.x])


def _styled(contest: Contest, one: Entrant, line: Series) -> Series:
    if one is contest.start:
        return replace(line, label="start", colour=GREY, dashed=True)
    if one.is_control:
        return replace(line, label="control", colour=COLOURS[-1], dashed=True)
    return replace(line, label=one.method, colour=_colour(contest, one.method))


def _colour(contest: Contest, method: str) -> str:
    return COLOURS[contest.methods.index(method) % (len(COLOURS) - 1)]  # The last colour is the control's.
