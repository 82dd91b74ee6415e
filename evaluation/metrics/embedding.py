"""Solutions as sentence embeddings, for UCC. This needs the `embedding` extra, and brings in torch when it is used."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from rewards.errors import UserError

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder:
    """A model reads only so many tokens, so a longer text is the mean of its pieces, weighted by their tokens."""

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
        """The cosines, [texts, texts]."""
        split = {text: list(self.pieces(text.encode(errors="replace").decode())) for text in texts}
        distinct = sorted({piece for pieces in split.values() for piece, _ in pieces})
        encoded = self.model.encode(distinct, prompt="", normalize_embeddings=True, show_progress_bar=False)
        vectors = dict(zip(distinct, encoded.astype(np.float64), strict=True))
        means = np.array([sum(max(tokens, 1) * vectors[piece] for piece, tokens in split[text]) for text in texts])
        means /= np.linalg.norm(means, axis=1, keepdims=True)
        return means @ means.T

    def pieces(self, text: str) -> Iterator[tuple[str, int]]:
        """The whole text in pieces that fit the model, each with its number of tokens."""
        tokens = len(self.model.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        if tokens <= self.window or len(text) < 2:
            yield text, tokens
            return
        middle = len(text) // 2
        spaces = (space.start() for space in re.compile(r"\s").finditer(text, middle // 2 + 1, middle * 3 // 2))
        cut = min(spaces, key=lambda place: abs(place - middle), default=middle)
        yield from self.pieces(text[:cut])
        yield from self.pieces(text[cut:])
