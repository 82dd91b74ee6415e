"""Describe a finished contest's design and cost in one paragraph, from what its folder records."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from evaluation.files.runs import Row
from evaluation.metrics.names import duration
from evaluation.pages.contest_answer import amount, counted, listed, matches
from evaluation.stats.contest import VERDICT, Contest, Family
from evaluation.stats.verdicts import RISK


def method(contest: Contest, families: Sequence[Family]) -> str:
    parts = _training(contest), _tuning(contest), _final_runs(contest), _verdicts(contest, families), _cost(contest)
    return " ".join(f"{sentence}." for part in parts for sentence in part)


def typed(setting: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in setting.items())


def short_name(name: str) -> str:
    """Keep the last two parts of a path, since every run saves to a folder called "model"."""
    return "/".join(Path(name).parts[-2:])


def _source(design: Row, section: str) -> str:
    return short_name(str(design.get(f"{section}.path") or design[f"{section}.name"]))


def _span(values: Sequence[int], noun: str) -> str:
    return (f"{min(values):,} to " if min(values) < max(values) else "") + counted(max(values), noun)


def _training(contest: Contest) -> Iterator[str]:
    design, counts = contest.record["design"], sorted({arm.updates for arm in contest.arms if arm.updates})
    updates = f", with {listed(map(str, counts))} update{'s' * (counts != [1])} per rollout" if counts else ""
    yield f"We trained {short_name(design['model.name'])} by {listed(contest.methods)}{updates}"
    steps = counted(contest.record["steps"], "step")
    if design.get("curriculum.stages"):
        yield f"Each run made {steps}, in the stages of one curriculum"
        return
    completions = counted(design["rollout.prompts"] * design["rollout.group_size"], "completion")
    length = counted(design["rollout.max_new_tokens"], "token")
    yield f"Each run made {steps} on {_source(design, 'data')}, and each step sampled {completions} of up to {length}"


def _tuning(contest: Contest) -> Iterator[str]:
    record, design, tried = contest.record, contest.record["design"], defaultdict(set)
    for trial in (trial for arm in record["tuning"] for trial in arm["trials"]):
        for key, value in trial["setting"].items():
            tried[key].add(value)
    if tried:
        keys = listed(f"{key} ({', '.join(sorted(values, key=_by_size))})" for key, values in tried.items())
        yield (
            f"Settings were chosen by successive halving on {counted(design['contest.holdout'], 'problem')} held out "
            f"of the training data, with {counted(len(record['tuning_seeds']), 'tuning seed')} and at most "
            f"{counted(record['allowance'], 'step')} for each arm"
        )
        yield f"The trials covered {keys}"
        if any(arm.get("curve") for arm in record["tuning"]):
            yield "A learning rate was read from a curve that was fitted to all of an arm's trials"
    yield "The final settings were " + "; ".join(f"{typed(arm.setting)} for {arm.name}" for arm in contest.arms)
    if shared := [f"{arm.name} shares the runs of {arm.same_as}" for arm in contest.arms if arm.same_as]:
        yield f"Identical arms were trained once, so {listed(shared)}"


def _by_size(value: str) -> tuple[float, str]:
    try:
        return float(value), ""
    except ValueError:
        return 0.0, value


def _final_runs(contest: Contest) -> Iterator[str]:
    design, reference = contest.record["design"], contest.reference
    seeds = _span([len(arm.runs) for arm in contest.arms], "seed")
    yield (
        f"Each arm was then trained with {seeds} that tuning had not used, and scored by {contest.metric} on "
        f"{counted(reference.distinct, 'test problem')} of {_source(design, 'eval')}, with "
        f"{counted(design['eval.samples'], 'sample')} of each at temperature {design['eval.temperature']:g}"
    )
    if any(one.is_control for one in contest.entrants):
        yield "As a control, the arm that did best on validation was also trained with each group's rewards shuffled"
    if any(one.is_stressed for one in contest.entrants):
        yield f"Each arm was also trained at {design['contest.stress']:g} times its or a rival's highest chosen rate"
    if diverged := sum(one.diverged for one in (*contest.entrants, *contest.rematches.values()) if not one.same_as):
        yield f"The lowest score was given to {counted(diverged, 'run')} that diverged"


def _verdicts(contest: Contest, families: Sequence[Family]) -> Iterator[str]:
    looks = contest.looks
    yield "Differences are paired by seed and problem, and each interval covers the variation of both"
    if pairs := matches(families, VERDICT):
        if contest.challenger:
            yield f"Only the pairs that include {contest.challenger} were tested"
        rule = "Holm's procedure" if contest.rules.step_down else "Bonferroni's correction"
        if contest.adaptive and looks.first < len(contest.record["seeds"]):
            yield f"After the first {looks.first} seeds, the undecided pairs got one more seed at a time"
            rule += ", with the risk spent over these looks"
        yield f"The chance of any false winner was held to {RISK:.0%} by {rule}"
        if contest.margin:
            yield f"Two arms count as equal if their interval lies within ±{amount(contest.metric, contest.margin)}"
        if any(match.again for match in pairs):
            yield "Where two arms chose different settings, a verdict also had to hold with both at the leader's"
    if late := [one["key"] for one in contest.record["changes"] if one["tested"]]:
        yield f"The design changed after test scores were known ({', '.join(late)}), so that risk is not guaranteed"
    else:
        yield "The design was stored before the first run on the test set, and did not change afterwards"


def _cost(contest: Contest) -> Iterator[str]:
    record, trained = contest.record, [*contest.entrants, *contest.rematches.values()]
    runs = {run.folder: run for one in trained for run in one.runs}.values()
    tuning = sum(arm["spent"] for arm in record["tuning"] if not arm.get("same_as"))
    facts = [run.config["run"]["hardware"] for run in runs if run.config]
    devices = sorted({f"{one['ranks']} × {one['device']} in {one['precision']}" for one in facts})
    where = f", each on {' or '.join(devices)}" if devices else ""
    yield f"The study made {counted(tuning, 'step')} of tuning and {counted(len(runs), 'final run')}{where}"
    if seconds := record["spent"].get("seconds"):
        dollars = f", and cost ${record['spent']['dollars']:,.2f}" if record["spent"].get("dollars") else ""
        yield f"It took {duration(seconds)} on the clock{dollars}"
    if record["out_of_budget"]:
        yield "It ended when its budget was spent"
