"""Read a contest's folder, and judge its final runs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np

from evaluation.files.runs import Evaluation, Row, Run, is_run, load_run, read_contest, read_lines
from evaluation.metrics.names import headline
from evaluation.stats.arms import check_comparable
from evaluation.stats.looks import Looks
from evaluation.stats.paired import Scores, scores
from evaluation.stats.verdicts import IDENTICAL, WIN, Gap, Rules, Standing, largest_difference, look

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
    folders: list[str]  # There is one for each seed that it may get. Identical arms have the same folders.
    is_control: bool = False
    is_stressed: bool = False
    same_as: str | None = None  # This earlier entrant has the same runs.
    runs: list[Run] = field(default_factory=list)  # The looks have asked for these. One that has not begun is empty.
    values: dict[str, np.ndarray] = field(default_factory=dict)  # Each metric is [seeds, distinct problems].

    @property
    def updates_text(self) -> str:
        return f"{self.updates} update{'s' * (self.updates > 1)}" if self.updates else ""

    @property
    def diverged(self) -> int:
        return sum(run.diverged for run in self.runs)


Pair = tuple[Entrant, Entrant]


@dataclass(frozen=True)
class Match:
    """The comparison of two entrants, as the first minus the second."""

    first: str
    second: str
    gap: Gap
    verdict: str
    sides: tuple[str, str]  # These words tell the two entrants apart.
    shared: str  # These words say what the two have in common.
    rematch: Gap | None = None  # This is the gap once both are trained at the setting of the one that scored more.
    again: Entrant | None = None  # This is the other one, at that setting.

    @property
    def seeds(self) -> int:
        return (self.rematch or self.gap).seeds

    @property
    def awaits_rematch(self) -> bool:
        """Whether the budget ended before a rematch that this pair needs."""
        return self.again is not None and self.rematch is None

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [" − ".join(self.sides), self.shared]))

    @property
    def ahead(self) -> str | None:
        return {1: self.first, -1: self.second}.get(self.gap.sign())

    @property
    def behind(self) -> str | None:
        return {self.first: self.second, self.second: self.first, None: None}[self.ahead]

    @property
    def leader(self) -> str | None:
        """The arm that is ahead, unless luck in tuning could be the reason."""
        return self.ahead if self.verdict == WIN else None


@dataclass(frozen=True)
class Family:
    """Comparisons that share one 5% risk of a false verdict."""

    section: str
    title: str
    metric: str
    matches: list[Match]


class Contest:
    """A contest as its folder shows it now. Its looks are replayed each time, so the verdicts need no other state."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, (record := read_contest(folder))
        self.metric: str = record["design"]["contest.metric"]
        self.margin: float | None = record["design"].get("contest.margin")
        self.challenger: str | None = record["design"].get("contest.challenger")
        looks, count = record["looks"], len(record["seeds"])
        self.looks = Looks(**looks) if looks else Looks(count, count)
        self.adaptive = bool(looks)
        self.rules = Rules(self.looks, self.margin) if looks else Rules(None, self.margin, step_down=False)
        self.start = Entrant("start", "", None, {}, record["start"])
        self.entrants = [_entrant(one) for one in record["finalists"]]
        for one in self.entrants:
            original = next(other for other in self.entrants if other.folders == one.folders)
            one.same_as = None if original is one else original.name
        # A rematch is listed under the names of the arm whose setting it has, and of the arm that is trained again.
        self._possible = {(one["rival"], one["arm"]): _entrant(one) for one in record["rematches"]}
        self._runs: dict[str, Run] = {}
        self._rows: dict[str, dict[str, np.ndarray]] = {}  # Each run that finished has each metric on each problem.
        self._floors: dict[str, float] = {}  # A run that diverged gets this score in each metric.
        self._asked: dict[str, int] = {}  # The looks have asked for this many seeds of the entrant with each folder.
        self._standings: dict[str, list[Standing]] = {}
        self.wanted: set[str] = set()  # The next look needs these runs.
        if self.entrants:
            self._replay()
        self.finished = bool(self._standings) and (not self.wanted or record["out_of_budget"])
        self.waiting = 0 if self.finished else len(self.wanted)
        self.rematches = {pair: one for pair, one in self._possible.items() if one.folders[0] in self._asked}
        for one in (self.start, *self.entrants, *self.rematches.values()):
            one.runs = self.runs(one.folders[: self._asked.get(one.folders[0], self.looks.first)])
            if self.finished:
                one.values = {metric: self._table(one, len(one.runs), metric) for metric in self.reference.metrics}
                if all(map(math.isfinite, entropies := [_late_entropy(run) for run in one.runs])):
                    one.values[ENTROPY] = np.array(entropies)[:, None]
        self.seeds = len(self.start.runs)

    def runs(self, names: Sequence[str]) -> list[Run]:
        for name in set(names) - self._runs.keys():
            folder = self.folder / name
            self._runs[name] = load_run(folder) if is_run(folder) else Run(folder, {}, {})
        return [self._runs[name] for name in names]

    @property
    def reference(self) -> Evaluation:
        """The starting model's first evaluation, with which every other must be comparable."""
        (run,) = self.runs(self.start.folders[:1])
        assert run.after
        return run.after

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
    def rivals(self) -> list[Pair]:
        """The pairs of arms that get a verdict."""
        return self._rivals(self.arms)

    @property
    def conditions(self) -> dict[str, list[Entrant]]:
        """The entrants, grouped by the conditions that they share, such as "8 updates, high rate"."""
        found = defaultdict(list)
        for one in self.entrants:
            found[", ".join(filter(None, [one.updates_text, "high rate" * one.is_stressed]))].append(one)
        return dict(found)

    def families(self) -> list[Family]:
        """List the families that have at least one pair. Only the one in the section VERDICT declares winners."""
        metric, others, arms, pairs = self.metric, self.headline[1:], self.arms, self._tested()
        ordered = sorted(arms, key=lambda arm: arm.updates or 0)
        stale = [(more, fewer) for fewer, more in combinations(ordered, 2) if fewer.method == more.method]
        stressed = self._rivals([one for one in self.entrants if one.is_stressed])
        gains = self._rivals(_gains_from_updates(stale, metric))

        def replayed(section: str, title: str = "") -> Family:
            return Family(section, title, metric, self._matches(pairs[section], self._standings[section]))

        families = [
            replayed(VERDICT),
            *(self.family(METRICS, other, other, pairs[VERDICT]) for other in others),
            replayed(CONTROL),
            self.family(STALE, f"{metric}, more against fewer updates", metric, stale),
            self.family(STALE, "That change, between methods", metric, gains, scale=2),
            replayed(STRESS, f"{metric}, high against chosen rate"),
            *(self.family(STRESS, f"{one} at the high rate", one, stressed) for one in (metric, *others)),
        ]
        return [family for family in families if family.matches]

    def family(self, section: str, title: str, metric: str, pairs: list[Pair], scale: int = 1) -> Family:
        """Judge pairs that got no seeds of their own, on the seeds that they share. `scale` widens what is possible."""
        pairs = [pair for pair in pairs if all(metric in one.values for one in pair)]
        limit = scale * largest_difference(metric)
        gaps = [Gap.of(_minus(one.values[metric], other.values[metric]), limit) for one, other in _distinct(pairs)]
        standings = look(replace(self.rules, margin=None), [Standing()] * len(gaps), lambda pair, _: gaps[pair])
        return Family(section, title, metric, self._matches(pairs, standings))

    def gain(self, one: Entrant) -> dict[str, Gap]:
        """Give an entrant's whole gain in Pass@1 over the starting model, and its parts: format and reasoning."""
        whole = _minus(one.values["Pass@1"], self.start.values["Pass@1"])
        rows = [
            reasoning_gain(_format_counts(start.after), _format_counts(run.after))
            if start.after and run.after and run.finished
            else np.zeros(len(self.reference.items))
            for start, run in zip(self.start.runs, one.runs, strict=False)
        ]
        reasoning = self._merge_copies(np.array(rows))
        parts = {"whole": whole, "format": whole - reasoning, "reasoning": reasoning}
        return {name: Gap.of(part, largest_difference("Pass@1")) for name, part in parts.items()}

    def _tested(self) -> dict[str, list[Pair]]:
        """List the pairs for which seeds are added, by section."""
        arms, stressed = self.arms, [one for one in self.entrants if one.is_stressed]
        controlled = [(arm, one) for one in self.entrants if one.is_control for arm in arms]
        return {VERDICT: self.rivals, CONTROL: controlled, STRESS: list(zip(stressed, arms, strict=False))}

    def _rivals(self, entrants: list[Entrant]) -> list[Pair]:
        """Pair the entrants that make the same number of updates. A challenger comes first, and is in every pair."""
        ordered = sorted(entrants, key=lambda one: one.method != self.challenger)
        pairs = [(a, b) for a, b in combinations(ordered, 2) if a.updates == b.updates]
        return sorted(
            (one for one in pairs if self.challenger in (None, one[0].method)), key=lambda one: one[0].updates or 0
        )

    def _replay(self) -> None:
        """Take one look after another, until every pair is decided, the seeds end, or a look lacks a run."""
        first, everyone = self.looks.first, [self.start, *self.entrants]
        if not self._ask(everyone, first):
            return
        for metric in self.reference.metrics:
            # A run that diverged gets the lowest score, since leaving it out would reward a method for diverging.
            rows = [self._row(name) for one in everyone for name in one.folders[:first]]
            self._floors[metric] = min([0.0, *(row[metric].min() for row in rows if row)])
        tested = {section: _distinct(pairs) for section, pairs in self._tested().items()}
        paired = [one.folders for pair in tested[VERDICT] for one in pair]
        for seeds in range(first, len(self.start.folders) + 1):
            now = {}
            for arm in self.arms:  # No verdict can stop an arm that has no rival, so it gets the planned seeds.
                if arm.folders not in paired and seeds <= self.looks.planned:
                    self._ask([arm], seeds)
            for section, pairs in tested.items():
                before = self._standings.get(section, [Standing()] * len(pairs))
                rematched = [section == VERDICT and (a.name, b.name) in self._possible for a, b in pairs]
                now[section] = look(self.rules, before, partial(self._gap, section, pairs, seeds), rematched)
            if seeds not in self._asked.values():
                return
            self._ask([self.start], seeds)
            # A look waits for all its runs, so that their order changes nothing. At the budget's end it cannot wait.
            if not self.wanted or self.record["out_of_budget"]:
                self._standings = now
            if self.wanted:
                return

    def _gap(self, section: str, pairs: list[Pair], seeds: int, number: int, side: int) -> Gap | None:
        """Give a pair's gap over so many seeds, and ask for its runs. The control and high rates keep no arm going."""
        pair = self._in_rematch(pairs[number], side)
        if section != VERDICT and self._asked[pair[section == STRESS].folders[0]] < seeds:
            return None
        if not self._ask(pair, seeds):
            return None
        first, second = (self._table(one, seeds, self.metric) for one in pair)
        return Gap.of(first - second, largest_difference(self.metric))

    def _in_rematch(self, pair: Pair, side: int) -> Pair:
        first, second = pair
        if side > 0:
            return first, self._possible[first.name, second.name]
        return (self._possible[second.name, first.name], second) if side else pair

    def _ask(self, entrants: Sequence[Entrant], seeds: int) -> bool:
        """Note that a look needs the entrants' first seeds, and say whether those runs have all ended."""
        names = [name for one in entrants for name in one.folders[:seeds]]
        left = {name for name, run in zip(names, self.runs(names), strict=True) if not (run.finished or run.diverged)}
        self.wanted |= left
        if not (left and self.record["out_of_budget"]):
            self._asked |= {one.folders[0]: seeds for one in entrants}
        return not left

    def _matches(self, pairs: list[Pair], standings: list[Standing]) -> list[Match]:
        """Give each pair the standing of the distinct pair that has its runs, which may be the other way round."""
        known = {}
        for (first, second), one in zip(_distinct(pairs), standings, strict=True):
            gap, again = (gap and replace(gap, value=-gap.value) for gap in (one.gap, one.rematch))
            known[first.folders[0], second.folders[0]] = one
            known[second.folders[0], first.folders[0]] = Standing(gap, one.verdict, -one.side, again)
        matches = []
        for first, second in pairs:
            same = Standing(Gap.of(np.zeros((len(first.runs), 1))), IDENTICAL)
            one = known.get((first.folders[0], second.folders[0]), same)
            trained = self._in_rematch((first, second), one.side)[one.side > 0] if one.side else None
            assert one.gap
            matches.append(
                Match(first.name, second.name, one.gap, one.verdict, *_words(first, second), one.rematch, trained)
            )
        return matches

    def _row(self, name: str) -> dict[str, np.ndarray]:
        """Give a run's score on each problem, by metric. A run that diverged has none."""
        (run,) = self.runs([name])
        if name not in self._rows and run.finished:
            assert run.after
            check_comparable([self.reference, run.after])
            self._rows[name] = {key: one.totals[0] for key, one in scores([run.after], self.reference.metrics).items()}
        return self._rows.get(name, {})

    def _table(self, one: Entrant, seeds: int, metric: str) -> np.ndarray:
        worst = np.full(len(self.reference.items), self._floors[metric])
        return self._merge_copies(np.array([self._row(name).get(metric, worst) for name in one.folders[:seeds]]))

    def _merge_copies(self, values: np.ndarray) -> np.ndarray:
        """Give one column to all the copies of a problem, since they are not independent evidence."""
        keys = np.array([key for key, _ in sorted(self.reference.items)])
        return Scores("", values, np.ones(len(keys)), keys).table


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


def _entrant(row: Row) -> Entrant:
    return Entrant(
        row["arm"], row["method"], row["updates"], row["setting"], row["runs"], row["control"], row["stressed"]
    )


def _distinct(pairs: list[Pair]) -> list[Pair]:
    """Leave out the pairs of identical entrants, and the pairs that have the same runs as an earlier one."""
    found: dict[frozenset[str], Pair] = {}
    for pair in pairs:
        found.setdefault(frozenset(one.folders[0] for one in pair), pair)
    return [pair for folders, pair in found.items() if len(folders) > 1]


def _minus(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Subtract two tables [seeds, problems] on the seeds that both have."""
    return first[: len(second)] - second[: len(first)]


def _words(first: Entrant, second: Entrant) -> tuple[tuple[str, str], str]:
    """Say what tells two entrants apart, and what they share."""
    if second.is_control:
        return (first.name, "control"), ""
    if first.method != second.method:
        return (first.method, second.method), first.updates_text
    if first.updates != second.updates:
        return (first.updates_text, second.updates_text), first.method
    return ("high", "chosen"), second.name


def _gains_from_updates(pairs: list[Pair], metric: str) -> list[Entrant]:
    """Replace each arm's score by what it gains over the same method with the fewest updates."""
    fewest = min((fewer.updates or 0 for _, fewer in pairs), default=0)
    return [
        replace(more, values={metric: _minus(more.values[metric], fewer.values[metric])})
        for more, fewer in pairs
        if fewer.updates == fewest
    ]


def _late_entropy(run: Run) -> float:
    values = [row[ENTROPY] for row in run.history if row.get(ENTROPY) is not None]
    return fmean(values[-math.ceil(len(values) / 4) :]) if values and run.finished else math.nan
