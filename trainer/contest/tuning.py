"""Choose an arm's setting by successive halving and a fitted curve. Tuning is replayed from the scores so far."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

LR = "optim.lr"
DIVERGED = -math.inf  # A setting whose updates stopped being finite gets this score.
# A curve of the score against the log of the rate has one peak. It rises over one of these widths, in steps of the
# grid, and falls over another. It ends level with its start, or twice its height below, since too high a rate ruins.
RISES, FALLS, DEPTHS = (0.7, 1.4, 2.8), (0.35, 0.7, 1.4, 2.8), (0, 2)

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
    curve: dict[str, float] = field(default_factory=dict)  # This is the fitted score of each rate in the last round.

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


def tune(
    grid: Grid,
    rounds: list[int],
    widen: dict[str, int],
    score: Score,
    fit: bool = True,
    allowed: Callable[[Setting], bool] = lambda setting: True,
) -> Tuning:
    """Halve the settings round by round, and then widen the grid. Stop at the first trial that has no score yet.

    `widen` has the number of values that each key may gain, if they are `allowed`. Without `fit`, the best trial wins.
    """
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
    left = dict(widen)
    while True:
        best = max((trial for trial in tuning.trials if trial.steps == rounds[-1]), key=_known)
        if fit and (curve := _fit_curve(tuning.trials, best)):
            rate = max(curve, key=curve.__getitem__)
            tuning.curve, best = curve, Trial(best.setting | {LR: rate}, best.steps, curve[rate])
        edges = {key: _beyond(key, grid[key], best.setting[key]) for key in left if left[key]}
        wider = [(key, value) for key, value in edges.items() if value and allowed(best.setting | {key: value})]
        if not wider:
            tuning.best, tuning.flags = best, _flags(grid, best, tuning.trials)
            return tuning
        key, value = wider[0]
        setting, grid = best.setting | {key: value}, grid | {key: sorted([*grid[key], value], key=float)}
        left[key] -= 1
        tuning.trials.append(Trial(setting, best.steps, score(setting, best.steps)))
        if tuning.wanted:
            return tuning


def _fit_curve(trials: list[Trial], best: Trial) -> dict[str, float]:
    """Estimate the score that each rate would have in the last round, with the other keys as in the `best` trial.

    Every curve of the family is fitted to all the trials by least squares, and the fits are averaged by how likely
    they are. Longer trials weigh more. Each round, and each value of the other keys, has a level of its own. A rate
    that diverged counts at the lowest score, and is left out of the result. So are all, if the trials are too few.
    """

    def others(trial: Trial) -> str:
        return str(trial.setting | {LR: ""})

    def level(trial: Trial) -> tuple[int, str]:
        return trial.steps, others(trial)

    rates, levels = sorted({trial.setting[LR] for trial in trials}, key=float), list(dict.fromkeys(map(level, trials)))
    scores, freedom = np.array([_known(trial) for trial in trials]), len(trials) - len(levels)
    if len(rates) < 3 or best.score == DIVERGED:
        return {}
    scores = np.maximum(scores, scores[np.isfinite(scores)].min())
    logs = np.log([float(rate) for rate in rates])
    peaks = np.arange(-1, len(rates) + 0.1, 0.25)
    peak, rise, fall, depth = (axis.reshape(-1, 1) for axis in np.meshgrid(peaks, RISES, FALLS, DEPTHS))
    away = (logs - logs[0]) / np.diff(logs).mean() - peak
    shapes = np.where(
        away < 0, np.exp(-((away / rise) ** 2) / 2), (1 + depth) * np.exp(-((away / fall) ** 2) / 2) - depth
    )

    weights = np.array([trial.steps / best.steps for trial in trials])
    member = np.array([[level(trial) == one for one in levels] for trial in trials], dtype=float)
    averaging = member * weights[:, None] / (weights @ member)  # [trials, levels]
    tried = shapes[:, [rates.index(trial.setting[LR]) for trial in trials]]
    x, y = tried - tried @ averaging @ member.T, scores - scores @ averaging @ member.T
    if (total := y**2 @ weights) < 1e-12:
        return {}
    heights = np.maximum(x @ (weights * y), 0) / (x**2 @ weights + 1e-3)
    misfits = (y - heights[:, None] * x) ** 2 @ weights + 1e-6 * total
    likelihoods = (misfits.min() / misfits) ** (freedom / 2)
    last = averaging[:, levels.index(level(best))]
    curve = scores @ last + np.average(heights[:, None] * (shapes - (tried @ last)[:, None]), 0, likelihoods)
    ruined = {trial.setting[LR] for trial in trials if trial.score == DIVERGED and others(trial) == others(best)}
    return {rate: round(float(value), 9) for rate, value in zip(rates, curve, strict=True) if rate not in ruined}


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


def _beyond(key: str, values: list[str], value: str) -> str | None:
    """If `value` is at an edge of the grid, give the next one past that edge, at the ratio of the last two values."""
    if value not in (values[0], values[-1]):
        return None
    edge, inner = float(value), float(values[1] if value == values[0] else values[-2])
    ratio = edge / inner if edge * inner > 0 else 2
    exact = edge * (ratio if key == LR else min(max(ratio, 0.1), 10))
    rounded = round(exact) if key != LR and all(one.lstrip("-").isdigit() for one in values) else float(f"{exact:.2g}")
    if not float(values[0]) <= rounded <= float(values[-1]):
        return str(rounded) if isinstance(rounded, int) else f"{rounded:.6g}"
    return None if isinstance(rounded, int) or not edge else f"{exact:.6g}"


def _flags(grid: Grid, best: Trial, trials: list[Trial]) -> list[str]:
    flags = [
        f"its best {key}, {best.setting[key]}, is at the edge of its grid"
        for key, values in grid.items()
        if len(values) > 1 and is_numeric(values) and best.setting[key] in (values[0], values[-1])
        if float(best.setting[key])  # Zero turns a key off, and nothing lies beyond it.
    ]
    if best.score == DIVERGED:
        flags.append("every setting of its last round diverged")
    elif len({trial.score for trial in trials if trial.steps == trials[0].steps}) == 1:
        flags.append("every setting scored the same in the first round, so tuning had nothing to go on")
    return flags
