"""The statistics, against scipy's tests and against simulated contests whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.verdicts import NULL_WORLDS, Plan, World, false_equals, false_winners, power
from evaluation.stats.contest import reasoning_gain
from evaluation.stats.looks import Looks
from evaluation.stats.verdicts import DISPUTED, EQUAL, OPEN, WIN, Gap, Rules, Standing, detectable, judge_once, look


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
    assert replace(Gap.of(by_seed), risk=0.05 / 6).interval() == pytest.approx(expected)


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
    truth = Gap(value=1.0, seeds=3, problems=40, between_seeds=1 + 1 / 40, between_problems=0.25, within=1.0, risk=0.01)
    seeds, draw = truth.seeds_to_settle(), np.random.default_rng(0)
    found = [replace(Gap.of(differences(draw, seeds, mean=1.0, by_problem=0.5)), risk=0.01).sign() for _ in range(500)]
    assert 0.75 < np.mean(found) < 0.9


def test_the_seeds_that_would_settle_it_allow_for_the_small_risk_beyond_the_plan():
    rules, draw = Rules(Looks(3, 5)), np.random.default_rng(0)
    seeds = rules.read(Gap(1.0, 5, 1, 1.0, 0.0, 0.0), 1, [])[0].seeds_to_settle()
    wins = [
        any(rules.read(Gap.of(values[:count]), 1, [])[1] == WIN for count in range(3, seeds + 1))
        for values in draw.normal(1, 1, (400, seeds, 1))
    ]
    assert 0.78 < np.mean(wins) < 0.95  # The earlier looks add a little.


def test_an_interval_stays_within_what_is_possible():
    assert Gap.of(np.array([[25.0] * 4, [0.0] * 4]), limit=100).interval() == (-100, 100)


@pytest.mark.parametrize(("looks", "total"), [(Looks(3, 8), 0.05), (Looks(2, 2), 0.2), (Looks(5, 10), 0.5)])
def test_each_look_stops_as_many_contests_as_it_may(looks, total):
    """The boundaries come from a recursion on angles. Here plain t tests are run on drawn numbers."""
    values = np.random.default_rng(0).normal(0, 7, (60_000, 12))
    stopped = np.zeros(len(values), dtype=bool)
    for seeds in range(looks.first, 13):
        t = values[:, :seeds].mean(1) / stats.sem(values[:, :seeds], 1)
        stopped |= np.abs(t) > stats.t.isf(looks.risk(seeds, total) / 2, seeds - 1)
        assert stats.binomtest(stopped.sum(), len(values), total * looks.spent(seeds)).pvalue > 0.001
    assert looks.spent(10**9) < 1


def with_p(p, sign=1):
    """A gap of ten seeds whose t test gives this p-value."""
    return Gap(sign * stats.t.isf(p / 2, 9), 10, 1, 10.0, 0.0, 0.0)


@pytest.mark.parametrize(
    ("ps", "holm", "bonferroni"),
    [([0.04, 0.01, 0.02], "www", "owo"), ([0.04, 0.01, 0.03], "owo", "owo"), ([0.02] * 3, "ooo", "ooo")],
)
def test_a_decided_pair_leaves_its_risk_to_the_others(ps, holm, bonferroni):
    for rules, expected in ((Rules(), holm), (Rules(step_down=False), bonferroni)):
        found = judge_once(rules, [*map(with_p, ps)])
        assert "".join(verdict[0] for _, verdict in found) == expected
        assert all((gap.interval()[0] > 0) == (verdict == WIN) for gap, verdict in found)


AHEAD, BEHIND, CLOSE, UNSURE = with_p(1e-4), with_p(1e-4, -1), with_p(0.9), with_p(0.2)


@pytest.mark.parametrize(
    ("first", "rematch", "verdict"),
    [
        (AHEAD, AHEAD, WIN),
        (BEHIND, BEHIND, WIN),
        (AHEAD, UNSURE, OPEN),
        (AHEAD, BEHIND, DISPUTED),
        (AHEAD, CLOSE, EQUAL),
        (CLOSE, CLOSE, EQUAL),
        (CLOSE, AHEAD, DISPUTED),
        (UNSURE, None, OPEN),
    ],
)
def test_arms_at_different_settings_need_a_rematch_for_any_verdict(first, rematch, verdict):
    gaps = {0: first} | ({np.sign(first.value): rematch} if rematch else {})
    (found,) = look(Rules(margin=3), [Standing()], lambda _, side: gaps[side], [True])
    assert found.verdict == verdict


def test_the_lead_that_a_design_can_detect_is_found_about_four_times_in_five():
    for seeds, pairs in ((5, 1), (10, 3)):
        shift = detectable(Rules(), seeds, pairs) * np.sqrt(seeds / 2)
        assert 0.77 < stats.nct.sf(stats.t.isf(0.025 / pairs, seeds - 1), seeds - 1, shift) < 0.83


def test_a_short_simulation():
    small = World(arms=2, seeds=10, problems=40)
    assert false_winners(replace(small, arms=4, seeds=5), 100) <= 0.05
    share, _, runs = power(small, Plan(), 50, deviations=3)
    assert share > 0.9 and runs < 16


@pytest.mark.slow
@pytest.mark.parametrize("name", NULL_WORLDS)
def test_at_most_5_percent_of_contests_have_a_false_verdict(name):
    """`benchmarks.verdicts` measures the rates closely. This shorter run fails if they are clearly too high."""
    for share in (false_winners(NULL_WORLDS[name], 1000), false_equals(NULL_WORLDS[name], 1000)):
        assert stats.binomtest(round(1000 * share), 1000, 0.05, alternative="greater").pvalue > 0.05


@pytest.mark.slow
def test_luck_in_tuning_makes_winners_of_equal_methods_unless_there_are_rematches():
    tuned = World(seeds=10, problems=40, falloff=0.6, holdout=32)
    assert false_winners(tuned, 300) <= 0.05 < 0.1 < false_winners(tuned, 300, Plan(rematches=False))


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
