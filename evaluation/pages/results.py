"""The tiles, tables and charts that show one run's evaluations, before and after training."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from evaluation.files.runs import MEAN, Evaluation, Run, read_curve
from evaluation.metrics.at_k import problem_score
from evaluation.metrics.names import PERCENT, REWARD, change, headline, number, span
from evaluation.pages import plots
from evaluation.pages.curves import against_k
from evaluation.pages.page import Table, Tile
from evaluation.pages.plots import COLOURS, GREY, Chart, Series
from evaluation.pages.samples import clip
from evaluation.stats.paired import Difference, differences, intervals, scores, shared_metrics

CATEGORIES = ("subject", "level")
MAX_CATEGORIES = 20  # Beyond this many subjects or levels, the smallest are pooled.
SHARES = {"truncated": ".1%", "unanswered": ".1%", "unscored": ".1%", "failed": ".1%", "timeouts": ","}
SIDE_COLOURS = {"before": GREY, "after": COLOURS[0], "": COLOURS[0]}


class Results:
    """The results of a run that has been evaluated, on its first set."""

    def __init__(self, run: Run) -> None:
        assert run.after
        self.run, self.after, self.before, self.metric = run, run.after, run.before, run.after.metrics[0]
        self.sides = {"before": run.before, "after": run.after} if run.before else {"": run.after}
        self.labels = [label.capitalize() or "Value" for label in self.sides]
        self.intervals = _intervals(run.after)
        self.changes = _changes(run.after, run.before) if run.before else {}

    def tiles(self) -> list[Tile]:
        results, before = self.run.results, self.before.summary if self.before else {}
        tiles = [self._tile(metric) for metric in headline(self.after.metrics)]
        if test := results.get("test"):
            tiles.append(Tile("Test NLL", number("NLL", test.get("NLL")), f"{test['examples']:,} examples"))
        if "NLL" in results and not self.after.is_nll:
            detail = f"from {number('NLL', before.get('NLL'))}" if before else ""
            tiles.append(Tile("Held-out NLL", number("NLL", results["NLL"]), detail))
        if "teacher_kl" in results:
            detail = f"from {number('KL', before.get('teacher_kl'))}; " if before else ""
            detail += f"95% interval {span('KL', results['teacher_kl_interval'])}"
            tiles.append(Tile("Held-out KL to the teacher", number("KL", results["teacher_kl"]), detail))
        return tiles

    def _tile(self, metric: str) -> Tile:
        """Show a metric with its gain. A gain in Pass@1 is measured from the better of the two starting scores."""
        value = number(metric, self.after.summary[metric]) + ("%" if metric.startswith(PERCENT) else "")
        if not (self.before and (gain := self.changes.get(metric))):
            has_interval = "intervals" in self.after.summary
            return Tile(metric, value, f"95% interval {span(metric, self.intervals[metric])}" if has_interval else "")
        origin, aside = number(metric, self.before.summary[metric]), ""
        if metric == "Pass@1" and (start := self.after.summary.get("best_start")):
            chat, raw = number(metric, start["with_template"]), number(metric, start["without_template"])
            aside = f". Without the chat template it started at {raw}"
            if start["without_template"] > start["with_template"]:
                gain = _changes(self.after, Evaluation(self.run.folder, start))[metric]
                origin, aside = f"{raw} without the chat template", f". With the template it started at {chat}"
        unit = "In points: " if metric.startswith(PERCENT) else ""
        detail = f"{unit}{number(metric, gain.value, signed=True)} from {origin}, {gain.direction}{aside}"
        return Tile(metric, value, detail, gain.direction if gain.direction in ("better", "worse") else "")

    def columns(self) -> list[str]:
        return [*self.labels, "95% interval", *(["Change", "Paired 95% interval", "Verdict"] if self.changes else [])]

    def cells(self, metric: str) -> list[str]:
        """Write a metric's cells for the `columns`."""
        cells = [number(metric, one.summary.get(metric)) for one in self.sides.values()]
        cells.append(span(metric, self.intervals[metric]))
        if gain := self.changes.get(metric):
            cells += [change(metric, gain.value), change(metric, gain.interval), gain.direction]
        return cells

    def table(self) -> Table:
        summaries = [one.summary for one in self.sides.values()]
        rows = [[metric, *self.cells(metric)] for metric in self.after.metrics]
        for name in self.after.summary.get("reward_parts", ()):
            rows.append([f"reward/{name}", *(number(REWARD, one["reward_parts"].get(name)) for one in summaries)])
        for key, form in SHARES.items():
            if all(one.get(key) is not None for one in summaries):
                rows.append([key.capitalize(), *(format(one[key], form) for one in summaries)])
        return Table(["Metric", *self.columns()], rows)

    def category_table(self, column: str) -> Table:
        sides = [_by_category(one, column) for one in self.sides.values()]
        rows = [
            [name, str(len(values)), *(number(self.metric, fmean(side[name])) for side in sides)]
            for name, values in sides[-1].items()
            if sides[0].keys() == sides[-1].keys()
        ]
        return Table([column.capitalize(), "Problems", *self.labels], rows, f"{self.metric} by {column}", folded=True)

    def charts(self) -> list[Chart]:
        by_k = []
        for label, one in self.sides.items() if self.after.has_verdicts else ():
            values, bounds = [one.summary[metric] for metric in one.metrics], _intervals(one)
            by_k.append(Series(label, one.metrics, values, [bounds[name] for name in one.metrics], SIDE_COLOURS[label]))
        charts = against_k(by_k)
        for column in CATEGORIES:
            bars = [
                Series(label, list(groups), list(map(fmean, groups.values())), colour=SIDE_COLOURS[label])
                for label, one in self.sides.items()
                if (groups := _by_category(one, column))
            ]
            if bars:
                charts.append(plots.bars(f"{self.metric} by {column}", bars, "reward" if self.after.is_reward else "%"))
        points = {step: summary[self.metric] for step, summary in self.run.evaluations().items()}
        if self.before:
            points |= {0: self.before.summary[self.metric], self.run.results["step"]: self.after.summary[self.metric]}
        # Two points add nothing where another chart shows before and after, as Pass@k and the default curve do.
        if len(points) > (1 if self.after.is_nll and not read_curve(self.run.folder) else 2):
            line = Series("", sorted(points), [points[step] for step in sorted(points)])
            charts.append(plots.lines(f"{self.metric} through training", [line]))
        return charts


def default_curve(run: Run) -> list[Chart]:
    """Chart the default curve. It has its own problems and samples, so the whole evaluations are not drawn on it."""
    if len(points := read_curve(run.folder)) < 2:
        return []
    first = Evaluation(run.folder, next(iter(points.values())))
    metric = first.metrics[0]
    line = Series("", list(points), [point[metric] for point in points.values()])
    if first.is_nll:
        return [plots.lines("NLL through training", [line])]
    line = replace(line, ranges=[point["intervals"][metric] for point in points.values()])
    size = f"{first.summary['problems']:,} problems × {first.summary['samples'] // first.summary['problems']}"
    return [plots.lines(f"{metric} through training, on {size}", [line])]


def set_tables(sets: dict[str, Results]) -> list[Table]:
    """Tabulate the first metric of every set, and then all the metrics of each set but the first."""
    rows = []
    for label, one in sets.items():
        problems, samples = (f"{one.after.summary[key]:,}" for key in ("problems", "samples"))
        rows.append([label, problems, "" if label == MEAN else samples, one.metric, *one.cells(one.metric)])
    (_, first), *others = sets.items()
    details = [replace(one.table(), title=f"Every metric: {label}", folded=True) for label, one in others]
    return [Table(["Set", "Problems", "Samples", "Metric", *first.columns()], rows), *details]


def set_charts(run: Run, sets: dict[str, Results]) -> list[Chart]:
    """Chart the Pass@1 of every set that has one."""
    if not (graded := {label: one for label, one in sets.items() if one.after.has_verdicts}):
        return []
    bars = [
        Series(side, list(graded), [one.sides[side].summary["Pass@1"] for one in graded.values()], colour=colour)
        for side, colour in SIDE_COLOURS.items()
        if all(side in one.sides for one in graded.values())
    ]
    charts = [plots.bars("Pass@1 by set", bars, "%")]
    if len(steps := run.evaluations()) > 2:
        earlier = [replace(run, results=summary) for summary in steps.values()]
        lines = [Series(label, list(steps), [one.on(label).results["Pass@1"] for one in earlier]) for label in graded]
        charts.append(plots.lines("Pass@1 through training, by set", lines))
    return charts


def _changes(after: Evaluation, before: Evaluation) -> dict[str, Difference]:
    if after.items.keys() != before.items.keys():
        return {}
    shared = shared_metrics([after, before])
    return differences(scores([after], shared), scores([before], shared))


def _intervals(one: Evaluation) -> Mapping[str, Sequence[float]]:
    """Take the stored intervals if they count the copies of a problem as one. Otherwise compute them."""
    stored = one.summary.get("intervals")
    if stored and (one.parts or one.distinct == one.summary.get("distinct_problems", len(one.items))):
        return stored
    return intervals(scores([one], one.metrics))


def _by_category(one: Evaluation, column: str) -> dict[str, list[float]]:
    """Group the problems' Pass@1, or their reward, by subject or by level."""
    if all(row.get(column) is None for row in one.items.values()):
        return {}
    groups, metric = defaultdict(list), one.metrics[0]
    for row in one.items.values():
        groups["unknown" if row.get(column) is None else clip(str(row[column]), 200)].append(problem_score(row, metric))
    by_size = sorted(groups, key=lambda name: (-len(groups[name]), name))
    largest, others = by_size[:MAX_CATEGORIES], by_size[MAX_CATEGORIES:]
    # Padding the numbers sorts level 2 before level 10.
    largest.sort(key=lambda name: [word.zfill(9) if word.isdigit() else word for word in name.split()])
    pooled = {f"{len(others)} others": [value for name in others for value in groups[name]]} if others else {}
    return {name: groups[name] for name in largest} | pooled
