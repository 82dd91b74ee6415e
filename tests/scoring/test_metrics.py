import json
import math
import random
import re
from collections import Counter
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaluation import pass_at_k, ucc_at_k
from evaluation.files.writing import write_json
from evaluation.metrics.clusters import cluster_sizes
from evaluation.metrics.names import reported_ks
from evaluation.metrics.results import summarise
from evaluation.pages.text import print_table
from evaluation.stats.paired import bootstrap_interval


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=9), st.data())
def test_estimates_equal_the_mean_over_every_subset(labels, data):
    n, k = len(labels), data.draw(st.integers(1, len(labels)))
    sizes = list(Counter(label for label in labels if label).values())  # label 0 is a wrong sample
    subsets = list(combinations(labels, k))
    assert pass_at_k(n, sum(sizes), k) == pytest.approx(fmean(any(subset) for subset in subsets))
    assert ucc_at_k(n, sizes, k) == pytest.approx(fmean(len(set(subset) - {0}) for subset in subsets))


def test_known_values_and_large_n():
    assert ucc_at_k(8, [3, 2, 1], 3) == pytest.approx(1.8392857)
    assert pass_at_k(4096, 1, 2048) == 0.5
    assert (reported_ks(1), reported_ks(6), reported_ks(8)) == ([1], [1, 2, 4, 6], [1, 2, 4, 8])


@pytest.mark.parametrize(("n", "correct", "k"), [(4, 1, 5), (4, 5, 1), (4, -1, 1), (4, 1, 0)])
def test_impossible_counts_are_refused(n, correct, k):
    with pytest.raises(ValueError):
        pass_at_k(n, correct, k)
    with pytest.raises(ValueError):
        ucc_at_k(n, [correct], k)


def test_interval_matches_the_normal_approximation():
    values = np.random.default_rng(1).random(500) < 0.4
    half = 1.96 * values.std() / math.sqrt(500)
    assert bootstrap_interval(values) == pytest.approx([values.mean() - half, values.mean() + half], abs=0.1 * half)


def merge_greedily(texts, threshold, idf):
    bags = [Counter(re.findall(r"\w+|[^\w\s]", text.lower())) for text in texts]
    if idf:
        holding = Counter(term for bag in bags for term in bag)
        bags = [{t: c * (1 + math.log((1 + len(bags)) / (1 + holding[t]))) for t, c in bag.items()} for bag in bags]

    def cosine(a, b):
        return sum(a[term] * b.get(term, 0) for term in a) / math.hypot(*a.values()) / math.hypot(*b.values())

    clusters = [[bag] for bag in bags]
    while len(clusters) > 1:
        pairs = combinations(range(len(clusters)), 2)
        best, i, j = max((fmean(cosine(a, b) for a in clusters[i] for b in clusters[j]), i, j) for i, j in pairs)
        if best < threshold:
            break
        clusters[i] += clusters.pop(j)
    return sorted(map(len, clusters), reverse=True)


@pytest.mark.parametrize("similarity", ["counts", "tfidf"])
@pytest.mark.parametrize("seed", range(5))
def test_clusters_match_average_linkage_written_out(similarity, seed):
    draw = random.Random(seed)
    texts = [
        " ".join(draw.choices(["a", "B", "b", "c", "+", "d", "e", "f", "g"], k=draw.randint(15, 40))) for _ in range(12)
    ]
    assert cluster_sizes(texts, similarity, 0.87) == merge_greedily(texts, 0.87, similarity == "tfidf")


def test_exact_and_edge_cases():
    assert cluster_sizes(["a b", "b a", "a b\n"], "exact") == [2, 1]
    assert cluster_sizes(["a b", "B A", "a c"], "counts", 1.0) == [2, 1]
    assert (cluster_sizes([]), cluster_sizes(["a"]), cluster_sizes(["", "a"])) == ([], [1], [1, 1])


def graded(problem, completion, correct, **more):
    row = {"problem_id": problem, "problem": f"é{problem}", "gold": "1", "completion": completion, "correct": correct}
    return row | {"answer": "1" if correct else None} | more


def summary_of(rows, folder):
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (folder / "samples.jsonl").write_text(text, encoding="utf-8")
    return summarise(folder / "samples.jsonl", answer="marked")


def test_summary_by_hand_in_any_order(tmp_path, capsys):
    rows = [
        graded("a", "add them", True, truncated=False, level=3),
        graded("b", "", False, truncated=True, timed_out=True),
        graded("a", "count up", True, truncated=False, level=3),
        graded("b", "guess", True, truncated=False),
        graded("b", "guess", True, truncated=False),
    ]
    summary = summary_of(rows, tmp_path)
    expected = {"Pass@1": 250 / 3, "Pass@2": 100, "UCC@1": 5 / 6, "UCC@2": 1.5, "truncated": 0.2, "unanswered": 0.2}
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    assert (summary["timeouts"], summary["problems"], summary["samples"]) == (1, 2, 5) and "Pass@3" not in summary
    first = json.loads((tmp_path / "problems.jsonl").read_text().splitlines()[0])
    assert (first["samples"], first["correct"], first["cluster_sizes"], first["level"]) == (2, 2, [1, 1], 3)
    assert summary_of(rows[::-1], tmp_path) == summary

    baseline = summary_of([graded("a", "", False), graded("b", "x", True)], tmp_path)
    assert baseline["truncated"] is None and baseline["measured"] == summary["measured"]
    print_table(summary | {"baseline": baseline})
    assert re.search(r"Pass@1 +50.0% \[0.0, 100.0\] +83.3% \[66.7, 100.0\] +\+33.3 points", capsys.readouterr().out)


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    write_json(tmp_path / "results.json", {"step": 1})
    with pytest.raises(TypeError):
        write_json(tmp_path / "results.json", {"step": object()})
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [{"step": 1}]
