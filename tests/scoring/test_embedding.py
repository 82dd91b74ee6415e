"""UCC by embeddings, with the real default model."""

import json
import sys

import numpy as np
import pytest

from evaluation.__main__ import main
from evaluation.metrics.clusters import EMBEDDER, Embedder, cluster_sizes
from rewards.errors import UserError

OPENING = "We read the problem with care, and write down what is given and what is asked. " * 20
BY_ALGEBRA = "Expand the square, move every term to the left, and factor the quadratic polynomial. " * 30
BY_GEOMETRY = "Draw the circle, drop a perpendicular from its centre, and compare the two triangles. " * 30


@pytest.fixture(scope="module")
def embedder():
    return Embedder(device="cpu")


def test_short_texts_get_the_librarys_own_cosines(embedder):
    texts = ["We add 2 and 3, and get 5.", "Adding 2 and 3, we get 5.", "Count five apples on your fingers.", ""]
    vectors = embedder.model.encode(texts)
    np.testing.assert_allclose(embedder(texts), embedder.model.similarity(vectors, vectors), atol=1e-5)
    assert cluster_sizes(texts[:3], "embedding", 0.9, embedder) == [2, 1]
    assert cluster_sizes(texts[:3], "counts", 0.9) == [1, 1, 1]


def test_solutions_that_differ_only_beyond_the_models_window_stay_apart(embedder):
    texts = [OPENING + BY_ALGEBRA, OPENING + BY_GEOMETRY]
    np.testing.assert_allclose(*embedder.model.encode(texts), atol=1e-5)  # left to itself, the library cuts them
    assert cluster_sizes([*texts, texts[0] + "Done."], "embedding", 0.9, embedder) == [2, 1]


@pytest.mark.parametrize("text", [OPENING + BY_ALGEBRA, "1+" * 2000, "解" * 700, " " * 900 + "x\n" * 600], ids=range(4))
def test_the_pieces_are_the_whole_text_and_each_fits(embedder, text):
    pieces = [piece for piece, _ in embedder.pieces(text)]
    assert "".join(pieces) == text
    assert max(map(len, embedder.model.tokenizer(pieces)["input_ids"])) <= embedder.model.max_seq_length


@pytest.mark.slow
def test_score_records_the_embedder(tmp_path):
    completions = [r"Add 2 and 3 to get \boxed{5}", r"Adding 2 and 3, we get \boxed{5}", "\ud83d Apples! Answer: 5"]
    (tmp_path / "in.jsonl").write_text(json.dumps({"problem": "2+3?", "gold": "5", "completions": completions}))
    assert main(["score", str(tmp_path / "in.jsonl"), "--out", str(tmp_path / "out"), "--similarity=embedding"]) == 0
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert results["UCC@3"] == 2 and results["measured"]["embedder"] == EMBEDDER


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="did not load .*eval.embedder"):
        Embedder(str(tmp_path))
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(UserError, match=r"tether-rl\[embedding\]"):
        Embedder()
