"""Write keys for people: the nearest name to a mistyped one, and `key=value` as it would be typed."""

import difflib
import json
import re
from collections.abc import Iterable
from typing import Any


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f"; did you mean {prefix}{close[0]}?" if close else ""


def quoted(key: str, text: str) -> str:
    """Write an override that sets `key` to exactly `text`."""
    return f"{key}=" + _in_quotes(text, "'")


def override(key: str, value: Any) -> str:
    """Write an override that sets `key` to `value`, as a person would type it."""

    def typed(item: Any) -> str:
        if isinstance(item, list):
            return f"[{','.join(map(typed, item))}]"
        if isinstance(item, dict):
            return "{" + ",".join(f"{name}:{typed(inner)}" for name, inner in item.items()) + "}"
        if not isinstance(item, str):
            return json.dumps(item)
        plain = re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z_/][\w/.-]*", item, re.ASCII | re.IGNORECASE)
        return item if plain else _in_quotes(item, '"')

    return f"{key}={typed(value)}"


def literal(text: str) -> str:
    """Escape `text`, so that OmegaConf takes nothing in it for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _in_quotes(text: str, mark: str) -> str:
    text = literal(text)
    return mark + re.sub(rf"(\\*)({mark}|\Z)", lambda m: m[1] * 2 + (f"\\{mark}" if m[2] else ""), text) + mark
