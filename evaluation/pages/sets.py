"""Several sets in one evaluation: their mean, and a table of them all."""

from pathlib import Path

from evaluation.files.runs import MEAN, Evaluation, Row, Run
from evaluation.pages.page import Table
from evaluation.stats.paired import change, differences, intervals, number, scores, span


def mean_of(folder: Path, sets: dict[str, Row]) -> Row:
    """The metrics that all the sets have. Each set counts the same, whatever its size."""
    each = [Evaluation(folder, summary).metrics for summary in sets.values()]
    shared = [metric for metric in each[0] if all(metric in metrics for metrics in each)]
    if not shared:
        return {}
    bounds = intervals(scores([Evaluation(folder, {"parts": sets})], shared))
    return {
        **{metric: sum(summary[metric] for summary in sets.values()) / len(sets) for metric in shared},
        "intervals": {metric: list(ends) for metric, ends in bounds.items()},
    }


def sets_table(run: Run) -> Table:
    """A row for each set and one for their mean, by its first metric."""
    rows = []
    for name in run.sets:
        after, before = run.on(name).after, run.on(name).before
        assert after
        metric, summary = after.metrics[0], after.summary
        row = [name, f"{summary['problems']:,}", "" if name == MEAN else f"{summary['samples']:,}", metric]
        row += [number(metric, before.summary[metric])] if before else []
        row += [number(metric, summary[metric]), span(metric, summary["intervals"][metric])]
        if before:
            gain = differences(scores([after], [metric]), scores([before], [metric]))[metric]
            row += [change(metric, gain.value), change(metric, gain.interval), gain.direction]
        rows.append(row)
    values = ["Before", "After", "95% interval", "Change", "Paired 95% interval", "Verdict"]
    return Table(["Set", "Problems", "Samples", "Metric", *(values if run.before else ["Value", "95% interval"])], rows)
