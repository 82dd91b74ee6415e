"""Unique Correct Count: how many different correct solutions k samples hold."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from evaluation.metrics.pass_at_k import pass_at_k

SIMILARITIES = ("counts", "exact", "tfidf", "embedding")

_TERM = re.compile(r"\w+|[^\w\s]")


def ucc_at_k(n: int, cluster_sizes: Sequence[int], k: int) -> float:
    """The expected number of clusters that k of n samples fall in. Each is hit with its own Pass@k."""
    if not 1 <= k <= n or sum(cluster_sizes) > n:
        raise ValueError(f"UCC@k needs 1 <= k <= n and sizes that sum to n or less, not {n=}, {cluster_sizes=}, {k=}")
    return float(sum(count * pass_at_k(n, size, k) for size, count in Counter(cluster_sizes).items()))


def cluster_sizes(
    solutions: Sequence[str],
    similarity: str = "counts",
    threshold: float = 0.9,
    embedder: Callable[[list[str]], np.ndarray] | None = None,
) -> list[int]:
    """Sizes, largest first, of the clusters of one problem's correct solutions, by average linkage."""
    if (similarity == "embedding") != (embedder is not None):
        raise ValueError("the similarity `embedding`, and no other, takes an evaluation.metrics.embedding.Embedder")
    texts = sorted(solution.strip() for solution in solutions)  # so that ties do not depend on the order of rows
    if similarity == "exact" or len(set(texts)) < 2:
        return sorted(Counter(texts).values(), reverse=True)

    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    cosines = embedder(texts) if embedder else _cosines(texts, similarity == "tfidf")
    distances = squareform(1 - cosines, checks=False).clip(min=0)
    # The margin keeps a pair that is exactly at the threshold together, however it rounds.
    labels = fcluster(linkage(distances, "average"), 1 - threshold + 1e-9, "distance")
    return sorted(Counter(labels.tolist()).values(), reverse=True)


def _cosines(texts: list[str], idf: bool) -> np.ndarray:
    from scipy.sparse import csr_array

    ids: dict[str, int] = {}
    terms: list[int] = []
    counts: list[int] = []
    starts = [0]
    for text in texts:
        found = Counter(_TERM.findall(text.lower()) or [""])
        terms += [ids.setdefault(term, len(ids)) for term in found]
        counts += found.values()
        starts.append(len(terms))
    weights = np.array(counts, dtype=np.float64)
    if idf:  # smoothed, over this problem's correct solutions
        weights *= 1 + np.log((1 + len(texts)) / (1 + np.bincount(terms)))[terms]
    vectors = csr_array((weights, terms, starts))
    products = (vectors @ vectors.T).toarray()
    norms = np.sqrt(products.diagonal())
    return products / norms / norms[:, None]
