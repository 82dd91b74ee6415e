import numpy as np
import pytest
from scipy import stats

from evaluation.metrics.names import headline
from evaluation.stats.looks import Looks
from evaluation.stats.paired import Scores, differences, intervals, judge_pairs
from evaluation.stats.verdicts import Gap, Rules, judge_once


def table(totals, metric="Pass@1", weights=None):
    totals = np.atleast_2d(np.asarray(totals, dtype=float))
    return {metric: Scores(metric, totals, np.ones(totals.shape[1]) if weights is None else weights)}


def share_covered(first, second, truth, weights):
    """Each row is one trial. They go in as the metrics of one table, which is quick."""
    tables = [
        {str(i): Scores(str(i), np.atleast_2d(row), weights[i]) for i, row in enumerate(side)}
        for side in (first, second)
    ]
    return np.mean([one.interval[0] <= truth <= one.interval[1] for one in differences(*tables).values()])


def pass_coverage(problems, samples, seeds, trials):
    """Problems have a U-shaped chance p, as maths sets do. The better model has p + 0.3 p (1 − p)."""
    draw = np.random.default_rng(1)
    p = draw.beta(0.5, 0.5, (trials, 1, problems))
    truth = 100 * 0.3 * (1 / 2 - 3 / 8)  # E p = 1/2 and E p² = 3/8
    sides = [100 * draw.binomial(samples, q, (trials, seeds, problems)) / samples for q in (p + 0.3 * p * (1 - p), p)]
    return share_covered(*sides, truth, np.ones((trials, problems)))


def nll_coverage(examples, trials):
    """Examples of 10 to 300 tokens, where the gain a token grows with the length, so weighting matters."""
    draw = np.random.default_rng(2)
    tokens, lengths = draw.integers(10, 301, (trials, examples)), np.arange(10, 301)
    base = tokens * draw.gamma(8, 0.25, tokens.shape)
    tuned = base - 1e-3 * tokens**2 + draw.normal(0, 0.3 * np.sqrt(tokens))
    return share_covered(tuned, base, -1e-3 * (lengths**2).sum() / lengths.sum(), tokens)


def test_the_paired_interval_covers_about_95_percent():
    # The bounds are three standard errors of 600 trials.
    assert 0.923 <= pass_coverage(100, 8, 1, trials=600) <= 0.977
    assert 0.923 <= nll_coverage(100, trials=600) <= 0.977


@pytest.mark.slow
@pytest.mark.parametrize("case", [(30, 16, 1), (100, 1, 1), (100, 16, 3), (500, 16, 1), "nll"], ids=str)
def test_coverage_in_full(case):
    covered = nll_coverage(200, 3000) if case == "nll" else pass_coverage(*case, trials=3000)
    print(f"{case}: {covered:.1%}")
    assert 0.925 <= covered <= 0.975


def test_intervals_agree_with_scipys_paired_bootstrap():
    draw = np.random.default_rng(0)
    tokens = draw.integers(10, 300, 200)
    second = tokens * draw.gamma(8, 0.25, 200)
    first = second * draw.normal(0.95, 0.05, 200)
    found = differences(table(first, "NLL", tokens), table(second, "NLL", tokens))["NLL"]
    peer = stats.bootstrap(
        (first, second, tokens),
        lambda a, b, n, axis: (a.sum(axis) - b.sum(axis)) / n.sum(axis),
        paired=True,
        method="percentile",
        random_state=draw,
    ).confidence_interval
    assert found.value == pytest.approx((first.sum() - second.sum()) / tokens.sum())
    assert found.interval == pytest.approx(peer, abs=0.05 * (peer.high - peer.low))
    assert found.verdict == "better (one seed)"  # a lower NLL
    low, high = intervals(table(first, "NLL", tokens))["NLL"]
    assert high - low > 3 * (peer.high - peer.low)  # what pairing buys


def test_the_interval_over_seeds_that_differ_is_welchs():
    def welch(*sides):
        return differences(*(table(side[:, None]) for side in sides), paired=False)["Pass@1"].gap.seed_interval()

    first, second = np.array([41.0, 44.5, 43.0]), np.array([38.0, 38.5, 40.0, 37.0])
    assert welch(first, second) == pytest.approx(stats.ttest_ind(first, second, equal_var=False).confidence_interval())
    assert welch(first, second[:1]) == pytest.approx(stats.ttest_1samp(first - 38, 0).confidence_interval())
    assert welch(first[:1], second[:1]) is None


@pytest.mark.parametrize(("luck", "taste"), [(3, 0), (0, 10), (1, 5)])
def test_arms_with_different_seeds_seldom_differ_by_chance(luck, taste):
    draw = np.random.default_rng(0)

    def arm(seeds):
        return draw.normal(0, luck, (seeds, 1)) + draw.normal(0, taste, 30) + draw.normal(0, 5, (seeds, 30))

    wrong = sum(Gap.unpaired(arm(3), arm(5)).sign() != 0 for _ in range(500))
    assert stats.binomtest(wrong, 500, 0.05, alternative="greater").pvalue > 0.01


def test_a_comparison_and_a_contest_of_one_round_agree():
    draw, pairs, wins = np.random.default_rng(0), [(0, 1), (0, 2), (1, 2)], 0
    for _ in range(200):
        arms = draw.normal([[[50]], [[44]], [[42]]], 1.5, (3, 3, 1)) + draw.normal(0, 5, (3, 3, 40))
        compared = judge_pairs([(table(arms[a])["Pass@1"], table(arms[b])["Pass@1"], True) for a, b in pairs])
        judged = judge_once(Rules(Looks(3, 3)), [Gap.of(arms[a] - arms[b]) for a, b in pairs])
        assert [one.direction != "within noise" for one in compared] == [verdict == "win" for _, verdict in judged]
        wins += judged[1][1] == "win"
    assert 20 < wins < 180


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ([50] * 20, [50] * 20, "within noise"),
        ([100, 0] * 10, [0, 100] * 10, "within noise"),
        ([100] * 3, [0] * 3, "within noise (too few problems differ)"),
        ([100] * 5 + [0] * 95, [0] * 100, "within noise (too few problems differ)"),
        ([100] * 6 + [0] * 94, [0] * 100, "better (one seed)"),
        ([[90] * 20, [40] * 20, [50] * 20], [[50] * 20, [45] * 20, [55] * 20], "within noise (between seeds)"),
        ([[20] * 20, [21] * 20, [22] * 20], [[50] * 20, [49] * 20, [51] * 20], "worse"),
        ([[0.1] * 20, [0.2] * 20, [0.3] * 20], [[0.3] * 20, [0.2] * 20, [0.1] * 20], "within noise"),
        ([np.nan] * 20, [1] * 20, "not finite"),
    ],
)
def test_verdicts(first, second, verdict):
    assert differences(table(first), table(second))["Pass@1"].verdict == verdict


def test_headline_metrics():
    assert headline(["Pass@1", "Pass@2", "Pass@16", "UCC@1", "UCC@2", "UCC@16"]) == ["Pass@1", "Pass@16", "UCC@16"]
    assert headline(["Pass@1", "UCC@1"]) == ["Pass@1"]
