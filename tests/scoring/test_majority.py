import json
import random
import re
from collections import Counter, defaultdict
from contextlib import closing
from fractions import Fraction
from itertools import combinations

import pytest
from scipy.stats import hypergeom

from evaluation import maj_at_k
from evaluation.metrics.estimate import surely_differ
from evaluation.metrics.results import summarise
from evaluation.metrics.votes import count_votes
from rewards import extract_answer
from rewards.maths.equivalence import compare
from rewards.pool import WorkerPool


def by_enumeration(samples, k):
    """`samples` holds an answer, or None, and a verdict for each."""
    outcomes = []
    for drawn in combinations(samples, k):
        votes = Counter(answer for answer, _ in drawn if answer is not None)
        winners = [answer for answer, count in votes.items() if count == max(votes.values())]
        shares = [Fraction(drawn.count((answer, True)), votes[answer]) for answer in winners]
        outcomes.append(sum(shares) / len(shares) if shares else 0)
    return sum(outcomes) / len(outcomes)


def test_it_is_the_mean_over_every_draw():
    draw = random.Random(0)
    for _ in range(120):
        n, answers = draw.randint(1, 9), [None, *"abcdef"[: draw.randint(1, 6)]]
        samples = [(answer, answer in ("a", "b") and draw.random() < 0.8) for answer in draw.choices(answers, k=n)]
        votes = count_votes(Counter(sample for sample in samples if sample[0]), None)
        for k in range(1, n + 1):
            assert maj_at_k(n, votes, k) == pytest.approx(float(by_enumeration(samples, k)), abs=1e-10)


@pytest.mark.parametrize("k", [1, 64, 1024, 4096])
def test_many_samples(k):
    ours = hypergeom(4096, 2100, k)
    expected = ours.sf(k // 2) + (ours.pmf(k // 2) / 2 if k % 2 == 0 else 0)
    assert maj_at_k(4096, [(2100, 2100), (1996, 0)], k) == pytest.approx(expected, abs=1e-9)
    assert maj_at_k(4096, [(1, 1)] + [(1, 0)] * 4095, min(k, 64)) == pytest.approx(1 / 4096, abs=1e-9)


@pytest.mark.parametrize("arguments", [(4, [], 0), (4, [], 5), (4, [(5, 0)], 1), (4, [(1, 2)], 1), (4, [(0, 0)], 1)])
def test_impossible_counts(arguments):
    with pytest.raises(ValueError, match="Maj@k needs"):
        maj_at_k(*arguments)


def test_equivalent_answers_vote_together_whether_right_or_wrong(pool):
    wrong = {(r"\frac{1}{2}", False): 1, ("0.5", False): 1, (r"2\sqrt2", False): 2, (r"\sqrt{8}", False): 2}
    answers = Counter({("3", True): 2, ("3.0", True): 1, **wrong})
    assert count_votes(answers, pool) == [(4, 0), (3, 3), (2, 0)]
    assert len(count_votes(answers, None)) == 6


class CountingPool(WorkerPool):
    jobs = 0

    def submit(self, pair):
        self.jobs += 1
        return super().submit(pair)


@pytest.fixture(scope="module")
def pool():
    with closing(CountingPool(1, 30)) as pool:
        yield pool


def votes_from_every_pair(answers, pool):
    """The definition: the commonest answer that is left takes in all that the grader accepts for it."""
    left, sizes = sorted(answers, key=lambda answer: (-answers[answer], answer)), []
    while left:
        outcomes = {answer: compare(answer, left[0]) for answer in left}
        same = [a for a, one in outcomes.items() if (pool.submit(one).result() if isinstance(one, tuple) else one)]
        sizes.append((sum(answers[answer] for answer in same), 0))
        left = [answer for answer in left if answer not in same]
    return sorted(sizes, reverse=True)


SPELLINGS = r"""\sin 2x; 2\sin x\cos x; \sin(3x); 5; x=5; 5\text{ cm}; 2+3=5; \{5\}; 5_8; 0.333333; \frac13; 1/3; (1,2)
1<x<2; 2,1; 1,2,2; (0,1]\cup(1,2); (0,2); x<2; 2x<4; (-\infty,2); y=2x+1; 2x+1; 4x-2y+2=0; x^2+C; x^2+1+c; x^2+c; East
\text{east}; (B) 5; B; \frac{; \frac {; f(x); 4:30; 4:30 p.m.; 2e-1; 0.2; 10^{12}; 1,000,000,000,000; 1+i; \sqrt{2i}
x<1 or x>2; (-\infty,1)\cup(2,\infty); \mathbb{R}; (-\infty,\infty); \begin{pmatrix}1\\2\end{pmatrix}; \theta^2"""


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_sketches_leave_the_votes_as_they_are(pool, step):
    spellings = re.split("; |\n", SPELLINGS)[::step]
    for seed in range(3):
        draw = random.Random(seed)
        answers = {answer: draw.randint(1, 4) for answer in spellings}
        counted = count_votes(Counter({(answer, False): count for answer, count in answers.items()}), pool)
        assert counted == votes_from_every_pair(answers, pool)


@pytest.mark.parametrize("form", [r"\sin(Nx)", r"(N, \ln N)", r"y=\tan(Nx)+C", r"x^2+Ny=1", r"\frac{N}{"])
def test_the_algebra_grows_with_the_answers_and_not_with_their_pairs(pool, form):
    answers, before = Counter((form.replace("N", str(n)), False) for n in range(2, 22)), pool.jobs
    assert count_votes(answers, pool) == [(1, 0)] * 20
    assert pool.jobs - before <= 40


@pytest.mark.parametrize(
    "first, second, differ",
    [
        (r"3\sqrt{13}", r"3\sqrt{14}", True),
        ("-2 + 7i", "-2-7i", True),
        ("(x-3)(x+1)", "x^{2}-3", True),
        (r"-\frac{\pi}{6}", "0", True),
        ("(x-3)(x+1)", "x^{2}-2x-3", False),
        (r"\frac{1}{\sqrt{2}}", "0.707107", False),
        (r"2\frac{1}{2}", r"\sqrt{6.25}", False),
        ("(-8)^{\\frac{1}{3}}", "-2", False),
        ("10^{20}+1-10^{20}", "1", False),
        ("2e-1", "0.2", False),
        ("9^{9^{9^{9}}}", "1", False),
        ("(" * 2000, r"\frac{1}{0}", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_what_surely_differs_is_spared_the_algebra(first, second, differ):
    assert surely_differ(first, second) == differ


@pytest.mark.slow
def test_the_short_cut_never_overrules_the_grader_on_real_answers(test_data):
    answers = defaultdict(set)
    for name in ("samples_n16.jsonl", "graded_math.jsonl"):
        for row in map(json.loads, (test_data / name).read_text().splitlines()):
            answers[row["problem"]] |= {extract_answer(row["completion"], "marked"), row["gold"]} - {None}
    outcomes = [compare(*pair) for found in answers.values() for pair in combinations(sorted(found), 2)]
    pairs = [one for one in outcomes if isinstance(one, tuple)]
    spared = [pair for pair in pairs if surely_differ(*pair)]
    print(f"{len(spared)} of {len(pairs)} pairs are spared")
    with closing(WorkerPool(1, 30)) as pool:
        assert len(spared) > len(pairs) / 3 and not [pair for pair in spared if pool.submit(pair).result()]


@pytest.mark.parametrize(
    "verifier, right, wrong, won",
    [
        ("countdown", ["2+3*4", r"4 \times 3 + 2", "(3·4)+2 = 14"], ["2+3+4", "2+3+4"], 1),
        ("countdown", ["8-(4-2)", "2+8-4"], ["8/4/2", r"\frac{8}{2*4}", "8 ÷ 2 ÷ 4"], 0),
        ("countdown", ["2+2", "2*2"], ["2-2", "2/2", "2-2=4", "2/(2-2)", "no"], 2 / 7),
        ("countdown", ["4-2"], ["2-4", "4/2/1", "4/(2/1)"], 1 / 4),
        ("reasoning_gym", ["42", "42.0", "+42"], ["4 2", "4  2"], 1),
        ("reasoning_gym", ["[1,2]", "[1, 2]"], ["[2,1]", "[2, 1]", "[12]", "[1 2]"], 1 / 2),
        ("reasoning_gym", ["4"], ["4.0", "4.00"], 0),
        ("reasoning_gym", ["1 2\n3"], ["1\n2 3", "1 2 3"], 1 / 3),
    ],
)
def test_spellings_vote_together_under_the_built_in_verifiers(tmp_path, verifier, right, wrong, won):
    shared = {"problem_id": "p", "problem": "p", "gold": "", "completion": ""}
    rows = [shared | {"answer": one, "correct": one in right} for one in right + wrong]
    rows += [shared | {"answer": None, "correct": False}] * (8 - len(rows))
    (file := tmp_path / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    summary = summarise(file, answer="marked", maths=False, verifier=f"rewards.{verifier}")
    assert summary["Maj@8"] == pytest.approx(100 * won)


def test_the_summary(tmp_path):
    problems = {"split": ["7", "7", "0.5", "1/2"], "outvoted": ["7", "2", "2.0", "3"], "alone": ["7", None, None, None]}
    rows = [
        {"problem_id": name, "problem": name, "gold": "7", "completion": "", "answer": one, "correct": one == "7"}
        for name, answers in problems.items()
        for one in answers
    ]
    (file := tmp_path / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    summary = summarise(file, answer="marked")
    assert summary["Maj@4"] == pytest.approx(100 * (1 / 2 + 0 + 1) / 3)
    assert summary["Maj@1"] == pytest.approx(summary["Pass@1"])
    assert summary["intervals"]["Maj@4"] == [0, 100]
    assert summarise(file, answer="marked", maths=False)["Maj@4"] == pytest.approx(100 * (1 + 1 / 4 + 1) / 3)
