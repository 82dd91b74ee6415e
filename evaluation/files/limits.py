"""Size limits on what is read from users' files. Each is far above real use, and bounds time and memory."""

from rewards.errors import UserError
from rewards.maths.extract import MAX_ANSWER_CHARS

__all__ = [
    "MAX_ANSWER_CHARS",
    "MAX_COMPLETION_CHARS",
    "MAX_JSON_BYTES",
    "MAX_PROBLEM_CHARS",
    "MAX_ROW_CHARS",
    "MAX_SAMPLES",
    "check_length",
]

MAX_PROBLEM_CHARS = 200_000
MAX_COMPLETION_CHARS = 1_000_000
MAX_ROW_CHARS = 100_000_000  # one line of JSONL or CSV, which may hold all the completions of a problem
MAX_JSON_BYTES = 1_000_000_000  # a .json file is read whole; the other formats are streamed
MAX_SAMPLES = 4096  # of one problem, because clustering compares every pair


def check_length(text: str, limit: int, what: str) -> None:
    """Refuse `text` past `limit`. `what` opens the message, as in "data.jsonl, row 3: the problem"."""
    if len(text) > limit:
        raise UserError(f"{what} has {len(text):,} characters and the limit is {limit:,}; shorten or remove it")
