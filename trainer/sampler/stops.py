"""Stop strings: the strings themselves, and the one test of where they end a completion."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

BROKEN = "\N{REPLACEMENT CHARACTER}"  # what part of a character decodes to


class StopStrings:
    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        self.strings, self.tokenizer = tuple(strings), tokenizer
        # A token holds at least a byte, so this many tokens cover any stop string.
        self.window = max((len(stop.encode()) for stop in strings), default=0) + 1
        self.may_end = cache(self._may_end)

    def __call__(self, ids: list[int]) -> bool:
        """Does the last of these ids complete a stop string? Few tokens can, and only they cost a decode."""
        # The id that leaves the window counts too: a stray byte can hide the bytes after it from the decoder.
        if not (self.may_end(ids[-1]) or (len(ids) > self.window and self.may_end(ids[-self.window - 1]))):
            return False
        tail = self.tokenizer.decode(ids[-self.window :])
        return any(stop in tail for stop in self.strings)

    def _may_end(self, token: int) -> bool:
        if self.tokenizer.clean_up_tokenization_spaces:  # a token can then rewrite the text before it
            return True
        # Twice as well, since some tokenizers drop the space that a text begins with.
        text = self.tokenizer.decode([token]) + self.tokenizer.decode([token, token])
        return BROKEN in text or any(stop[-1] in text for stop in self.strings)
