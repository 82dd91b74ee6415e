"""Keep credentials out of the text that users' code hands back, since it goes on to the model, logs and reports."""

import os
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

HIDDEN = "[hidden]"
SHORTEST = 8  # A shorter value, such as `true` or `1234`, would also be found in ordinary text.

# These words always mean a credential. A bare "key" or "token" may as well be a dict's or a parser's.
CREDENTIAL = (
    r"(?:api|access|auth|private|secret|session|subscription|refresh)[-_ ]?(?:key|token)|secret|passw(?:or)?d|pwd"
)
SECRET_VARIABLE = re.compile(
    r"(?:KEY|TOKEN|SECRET|PASSW(?:OR)?D|CREDENTIAL|COOKIE|WEBHOOK|(?:^|_)(?:PASS|PAT|AUTH|DSN))S?(?:_|\d*$)", re.I
)
NOT_THE_SECRET = re.compile(r"_(?:FILE|PATH|DIR|SOCK|NAME|TYPE|MODE|HEADER)$|(?:^|_)(?:BOS|EOS|PAD|MAX|STOP)_", re.I)
VALUE = r"""[^\s"'&,;)}\]]"""
KNOWN_PREFIX = r"()\b(?-i:(?:sk-|hf_|gh[opsu]_|github_pat_|xox[abp]-|AKIA|AIza|eyJ)[\w.-]{16,})"
# In each pattern the first group stays, and the rest of the match is hidden.
PATTERNS = [
    re.compile(pattern, re.I)
    for pattern in (
        r"""([?&][\w.%\[\]-]{1,64}=)[^\s"'&#]+""",  # Any value in a URL's query may be a secret.
        r"""(://)[^\s/"']{1,512}(?=@)""",
        r"""((?:authorization|cookie)["']?\s?[:=,]\s*b?["']?)[^\n"']+""",
        rf"(\b(?:bearer|basic) )(?=[a-z]*[\d_=.+/-]{VALUE}|[a-z]{{20}}){VALUE}{{8,}}",
        rf"""((?:{CREDENTIAL})["']?\s?[:=]\s*b?["'])[^\n"']+""",
        rf"""((?:{CREDENTIAL})(?:["']?\s?[:=]\s*|["'],\s*b?["'])){VALUE}+""",
        r"""((?:key|token)(?: provided)?["']?\s?[:= ]\s*b?["']?)(?=[\w.-]{0,64}\d)(?=[\w.-]{0,64}[a-z])[\w.-]{16,}""",
        KNOWN_PREFIX,
    )
]
# These patterns are safe to apply to an ordinary reply, which may hold an error that the code caught.
IN_REPLIES = re.compile(rf"""([?&](?:key|token|appid|sig|{CREDENTIAL})=)[^\s"'&#]{{8,}}|{KNOWN_PREFIX}""", re.I)


def hide_values(text: str, more: Iterable[str] = ()) -> str:
    """Hide the values of secret environment variables, and `more`. All other text stays as it is."""
    values = [*(os.environ.get(name, "") for name in os.environ if _is_secret(name)), *more]
    for value in sorted((value.strip() for value in values), key=len, reverse=True):
        if len(value) >= SHORTEST:
            for form in (value, quote(value, safe=""), quote(value), quote_plus(value), repr(value)[1:-1]):
                text = text.replace(form, HIDDEN)
    return text


def is_credential(name: str, value: Any) -> bool:
    """Say whether a setting is surely a credential. A plain `secret` may as well be the word of a guessing game."""
    if not isinstance(value, str) or len(value) < SHORTEST:
        return False
    named = re.search(rf"(?!secret$)(?:{CREDENTIAL})$", name, re.I)
    return bool(named or re.search(rf"://[^\s/:]+:[^\s/]+@|{KNOWN_PREFIX}", value)) or hide_values(value) != value


def hide_in_reply(text: str) -> str:
    """Hide the certain secrets in the ordinary reply of a tool or an environment."""
    return IN_REPLIES.sub(lambda match: (match[1] or "") + HIDDEN, hide_values(text))


def redact(text: str, more: Iterable[str] = ()) -> str:
    """Also hide whatever looks like a credential. This is for errors, since it would spoil a tool's ordinary reply."""
    text = hide_values(text, more)
    for pattern in PATTERNS:
        text = pattern.sub(lambda match: match[0] if match[0] == match[1] + HIDDEN[:-1] else match[1] + HIDDEN, text)
    return text


def safe_message(error: BaseException) -> str:
    """Return the error's message without secrets, and remove them from it and its causes, for tracebacks."""
    message = ""
    with suppress(Exception):  # Its __str__ is the user's code too.
        chain = list(_chain(error, set()))
        known = [value for link in chain for value in _secrets_in_frames(link)]
        message = redact(str(error), known)
        for link in chain:
            link.args = tuple(_redacted(argument, known) for argument in link.args)
    return message


@lru_cache(maxsize=4096)
def _is_secret(name: str) -> bool:
    return bool(SECRET_VARIABLE.search(name)) and not NOT_THE_SECRET.search(name)


def _redacted(argument: Any, known: list[str]) -> Any:
    text = redact(str(argument), known)
    return argument if text == str(argument) else text


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        for link in (error.__cause__, error.__context__, *getattr(error, "exceptions", ())):
            yield from _chain(link, seen)


def _secrets_in_frames(error: BaseException) -> Iterator[str]:
    """Find keys that the failing code holds itself, as in `API_KEY = "..."` or `self.api_key`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        own = getattr(frame.f_locals.get("self"), "__dict__", {})
        for name, value in [*frame.f_globals.items(), *frame.f_locals.items(), *own.items()]:
            if isinstance(value, str) and (_is_secret(name) if name.isupper() else re.search(CREDENTIAL, name)):
                yield value
