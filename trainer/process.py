"""Settings that must be in place before torch is imported."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def tune_process() -> None:
    # OpenMP's threads spin for milliseconds after each operation. Beside a grader or any other busy process, that
    # takes the core from the thread being waited for, and a CPU step runs many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "30000")
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages
        # By default each large tensor is mapped anew and faulted in page by page. Keep freed ones for reuse.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
