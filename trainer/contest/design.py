"""Plan a contest's arms, seeds and cost from the keys `contest.*`. Nothing here reads a result."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from evaluation.metrics.names import KINDS, REWARD, reported_ks
from rewards.errors import UserError
from trainer.config import CHOICES, Config, StageConfig
from trainer.contest.tuning import LR, Grid, Setting, is_numeric, most_steps, plan_rounds, settings, survivors
from trainer.runs.defaults import default_rate, follows_default

AROUND = (0.1, 0.3, 1, 3, 10)  # If `contest.lrs` is null, the rates are these multiples of `optim.lr`.
TUNING_SEEDS = 1_000_000  # The tuning seeds begin this far above `seed`, so that the reported seeds never reach them.
WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")


@dataclass(frozen=True)
class Arm:
    """One method at one number of updates, with the grid of settings that it is tuned over."""

    method: str  # This is the arm's whole entry in `contest.methods`.
    updates: int | None  # The arm makes this many updates a rollout. None leaves `train.*` as it is.
    overrides: list[str]  # All the arm's runs get these.
    grid: Grid
    rounds: list[int]  # The rounds of tuning end at these steps.
    widen: int  # Tuning may try this many rates beyond the grid.
    short: str  # This is `method` without its grid, unless only the grid tells it from another entry.

    @property
    def name(self) -> str:
        """The name that identifies the arm in the contest's folder."""
        return f"{self.method}, {self.updates} update{'s' * (self.updates > 1)}" if self.updates else self.method

    @property
    def label(self) -> str:
        """The name that the results show."""
        return self.short + self.name.removeprefix(self.method)

    def shared_keys(self, other: "Arm") -> list[str]:
        """List the keys that two rivals tune over the same values. Rivals make the same number of updates."""
        if other is self or other.updates != self.updates:
            return []
        return [key for key, values in self.grid.items() if len(values) > 1 and other.grid.get(key) == values]

    def with_setting(self, setting: Setting) -> list[str]:
        return [*self.overrides, *(f"{key}={value}" for key, value in setting.items())]


@dataclass(frozen=True)
class Design:
    """A whole contest. Its counts of runs and steps are upper bounds."""

    arms: list[Arm]
    steps: int  # A whole run has this many steps.
    seeds: list[int]  # The results are reported on these seeds.
    tuning_seeds: list[int]
    allowance: int  # Each arm may spend this many steps on tuning, over all its tuning seeds.
    control: bool
    stress: float | None

    @property
    def final_runs(self) -> int:
        return (len(self.arms) * (2 if self.stress else 1) + self.control) * len(self.seeds)

    @property
    def rematch_runs(self) -> int:
        """Few contests need many rematches, so the other counts leave them out."""
        return sum(bool(arm.shared_keys(other)) for arm, other in combinations(self.arms, 2)) * len(self.seeds)

    @property
    def tuning_steps(self) -> int:
        each = [most_steps(len(settings(arm.grid)), arm.rounds, arm.widen) for arm in self.arms]
        return sum(each) * len(self.tuning_seeds)

    @property
    def all_steps(self) -> int:
        return self.tuning_steps + self.final_runs * self.steps

    @property
    def validations(self) -> int:
        each = [sum(survivors(len(settings(arm.grid)), len(arm.rounds))) + arm.widen for arm in self.arms]
        return sum(each) * len(self.tuning_seeds)

    def tests(self, every: int | None) -> int:
        """Count the evaluations on the test set, of the starting model and of each final run."""
        return len(self.seeds) + self.final_runs * (math.ceil(self.steps / every) if every else 1)


def plan_contest(config: Config) -> Design:
    for fault in _faults(config):
        raise UserError(fault)
    contest = config.contest
    steps = config.train.steps or sum(stage.steps for stage in config.curriculum.stages)
    seeds = list(range(config.seed, config.seed + contest.seeds)) if isinstance(contest.seeds, int) else contest.seeds
    tuning_seeds = [(config.seed + TUNING_SEEDS + index) % 2**32 for index in range(contest.tuning_seeds)]
    if shared := set(seeds) & set(tuning_seeds):
        raise UserError(f"contest.seeds holds {min(shared)}, which tuning uses; report on other seeds")
    allowance = math.floor(round(contest.budget * steps, 6))
    counts: list[int | None] = [*contest.updates] if contest.updates else [None]
    arms = [
        _arm(config, " ".join(WORD.findall(entry)), updates, steps, allowance // len(tuning_seeds))
        for entry in contest.methods
        for updates in counts
    ]
    if twice := [arm.name for arm in arms if [other.name for other in arms].count(arm.name) > 1]:
        raise UserError(f"contest.methods or contest.updates gives {twice[0]} twice; list each once")
    if len(arms) + contest.control < 2:
        raise UserError("a contest needs two arms; add to contest.methods, or set contest.control=true")
    return Design(arms, steps, list(seeds), tuning_seeds, allowance, contest.control, contest.stress)


def describe_cost(design: Design, config: Config) -> list[str]:
    rollout, runs, stages = config.rollout, design.all_steps / design.steps, config.curriculum.stages
    a_run = sum(
        stage.steps
        * (stage.prompts or rollout.prompts)
        * (stage.group_size or rollout.group_size)
        * (stage.max_new_tokens or rollout.max_new_tokens)
        for stage in stages or [StageConfig(steps=design.steps)]
    )
    finalists = f"{len(design.arms)} arms" + (" at two learning rates" if design.stress else "")
    finalists += " and a control" if design.control else ""
    samples, rematches = config.contest.holdout_samples or config.eval.samples, design.rematch_runs
    return [
        f"Tuning: {len(design.arms)} arms, each allowed {design.allowance:,} steps; at most {design.tuning_steps:,} "
        f"steps, and {design.validations:,} evaluations on {config.contest.holdout:,} validation problems × {samples}",
        f"Final runs: {finalists}, each for {len(design.seeds)} seeds × {design.steps:,} steps, and "
        f"{design.tests(config.eval.every):,} evaluations on the test set",
        f"In all: at most {design.all_steps:,} steps, which is {runs:,.1f} whole runs, of up to {a_run:,} sampled "
        "tokens each",
        *[f"Rematches, only where an arm leads at another setting: at most {rematches:,} more runs"] * bool(rematches),
    ]


def projected_seconds(config: Config, run: float, test: float, sample: float) -> float:
    """Bound a contest's time with one job at once, from the seconds of a `run`, a `test` and a validation `sample`."""
    design, contest = plan_contest(config), config.contest
    samples = design.validations * contest.holdout * (contest.holdout_samples or config.eval.samples)
    return design.all_steps / design.steps * run + design.tests(config.eval.every) * test + samples * sample


def _arm(config: Config, entry: str, updates: int | None, steps: int, allowance: int) -> Arm:
    """Read an entry of `contest.methods`, such as "quatro kl.beta=0.1 method.delta=0.1,0.01"."""
    contest, (method, *words) = config.contest, WORD.findall(entry)
    grid = {LR: [f"{rate:.6g}" for rate in contest.lrs or [_centre(config, words) * factor for factor in AROUND]]}
    overrides = [f"method={method}", *_updates(config, updates)]
    unreadable = UserError(f"contest.methods: cannot read {entry!r}; write a method, then key=value or key=a,b,c")
    if not re.fullmatch(r"[\w./-]+", method):
        raise unreadable
    for word in words:
        key, equals, text = word.partition("=")
        values = _values(word)
        if not equals or not all(values) or re.match(r"\w+\(", text):
            raise unreadable
        if updates and key in ("train.minibatches", "train.epochs"):
            raise UserError(f"contest.methods: {entry!r} sets {key}, as contest.updates does; leave one out")
        if len(values) > 1 or key == LR:
            grid[key] = values
        else:
            overrides.append(word)
    if not is_numeric(grid[LR]) or min(map(float, grid[LR])) <= 0:
        raise UserError(f"contest.methods: the learning rates of {entry!r} must be numbers above 0")
    grid[LR] = [f"{float(rate):.6g}" for rate in grid[LR]]
    for key, values in grid.items():
        if len(set(values)) < len(values):
            raise UserError(f"contest: the grid of {entry!r} has a value of {key} twice; list each once")
        if is_numeric(values):
            values.sort(key=float)
    count, widen = len(settings(grid)), contest.widen if len(grid[LR]) > 1 else 0
    if (rounds := plan_rounds(count, steps, allowance, widen)) is None:
        raise UserError(
            f"contest.budget={contest.budget:g} allows {allowance} steps a tuning seed, too few for the {count} "
            f"settings of {entry!r}; raise it or train.steps, or shorten the grid"
        )
    short = _without_grid(entry)
    is_clear = [*map(_without_grid, contest.methods)].count(short) == 1
    return Arm(entry, updates, overrides, grid, rounds, widen, short if is_clear else entry)


def _centre(config: Config, words: list[str]) -> float:
    """Give an arm's middle rate: `optim.lr` if the user set it, and else the default of its optimiser and adapter."""
    if not follows_default(config, LR):
        return config.optim.lr
    names = {"optim": config.optim.name, "adapter": config.adapter.name}
    for key, _, value in (word.lstrip("+").partition("=") for word in words):
        if (group := key.removesuffix(".name")) in names and value in CHOICES[f"{group}.name"]:
            names[group] = value
    return default_rate(**names, command="train")


def _values(word: str) -> list[str]:
    """Split the values of `key=a,b,c`. A list, a dict or quoted text is one value."""
    text = word.partition("=")[2]
    return [text] if re.search(r"""[\[{'"]""", text) else text.split(",")


def _without_grid(entry: str) -> str:
    return " ".join(word for word in WORD.findall(entry) if len(_values(word)) == 1)


def _updates(config: Config, updates: int | None) -> list[str]:
    """Reach the number of updates with as many minibatches as possible, which cost nothing more, and then by epochs."""
    if updates is None:
        return []
    usual = config.rollout.prompts
    prompts = min((stage.prompts or usual for stage in config.curriculum.stages), default=usual)
    minibatches = max(count for count in range(1, min(updates, prompts) + 1) if updates % count == 0)
    return [f"train.minibatches={minibatches}", f"train.epochs={updates // minibatches}"]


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
    if contest.seeds is None:
        yield "contest.seeds must be a count or a list of seeds, not null"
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
