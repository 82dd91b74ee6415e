"""Cluster a problem's correct solutions by similarity. Unique Correct Count (UCC) counts these clusters."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rewards.errors import UserError

SIMILARITIES = ("counts", "exact", "tfidf", "embedding")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_TERM = re.compile(r"\w+|[^\w\s]")


def check_similarity(similarity: str, threshold: float) -> None:
    if similarity not in SIMILARITIES:
        raise UserError(f"unknown similarity {similarity!r}; choose one of {', '.join(SIMILARITIES)}")
    if not 0 < threshold <= 1:
        raise UserError(f"the similarity threshold must be above 0 and at most 1, not {threshold}")


def cluster_sizes(
    solutions: Sequence[str],
    similarity: str = "counts",
    threshold: float = 0.9,
    embedder: Callable[[list[str]], np.ndarray] | None = None,
) -> list[int]:
    """Cluster the solutions by average linkage, and return the clusters' sizes, largest first."""
    if (similarity == "embedding") != (embedder is not None):
        raise ValueError("the similarity `embedding`, and no other, takes an Embedder")
    texts = sorted(solution.strip() for solution in solutions)  # Ties must not depend on the order of the rows.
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
    """Compare the texts by their counts of words and symbols, and return the cosines as [texts, texts]."""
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
    if idf:  # The inverse document frequency is smoothed, and is taken over this problem's correct solutions.
        weights *= 1 + np.log((1 + len(texts)) / (1 + np.bincount(terms)))[terms]
    vectors = csr_array((weights, terms, starts))
    products = (vectors @ vectors.T).toarray()
    norms = np.sqrt(products.diagonal())
    return products / norms / norms[:, None]


class Embedder:
    """Compares texts by their sentence embeddings. It needs the `embedding` extra, and brings in torch."""

    def __init__(self, name: str = EMBEDDER, device: str | None = None) -> None:
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError:
            raise UserError("the similarity `embedding` needs an extra: pip install 'tether-rl[embedding]'") from None
        try:
            # On a GPU, transformers would otherwise download kernels from the Hub.
            self.model = SentenceTransformer(name, device=device, model_kwargs={"use_kernels": False})
        except (OSError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise UserError(
                f"the embedder {name} did not load ({reason:.200}); give eval.embedder or --embedder the Hub id or "
                "folder of a sentence-transformers model"
            ) from error
        self.name = name
        self.window = self.model.max_seq_length - self.model.tokenizer.num_special_tokens_to_add()

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return the cosines as [texts, texts]. A long text is the mean of its pieces, weighted by their tokens."""
        split = {text: list(self.pieces(text.encode(errors="replace").decode())) for text in texts}
        distinct = sorted({piece for pieces in split.values() for piece, _ in pieces})
        encoded = self.model.encode(distinct, prompt="", normalize_embeddings=True, show_progress_bar=False)
        vectors = dict(zip(distinct, encoded.astype(np.float64), strict=True))
        means = np.array([sum(max(tokens, 1) * vectors[piece] for piece, tokens in split[text]) for text in texts])
        means /= np.linalg.norm(means, axis=1, keepdims=True)
        return means @ means.T

    def pieces(self, text: str) -> Iterator[tuple[str, int]]:
        """Split a text into pieces that fit the model, and yield each piece with its number of tokens."""
        tokens = len(self.model.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        if tokens <= self.window or len(text) < 2:
            yield text, tokens
            return
        middle = len(text) // 2
        spaces = (space.start() for space in re.compile(r"\s").finditer(text, middle // 2 + 1, middle * 3 // 2))
        cut = min(spaces, key=lambda place: abs(place - middle), default=middle)
        yield from self.pieces(text[:cut])
        yield from self.pieces(text[cut:])
