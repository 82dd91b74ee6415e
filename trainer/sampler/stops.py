"""Find where a stop string ends a completion. Every sampler uses this one test."""

from collections.abc import Sequence
from functools import cache
from typing import Any

BROKEN = "\N{REPLACEMENT CHARACTER}"  # An incomplete character decodes to this.


class StopStrings:
    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        self.strings, self.tokenizer = tuple(strings), tokenizer
        # A token holds at least a byte, so this many tokens cover any stop string.
        self.window = max((len(stop.encode()) for stop in strings), default=0) + 1
        self.may_end = cache(self._may_end)

    def __call__(self, ids: list[int]) -> bool:
        """Say whether the last of these ids completes a stop string. Only the few tokens that can are decoded."""
        # The id that leaves the window counts too: a stray byte can hide the bytes after it from the decoder.
        if not (self.may_end(ids[-1]) or (len(ids) > self.window and self.may_end(ids[-self.window - 1]))):
            return False
        tail = self.tokenizer.decode(ids[-self.window :])
        return any(stop in tail for stop in self.strings)

    def _may_end(self, token: int) -> bool:
        """Say whether this token could complete a stop string after some text."""
        if self.tokenizer.clean_up_tokenization_spaces:  # A token can then rewrite the text before it.
            return True
        # The token is also decoded twice in a row, since some tokenizers drop the space that a text begins with.
        text = self.tokenizer.decode([token]) + self.tokenizer.decode([token, token])
        return BROKEN in text or any(stop[-1] in text for stop in self.strings)
