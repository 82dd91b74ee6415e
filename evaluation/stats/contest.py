"""Read a contest's folder, and judge its final runs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np

from evaluation.files.runs import Evaluation, Row, Run, is_run, load_run, read_contest, read_lines
from evaluation.metrics.names import headline
from evaluation.stats.arms import check_comparable
from evaluation.stats.paired import by_problem, scores
from evaluation.stats.verdicts import Gap, standing

ENTROPY = "entropy"  # A contest judges the mean entropy over the last quarter of a run's steps.
# Each family of comparisons stands in one of these sections of the page.
VERDICT, METRICS, CONTROL = "Verdicts", "Other metrics", "Against shuffled rewards"
STALE, STRESS = "Stale samples", "Aggressive learning rates"


@dataclass
class Entrant:
    """An arm at its chosen setting, an arm at a high learning rate, the control, or the starting model."""

    name: str
    method: str
    updates: int | None
    setting: dict[str, str]
    runs: list[Run]  # There is one run for each seed. A run that has not begun has empty records.
    is_control: bool = False
    is_stressed: bool = False
    values: dict[str, np.ndarray] = field(default_factory=dict)  # Each metric is [seeds, distinct problems].

    @property
    def updates_text(self) -> str:
        return f"{self.updates} update{'s' * (self.updates > 1)}" if self.updates else ""

    @property
    def diverged(self) -> int:
        return sum(run.diverged for run in self.runs)


@dataclass(frozen=True)
class Match:
    """The comparison of two entrants, as the first minus the second."""

    first: str
    second: str
    gap: Gap
    comparisons: int  # The match's family has this many matches.
    sides: tuple[str, str]  # These words tell the two entrants apart.
    shared: str  # These words say what the two have in common.
    rematch: Gap | None = None  # This is the gap once the arm that is behind is trained at the other's setting.

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [" − ".join(self.sides), self.shared]))

    @property
    def ahead(self) -> str | None:
        return {1: self.first, -1: self.second}.get(self.gap.sign(self.comparisons))

    @property
    def behind(self) -> str | None:
        return {self.first: self.second, self.second: self.first, None: None}[self.ahead]

    @property
    def leader(self) -> str | None:
        """The arm that is ahead, unless luck in tuning could be the reason."""
        return self.ahead if standing(self.gap, self.rematch, self.comparisons) else None


@dataclass(frozen=True)
class Family:
    """Comparisons that share one 5% risk of a false verdict."""

    section: str
    title: str
    metric: str
    matches: list[Match]


class Contest:
    """A contest as its folder shows it now. Its entrants get their `values` only when all of their runs have ended."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, read_contest(folder)
        self.metric: str = self.record["design"]["contest.metric"]
        self.start = Entrant("start", "", None, {}, self.runs(self.record["start"]))
        self.entrants = [self._entrant(one) for one in self.record["finalists"]]
        # A rematch is listed under the names of the arm that is ahead and the arm that is behind.
        self.rematches: dict[tuple[str | None, str | None], Entrant] = {}
        self._floors: dict[str, float] = {}  # A run that diverged gets this score in each metric.
        self.waiting = _unfinished([self.start, *self.entrants])
        if self.entrants and not self.waiting:
            self._measure([self.start, *self.entrants])
            self.rematches = self._due_rematches()
            self.waiting = _unfinished(list(self.rematches.values()))
        # There is no early verdict, because one that is read again and again as runs end would be false too often.
        self.finished = bool(self.entrants) and not self.waiting
        if self.finished and self.rematches:
            self._measure(list(self.rematches.values()))

    def runs(self, names: Sequence[str]) -> list[Run]:
        folders = [self.folder / name for name in names]
        return [load_run(folder) if is_run(folder) else Run(folder, {}, {}) for folder in folders]

    @property
    def reference(self) -> Evaluation:
        """The starting model's first evaluation, with which every other must be comparable."""
        assert self.start.runs[0].after
        return self.start.runs[0].after

    @property
    def headline(self) -> list[str]:
        """The contest's own metric, and then the other metrics that are judged."""
        others = [metric for metric in headline(self.reference.metrics) if not metric.startswith("Maj@")]
        entropy = [ENTROPY] if any(ENTROPY in one.values for one in self.entrants) else []
        return list(dict.fromkeys([self.metric, *others, *entropy]))

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(arm["method"] for arm in self.record["tuning"]))

    @property
    def arms(self) -> list[Entrant]:
        return [one for one in self.entrants if not (one.is_control or one.is_stressed)]

    @property
    def conditions(self) -> dict[str, list[Entrant]]:
        """The entrants, grouped by the conditions that they share, such as "8 updates, high rate"."""
        found = defaultdict(list)
        for one in self.entrants:
            found[", ".join(filter(None, [one.updates_text, "high rate" * one.is_stressed]))].append(one)
        return dict(found)

    def families(self) -> list[Family]:
        """List the families that have at least one pair. Only the one in the section VERDICT declares winners."""
        metric, others, arms = self.metric, self.headline[1:], self.arms
        stressed = [one for one in self.entrants if one.is_stressed]
        controlled = [(arm, one) for one in self.entrants if one.is_control for arm in arms]
        ordered = sorted(arms, key=lambda arm: arm.updates or 0)
        stale = [(more, fewer) for fewer, more in combinations(ordered, 2) if fewer.method == more.method]
        pushed = list(zip(stressed, arms[: len(stressed)], strict=True))
        families = [
            Family(VERDICT, "", metric, [self._with_rematch(match) for match in _matches(metric, _rivals(arms))]),
            *(_family(METRICS, other, other, _rivals(arms)) for other in others),
            _family(CONTROL, "", metric, controlled),
            _family(STALE, f"{metric}, more against fewer updates", metric, stale),
            _family(STALE, "That change, between methods", metric, _rivals(_gains_from_updates(stale, metric))),
            _family(STRESS, f"{metric}, high against chosen rate", metric, pushed),
            *(_family(STRESS, f"{one} at the high rate", one, _rivals(stressed)) for one in (metric, *others)),
        ]
        return [family for family in families if family.matches]

    def gain(self, one: Entrant) -> dict[str, Gap]:
        """Give an entrant's whole gain in Pass@1 over the starting model, and its parts: format and reasoning."""
        whole = one.values["Pass@1"] - self.start.values["Pass@1"]
        rows = [
            reasoning_gain(_format_counts(start.after), _format_counts(run.after))
            if start.after and run.after and run.finished
            else np.zeros(len(self.reference.items))
            for start, run in zip(self.start.runs, one.runs, strict=True)
        ]
        reasoning = self._merge_copies(np.array(rows))
        return {"whole": Gap.of(whole), "format": Gap.of(whole - reasoning), "reasoning": Gap.of(reasoning)}

    def _entrant(self, row: Row) -> Entrant:
        runs = self.runs(row["runs"])
        return Entrant(row["arm"], row["method"], row["updates"], row["setting"], runs, row["control"], row["stressed"])

    def _due_rematches(self) -> dict[tuple[str | None, str | None], Entrant]:
        """The record lists every possible rematch. One is due only if its arm is behind its rival."""
        leads = {(match.ahead, match.behind) for match in _matches(self.metric, _rivals(self.arms))}
        possible = {(one["rival"], one["arm"]): one for one in self.record["rematches"]}
        return {pair: self._entrant(one) for pair, one in possible.items() if pair in leads}

    def _with_rematch(self, match: Match) -> Match:
        if (again := self.rematches.get((match.ahead, match.behind))) is None:
            return match
        values = {one.name: one.values[self.metric] for one in (*self.arms, again)}
        return replace(match, rematch=Gap.of(values[match.first] - values[match.second]))

    def _measure(self, entrants: list[Entrant]) -> None:
        """Fill in the entrants' `values`."""
        reference, tables = self.reference, {}
        for run in (run for one in entrants for run in one.runs if run.finished):
            assert run.after
            check_comparable([reference, run.after])
            tables[run.folder] = scores([run.after], reference.metrics)
        for metric in reference.metrics:
            rows = {folder: table[metric].totals[0] for folder, table in tables.items()}
            # A run that diverged gets the lowest score, since leaving it out would reward a method for diverging.
            floor = self._floors.setdefault(metric, min([0.0, *(row.min() for row in rows.values())]))
            worst = np.full(len(reference.items), floor)
            for one in entrants:
                one.values[metric] = self._merge_copies(np.array([rows.get(run.folder, worst) for run in one.runs]))
        for one in entrants:
            if all(map(math.isfinite, entropies := [_late_entropy(run) for run in one.runs])):
                one.values[ENTROPY] = np.array(entropies)[:, None]

    def _merge_copies(self, values: np.ndarray) -> np.ndarray:
        """Replace the copies of each problem by their mean, since they are not independent evidence."""
        keys = [key for key, _ in sorted(self.reference.items)]
        return by_problem(values.T, keys).T / by_problem(np.ones(len(keys)), keys)


def reasoning_gain(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Give each problem's gain from reasoning, in points. The rest of its gain is from format.

    It is the share of samples that were well formed before, times the rise in accuracy among well-formed samples.
    Samples are not followed one by one, since those that happened to be malformed would then gain by chance alone.
    """
    (samples, formed, correct), (_, formed_after, correct_after) = before, after
    rise = correct_after / np.maximum(formed_after, 1) - correct / np.maximum(formed, 1)
    return 100 * formed / samples * np.where(formed_after > 0, rise, 0.0)


def _format_counts(evaluation: Evaluation) -> np.ndarray:
    """Count each problem's samples, its well-formed samples and the correct ones among those, as [3, problems]."""
    by_id: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for row in read_lines(evaluation.samples_file):
        is_well_formed = row["answer"] is not None and not row.get("truncated")
        by_id[row["problem_id"]] += (1, is_well_formed, is_well_formed and bool(row["correct"]))
    return np.array([by_id[evaluation.items[item]["problem_id"]] for item in sorted(evaluation.items)]).T


def _unfinished(entrants: list[Entrant]) -> int:
    return len({run.folder for one in entrants for run in one.runs if not (run.finished or run.diverged)})


def _family(section: str, title: str, metric: str, pairs: list[tuple[Entrant, Entrant]]) -> Family:
    return Family(section, title, metric, _matches(metric, pairs))


def _matches(metric: str, pairs: list[tuple[Entrant, Entrant]]) -> list[Match]:
    pairs = [pair for pair in pairs if all(metric in one.values for one in pair)]
    return [
        Match(one.name, other.name, Gap.of(one.values[metric] - other.values[metric]), len(pairs), *_words(one, other))
        for one, other in pairs
    ]


def _words(first: Entrant, second: Entrant) -> tuple[tuple[str, str], str]:
    """Say what tells two entrants apart, and what they share."""
    if second.is_control:
        return (first.name, "control"), ""
    if first.method != second.method:
        return (first.method, second.method), first.updates_text
    if first.updates != second.updates:
        return (first.updates_text, second.updates_text), first.method
    return ("high", "chosen"), second.name


def _rivals(entrants: list[Entrant]) -> list[tuple[Entrant, Entrant]]:
    """Pair the entrants that make the same number of updates."""
    pairs = [(first, second) for first, second in combinations(entrants, 2) if first.updates == second.updates]
    return sorted(pairs, key=lambda pair: pair[0].updates or 0)


def _gains_from_updates(pairs: list[tuple[Entrant, Entrant]], metric: str) -> list[Entrant]:
    """Replace each arm's score by what it gains over the same method with the fewest updates."""
    fewest = min((fewer.updates or 0 for _, fewer in pairs), default=0)
    return [
        replace(more, values={metric: more.values[metric] - fewer.values[metric]})
        for more, fewer in pairs
        if fewer.updates == fewest
    ]


def _late_entropy(run: Run) -> float:
    values = [row[ENTROPY] for row in run.history if row.get(ENTROPY) is not None]
    return fmean(values[-math.ceil(len(values) / 4) :]) if values and run.finished else math.nan
