"""Tune the process before torch is imported, and make sure that it can exit."""

import ctypes
import multiprocessing
import os
import platform
import sys
import threading
import time
from typing import Any, NoReturn

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # These come from glibc's malloc.h.
EXIT_SECONDS = 3.0


def shorten_spinning() -> None:
    # OpenMP's threads spin for milliseconds after each operation. Beside a grader or any other busy process, that
    # takes the core from the thread being waited for, and a CPU step runs many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "30000")


def tune_process() -> None:
    """Only the command line calls this, since the allocator's settings cannot be undone."""
    shorten_spinning()
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages.
        # By default each large tensor is mapped anew and faulted in page by page. Keep freed ones for reuse.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)


def leave(status: int) -> NoReturn:
    """End the process now, from any thread."""
    for child in multiprocessing.active_children():
        child.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def outlive(threads: set[threading.Thread], status: int) -> None:
    """Bound the time that Python waits at its exit for these threads and for children, in case a user's one hangs."""
    workers: list[Any] = [*threads, *multiprocessing.active_children()]
    awaited = [worker for worker in workers if not worker.daemon]
    exiting = threading.Event()

    def bound_the_wait() -> None:
        exiting.wait()
        time.sleep(EXIT_SECONDS)
        if any(worker.is_alive() for worker in awaited):
            leave(status)

    if awaited:
        threading.Thread(target=bound_the_wait, daemon=True).start()
        # A function registered with `atexit` would run only after that wait.
        threading._register_atexit(exiting.set)  # type: ignore[attr-defined]
