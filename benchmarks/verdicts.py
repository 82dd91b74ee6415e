"""How often a contest's verdicts are wrong, and how often they find a real difference, in simulated contests.

python -m benchmarks.verdicts
"""

import argparse
import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations

import numpy as np
from scipy.special import expit

from evaluation.stats.verdicts import Gap, standing
from trainer.contest.tuning import LR, Setting, plan_rounds, tune

PAIRS = 1, 6, 12  # two methods; four; four at two counts of updates
RATES = ["1", "3", "9", "27", "81"]


@dataclass(frozen=True)
class World:
    """A sample is correct with the chance expit(sum of normal effects). The numbers are their standard deviations."""

    arms: int = 4
    seeds: int = 5
    problems: int = 200
    samples: int = 8
    base: float = -0.5  # the mean of the effects
    difficulty: float = 1.5  # of a problem, for every arm
    shared_luck: float = 0.0  # of a seed, for every arm. Pairing removes it, so 0 is the worst case
    luck: float = 0.3  # of one run
    unevenness: float = 1.0  # the first arm's luck is this many times the others'
    taste: float = 0.0  # of one arm for one problem, under every seed
    collapse: float = 0.0  # the chance that a run scores nothing

    def scores(self, draw: np.random.Generator, lead: float = 0.0) -> np.ndarray:
        """Pass@1 [arms, seeds, problems]. `lead` is added to the first arm's effects."""
        logits = self.base + draw.normal(0, self.difficulty, self.problems)
        logits = logits + draw.normal(0, self.shared_luck, (self.seeds, 1))
        logits = logits + draw.normal(0, self.taste, (self.arms, 1, self.problems))
        luck = draw.normal(0, self.luck, (self.arms, self.seeds, 1))
        luck[0] = luck[0] * self.unevenness + lead
        chances = expit(logits + luck) * (draw.random((self.arms, self.seeds, 1)) >= self.collapse)
        return draw.binomial(self.samples, chances) / self.samples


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
}


@dataclass(frozen=True)
class TunedWorld:
    """Whole contests, with the default grid and budget. Every arm's effect falls off alike around one best rate."""

    world: World = World()
    falloff: float = 0.3  # of the effect, at three times or a third of the best rate; it grows as the square
    holdout: int = 128
    tuning_seeds: int = 1

    def winners(self, draw: np.random.Generator, lead: float = 0.0, rematches: bool = True) -> list[tuple[int, int]]:
        """Each winner and loser, by the arms' numbers."""
        world, peak, rounds = self.world, draw.uniform(1.5, 2.5), plan_rounds(len(RATES), 100, 400, 1)
        validation, test = (draw.normal(world.base, world.difficulty, size) for size in (self.holdout, world.problems))
        assert rounds

        @cache
        def scores(arm: int, rate: str, steps: int | None) -> np.ndarray:
            """On validation after `steps`, or with None on the test set."""
            problems, seeds = (validation, self.tuning_seeds) if steps else (test, world.seeds)
            effect = lead * (arm == 0) - self.falloff * (math.log(float(rate), 3) - peak) ** 2
            chances = expit(problems + effect + draw.normal(0, world.luck, (seeds, 1)))
            return draw.binomial(world.samples, chances) / world.samples

        def chosen(arm: int) -> str:
            def score(setting: Setting, steps: int) -> float:
                return float(scores(arm, setting[LR], steps).mean())

            best = tune({LR: RATES}, rounds, 1, score).best
            assert best
            return best.setting[LR]

        rates, pairs, found = [*map(chosen, range(world.arms))], list(combinations(range(world.arms), 2)), []
        for first, second in pairs:
            gap = Gap.of(scores(first, rates[first], None) - scores(second, rates[second], None))
            if sign := gap.sign(len(pairs)):
                ahead, behind = (first, second)[::sign]
                again = Gap.of(scores(first, rates[ahead], None) - scores(second, rates[ahead], None))
                found += [(ahead, behind)] * abs(standing(gap, again if rematches else None, len(pairs)))
        return found

    def false_winners(self, contests: int, rematches: bool = True) -> float:
        draw = np.random.default_rng(0)
        return sum(bool(self.winners(draw, rematches=rematches)) for _ in range(contests)) / contests

    def power(self, contests: int) -> float:
        """The share in which the first arm beats the second, when it leads as in `power`."""
        draw, lead = np.random.default_rng(0), _lead_of_two_deviations(replace(self.world, arms=2, seeds=4000))
        return sum((0, 1) in self.winners(draw, lead) for _ in range(contests)) / contests


TUNED_WORLDS = {
    "tuned": TunedWorld(),
    "tuned, a sharp best rate": TunedWorld(falloff=0.6),
    "tuned, twenty seeds": TunedWorld(World(seeds=20)),
    "tuned, two arms, twenty seeds": TunedWorld(World(arms=2, seeds=20), falloff=0.6),
}


def has_winner(scores: np.ndarray) -> bool:
    pairs = list(combinations(scores, 2))
    return any(Gap.of(first - second).sign(len(pairs)) for first, second in pairs)


def false_winners(world: World, contests: int) -> float:
    """The share of contests that declare any winner."""
    draw = np.random.default_rng(0)
    return sum(has_winner(world.scores(draw)) for _ in range(contests)) / contests


def power(world: World, contests: int, pairs: tuple[int, ...] = (1,)) -> list[float]:
    """The share in which the first arm beats the second, when it leads by two standard deviations of a run's score.

    There is one for each count of pairs that a contest corrects for.
    """
    draw, lead = np.random.default_rng(0), _lead_of_two_deviations(replace(world, arms=2, seeds=4000))
    gaps = [Gap.of(np.subtract(*world.scores(draw, lead)[:2])) for _ in range(contests)]
    return [sum(gap.sign(count) == 1 for gap in gaps) / contests for count in pairs]


@cache
def _lead_of_two_deviations(many: World) -> float:
    leads = np.linspace(0, 1.5, 16)
    runs = np.array([many.scores(np.random.default_rng(1), lead).mean(2) for lead in leads])
    return float(np.interp(2 * runs[0, 1].std(), runs[:, 0].mean(1) - runs[:, 1].mean(1), leads))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contests", type=int, default=10_000, help="for each rate of false winners")
    contests = parser.parse_args().contests
    print(f"False winners in {contests:,} contests with no true difference")
    for name, world in NULL_WORLDS.items():
        print(f"  {name:<32}{false_winners(world, contests):.2%}", flush=True)
    for name, tuned in TUNED_WORLDS.items():
        share, without = tuned.false_winners(contests), tuned.false_winners(contests // 5, rematches=False)
        print(f"  {name:<32}{share:.2%}; without rematches, {without:.0%} of {contests // 5:,}", flush=True)
    print(f"Power at two standard deviations, in {contests // 5:,} contests")
    for seeds in (3, 5, 8, 10, 15):
        shares = zip(PAIRS, power(World(arms=2, seeds=seeds), contests // 5, PAIRS), strict=True)
        print(f"  {seeds} seeds: {', '.join(f'{share:.0%} with {count}' for count, share in shares)} pairs", flush=True)
        alike = [TunedWorld(World(arms=arms, seeds=seeds)).power(contests // 5) for arms in (2, 4)]
        print(f"    with tuning and rematches: {alike[0]:.0%} with 1, {alike[1]:.0%} with 6 pairs", flush=True)


if __name__ == "__main__":
    main()
