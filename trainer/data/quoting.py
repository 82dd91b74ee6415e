"""Keep a control token that is spelt in a problem or in a reply as text, so that it cannot end or forge a turn.

A marker stands for the token while the chat template runs, and is then encoded as the token's spelling.
"""

import re
from collections.abc import Iterable
from typing import Any

MARK = "TETHER0SPECIAL"
MARKER = re.compile(rf"{MARK}(\d+)Z")
TAG = re.compile(r"<.+>|\[.+\]")
PAIRED = re.compile(r"</?[\w:]+>|\[/?THINK\]")
THOUGHT = re.compile(r"[<\[]/?(?:\w+:)?think[>\]]", re.IGNORECASE)


class Quoting:
    def __init__(self, tokenizer: Any, frame: str) -> None:
        """`frame` is what the chat template writes around plain turns."""
        self.tokenizer = tokenizer
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        special = {token for token in added if added[token]}
        tags = {token for token in added if TAG.fullmatch(token)}
        structure = {tag for tag in tags if tag in frame and not THOUGHT.fullmatch(tag)}
        structure |= {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token} & added.keys()
        # A prompt may name the tags that the model is to write, such as <think> and </think>, so those stay tokens.
        pairs = {tag for tag in tags if PAIRED.fullmatch(tag) and _partner(tag) in added}
        template = str(tokenizer.chat_template)
        in_replies = special | structure | {tag for tag in tags if tag in template}
        self._tokens = [MARK, *sorted(in_replies)]
        self._in_prompts, self._in_replies = _any_of(special - pairs | structure), _any_of(in_replies)

    def quote(self, text: str, role: str = "user") -> str:
        """Put markers in place of control tokens, except in the assistant's text, where the model should write them."""
        if role == "assistant":
            return text
        pattern = self._in_replies if role == "tool" else self._in_prompts
        return pattern.sub(lambda found: f"{MARK}{self._tokens.index(found[0])}Z", text)

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        texts = [key for key in ("content", "name") if isinstance(message.get(key), str)]
        return message | {key: self.quote(message[key], message["role"]) for key in texts}

    def unquote(self, text: str) -> str:
        return MARKER.sub(lambda found: self._token(found[1]), text)

    def tokenize(self, text: str, before: str = "") -> list[int]:
        """Encode `text` as it would follow `before`. No token reaches across the border between the two."""
        first, *rest = MARKER.split(text)
        ids = self.encode(first, before)
        for number, piece in zip(rest[::2], rest[1::2], strict=True):
            token = self._token(number)
            spelt = self.encode(token, ".", split_special_tokens=True)
            # The tokenizer always finds an added token that is not special, unless it gets it in two parts.
            ids += spelt if len(spelt) > 1 else self.encode(token[0], ".") + self.encode(token[1:], ".")
            ids += self.encode(piece, ".")
        return ids

    def _token(self, number: str) -> str:
        return self._tokens[int(number) % len(self._tokens)]

    def encode(self, text: str, before: str = "", **settings: bool) -> list[int]:
        """Encode a text that has no markers. It is read in context, since some tokenizers begin with a space."""

        def encode(text: str) -> list[int]:
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **settings)

        if not before:
            return encode(text)
        head, joined = encode(before), encode(before + text)
        return joined[len(head) :] if joined[: len(head)] == head else encode(text)


def _partner(tag: str) -> str:
    return tag.replace("/", "") if "/" in tag else f"{tag[0]}/{tag[1:]}"


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted([MARK, *tokens], key=len, reverse=True))))
