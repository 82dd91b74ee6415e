"""Start a bubblewrap sandbox for one program and its tests. `sandboxed.py` is what runs inside."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from glob import glob
from pathlib import Path

from rewards.errors import UserError
from rewards.tasks import sandboxed

REMEDY = "Code is graded only in a sandbox, which needs Linux, bubblewrap and libseccomp; see docs/code.md"
WALL_FACTOR = 2  # The limit is in CPU seconds. This bounds the wait for a program that sleeps.


def run_tests(program: str, tests: str, asked_for: Sequence[str], seconds: int) -> bool | None:
    """Say whether the program passes, or give None if it runs out of time.

    The tests take the names in `asked_for` from the program even where Python has a built-in of that name.
    """
    try:
        done = subprocess.run(
            [*_command(), str(seconds)],
            input=json.dumps([program, tests, list(asked_for)]).encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={},
            timeout=WALL_FACTOR * seconds + 0.5,
        )
    except subprocess.TimeoutExpired:
        return None
    if not done.stderr.endswith(sandboxed.READY):  # Nothing can write there once the program has started.
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"the sandbox did not start ({said or f'status {done.returncode}'}). {REMEDY}")
    return {sandboxed.PASSED: True, sandboxed.FAILED: False}.get(done.returncode)


@cache
def _command() -> list[str]:
    """The sandbox sees the interpreter and the libraries that it needs, all read-only, and no other file."""
    if not (bwrap := shutil.which("bwrap")):
        raise UserError(f"there is no bwrap on the PATH. {REMEDY}")
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    own = os.path.realpath(Path(sys.base_prefix, sys.platlibdir))
    shown = list(dict.fromkeys(["/lib", "/lib64", "/usr/lib", "/usr/lib64", own]))
    hidden = [path for folder in shown for path in glob(f"{folder}/python3*/*-packages") if not os.path.islink(path)]
    return [
        *(bwrap, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--hostname", "sandbox"),
        *("--die-with-parent", "--new-session", "--as-pid-1"),
        *(word for path in [*shown, python] for word in ("--ro-bind-try", path, path)),
        *(word for path in hidden for word in ("--tmpfs", path, "--remount-ro", path)),
        *("--remount-ro", "/", "--chdir", "/", "--setenv", "LD_LIBRARY_PATH", own),
        *("--setenv", "PYTHONHASHSEED", "0"),  # The order of a set must not change a verdict from run to run.
        *(python, "-S", "-P", "-B", "-X", "utf8", "-c", Path(sandboxed.__file__).read_text()),
    ]
