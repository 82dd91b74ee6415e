"""Turn whatever a user's code raises into one line that names the place in their own file."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rewards.errors import UserError
from rewards.user_code.secrets import safe_message

# Frames in these files only lead to the user's code.
CALLERS = (
    *(f"{Path(__file__).parents[2] / package}/" for package in ("launch", "rewards", "trainer")),
    *(str(Path(traceback.__file__).with_name(name)) for name in ("asyncio", "concurrent", "contextlib", "importlib")),
    *(str(Path(traceback.__file__).with_name(name)) for name in ("pkgutil", "selectors")),
    "<frozen ",
)


@contextmanager
def blame(what: str) -> Iterator[None]:
    """Turn all that the block raises, `sys.exit()` too, into a UserError. Ctrl-C passes, with `what` as a note."""
    try:
        yield
    except UserError as error:
        if place(error):  # The user's own code raised it.
            safe_message(error)
        raise
    except KeyboardInterrupt as error:
        error.add_note(what)
        raise
    except BaseException as error:
        raise UserError(f"{what}: {describe(error)}") from error


def describe(error: BaseException) -> str:
    """Return the error's type, its message without secrets, and its place."""
    message = " ".join(safe_message(error).split())[:300]
    if isinstance(error, BaseExceptionGroup):
        return describe(error.exceptions[0])
    kind = type(error).__name__
    return (f"{kind}: {message}" if message else kind) + place(error)


def place(error: BaseException) -> str:
    """Name the last line that ran in the first of the user's files that the traceback reaches."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(CALLERS)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
