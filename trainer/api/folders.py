"""Make the folder that a run or a sweep writes to."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from rewards.errors import UserError


@contextlib.contextmanager
def output_folder(named: Path | None, parent: str, *, make: bool, now: datetime | None = None) -> Iterator[Path]:
    """Yield the named folder, or a fresh one. A folder that was made here is removed if the run leaves it empty."""
    wanted = folder = named or Path.cwd() / parent / f"{now or datetime.now():%Y-%m-%d/%H-%M-%S}"
    if not make:
        yield folder
        return
    new = [path for path in (wanted, *wanted.parents) if not os.path.exists(path)]
    try:
        wanted.parent.mkdir(parents=True, exist_ok=True)
        if named:
            named.mkdir(exist_ok=True)
        else:
            for number in itertools.count(2):
                with contextlib.suppress(FileExistsError):
                    folder.mkdir()  # This is atomic, so two runs that start in the same second cannot both get it.
                    break
                folder = wanted.with_name(f"{wanted.name}-{number}")
            new = [folder, *(path for path in new if path != wanted)]
    except OSError as error:
        raise UserError(f"output_dir: cannot make the folder {wanted} ({error.strerror}); name another") from None
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            for path in new:
                path.rmdir()
