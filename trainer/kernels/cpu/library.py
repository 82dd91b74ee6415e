"""Compile the C++ kernels for this CPU and this shape of model, cache the library, and call into it."""

import ctypes
import hashlib
import logging
import math
import os
import shlex
import subprocess
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.system.disk import sync

log = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
FLAGS = ("-std=c++17", "-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math")
LINK = ("-shared", "-fPIC", "-fno-semantic-interposition")
Argument = Tensor | int | float | bytes | None
LINE = 64  # A cache line has this many bytes.


class Library:
    """Calls kernels by name. They take bare addresses, so an input must first go through `dense` or `strided`."""

    def __init__(self, path: Path, dtype: torch.dtype) -> None:
        self.path, self.dtype, self.functions = path, dtype, ctypes.CDLL(str(path))

    def __reduce__(self) -> tuple[type, tuple[Path, torch.dtype]]:
        return Library, (self.path, self.dtype)  # This lets a model be copied.

    def __call__(self, name: str, *arguments: Argument) -> None:
        getattr(self.functions, name)(*map(_as_c, arguments))

    def dense(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        assert x.is_cpu and x.dtype == (dtype or self.dtype), (x.device, x.dtype)
        return x.contiguous()

    def strided(self, x: Tensor) -> tuple[Tensor, int]:
        """Return `x` [tokens, heads, head size] and its stride between tokens, so that a slice needs no copy."""
        between, *within = x.stride()
        if x.is_cpu and x.dtype == self.dtype and within == [x.shape[2], 1]:
            return x, between
        return self.dense(x), x.shape[1] * x.shape[2]


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate as `torch.empty` does, but with plain malloc.

    torch asks for aligned blocks, and glibc cannot fit one into the hole that another of the same size has left. Among
    the activations that a micro-batch keeps, such holes would add up to hundreds of MB.
    """
    count = math.prod(shape)
    try:
        block = np.empty(count * dtype.itemsize + LINE, np.uint8)
    except MemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from error
    return torch.frombuffer(block, dtype=dtype, count=count, offset=-block.ctypes.data % LINE).resize_(tuple(shape))


def structs(rows: Iterable[Iterable[int]]) -> bytes:
    """Lay out an array of C structs whose fields are all sizes or addresses."""
    return array("q", chain.from_iterable(rows)).tobytes()


def _as_c(argument: Argument) -> object:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return ctypes.c_void_p(argument.data_ptr()) if isinstance(argument, Tensor) else argument


@cache
def load_library(dtype: torch.dtype, heads: int, key_heads: int, head_size: int) -> Library:
    """Load the kernels, and build them first if need be. Raise OSError with the compiler's message if that fails."""
    bf16 = {torch.float32: 0, torch.bfloat16: 1}[dtype]
    shape = {"BF16": bf16, "KEY_HEADS": key_heads, "SHARE": heads // key_heads, "HEAD": head_size}
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *FLAGS, *(f"-D{k}={v}" for k, v in shape.items())]
    # The macros identify the compiler, the shape and the CPU, so different machines can share one cache folder.
    macros = "\n".join(sorted(_run([*command, "-dM", "-E", "-x", "c++", "-"]).splitlines()))
    digest = hashlib.sha256(f"{command}{macros}with a checksum".encode())
    for source in sorted([*FOLDER.glob("*.cpp"), *FOLDER.glob("*.h")]):
        digest.update(source.read_bytes())
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tether", f"{digest.hexdigest()[:24]}.so")
    if not _is_whole(path):
        log.info("Building the CPU kernels into %s, once for each shape of model", path.parent)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # Several ranks may build at the same time.
            built = Path(scratch, path.name)
            together = [word for source in sorted(FOLDER.glob("*.cpp")) for word in ("-include", str(source))]
            _run([*command, *LINK, *together, "-x", "c++", "-", "-o", str(built)])
            with built.open("ab") as file:  # The loader ignores bytes after the library.
                file.write(hashlib.sha256(built.read_bytes()).digest())
            sync(built)
            built.replace(path)
    return Library(path, dtype)


def _is_whole(path: Path) -> bool:
    """Check the checksum at the end of a library, since loading a damaged one would crash the process."""
    if not path.exists():
        return False
    content, size = path.read_bytes(), hashlib.sha256().digest_size
    whole = hashlib.sha256(content[:-size]).digest() == content[-size:]
    if not whole:
        log.warning("%s is damaged, and is built again", path)
    return whole


def _run(command: list[str]) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(f"{command[0]} failed: {done.stderr.strip()[:300]}")
    return done.stdout
