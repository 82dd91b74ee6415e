"""Plan a contest's arms, seeds and cost from the keys `contest.*`. Nothing here reads a result."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from evaluation.metrics.names import KINDS, REWARD, reported_ks
from evaluation.stats.looks import Looks
from evaluation.stats.verdicts import Rules, detectable
from rewards.errors import UserError
from trainer.config import Config, ContestConfig, StageConfig
from trainer.contest.arms import Arm, read_arms
from trainer.contest.budget import most_seconds
from trainer.contest.tuning import most_steps, settings, survivors

TUNING_SEEDS = 1_000_000  # The tuning seeds begin this far above `seed`, so that the reported seeds never reach them.
# If `contest.seeds` is null, a contest plans for the first count, or for the second if it has a budget of time. With
# any budget it may go on to the third.
USUAL_SEEDS, TIMED_SEEDS, MOST_SEEDS = 5, 10, 100


@dataclass(frozen=True)
class Design:
    """A whole contest. Its counts of runs and steps are upper bounds for the planned seeds."""

    arms: list[Arm]
    steps: int  # A whole run has this many steps.
    seeds: list[int]  # The results are reported on the first of these seeds, as many as each pair needs.
    looks: Looks
    tuning_seeds: list[int]
    allowance: int  # Each arm may spend this many steps on tuning, over all its tuning seeds.
    control: bool
    stress: float | None
    challenger: str | None

    @property
    def trained(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.same_as is None]

    @property
    def runs_a_seed(self) -> int:
        return len(self.trained) * (2 if self.stress else 1) + self.control

    @property
    def pairs(self) -> list[tuple[Arm, Arm]]:
        """The pairs of rivals that are tested. Identical arms count as one."""
        rivals = [
            (a, b) for a, b in combinations(self.arms, 2) if a.updates == b.updates and a.trained is not b.trained
        ]
        tested = [(a, b) for a, b in rivals if self.challenger in (None, a.short, b.short)]
        return list({frozenset((a.trained.name, b.trained.name)): (a, b) for a, b in tested}.values())

    @property
    def rematches(self) -> int:
        return sum(bool(first.shared_keys(second)) for first, second in self.pairs)

    @property
    def tuning_steps(self) -> int:
        each = [most_steps(len(settings(arm.grid)), arm.rounds, arm.extra) for arm in self.trained]
        return sum(each) * len(self.tuning_seeds)

    @property
    def validations(self) -> int:
        each = [sum(survivors(len(settings(arm.grid)), len(arm.rounds))) + arm.extra for arm in self.trained]
        return sum(each) * len(self.tuning_seeds)

    @property
    def least_steps(self) -> int:
        """The steps up to the first look, without rematches."""
        return self.tuning_steps + self.runs_a_seed * self.looks.first * self.steps

    @property
    def all_steps(self) -> int:
        return self.tuning_steps + (self.runs_a_seed + self.rematches) * self.looks.planned * self.steps

    def seeds_within(self, steps: int) -> int:
        """Count the seeds that so many steps pay for after tuning, if no pair stops early or needs a rematch."""
        return min((steps - self.tuning_steps) // (self.runs_a_seed * self.steps), len(self.seeds))


def plan_contest(config: Config) -> Design:
    for fault in _faults(config):
        raise UserError(fault)
    contest = config.contest
    steps = config.train.steps or sum(stage.steps for stage in config.curriculum.stages)
    allowance = math.floor(round(contest.budget * steps, 6))
    arms = read_arms(config, steps, allowance // contest.tuning_seeds)
    if twice := [arm.name for arm in arms if [other.name for other in arms].count(arm.name) > 1]:
        raise UserError(f"contest.methods or contest.updates gives {twice[0]} twice; list each once")
    if len(arms) + contest.control < 2:
        raise UserError("a contest needs two arms; add to contest.methods, or set contest.control=true")
    if contest.challenger not in (None, *(names := dict.fromkeys(arm.short for arm in arms))):
        listed = ", ".join(map(repr, names))
        raise UserError(f"contest.challenger={contest.challenger} is none of the methods; choose from {listed}")

    given = contest.seeds or (MOST_SEEDS if _is_open_ended(contest) else max(USUAL_SEEDS, contest.min_seeds))
    seeds = list(range(config.seed, config.seed + given) if isinstance(given, int) else given)
    tuning_seeds = [(config.seed + TUNING_SEEDS + index) % 2**32 for index in range(contest.tuning_seeds)]
    if shared := set(seeds) & set(tuning_seeds):
        raise UserError(f"contest.seeds holds {min(shared)}, which tuning uses; report on other seeds")
    looks = Looks(min(contest.min_seeds, len(seeds)) if contest.adaptive else len(seeds), len(seeds))
    design = Design(
        arms, steps, seeds, looks, tuning_seeds, allowance, contest.control, contest.stress, contest.challenger
    )
    return fit_to_budget(design, contest)


def fit_to_budget(design: Design, contest: ContestConfig) -> Design:
    """If a budget stands in place of `contest.seeds`, plan the looks for as many seeds as it pays for."""
    if not _is_open_ended(contest):
        return design
    planned = design.seeds_within(contest.max_steps) if contest.max_steps else TIMED_SEEDS
    return replace(design, looks=replace(design.looks, planned=max(planned, design.looks.first)))


def _is_open_ended(contest: ContestConfig) -> bool:
    return contest.seeds is None and contest.adaptive and bool(contest.max_steps or most_seconds(contest))


def describe_cost(design: Design, config: Config, stored: Looks | None = None) -> list[str]:
    """Describe a contest's cost and power. If it has begun, its power follows from the `stored` plan of looks."""
    rollout, contest, stages, looks = config.rollout, config.contest, config.curriculum.stages, design.looks
    a_run = sum(
        stage.steps
        * (stage.prompts or rollout.prompts)
        * (stage.group_size or rollout.group_size)
        * (stage.max_new_tokens or rollout.max_new_tokens)
        for stage in stages or [StageConfig(steps=design.steps)]
    )
    finalists = f"{len(design.trained)} arms" + (" at two learning rates" if design.stress else "")
    finalists += " and a control" if design.control else ""
    seeds = f"{looks.first} to {looks.planned}" if looks.first < looks.planned else looks.planned
    samples, rematches = contest.holdout_samples or config.eval.samples, design.rematches * looks.planned
    given = {"{:,} steps": contest.max_steps, "{:g} hours": contest.max_hours, "${:g}": contest.max_dollars}
    limits = " or ".join(text.format(value) for text, value in given.items() if value)
    beyond = ", and open pairs get more seeds until then" * (len(design.seeds) > looks.planned)
    paid = min(looks.planned, design.seeds_within(contest.max_steps or design.all_steps))
    reached = max(paid, (stored or looks).first)
    lead = detectable(Rules(stored or looks) if contest.adaptive else Rules(), reached, len(design.pairs) or 1)
    power = (
        f"Power: if tuning chooses well{' and the budget lasts' * bool(most_seconds(contest))}, {reached} seeds find a "
        f"lead of about {lead:.1f} standard deviations of a run's score, four times in five"
    )
    return [
        *(f"Identical: {arm.label} shares the runs of {arm.same_as.label}" for arm in design.arms if arm.same_as),
        f"Tuning: {len(design.trained)} arms, each allowed {design.allowance:,} steps; at most {design.tuning_steps:,} "
        f"steps, and {design.validations:,} evaluations on {contest.holdout:,} validation problems × {samples}",
        f"Final runs: {finalists}, each for {seeds} seeds × {design.steps:,} steps, with evaluations on the test set",
        *[f"Rematches, only where two arms chose different settings: at most {rematches:,} runs"] * bool(rematches),
        f"In all: at most {design.all_steps:,} steps, which is {design.all_steps / design.steps:,.1f} whole runs, of "
        f"up to {a_run:,} sampled tokens each",
        *[power] * bool(design.pairs),
        *[f"Budget: the contest stops before it passes {limits}{beyond}"] * bool(limits),
    ]


def projected_seconds(
    config: Config, run: float, test: float, sample: float, seeds: float | None = None, runs: float | None = None
) -> float:
    """Project a contest's time with one job at once, from the seconds of a `run`, a `test` and a validation `sample`.

    It has so many final `runs` over so many `seeds`. By default no pair stops early, and every rematch is needed,
    as far as the budget goes.
    """
    design, contest, every = plan_contest(config), config.contest, config.eval.every
    seeds = seeds or design.looks.planned
    runs = runs or seeds * (design.runs_a_seed + design.rematches)
    if contest.max_steps:
        runs = max(min(runs, (contest.max_steps - design.tuning_steps) // design.steps), 0)
    samples = design.validations * contest.holdout * (contest.holdout_samples or config.eval.samples)
    tests = seeds + runs * (math.ceil(design.steps / every) if every else 1)
    return (design.tuning_steps / design.steps + runs) * run + tests * test + samples * sample


def _faults(config: Config) -> Iterator[str]:
    contest, train = config.contest, config.train
    if not (config.eval.name or config.eval.path):
        yield "a contest needs a test set, but eval=none; choose an eval set or set eval.path"
    if not (train.steps or config.curriculum.stages):
        yield "a contest counts its budget in whole runs; set train.steps"
    early = {"train.max_seconds": train.max_seconds, "train.stop_after": train.stop_after}
    for key, value in (early | {"curriculum.stop_after": config.curriculum.stop_after}).items():
        if value is not None:
            yield f"{key} would end a contest's runs early; set it to null. train.deadline limits the whole contest"
    if config.sweep.objective:
        yield "a contest chooses by contest.metric; set sweep.objective=null"
    if train.holdout or config.reward.shuffle:
        yield "a contest sets train.holdout and reward.shuffle itself; use contest.holdout and contest.control"
    in_validation = reported_ks(contest.holdout_samples or config.eval.samples)
    ks = [k for k in reported_ks(config.eval.samples) if k in in_validation]
    known = [f"{kind}{k}" for kind in KINDS for k in ks] + [REWARD]
    if contest.metric not in known:
        yield (
            f"contest.metric={contest.metric} is not measured with both eval.samples and contest.holdout_samples; "
            f"use one of {', '.join(known)}"
        )
