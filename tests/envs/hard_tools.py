"""Tools that are hard to stop. A test also runs this file as a program, so it stays free of torch."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

PATTERNS = {"nested": r"(x+x+)+y"}
CALLS = []


def work(kind: str, file: str = "") -> str:
    """Do some work.

    Args:
        kind: Which.
        file: Where to leave a note.
    """
    try:
        if kind == "regex":
            re.match(PATTERNS["nested"], "x" * 80)
        if kind == "power":
            pow(7, 7**12)
        if kind == "deaf":  # This loop is all in C, and looks for no signal.
            Path(file).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            sum(range(10**14))
        if kind == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        return str(os.getpid())
    finally:
        if file:
            Path(file).touch()


async def nap(seconds: float) -> str:
    """Sleep, wrongly.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(0)
    time.sleep(seconds)
    return "awake"


def counted(kind: str) -> str:
    """Do some work, and count it.

    Args:
        kind: Which.
    """
    CALLS.append(kind)
    print("called", flush=True)
    return work(kind)


if __name__ == "__main__":
    from trainer.envs.timed import within
    from trainer.system import sentinel
    from trainer.system.watchdog import Watchdog

    sentinel.GRACE = 1.0
    for number in (signal.SIGTERM, signal.SIGINT):  # A run's handlers also only take note.
        signal.signal(number, lambda *_: None)
    watcher = sentinel.Sentinel(seconds := float(sys.argv[1]))
    with Watchdog():
        within(seconds, lambda: counted("regex"), lambda: watcher.watching("the tool counted"))
