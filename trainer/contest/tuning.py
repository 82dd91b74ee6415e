"""Choose an arm's setting by successive halving. Tuning keeps no state: it is replayed from the scores so far."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

LR = "optim.lr"
DIVERGED = -math.inf  # A setting whose updates stopped being finite gets this score.

Grid = dict[str, list[str]]  # Each key's values are text, as a user types them. Numbers are in rising order.
Setting = dict[str, str]
Score = Callable[[Setting, int], float | None]  # It gives the validation score at a step, or None before the run.


@dataclass
class Trial:
    setting: Setting
    steps: int
    score: float | None


@dataclass
class Tuning:
    trials: list[Trial] = field(default_factory=list)
    best: Trial | None = None  # It is None until every trial has a score.
    flags: list[str] = field(default_factory=list)  # These say why the choice may be a poor one.

    @property
    def wanted(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.score is None]

    @property
    def steps(self) -> int:
        """The steps spent so far on one seed. A setting that survives a round goes on from its checkpoint."""
        return sum({str(trial.setting): trial.steps for trial in self.trials if trial.score is not None}.values())


def settings(grid: Grid) -> list[Setting]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def survivors(count: int, rounds: int) -> list[int]:
    """Count the settings that take part in each round."""
    return [math.ceil(count / 2**number) for number in range(rounds)]


def most_steps(count: int, rounds: list[int], widen: int) -> int:
    """Count the steps that tuning `count` settings can take. `rounds` holds the step at which each round ends."""
    lengths = [end - start for start, end in itertools.pairwise([0, *rounds])]
    halving = sum(alive * length for alive, length in zip(survivors(count, len(rounds)), lengths, strict=True))
    return halving + widen * max(rounds, default=0)


def plan_rounds(count: int, steps: int, allowance: int, widen: int) -> list[int] | None:
    """Find the longest rounds that fit the allowance, or None. Each ends twice as late as the last, up to `steps`."""
    if count == 1:
        return []
    for first in range(steps, 0, -1):
        rounds = sorted({min(first * 2**number, steps) for number in range(math.ceil(math.log2(count)))})
        if (spare := allowance - most_steps(count, rounds, widen)) >= 0:
            rounds[-1] = min(steps, rounds[-1] + spare // (survivors(count, len(rounds))[-1] + widen))
            return rounds
    return None


def tune(grid: Grid, rounds: list[int], widen: int, score: Score) -> Tuning:
    """Halve the settings round by round, and then widen the grid. Stop at the first trial that has no score yet."""
    # Among equal scores, the setting nearest the grid's middle wins, so that a tie favours neither end.
    alive = sorted(settings(grid), key=lambda setting: sum(_off_centre(grid[key], setting[key]) for key in grid))
    if not rounds:
        return Tuning(best=Trial(alive[0], 0, None), flags=["its grid has one setting, so it was not tuned"])
    tuning, order = Tuning(), list(alive)
    for steps, count in zip(rounds, survivors(len(alive), len(rounds)), strict=True):
        trials = [Trial(setting, steps, score(setting, steps)) for setting in order if setting in alive[:count]]
        tuning.trials += trials
        if tuning.wanted:
            return tuning
        trials.sort(key=_known, reverse=True)
        alive = [trial.setting for trial in trials]
    best, rates = trials[0], grid[LR]
    for _ in range(widen):
        if (rate := _beyond(rates, best.setting[LR])) is None:
            break
        setting, rates = best.setting | {LR: rate}, sorted([*rates, rate], key=float)
        tuning.trials.append(Trial(setting, best.steps, score(setting, best.steps)))
        if tuning.wanted:
            return tuning
        best = max(best, tuning.trials[-1], key=_known)
    tuning.best, tuning.flags = best, _flags(grid | {LR: rates}, best, tuning.trials)
    return tuning


def is_numeric(values: list[str]) -> bool:
    try:
        return all(math.isfinite(float(value)) for value in values)
    except ValueError:
        return False


def _known(trial: Trial) -> float:
    assert trial.score is not None
    return trial.score


def _off_centre(values: list[str], value: str) -> float:
    return abs(values.index(value) - (len(values) - 1) / 2)


def _beyond(rates: list[str], rate: str) -> str | None:
    """If `rate` is at an edge of the grid, give the next rate past that edge, at the ratio of the last two rates."""
    if len(rates) < 2 or rate not in (rates[0], rates[-1]):
        return None
    exact = float(rate) ** 2 / float(rates[1] if rate == rates[0] else rates[-2])
    rounded = float(f"{exact:.2g}")
    return f"{exact if float(rates[0]) <= rounded <= float(rates[-1]) else rounded:.6g}"


def _flags(grid: Grid, best: Trial, trials: list[Trial]) -> list[str]:
    flags = [
        f"its best {key}, {best.setting[key]}, is at the edge of its grid"
        for key, values in grid.items()
        if len(values) > 1 and is_numeric(values) and best.setting[key] in (values[0], values[-1])
    ]
    if best.score == DIVERGED:
        flags.append("every setting of its last round diverged")
    elif len({trial.score for trial in trials if trial.steps == trials[0].steps}) == 1:
        flags.append("every setting scored the same in the first round, so tuning had nothing to go on")
    return flags
