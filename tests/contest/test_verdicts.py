"""The statistics, against scipy's tests and against simulated contests whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.verdicts import NULL_WORLDS, TUNED_WORLDS, TunedWorld, World, false_winners, power
from evaluation.stats.contest import STALE, STRESS, VERDICT, Contest, Entrant, reasoning_gain
from evaluation.stats.verdicts import Gap


def differences(draw, seeds=5, problems=40, mean=0.0, by_seed=1.0, by_problem=2.0):
    effects = draw.normal(0, by_seed, (seeds, 1)) + draw.normal(0, by_problem, problems)
    return mean + effects + draw.normal(0, 1, (seeds, problems))


def test_each_single_interval_is_the_paired_t_interval():
    values = differences(np.random.default_rng(0))
    gap = Gap.of(values)
    for ours, axis in ((gap.seed_interval(), 1), (gap.problem_interval(), 0)):
        assert ours == pytest.approx(stats.ttest_1samp(values.mean(axis), 0).confidence_interval())
    by_seed = values.mean(1, keepdims=True)
    expected = stats.ttest_1samp(by_seed[:, 0], 0).confidence_interval(1 - 0.05 / 6)
    assert Gap.of(by_seed).interval(6) == pytest.approx(expected)


@pytest.mark.parametrize(("by_seed", "by_problem"), [(1, 0), (0, 3), (0.5, 3), (0, 0)])
def test_the_joint_interval_covers_the_truth_wherever_the_noise_is(by_seed, by_problem):
    draw = np.random.default_rng(0)
    gaps = [Gap.of(differences(draw, by_seed=by_seed, by_problem=by_problem)) for _ in range(1000)]
    misses = sum(gap.sign() != 0 for gap in gaps)
    assert stats.binomtest(misses, len(gaps), 0.05, alternative="greater").pvalue > 0.01


def test_seeds_that_agree_by_luck_and_a_few_problems_make_no_winner():
    lucky, few = np.eye(3, 50), np.zeros((20, 50))
    few[:, :3] = 1
    assert Gap.of(lucky).sign() == Gap.of(few).sign() == Gap.of(0 * few).sign() == 0
    assert Gap.of(few).seeds_to_settle() is None  # it wants problems
    assert (Gap.of(1 - few).sign(), Gap.of(few - 1).sign()) == (1, -1)


def test_the_seeds_that_would_settle_it_do_so_about_four_times_in_five():
    truth = Gap(value=1.0, seeds=3, problems=40, between_seeds=1 + 1 / 40, between_problems=0.25, within=1.0)
    seeds, draw = truth.seeds_to_settle(6), np.random.default_rng(0)
    found = [Gap.of(differences(draw, seeds, mean=1.0, by_problem=0.5)).sign(6) for _ in range(500)]
    assert 0.75 < np.mean(found) < 0.9


def test_who_is_compared_with_whom():
    class Known(Contest):
        metric, headline = "Pass@1", ["Pass@1"]

        def __init__(self, scores):
            self.rematches = {}
            self.entrants = [
                Entrant(f"{method}{n}", method, n, {}, [], False, stressed, {"Pass@1": np.full((2, 2), score)})
                for (method, n, stressed), score in scores.items()
            ]

    arms = [(method, n, stressed) for stressed in (False, True) for method in "ab" for n in (8, 1)]
    families = Known(dict(zip(arms, [47, 50, 30, 40, 46, 45, 0, 20], strict=True))).families()
    assert [(one.section, {match.label: match.gap.value for match in one.matches}) for one in families] == [
        (VERDICT, {"a − b, 1 update": 10, "a − b, 8 updates": 17}),
        (STALE, {"8 updates − 1 update, a": -3, "8 updates − 1 update, b": -10}),
        (STALE, {"a − b, 8 updates": 7}),
        (STRESS, {f"high − chosen, {arm}": gap for arm, gap in {"a8": -1, "a1": -5, "b8": -30, "b1": -20}.items()}),
        (STRESS, {"a − b, 1 update": 25, "a − b, 8 updates": 46}),
    ]


def test_a_short_simulation():
    assert false_winners(World(problems=40), 300) <= 0.05
    assert power(World(arms=2, seeds=10, problems=40), 100)[0] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("name", NULL_WORLDS)
def test_with_no_true_difference_at_most_5_percent_of_contests_have_a_winner(name):
    assert false_winners(NULL_WORLDS[name], 10_000) <= 0.05


def test_luck_in_tuning_makes_winners_of_equal_methods_unless_there_are_rematches():
    tuned = TunedWorld(World(seeds=10, problems=40), holdout=32)
    assert tuned.false_winners(200) <= 0.05 < 0.15 < tuned.false_winners(200, rematches=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", TUNED_WORLDS)
def test_nor_do_more_than_5_percent_when_the_arms_are_tuned_first(name):
    assert TUNED_WORLDS[name].false_winners(10_000) <= 0.05


@pytest.mark.parametrize(
    ("before", "after", "points"),
    [
        ((10, 2, 1), (10, 10, 5), 0),  # as accurate as before, and more often finished
        ((10, 10, 2), (10, 10, 7), 50),
        ((10, 5, 1), (10, 10, 6), 20),  # of a gain of 50
        ((10, 0, 0), (10, 10, 9), 0),
        ((10, 10, 9), (10, 0, 0), 0),
    ],
)
def test_the_part_of_a_gain_that_is_reasoning(before, after, points):
    assert reasoning_gain(np.array(before), np.array(after)) == pytest.approx(points)


def test_a_model_that_has_not_changed_gains_no_reasoning():
    before, after = np.random.default_rng(0).multinomial(4, [0.5, 0.2, 0.3], (2, 40_000)).transpose(0, 2, 1)
    counts = [np.stack([one.sum(0), one[1:].sum(0), one[2]]) for one in (before, after)]
    assert abs(reasoning_gain(*counts).mean()) < 0.5
