"""Retry a download from the Hub after a passing fault. After a lasting fault, fail at once with the remedy."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from rewards.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

# The client retries the transfer of each file, but not the calls that look a repository up and list it.
WAITS = (2.0, 4.0, 8.0, 16.0, 30.0)
LONGEST_WAIT = 900  # The Hub's rate limits reset within five minutes, so a wait above this many seconds is a refusal.


def download(call: Callable[[], T], key: str, name: str) -> T:
    """Run `call`, which fetches the repository `name`. `key` is the config section that names the repository."""
    try:
        return outlast(call, name, gives_up=lambda error: lasting_fault(error, key) is not None)
    except Exception as error:
        if remedy := lasting_fault(error, key):
            raise UserError(f"{key}.name={name}: {remedy}") from error
        if seconds := asked_wait(error):
            raise UserError(
                f"{key}.name={name}: the Hub asks to wait {seconds} s; run again then, or use a local copy. "
                "`hf auth login` raises its rate limit"
            ) from error
        if fault := passing_fault(error):
            raise UserError(
                f"{key}.name={name}: the Hub could not be reached in {len(WAITS) + 1} tries ({fault}); "
                "check the connection and run again, or use a local copy"
            ) from error
        raise


def outlast(call: Callable[[], T], name: str, gives_up: Callable[[Exception], bool] = lambda _: False) -> T:
    """Repeat a call to the Hub after a passing fault, and wait for as long as the Hub asks."""
    for least in WAITS:
        try:
            return call()
        except Exception as error:
            fault, seconds = passing_fault(error), max(least, asked_wait(error))
            if fault is None or seconds > LONGEST_WAIT or gives_up(error):
                raise
        log.warning("%s: %s from the Hub; trying again in %g s", name, fault, seconds)
        time.sleep(seconds)
    return call()


def asked_wait(error: BaseException) -> int:
    """Return how many seconds the Hub's headers ask us to wait, plus one to spare, or 0 if they do not ask."""
    from huggingface_hub.utils import parse_ratelimit_headers

    for cause in filter(status, causes(error)):
        headers = cause.response.headers  # type: ignore[attr-defined]
        if status(cause) == 429 and (limit := parse_ratelimit_headers(headers)):
            return limit.reset_in_seconds + 1
        if (seconds := headers.get("Retry-After", "")).isdecimal():
            return int(seconds) + 1
    return 0


def lasting_fault(error: BaseException, key: str) -> str | None:
    """Describe a fault that no retry would mend, with its remedy. Return None for any other error."""
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE and passing_fault(error):
        return "it is not in the cache and the Hub is switched off; unset HF_HUB_OFFLINE, or use a local copy"
    for cause in causes(error):
        no_set = type(cause).__name__ == "DatasetNotFoundError"  # `datasets` hides the client's error behind this one.
        if isinstance(cause, errors.GatedRepoError) or (no_set and "is a gated" in str(cause)):
            return "it is gated; accept its terms on its Hub page, then run `hf auth login` or set HF_TOKEN"
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"the Hub has no such revision of it; correct {key}.revision"
        if isinstance(cause, errors.HFValidationError):
            return "it is neither on this disk nor a Hub id such as owner/name; correct the name"
        # The Hub answers 401 for a missing repository too, so as not to reveal private ones.
        missing = isinstance(cause, errors.RepositoryNotFoundError) or status(cause) == 404
        if missing or (no_set and not cause.__cause__):
            return "not found here or on the Hub; check the name, or if it is private run `hf auth login`"
        if status(cause) in (401, 403):
            return f"the Hub refused access ({status(cause)}); run `hf auth login`, or set a valid HF_TOKEN"
    return None


def passing_fault(error: BaseException) -> str | None:
    """Describe a fault that a retry may mend. Return None for any other error."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    for cause in causes(error):
        if status(cause) in (408, 429, 500, 502, 503, 504):
            return f"status {status(cause)}"
        # The class is matched by name, since the client's HTTP library changes between its versions.
        if isinstance(cause, ConnectionError) or any(c.__name__ == "TransportError" for c in type(cause).__mro__):
            return "no answer"
    # `datasets` reports a file that could not be fetched as missing, and keeps only the text of the reason.
    return "no answer" if LocalEntryNotFoundError.__name__ in f"{error!r}" else None


def status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and those that caused it, since libraries wrap the client's errors in their own."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def one_line(error: BaseException) -> str:
    """Shorten a library's message, so that one of ours can quote it."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
