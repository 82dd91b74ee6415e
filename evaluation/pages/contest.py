"""Write a contest's report.html, paper/ and verdicts.json, from what its folder holds now."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from evaluation.files.runs import VERDICTS_FILE, Row, show
from evaluation.files.writing import FORMAT_VERSION, write_json
from evaluation.metrics.names import change, mean_and_spread, number, span
from evaluation.pages.contest_answer import answer, matches, verdict_text
from evaluation.pages.contest_charts import answer_chart, result_charts, training_charts, tuning_charts, verdict_chart
from evaluation.pages.contest_method import short_name, typed
from evaluation.pages.page import Table, write_page
from evaluation.pages.paper import remove_paper, write_paper
from evaluation.pages.plots import Chart
from evaluation.pages.text import print_tables
from evaluation.stats.contest import CONTROL, ENTROPY, VERDICT, Contest, Entrant, Family, Match
from evaluation.stats.verdicts import DISPUTED, EQUAL, IDENTICAL, MOST_SEEDS


def write_contest(folder: Path, refresh: float | None = None) -> tuple[Path, bool]:
    """Write the page, and paper/ once the contest has finished. Return the page's path, and whether it has."""
    contest = Contest(folder)
    record, families = contest.record, contest.families() if contest.finished else []
    facts = [short_name(record["design"]["model.name"]), f"{contest.seeds} seeds", f"{record['steps']:,} steps"]
    facts += [f"{contest.reference.distinct:,} test problems"] if contest.finished else []
    facts += [] if record["changes"] else ["design unchanged since before the first run"]
    training = {condition: training_charts(contest, entrants) for condition, entrants in contest.conditions.items()}
    findings = _findings(contest, families) if contest.finished else None
    page = write_page(
        folder / "report.html",
        "contest.html",
        None if contest.finished else refresh,
        title=f"Contest · {', '.join(contest.methods)}",
        facts=facts,
        warnings=list(_warnings(contest, families)),
        record=record,
        findings=findings,
        tuning={"charts": tuning_charts(contest), "tables": _tuning_tables(contest)},
        training=training,
        design=_design_tables(record),
    )
    if findings:
        write_paper(contest, families, _figures(findings, training))
    else:
        remove_paper(folder)
    return page, contest.finished


def announce(folder: Path) -> None:
    """Store a finished contest's verdicts for programs to read, and print them."""
    contest = Contest(folder)
    families = contest.families()
    write_json(folder / VERDICTS_FILE, _for_programs(contest, families))
    tables = [replace(_table(one), title=one.section) for one in families if one.section in (VERDICT, CONTROL)]
    notes = [*_warnings(contest, families), " ".join(answer(contest, families))]
    print_tables([_summary(contest), *tables, _rematches(contest, families)], notes)


def _findings(contest: Contest, families: list[Family]) -> Row:
    """Gather the parts of the page that exist only once the contest has finished."""
    # The opening charts the verdicts or, if no two methods differ, the first comparison that there is.
    shown = (one for one in families if one.metric == contest.metric)
    opening = next((one for one in shown if any(match.verdict != IDENTICAL for match in one.matches)), None)
    judged = {}
    for section in {family.section for family in families}:
        own = [family for family in families if family.section == section]
        tables = [*(_table(one, folded=len(own) > 2) for one in own), _rematches(contest, own)]
        judged[section] = {"charts": [verdict_chart(one) for one in own if one is not opening], "tables": tables}
    return {
        "answer": answer(contest, families),
        "chart": opening and answer_chart(contest, opening),
        "tables": [_summary(contest), *_other_sets(contest)],
        "judged": judged,
        "against_k": result_charts(contest),
        "gains": [_gains(contest)] if contest.reference.has_verdicts else [],
    }


def _figures(findings: Row, training: dict[str, dict[tuple[str, str], Chart]]) -> dict[str, Chart]:
    """Choose the charts that go into paper/, and name their files, as in "entropy-8-updates"."""
    charts = findings["against_k"] | ({("verdicts", ""): findings["chart"]} if findings["chart"] else {})
    for condition, own in training.items():
        for name in ("training", "test", "entropy"):
            if chart := own.get((name, "steps")):
                charts[name, condition] = replace(chart, title=" · ".join(filter(None, [chart.title, condition])))
    return {"-".join([name, *condition.replace(",", "").split()]): chart for (name, condition), chart in charts.items()}


def _summary(contest: Contest) -> Table:
    metrics, rows = contest.headline, []
    for one in (contest.start, *contest.entrants):
        cells = [mean_and_spread(name, one.values[name].mean(1)) if name in one.values else "–" for name in metrics]
        rows.append([one.name, typed(one.setting) or "–", str(len(one.runs)), *cells])
    title = "On the test set, mean ± standard deviation between seeds"
    return Table(["Arm", "Setting", "Seeds", *metrics], rows, title)


def _other_sets(contest: Contest) -> list[Table]:
    first = contest.start.runs[0]
    metrics = {label: after.metrics[0] for label in first.sets if (after := first.on(label).after)}

    def cell(one: Entrant, label: str) -> str:
        if one.diverged:
            return "diverged"
        return mean_and_spread(metrics[label], np.array([run.on(label).results[metrics[label]] for run in one.runs]))

    rows = [[one.name, *(cell(one, label) for label in metrics)] for one in (contest.start, *contest.entrants)]
    columns = ["Arm", *(f"{label}, {metric}" for label, metric in metrics.items())]
    return [Table(columns, rows, "Every set; only the first is judged")] if metrics else []


def _table(family: Family, folded: bool = False) -> Table:
    metric, rows = family.metric, []
    for match in family.matches:
        gap = match.gap
        spans = (gap.problem_interval(), gap.seed_interval(), gap.interval())
        cells = [change(metric, gap.value), *(span(metric, one, signed=True) for one in spans)]
        rows.append([match.label, str(gap.seeds), *cells, verdict_text(family, match), _to_settle(match)])
    columns = [
        "Pair",
        "Seeds",
        metric,
        "95%, problems",
        "95%, seeds",
        "Both, corrected",
        "Verdict",
        "Seeds to settle it",
    ]
    return Table(columns, rows, family.title, folded)


def _rematches(contest: Contest, families: list[Family]) -> Table:
    metric, rows = contest.metric, []
    for match in matches(families, VERDICT):
        if (gap := match.rematch) and (again := match.again):
            cells = [change(metric, gap.value), span(metric, gap.interval(), signed=True)]
            rows.append([match.label, f"{again.name}: {typed(again.setting)}", str(gap.seeds), *cells])
    return Table(["Pair", "Trained again", "Seeds", metric, "Both, corrected"], rows, "Rematches")


def _to_settle(match: Match) -> str:
    """Say how many seeds it would take to decide a match."""
    if match.leader or match.verdict in (EQUAL, IDENTICAL):
        return "–"
    gap = match.rematch or match.gap
    if not any(gap.interval()):
        return "none: equal scores"
    if match.awaits_rematch:
        return "a rematch"
    if match.verdict == DISPUTED:
        return "none: the rematch contradicts it"
    if seeds := gap.seeds_to_settle():
        return f"about {seeds}"
    return f"over {MOST_SEEDS}" + (", or more problems" if gap.between_problems else "")


def _gains(contest: Contest) -> Table:
    rows = []
    for one in contest.entrants:
        cells = [(number("Pass@1", gap.value, True), gap.interval()) for gap in contest.gain(one).values()]
        rows.append([one.name, *(f"{value} ({span('Pass@1', ends, True)})" for value, ends in cells)])
    return Table(["Arm", "Gain in Pass@1, points", "Format", "Reasoning"], rows)


def _tuning_tables(contest: Contest) -> list[Table]:
    chosen, trials = [], []
    for arm in contest.record["tuning"]:
        best = typed(arm["best"]) if arm["best"] else "not yet"
        chosen.append([arm["arm"], best, f"{arm['spent']:,}", "; ".join(arm["flags"])])
        for trial in arm["trials"]:
            score = "diverged" if trial["score"] is None else number(contest.metric, trial["score"])
            rows = [row for run in contest.runs(trial["runs"]) for row in run.history if row["step"] == trial["steps"]]
            entropies = [row[ENTROPY] for row in rows if row.get(ENTROPY) is not None]
            entropy = number(ENTROPY, fmean(entropies) if entropies else None)
            trials.append([arm["arm"], typed(trial["setting"]), str(trial["steps"]), score, entropy])
    return [
        Table(["Arm", "Chosen", f"Steps spent, of {contest.record['allowance']:,}", "Flags"], chosen),
        Table(["Arm", "Setting", "Steps", contest.metric, "Entropy at that step"], trials, "Every trial", folded=True),
    ]


def _design_tables(record: Row) -> list[Table]:
    own = [[f"{key} of {arm}", show(value)] for arm, keys in record["recipes"].items() for key, value in keys.items()]
    shared = [[key, show(value)] for key, value in record["design"].items()]
    seeds = [["tuning", show(record["tuning_seeds"])], ["reported", show(record["seeds"])]]
    return [Table(["Seeds", ""], seeds), Table(["Key", "Value"], [*shared, *own], "Config", folded=True)]


def _warnings(contest: Contest, families: list[Family]) -> Iterator[str]:
    record = contest.record
    if not contest.finished:
        state = f"{contest.waiting} of its final runs are left" if contest.entrants else "it is still tuning"
        remedy = "Raise its budget to go on" if record["out_of_budget"] else "The same command resumes it"
        yield f"This contest is unfinished, and so has no verdict: {state}. {remedy}."
    for one in record["changes"]:
        when = "after test results were in, so the 5% risk no longer holds" if one["tested"] else "before any test"
        was, now = show(one["was"]), show(one["now"])
        yield f"The design changed on {one['time']}, {when}: {one['key']} was {was}, and is now {now}."
    for flag in dict.fromkeys(flag for arm in record["tuning"] for flag in arm["flags"]):
        yield f"{'; '.join(arm['arm'] for arm in record['tuning'] if flag in arm['flags'])}: {flag}."
    trained = [*contest.entrants, *(replace(one, name=f"{one.name}, rematch") for one in contest.rematches.values())]
    if diverged := [f"{one.name} ({one.diverged} of {len(one.runs)})" for one in trained if one.diverged]:
        yield f"Runs that diverged count at the lowest score: {'; '.join(diverged)}."
    facts = [run.config["run"] for one in trained for run in one.runs if run.config]
    for key, what in (("weights", "starting weights"), ("data_sha256", "training data")):
        if len({str(one[key]) for one in facts}) > 1:
            yield f"The {what} changed between the final runs, so they are no fair comparison."
    if seen := max((one["eval_problems_trained_on"] for one in facts), default=0):
        yield f"{seen:,} test problems are also in the data that the final runs trained on."
    if (controlled := matches(families, CONTROL)) and not any(match.leader == match.first for match in controlled):
        yield "No arm is shown to beat the control, so a gain here may owe nothing to the rewards."


def _for_programs(contest: Contest, families: list[Family]) -> Row:
    """Build the content of verdicts.json."""

    def match_row(match: Match) -> Row:
        gap, again = match.gap, match.rematch
        last = again or gap
        return {
            "first": match.first,
            "second": match.second,
            "difference": gap.value,
            "interval": gap.interval(),
            "problem_interval": gap.problem_interval(),
            "seed_interval": gap.seed_interval(),
            "verdict": match.verdict,
            "seeds": match.seeds,
            "higher": match.leader,
            "rematch": again and {"difference": again.value, "interval": again.interval()},
            "seeds_to_settle": None if last.sign() else last.seeds_to_settle(),
        }

    def arm_row(one: Entrant) -> Row:
        by_seed = {metric: values.mean(1).tolist() for metric, values in one.values.items()}
        parts = contest.gain(one) if one is not contest.start and "Pass@1" in by_seed else {}
        gain = {part: {"value": gap.value, "interval": gap.interval()} for part, gap in parts.items()}
        return {"setting": one.setting, "diverged": one.diverged, "by_seed": by_seed, "gain": gain}

    return {
        "format_version": FORMAT_VERSION,
        "metric": contest.metric,
        "winners": [{"winner": one.leader, "loser": one.behind} for one in matches(families, VERDICT) if one.leader],
        "design_changed": bool(contest.record["changes"]),
        "arms": {one.name: arm_row(one) for one in (contest.start, *contest.entrants)},
        "comparisons": [
            {"section": one.section, "title": one.title, "metric": one.metric, "pairs": [*map(match_row, one.matches)]}
            for one in families
        ],
    }
