"""Compute a comparison of runs: each arm's scores, the paired differences, and what the reader should be told."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import combinations

from evaluation.files.runs import Evaluation, Run
from evaluation.metrics.names import headline, repeats_note
from evaluation.stats.arms import Arm, check_comparable, group_seeds
from evaluation.stats.contest import METRICS, VERDICT, Contest, Match
from evaluation.stats.paired import Difference, Scores, differences, judge_pairs, scores, shared_metrics
from evaluation.stats.verdicts import DISPUTED, EQUAL, OPEN
from rewards.errors import UserError

MAX_ALL_PAIRS = 4  # Up to this many arms are compared in all pairs. More are each compared with the first.


@dataclass(frozen=True)
class Pair:
    first: Arm
    second: Arm
    differences: dict[str, Difference]

    @property
    def name(self) -> str:
        return f"{self.first.name} − {self.second.name}"


@dataclass(frozen=True)
class Comparison:
    reference: Evaluation  # This is the first run's evaluation. All the others have the same problems.
    arms: list[Arm]
    metrics: list[str]  # Every run has these metrics.
    scores: dict[str, dict[str, Scores]]  # [arm][metric]
    pairs: list[Pair]
    gains: dict[str, dict[str, Difference]]  # [arm][metric] These are the gains over step 0.
    notes: list[str]
    sets: dict[str, "Comparison"] = field(default_factory=dict)  # Each shared set, and their mean, has its own.


def compare(runs: list[Run], against: str | None = None, label: str | None = None) -> Comparison:
    """Compare the runs on the evaluation set `label`, or else on each run's first set."""
    if any(one.after and one.after.is_nll for one in runs):
        runs = [one.by_nll() for one in runs]
    evaluated = [one for one in runs if one.after]
    labels = list(dict.fromkeys(name for one in evaluated for name in one.sets))
    shared = [name for name in labels if all(name in one.sets for one in evaluated)]
    if label is not None and label not in shared:
        remedy = f"choose from {', '.join(shared)}" if shared else "leave it out"
        raise UserError(f"--set {label} is not one of several sets that every run was evaluated on; {remedy}")

    def on(name: str) -> Comparison:
        return _compare([one.on(name) if one.after else one for one in runs], against)

    result, sets = _compare(runs, against) if label is None else on(label), {}
    notes = [f"Results are on {label or evaluated[0].sets[0]}, unless they name another set."] if shared else []
    notes += [f"The set {name} is left out: not every run has it." for name in labels if name not in shared]
    for name in shared:
        try:
            sets[name] = on(name)
        except UserError as error:
            notes.append(f"The set {name} is left out: {error}.")
    return replace(result, notes=notes + result.notes, sets=sets)


def compare_contest(contest: Contest) -> Comparison:
    """Compare a finished contest's arms. The differences are its own, which allow for its looks and rematches."""
    runs = {one.name: [run for run in one.runs if run.finished] for one in contest.arms}
    arms = {name: Arm(group_seeds(own)[0].settings, own, name) for name, own in runs.items() if own}
    if not arms:
        raise UserError(f"every final run of {contest.folder} diverged; see its report.html")
    result, found = _compare_arms(list(arms.values()), [], []), defaultdict[tuple[str, str], dict](dict)
    verdicts = [one for one in contest.families() if one.section == VERDICT]
    others = [contest.family(METRICS, "", metric, contest.rivals) for metric in result.metrics]
    for family in (*others, *verdicts):
        for match in family.matches:
            found[match.first, match.second][family.metric] = _from_match(family.metric, match)
    pairs = [
        Pair(arms[first], arms[second], own) for (first, second), own in found.items() if {first, second} <= arms.keys()
    ]
    notes = [f"The differences are those of the contest in {contest.folder}, over the seeds that each pair used."]
    notes += [
        f"{one.name}: {one.diverged} of its runs diverged. Its differences count them at the lowest score, and its own "
        "scores leave them out."
        for one in contest.arms
        if one.diverged
    ]
    notes += ["The contest's design was changed; see its report.html."] * bool(contest.record["changes"])
    return replace(result, pairs=pairs, notes=notes + result.notes)


def _from_match(metric: str, match: Match) -> Difference:
    if match.again and match.verdict in (OPEN, DISPUTED):
        return Difference(metric, match.gap, "within noise", "not confirmed by a rematch")
    if match.rematch and match.verdict == EQUAL:
        return Difference(metric, match.rematch, EQUAL, "in the rematch")
    return Difference.of(metric, match.gap, match.verdict)


def _compare(runs: list[Run], against: str | None) -> Comparison:
    check_comparable([one.after for one in runs if one.after])
    arms = group_seeds([one for one in runs if one.after])
    return _compare_arms(arms, _pairings(arms, against), _notes(runs))


def _compare_arms(arms: list[Arm], pairings: list[tuple[Arm, Arm]], notes: list[str]) -> Comparison:
    for arm in arms:
        arm.runs.sort(key=lambda run: run.config.get("seed", 0))
    evaluations = [one for arm in arms for one in arm.after]
    metrics = shared_metrics(evaluations)
    table = {arm.name: scores(arm.after, metrics) for arm in arms}
    seeds = {arm.name: [run.config.get("seed") for run in arm.runs] for arm in arms}
    names = [(first.name, second.name) for first, second in pairings]
    judged = {
        metric: judge_pairs([(table[a][metric], table[b][metric], seeds[a] == seeds[b]) for a, b in names])
        for metric in metrics
    }
    pairs = [Pair(*pair, {metric: judged[metric][i] for metric in metrics}) for i, pair in enumerate(pairings)]
    gains = {
        arm.name: differences(table[arm.name], scores(arm.before, headline(shared_metrics(evaluations + arm.before))))
        for arm in arms
        if len(arm.before) == len(arm.runs) and all(one.items.keys() == arm.after[0].items.keys() for one in arm.before)
    }
    first = evaluations[0]
    if first.distinct < len(first.items):
        notes.append(repeats_note(len(first.items), first.distinct))
    return Comparison(first, arms, metrics, table, pairs, gains, notes)


def _pairings(arms: list[Arm], against: str | None) -> list[tuple[Arm, Arm]]:
    if against is None and len(arms) <= MAX_ALL_PAIRS:
        return [(later, earlier) for earlier, later in combinations(arms, 2)]
    reference = next((arm for arm in arms if against in (None, arm.name)), None)
    if reference is None:
        raise UserError(f"--against {against!r} names no arm; choose from {', '.join(repr(arm.name) for arm in arms)}")
    return [(arm, reference) for arm in arms if arm is not reference]


def _notes(runs: list[Run]) -> list[str]:
    notes = [f"{one.folder} is left out: it has no evaluation results." for one in runs if not one.after]
    runs = [one for one in runs if one.after]
    notes += [
        f"{one.folder} is unfinished: it stopped at step {one.results['step']}." for one in runs if not one.finished
    ]
    if runs[0].after and runs[0].after.is_nll:
        return notes + _batch_notes(runs)
    notes += [
        f"{one.folder} doesn't record how it was sampled, so that was not checked."
        for one in runs
        if len(runs) > 1 and not one.results["measured"].get("sampling")
    ]
    if len(counts := {one.results["samples"] for one in runs}) > 1:
        notes.append(
            f"The runs have from {min(counts):,} to {max(counts):,} samples; only the k they share are compared."
        )
    return notes


def _batch_notes(runs: list[Run]) -> list[str]:
    """Say whether SFT runs of the same seed saw the same data, which is what makes two optimisers comparable."""
    notes = []
    pairs = [(a, b) for a, b in combinations(runs, 2) if a.config.get("seed") == b.config.get("seed")]
    for pair in pairs:
        ours, theirs = ({row["step"]: row.get("batch_sha256") for row in one.history} for one in pair)
        names = f"{pair[0].folder} and {pair[1].folder}"
        if not (ours and theirs):
            notes.append(f"Batch hashes of {names} could not be checked: metrics.jsonl is missing or empty.")
        elif steps := [step for step in ours | theirs if not ours.get(step) or ours[step] != theirs.get(step)]:
            notes.append(f"Batch hashes differ: {names} saw different batches, first at step {min(steps)}.")
    if not pairs:
        return ["No two runs share a seed, so batch hashes were not compared."]
    return notes or ["Batch hashes are equal: runs with the same seed saw the same batches at every step."]
