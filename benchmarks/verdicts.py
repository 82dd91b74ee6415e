"""How often a contest's verdicts are wrong, and what it spends to find a real difference, in simulated contests.

python -m benchmarks.verdicts [errors | power | tuning]
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations
from statistics import fmean

import numpy as np
from scipy.special import expit

from evaluation.stats.looks import Looks
from evaluation.stats.verdicts import EQUAL, OPEN, WIN, Gap, Rules, Standing, look
from trainer.contest.tuning import LR, Setting, plan_rounds, tune

RATES, STEPS = ["1", "3", "9", "27", "81"], 100
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)


@dataclass(frozen=True)
class World:
    """A sample is correct with the chance expit(sum of normal effects). The numbers are their standard deviations."""

    arms: int = 4
    seeds: int = 5  # planned
    problems: int = 200
    samples: int = 8
    base: float = -0.5  # the mean of the effects
    difficulty: float = 1.5  # of a problem, for every arm
    luck: float = 0.3  # of one run. No luck is shared between arms, which is the worst case for pairing by seed
    unevenness: float = 1.0  # the first arm's luck is this many times the others'
    taste: float = 0.0  # of one arm for one problem, under every seed
    collapse: float = 0.0  # the chance that a run scores nothing
    # If arms are tuned, their effect falls by this much at three times or a third of the best rate, and as the square.
    falloff: float | None = None
    cliff: float = 1.0  # it falls this many times as fast above the best rate
    holdout: int = 128
    lead: float = 0.0  # is added to the first arm's effects

    def mean(self, arm: int, effect: float = 0.0) -> float:
        """An arm's true score, by quadrature."""
        spread = math.hypot(self.difficulty, self.taste, self.luck * (1 if arm else self.unevenness))
        chances = expit(self.base + effect + self.lead * (arm == 0) + spread * NODES)
        return float(np.average(chances, weights=WEIGHTS)) * (1 - self.collapse)

    def effect(self, rate: str, peak: float) -> float:
        away = math.log(float(rate), 3) - peak
        return -(self.falloff or 0) * away**2 * (self.cliff if away > 0 else 1)

    def runs(self, draw: np.random.Generator, logits: np.ndarray, arm: int, seeds: int) -> np.ndarray:
        """Pass@1 [seeds, problems]."""
        luck = draw.normal(self.lead * (arm == 0), self.luck * (1 if arm else self.unevenness), (seeds, 1))
        chances = expit(logits + luck) * (draw.random((seeds, 1)) >= self.collapse)
        return (draw.random((self.samples, *chances.shape), np.float32) < chances).mean(0)

    @property
    def deviation(self) -> float:
        """The standard deviation of one run's score on a given test set."""
        return _deviation(replace(self, lead=0.0, seeds=0))

    def ahead_by(self, gap: float) -> "World":
        """The same world, in which the first arm's true score is so much higher."""
        leads = np.linspace(-1, 4, 501)
        gaps = [replace(self, lead=lead).mean(0) - self.mean(1) for lead in leads]
        return replace(self, lead=float(np.interp(gap, gaps, leads)))


@cache
def _deviation(world: World) -> float:
    draw = np.random.default_rng(1)
    tests = draw.normal(world.base, math.hypot(world.difficulty, world.taste), (50, world.problems))
    return math.sqrt(np.mean([world.runs(draw, test, 1, 400).mean(1).var(ddof=1) for test in tests]))


@dataclass(frozen=True)
class Plan:
    """A contest's keys."""

    adaptive: bool = True
    challenger: bool = False  # the first arm is `contest.challenger`
    margin: float | None = None
    budget: float = 4.0
    control: bool = False  # it gains nothing, where an arm gains five standard deviations of luck
    extended: int = 1  # open pairs go on to this many times the planned seeds
    rematches: bool = True


@dataclass(frozen=True)
class Outcome:
    verdicts: dict[tuple[int, int], str]  # a winner comes first in its pair
    tuning: float  # in whole runs
    runs: int
    seeds: int


def tuned(
    world: World, plan: Plan, draw: np.random.Generator, arm: int, peak: float, problems: np.ndarray
) -> tuple[str, float]:
    """Tune an arm with the contest's own code. Return its rate, and the whole runs that this took."""
    rounds = _rounds(plan.budget)

    @cache
    def validation(rate: str, steps: int) -> float:
        return float(world.runs(draw, problems + world.effect(rate, peak), arm, 1).mean())

    def score(setting: Setting, steps: int) -> float:
        return validation(setting[LR], steps)

    tuning = tune({LR: RATES}, rounds, {LR: 1}, score, plan.adaptive)
    assert tuning.best
    return tuning.best.setting[LR], tuning.steps / STEPS


@cache
def _rounds(budget: float) -> list[int]:
    return plan_rounds(len(RATES), STEPS, int(budget * STEPS), 1) or []


def contest(world: World, plan: Plan, draw: np.random.Generator) -> Outcome:
    """Play one contest. The verdicts come from the contest's own engine, and a run counts once a look has read it."""
    peak, last, arms = draw.uniform(1.5, 2.5), world.seeds * plan.extended, range(world.arms)
    validation, test = (draw.normal(world.base, world.difficulty, size) for size in (world.holdout, world.problems))
    tastes = draw.normal(0, world.taste, (world.arms + 1, world.problems))
    choices = [tuned(world, plan, draw, arm, peak, validation) if world.falloff else ("1", 0) for arm in arms]
    rates, used, control = [rate for rate, _ in choices], {}, world.arms
    looks = Looks(min(3, world.seeds), world.seeds) if plan.adaptive else Looks(world.seeds, world.seeds)
    rules = Rules(looks, plan.margin) if plan.adaptive else Rules(None, plan.margin, step_down=False)
    pairs = [pair for pair in combinations(arms, 2) if not (plan.challenger and pair[0])]

    @cache
    def scores(arm: int, rate: str) -> np.ndarray:
        effect = -5 * world.luck if arm == control else world.effect(rate, peak)
        return world.runs(draw, test + tastes[arm] + effect, arm, last)

    def sides(pair: tuple[int, int], side: int) -> tuple[tuple[int, str], tuple[int, str]]:
        one, other = ((arm, rates[pair[side < 0] if side else arm]) for arm in pair)
        return one, other

    def gap(one: tuple[int, str], other: tuple[int, str], seeds: int) -> Gap:
        return Gap.of(scores(*one)[:seeds] - scores(*other)[:seeds])

    @cache
    def first_gaps(seeds: int) -> list[Gap]:
        table = np.stack([scores(arm, rates[arm])[:seeds] for arm in arms])
        return Gap.each(np.subtract(*table[np.transpose(pairs)]))

    def between_arms(seeds: int, number: int, side: int) -> Gap:
        both = sides(pairs[number], side)
        used.update(dict.fromkeys(both, seeds))
        return gap(*both, seeds) if side else first_gaps(seeds)[number]

    def to_control(seeds: int, arm: int, _: int) -> Gap | None:
        if used[arm, rates[arm]] < seeds:
            return None
        used[control, ""] = seeds
        return gap((arm, rates[arm]), (control, ""), seeds)

    rematched = [plan.rematches and rates[first] != rates[second] for first, second in pairs]
    standings, controlled = [Standing()] * len(pairs), [Standing()] * (world.arms * plan.control)
    for seeds in range(looks.first, last + 1):
        standings = look(rules, standings, partial(between_arms, seeds), rematched)
        controlled = look(replace(rules, margin=None), controlled, partial(to_control, seeds))
        if all(one.verdict != OPEN for one in standings):
            break
    found = {
        (second, first) if one.gap and one.gap.value < 0 else (first, second): one.verdict
        for (first, second), one in zip(pairs, standings, strict=True)
    }
    return Outcome(found, sum(runs for _, runs in choices), sum(used.values()), seeds)


def play(world: World, plan: Plan, contests: int) -> Iterator[Outcome]:
    draw = np.random.default_rng(0)
    return (contest(world, plan, draw) for _ in range(contests))


def false_winners(world: World, contests: int, plan: Plan = Plan()) -> float:
    """The share of contests in which an arm wins without being better. Only the first arm may have a lead."""

    def is_wrong(one: Outcome) -> bool:
        return any(verdict == WIN and (winner or not world.lead) for (winner, _), verdict in one.verdicts.items())

    return sum(map(is_wrong, play(world, plan, contests))) / contests


def false_equals(world: World, contests: int, plan: Plan = Plan()) -> float:
    """The share that call the first arm equal to any other, when it leads them all by exactly the margin.

    The margin is 1.5 times the usual reach of an interval. No interval would fit within a much narrower one, and a
    much larger lead would win before it could be called equal.
    """
    draw, world = np.random.default_rng(2), replace(world, lead=0.0)

    def reach() -> float:
        test = draw.normal(world.base, world.difficulty, world.problems)
        first, second = (
            world.runs(draw, test + draw.normal(0, world.taste, world.problems), arm, world.seeds) for arm in (0, 1)
        )
        low, high = Gap.of(first - second).interval()
        return (high - low) / 2

    margin = min(1.5 * float(np.mean([reach() for _ in range(100)])), 0.4)

    def is_wrong(one: Outcome) -> bool:
        return any(0 in pair and verdict == EQUAL for pair, verdict in one.verdicts.items())

    return sum(map(is_wrong, play(world.ahead_by(margin), replace(plan, margin=margin), contests))) / contests


def power(world: World, plan: Plan, contests: int, deviations: float = 2) -> tuple[float, float, float]:
    """The share of its pairs that the first arm wins, when it leads by so many deviations of a run's score.

    The mean cost of tuning and that of the final runs follow, in whole runs.
    """
    found = list(play(world.ahead_by(deviations * world.deviation), plan, contests))
    wins = [one.verdicts.get((0, arm)) == WIN for one in found for arm in range(1, world.arms)]
    return fmean(wins), fmean(one.tuning for one in found), fmean(one.runs for one in found)


def regret(world: World, plan: Plan, contests: int) -> float:
    """The points of Pass@1 that an arm loses, on average, by not training at the very best rate."""
    draw, lost = np.random.default_rng(0), []
    for peak in draw.uniform(1.5, 2.5, contests):
        rate, _ = tuned(world, plan, draw, 1, peak, draw.normal(world.base, world.difficulty, world.holdout))
        lost.append(world.mean(1) - world.mean(1, world.effect(rate, peak)))
    return 100 * float(np.mean(lost))


# In each, all arms have the same expected score. Uneven luck keeps it so only around a chance of one half.
NULL_WORLDS = {
    "seeds differ": World(),
    "two arms": World(arms=2),
    "two arms, three seeds": World(arms=2, seeds=3),
    "two arms, twenty seeds": World(arms=2, seeds=20),
    "eight arms": World(arms=8),
    "only sampling noise": World(luck=0.0),
    "arms suit different problems": World(luck=0.02, taste=1.0, problems=50),
    "one arm is erratic": World(base=0.0, luck=0.1, unevenness=8),
    "a fifth of the runs collapse": World(collapse=0.2),
    "few problems, rarely solved": World(problems=30, samples=1, base=-3.0),
    "tuned": World(falloff=0.3),
    "tuned, a sharp best rate": World(falloff=0.6),
    "tuned, twenty seeds": World(seeds=20, falloff=0.3),
    "tuned, two arms, twenty seeds": World(arms=2, seeds=20, falloff=0.6),
}
TUNED = NULL_WORLDS["tuned"]


def show_errors(contests: int) -> None:
    print(f'False winners in {contests:,} contests each, and false "equal" in {contests // 2:,}')
    cases = [(name, world, Plan()) for name, world in NULL_WORLDS.items()]
    cases += [("a challenger", World(), Plan(challenger=True))]
    cases += [("one of three arms has a lead", World(arms=3, lead=3.0), Plan())]
    cases += [("two arms, 5 seeds raised to 20", World(arms=2), Plan(extended=4))]
    for name, world, plan in cases:
        shares = false_winners(world, contests, plan), false_equals(world, contests // 2, plan)
        print(f"  {name:<32}{shares[0]:.2%}  {shares[1]:.2%}", flush=True)


def show_power(contests: int) -> None:
    print(f"Power at two deviations, and whole runs of tuning + final runs, in {contests // 4:,} contests each")
    one = Plan(challenger=True, control=True)
    designs = {
        "four tuned arms, fixed design": (TUNED, Plan(adaptive=False, control=True), (5, 8, 12)),
        "four tuned arms, all pairs": (TUNED, Plan(control=True), (5, 8, 12)),
        "four tuned arms, a challenger": (TUNED, one, (5, 8, 9, 10)),
        "  with budget=2 and no control": (TUNED, Plan(challenger=True, budget=2), (9, 10)),
        "four given settings, a challenger": (World(), Plan(challenger=True), (8, 9)),
        "two tuned arms": (replace(TUNED, arms=2), one, (5, 8)),
    }
    for name, (world, plan, counts) in designs.items():
        for seeds in counts:
            share, tuning, runs = power(replace(world, seeds=seeds), plan, contests // 4)
            print(f"  {name:<36}{seeds:>2} seeds: {share:.0%} for {tuning:.1f} + {runs:.1f} runs", flush=True)


def show_tuning(contests: int) -> None:
    print(f"Points lost to tuning by the best single trial, and by the fitted curve, in {contests // 2:,} arms each")
    shapes = {"gentle": (0.1, 1), "usual": (0.3, 1), "sharp": (0.6, 1), "a cliff above the best rate": (0.15, 10)}
    for name, (falloff, cliff) in shapes.items():
        lost = [regret(World(falloff=falloff, cliff=cliff), Plan(fit), contests // 2) for fit in (False, True)]
        print(f"  {name:<32}{lost[0]:.2f}  {lost[1]:.2f}", flush=True)


def main() -> None:
    parts = {"errors": show_errors, "power": show_power, "tuning": show_tuning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts), help="all by default")
    parser.add_argument("--contests", type=int, default=4000, help="for each rate of errors")
    args = parser.parse_args()
    for name in [args.part] if args.part else parts:
        parts[name](args.contests)


if __name__ == "__main__":
    main()
