"""A contest's report.html and verdicts.json, from what its folder holds now."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from evaluation.files.runs import Row, show
from evaluation.metrics.results import FORMAT_VERSION, write_json
from evaluation.pages import contest_charts, export
from evaluation.pages.page import Section, Table, Tile, write_page
from evaluation.stats.contest import (
    CONTROL,
    ENTROPY,
    METRICS,
    STALE,
    STRESS,
    VERDICT,
    VERDICTS,
    Contest,
    Entrant,
    Family,
    Match,
)
from evaluation.stats.paired import change, number, span
from evaluation.stats.verdicts import MOST_SEEDS

BANDS = "Lines are means over seeds, and bands their range."
NOTES = {
    VERDICT: "A difference is the first arm minus the second, paired by seed and problem. An arm wins only if the "
    "corrected interval, which the chart shows, leaves out zero. That interval covers problems and seeds at once, and "
    "is widened for the number of pairs. Luck in tuning can part equal methods too, so if the two chose different "
    "settings from one grid, the lead must also hold in a rematch, with both at the leader's. Equal methods then give "
    "a winner in at most 5% of contests. Within noise does not mean equal.",
    METRICS: "No setting was chosen by these. From here on arms stay at their chosen settings, with no rematch, and "
    "each table is corrected for its own rows alone, so of many tables one may show a difference by chance. Entropy is "
    "the mean over the rollouts of the last quarter of training.",
    CONTROL: "The control is the arm that did best on validation, trained with each group's rewards dealt at random.",
    STALE: "With more updates a rollout, the later ones learn from samples of older weights. Each count of updates has "
    "its own tuning. Between methods, above zero means that the first gains more from them, or loses less.",
    STRESS: "Each arm was also trained at a high learning rate, under the same seeds. Rivals with one grid share that "
    "rate, a multiple of the highest that any of them chose.",
}
GAINS = (
    "Reasoning is the rise in accuracy among well-formed samples, on the share of each problem's samples that were "
    "well formed at the start. Format is the rest: what came from samples that had no answer or were cut off. "
    "The 95% intervals cover problems and seeds, and are not corrected."
)


def write_contest(folder: Path, refresh: float | None = None) -> tuple[Path, bool]:
    """The page, and whether the contest has finished."""
    contest = Contest(folder)
    record, families = contest.record, contest.families() if contest.finished else []
    tuning = (
        f"Scores are on {record['design']['contest.holdout']:,} problems held out of the training data, under seeds "
        "that are not reported. Each round drops the worse half of the settings. A gap is a run that diverged."
    )
    sections = [
        *(_findings(contest, families) if contest.finished else []),
        Section("Tuning", tuning, charts=contest_charts.tuning_charts(contest), tables=_tuning_tables(contest)),
        *(
            Section(f"Training{', ' * bool(heat)}{heat}", BANDS, charts=contest_charts.training_charts(contest, rivals))
            for heat, rivals in contest.heats.items()
        ),
        Section("Design", " ".join(f"{line}." for line in record["cost"]), tables=_design_tables(contest)),
    ]
    model = "/".join(Path(record["design"]["model.name"]).parts[-2:])  # every run saves to a folder called "model"
    facts = [model, f"{len(record['seeds'])} seeds", f"{record['steps']:,} steps"]
    facts += [f"{contest.reference.distinct:,} test problems"] if contest.finished else []
    facts += [] if record["changes"] else ["design unchanged since before the first run"]
    title = "Contest · " + ", ".join(dict.fromkeys(arm["method"] for arm in record["tuning"]))
    warnings, refresh = _warnings(contest, families), None if contest.finished else refresh
    return write_page(folder / "report.html", title, sections, facts, warnings, refresh), contest.finished


def announce(folder: Path) -> None:
    """Store a finished contest's verdicts for programs, and print them."""
    contest = Contest(folder)
    families = contest.families()
    write_json(folder / VERDICTS, _for_programs(contest, families))
    tables = [replace(_table(one), title=one.section) for one in families if one.section in (VERDICT, CONTROL)]
    export.print_tables([_summary(contest), *tables, *_rematches(contest, families)], _warnings(contest, families))


def _findings(contest: Contest, families: list[Family]) -> list[Section]:
    def section(title: str) -> Section:
        own = [family for family in families if family.section == title]
        charts = list(map(contest_charts.verdict_chart, own))
        tables = [_table(one, folded=len(own) > 2) for one in own]
        return Section(title, NOTES[title], charts=charts, tables=tables + _rematches(contest, own))

    tiles = []
    if verdicts := _matches(families, VERDICT):
        decided = sum(bool(match.leader) for match in verdicts)
        tiles.append(Tile("Pairs with a winner", f"{decided} of {len(verdicts)}", f"by {contest.metric}"))
    if controlled := _matches(families, CONTROL):
        ahead = sum(match.leader == match.first for match in controlled)
        tiles.append(Tile("Arms that beat the control", f"{ahead} of {len(controlled)}", "whose rewards are shuffled"))
    return [
        Section("", tiles=tiles, tables=[_summary(contest), *_other_sets(contest)]),
        *map(section, (VERDICT, METRICS)),
        Section("More samples of a problem", BANDS, charts=contest_charts.result_charts(contest)),
        *map(section, (CONTROL, STALE, STRESS)),
        Section("Format or reasoning", GAINS, tables=[_gains(contest)] if "Pass@1" in contest.start.values else []),
    ]


def _matches(families: list[Family], section: str) -> list[Match]:
    return [match for family in families if family.section == section for match in family.matches]


def _spread(metric: str, by_seed: np.ndarray) -> str:
    return f"{number(metric, by_seed.mean())} ± {number(metric, by_seed.std(ddof=1))}"


def _typed(setting: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in setting.items())


def _summary(contest: Contest) -> Table:
    metrics = contest.headline
    rows = [
        [one.name, _typed(one.setting) or "–"]
        + [_spread(metric, one.values[metric].mean(1)) if metric in one.values else "–" for metric in metrics]
        for one in (contest.start, *contest.entrants)
    ]
    return Table(["Arm", "Setting", *metrics], rows, "On the test set, mean ± standard deviation between seeds")


def _other_sets(contest: Contest) -> list[Table]:
    first = contest.start.runs[0]
    metrics = {label: after.metrics[0] for label in first.sets if (after := first.on(label).after)}

    def cell(one: Entrant, label: str) -> str:
        if one.diverged:
            return "diverged"
        return _spread(metrics[label], np.array([run.on(label).results[metrics[label]] for run in one.runs]))

    rows = [[one.name, *(cell(one, label) for label in metrics)] for one in (contest.start, *contest.entrants)]
    columns = ["Arm", *(f"{label}, {metric}" for label, metric in metrics.items())]
    return [Table(columns, rows, "Every set; only the first is judged")] if metrics else []


def _table(family: Family, folded: bool = False) -> Table:
    metric, rows = family.metric, []
    for match in family.matches:
        gap = match.gap
        spans = (gap.problem_interval(), gap.seed_interval(), gap.interval(match.comparisons))
        verb = "wins" if family.section == VERDICT else "is higher"
        verb = verb if match.leader else "leads, but not in the rematch"
        verdict = f"{match.sides[match.ahead == match.second]} {verb}" if match.ahead else "within noise"
        cells = [change(metric, gap.value), *(span(metric, one, signed=True) for one in spans)]
        rows.append([match.label, *cells, verdict, _to_settle(match)])
    corrected = f"Both, corrected for {len(rows)}"
    columns = ["Pair", metric, "95%, problems", "95%, seeds", corrected, "Verdict", "Seeds to settle it"]
    return Table(columns, rows, family.title, folded)


def _rematches(contest: Contest, families: list[Family]) -> list[Table]:
    metric, rows = contest.metric, []
    for match in _matches(families, VERDICT):
        if gap := match.rematch:
            again = contest.rematches[match.ahead, match.behind]
            cells = [change(metric, gap.value), span(metric, gap.interval(match.comparisons), signed=True)]
            rows.append([match.label, f"{again.name}: {_typed(again.setting)}", *cells])
    return [Table(["Pair", "Trained again", metric, "Both, corrected"], rows, "Rematches")] if rows else []


def _to_settle(match: Match) -> str:
    if match.leader:
        return "–"
    gap = match.rematch or match.gap
    if not any(gap.interval()):
        return "none: equal scores"
    if gap.sign(match.comparisons):
        return "none: the rematch reverses it"
    if seeds := gap.seeds_to_settle(match.comparisons):
        return f"about {seeds}"
    return f"over {MOST_SEEDS}" + (", or more problems" if gap.between_problems else "")


def _gains(contest: Contest) -> Table:
    rows = []
    for one in contest.entrants:
        cells = [(number("Pass@1", gap.value, True), gap.interval()) for gap in contest.gain(one).values()]
        rows.append([one.name, *(f"{value} ({span('Pass@1', ends, True)})" for value, ends in cells)])
    return Table(["Arm", "Gain in Pass@1, points", "Format", "Reasoning"], rows)


def _tuning_tables(contest: Contest) -> list[Table]:
    record, metric = contest.record, contest.metric
    chosen = [
        [arm["arm"], _typed(arm["best"] or {}) or "not yet", f"{arm['spent']:,}", "; ".join(arm["flags"])]
        for arm in record["tuning"]
    ]
    trials = [
        [arm["arm"], _typed(trial["setting"]), str(trial["steps"])]
        + ["diverged" if trial["score"] is None else number(metric, trial["score"]), _entropy(contest, trial)]
        for arm in record["tuning"]
        for trial in arm["trials"]
    ]
    return [
        Table(["Arm", "Chosen", f"Steps spent, of {record['allowance']:,}", "Flags"], chosen),
        Table(["Arm", "Setting", "Steps", metric, "Entropy at that step"], trials, "Every trial", folded=True),
    ]


def _entropy(contest: Contest, trial: Row) -> str:
    rows = [row for run in contest.runs(trial["runs"]) for row in run.history if row["step"] == trial["steps"]]
    values = [row[ENTROPY] for row in rows if row.get(ENTROPY) is not None]
    return number(ENTROPY, float(np.mean(values))) if values else "–"


def _design_tables(contest: Contest) -> list[Table]:
    record = contest.record
    own = [[f"{key} of {arm}", show(value)] for arm, keys in record["recipes"].items() for key, value in keys.items()]
    keys = [[key, show(value)] for key, value in record["design"].items()]
    seeds = [["tuning", show(record["tuning_seeds"])], ["reported", show(record["seeds"])]]
    return [Table(["Seeds", ""], seeds), Table(["Key", "Value"], [*keys, *own], "Config", folded=True)]


def _warnings(contest: Contest, families: list[Family]) -> list[str]:
    record, warnings = contest.record, []
    if not contest.finished:
        stage = f"{contest.waiting} of its final runs are left" if contest.entrants else "it is still tuning"
        warnings.append(f"This contest is unfinished, and so has no verdict: {stage}. The same command resumes it.")
    for one in record["changes"]:
        when = "after test results were in, so the 5% risk no longer holds" if one["tested"] else "before any test"
        was, now = show(one["was"]), show(one["now"])
        warnings.append(f"The design changed on {one['time']}, {when}: {one['key']} was {was}, and is now {now}.")
    for flag in dict.fromkeys(flag for arm in record["tuning"] for flag in arm["flags"]):
        warnings.append(f"{'; '.join(arm['arm'] for arm in record['tuning'] if flag in arm['flags'])}: {flag}.")
    trained = [*contest.entrants, *(replace(one, name=f"{one.name}, rematch") for one in contest.rematches.values())]
    if diverged := [f"{one.name} ({len(one.diverged)} of {len(one.runs)})" for one in trained if one.diverged]:
        warnings.append(f"Runs that diverged count at the lowest score: {'; '.join(diverged)}.")
    facts = [run.config["run"] for one in trained for run in one.runs if run.config]
    for key, what in (("weights", "starting weights"), ("data_sha256", "training data")):
        if len({str(one[key]) for one in facts}) > 1:
            warnings.append(f"The {what} changed between the final runs, so they are no fair comparison.")
    if seen := max((one["eval_problems_trained_on"] for one in facts), default=0):
        warnings.append(f"{seen:,} test problems are also in the data that the final runs trained on.")
    if (controlled := _matches(families, CONTROL)) and not any(match.leader == match.first for match in controlled):
        warnings.append("No arm is shown to beat the control, so a gain here may owe nothing to the rewards.")
    return warnings


def _for_programs(contest: Contest, families: list[Family]) -> Row:
    def match_row(match: Match) -> Row:
        gap, again, comparisons = match.gap, match.rematch, match.comparisons
        last = again or gap
        return {
            "first": match.first,
            "second": match.second,
            "difference": gap.value,
            "interval": gap.interval(comparisons),
            "problem_interval": gap.problem_interval(),
            "seed_interval": gap.seed_interval(),
            "higher": match.leader,
            "rematch": again and {"difference": again.value, "interval": again.interval(comparisons)},
            "seeds_to_settle": None if last.sign(comparisons) else last.seeds_to_settle(comparisons),
        }

    def arm_row(one: Entrant) -> Row:
        by_seed = {metric: values.mean(1).tolist() for metric, values in one.values.items()}
        parts = contest.gain(one) if one is not contest.start and "Pass@1" in by_seed else {}
        gain = {part: {"value": gap.value, "interval": gap.interval()} for part, gap in parts.items()}
        return {"setting": one.setting, "diverged": len(one.diverged), "by_seed": by_seed, "gain": gain}

    decided = [match for match in _matches(families, VERDICT) if match.leader]
    return {
        "format_version": FORMAT_VERSION,
        "metric": contest.metric,
        "winners": [{"winner": m.leader, "loser": m.behind} for m in decided],
        "design_changed": bool(contest.record["changes"]),
        "arms": {one.name: arm_row(one) for one in (contest.start, *contest.entrants)},
        "comparisons": [
            {"section": one.section, "title": one.title, "metric": one.metric, "pairs": [*map(match_row, one.matches)]}
            for one in families
        ],
    }
