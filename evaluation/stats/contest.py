"""Read a contest's folder, and judge its final runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np

from evaluation.files.runs import DIVERGED_FILE, Evaluation, Row, Run, read_record, is_run, load_run
from evaluation.metrics import gains
from evaluation.metrics.pass_at_k import by_problem
from evaluation.stats.arms import check_comparable
from evaluation.stats.paired import headline, scores
from evaluation.stats.verdicts import Gap, standing

RECORD, VERDICTS = "contest.json", "verdicts.json"
ENTROPY = "entropy"  # in training, over the last quarter of a run's steps
# The sections of the page that families of comparisons stand in.
VERDICT, METRICS, CONTROL = "Verdicts", "Other metrics", "Against shuffled rewards"
STALE, STRESS = "Stale samples", "Aggressive learning rates"


@dataclass
class Entrant:
    """An arm at its chosen setting or at a multiple of that learning rate, or the control."""

    name: str
    method: str
    updates: int | None
    setting: dict[str, str]
    runs: list[Run]  # one a seed; empty of results until it has them
    is_control: bool = False
    is_stressed: bool = False
    values: dict[str, np.ndarray] = field(default_factory=dict)  # [seeds, distinct problems], once all runs have ended

    @property
    def updates_text(self) -> str:
        return f"{self.updates} update{'s' * (self.updates > 1)}" if self.updates else ""

    @property
    def diverged(self) -> list[Run]:
        return [run for run in self.runs if (run.folder / DIVERGED_FILE).exists()]


@dataclass(frozen=True)
class Match:
    first: str
    second: str
    gap: Gap
    comparisons: int  # in its family
    sides: tuple[str, str]  # what tells the two apart
    shared: str  # and what does not
    rematch: Gap | None = None  # the same, with the arm that is behind trained at the other's setting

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


def read_contest(folder: Path) -> Row:
    return read_record(folder / RECORD)


class Contest:
    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, read_contest(folder)
        self.metric: str = self.record["design"]["contest.metric"]
        self.start = Entrant("start", "", None, {}, self.runs(self.record["start"]))
        self.entrants = [
            Entrant(
                one["arm"],
                one["method"],
                one["updates"],
                one["setting"],
                self.runs(one["runs"]),
                one["control"],
                one["stressed"],
            )
            for one in self.record["finalists"]
        ]
        self.rematches: dict[tuple[str | None, str | None], Entrant] = {}  # those due, by who is ahead and behind
        self._floors: dict[str, float] = {}
        self.waiting = _unfinished([self.start, *self.entrants])
        if self.entrants and not self.waiting:
            self._measure([self.start, *self.entrants])
            self.rematches = self._due_rematches()
            self.waiting = _unfinished(list(self.rematches.values()))
        # No verdict comes early: one that is read off again and again as runs end would be false too often.
        self.finished = bool(self.entrants) and not self.waiting
        if self.finished and self.rematches:
            self._measure(list(self.rematches.values()))

    def runs(self, names: Sequence[str]) -> list[Run]:
        folders = [self.folder / name for name in names]
        return [load_run(folder) if is_run(folder) else Run(folder, {}, {}) for folder in folders]

    @property
    def reference(self) -> Evaluation:
        assert self.start.runs[0].after
        return self.start.runs[0].after

    @property
    def headline(self) -> list[str]:
        """The contest's own metric, and then the others that are judged."""
        others = [metric for metric in headline(self.reference.metrics) if not metric.startswith("Maj@")]
        entropy = [ENTROPY] if any(ENTROPY in one.values for one in self.entrants) else []
        return list(dict.fromkeys([self.metric, *others, *entropy]))

    @property
    def arms(self) -> list[Entrant]:
        return [one for one in self.entrants if not (one.is_control or one.is_stressed)]

    @property
    def heats(self) -> dict[str, list[Entrant]]:
        """The entrants that differ in their method alone, by what they share. The control is with its arm."""
        found = defaultdict(list)
        for one in self.entrants:
            found[", ".join(filter(None, [one.updates_text, "high rate" * one.is_stressed]))].append(one)
        return dict(found)

    def families(self) -> list[Family]:
        """Those that have a pair. Only the one in the section VERDICT declares winners."""
        metric, others, arms = self.metric, self.headline[1:], self.arms
        stressed = [one for one in self.entrants if one.is_stressed]
        controlled = [(arm, one) for one in self.entrants if one.is_control for arm in arms]
        ordered = sorted(arms, key=lambda arm: arm.updates or 0)
        stale = [(more, fewer) for fewer, more in combinations(ordered, 2) if fewer.method == more.method]
        pushed = list(zip(stressed, arms[: len(stressed)], strict=True))
        families = [
            Family(VERDICT, "", metric, [*map(self._with_rematch, self._first_matches())]),
            *(_family(METRICS, other, other, _rivals(arms)) for other in others),
            _family(CONTROL, "", metric, controlled),
            _family(STALE, f"{metric}, more against fewer updates", metric, stale),
            _family(STALE, "That change, between methods", metric, _rivals(_changes(stale, metric))),
            _family(STRESS, f"{metric}, high against chosen rate", metric, pushed),
            *(_family(STRESS, f"{one} at the high rate", one, _rivals(stressed)) for one in (metric, *others)),
        ]
        return [family for family in families if family.matches]

    def gain(self, one: Entrant) -> dict[str, Gap]:
        """In Pass@1 over the starting model: the whole, and its two parts."""
        whole = one.values["Pass@1"] - self.start.values["Pass@1"]
        rows = [
            gains.reasoning_gain(gains.counts(start.after), gains.counts(run.after))
            if start.after and run.after and run.finished
            else np.zeros(len(self.reference.items))
            for start, run in zip(self.start.runs, one.runs, strict=True)
        ]
        reasoning = self._merge_copies(np.array(rows))
        return {"whole": Gap.of(whole), "format": Gap.of(whole - reasoning), "reasoning": Gap.of(reasoning)}

    def _first_matches(self) -> list[Match]:
        return _family(VERDICT, "", self.metric, _rivals(self.arms)).matches

    def _due_rematches(self) -> dict[tuple[str | None, str | None], Entrant]:
        """Tuning fixes them all. One that could change no verdict is not run."""
        leads = {(match.ahead, match.behind) for match in self._first_matches()}
        return {
            (one["rival"], one["arm"]): Entrant(one["arm"], "", None, one["setting"], self.runs(one["runs"]))
            for one in self.record["rematches"]
            if (one["rival"], one["arm"]) in leads
        }

    def _with_rematch(self, match: Match) -> Match:
        if (again := self.rematches.get((match.ahead, match.behind))) is None:
            return match
        values = {one.name: one.values[self.metric] for one in (*self.arms, again)}
        return replace(match, rematch=Gap.of(values[match.first] - values[match.second]))

    def _measure(self, everyone: list[Entrant]) -> None:
        reference = self.reference
        metrics, tables = reference.metrics, {}
        for run in (run for one in everyone for run in one.runs if run.finished):
            assert run.after
            check_comparable([reference, run.after])
            tables[run.folder] = scores([run.after], metrics)
        for metric in metrics:
            rows = {folder: table[metric].totals[0] for folder, table in tables.items()}
            # Leaving out a run that diverged would reward a method for diverging.
            floor = self._floors.setdefault(metric, min([0.0, *(row.min() for row in rows.values())]))
            worst = np.full(len(reference.items), floor)
            for one in everyone:
                one.values[metric] = self._merge_copies(np.array([rows.get(run.folder, worst) for run in one.runs]))
        for one in everyone:
            if all(map(math.isfinite, entropies := [_late_entropy(run) for run in one.runs])):
                one.values[ENTROPY] = np.array(entropies)[:, None]

    def _merge_copies(self, values: np.ndarray) -> np.ndarray:
        """Copies of a problem are no new evidence on others, so they count once, by their mean."""
        keys = [key for key, _ in sorted(self.reference.items)]
        return by_problem(values.T, keys).T / by_problem(np.ones(len(keys)), keys)


def _unfinished(entrants: list[Entrant]) -> int:
    runs = {run.folder: run for one in entrants for run in one.runs}
    return sum(not (run.finished or (folder / DIVERGED_FILE).exists()) for folder, run in runs.items())


def _family(section: str, title: str, metric: str, pairs: list[tuple[Entrant, Entrant]]) -> Family:
    pairs = [pair for pair in pairs if all(metric in one.values for one in pair)]
    matches = [
        Match(one.name, other.name, Gap.of(one.values[metric] - other.values[metric]), len(pairs), *_words(one, other))
        for one, other in pairs
    ]
    return Family(section, title, metric, matches)


def _words(first: Entrant, second: Entrant) -> tuple[tuple[str, str], str]:
    if second.is_control:
        return (first.name, "control"), ""
    if first.method != second.method:
        return (first.method, second.method), first.updates_text
    if first.updates != second.updates:
        return (first.updates_text, second.updates_text), first.method
    return ("high", "chosen"), second.name


def _rivals(entrants: list[Entrant]) -> list[tuple[Entrant, Entrant]]:
    pairs = [(first, second) for first, second in combinations(entrants, 2) if first.updates == second.updates]
    return sorted(pairs, key=lambda pair: pair[0].updates or 0)


def _changes(pairs: list[tuple[Entrant, Entrant]], metric: str) -> list[Entrant]:
    """Each arm with, for its score, what it gains over its method's arm of the fewest updates."""
    fewest = min((fewer.updates or 0 for _, fewer in pairs), default=0)
    return [
        replace(more, values={metric: more.values[metric] - fewer.values[metric]})
        for more, fewer in pairs
        if fewer.updates == fewest
    ]


def _late_entropy(run: Run) -> float:
    values = [row[ENTROPY] for row in run.history if row.get(ENTROPY) is not None]
    return fmean(values[-math.ceil(len(values) / 4) :]) if values and run.finished else math.nan
