"""Triton's compiler needs no GPU, so every kernel is built here for an H100 and an A100."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
SHARED_MEMORY = 99 * 1024  # what the smallest Ampere and Ada GPUs give a program
OTHERS = [(80, "bf16", 128), (90, "bf16", 64), (80, "bf16", 80), (90, "bf16", 256)]
OTHERS += [(capability, precision, 128) for capability in (80, 90) for precision in ("fp16", "fp32")]


@pytest.mark.parametrize(
    ("capability", "precision", "head_size"),
    [(90, "bf16", 128), *(pytest.param(*case, marks=pytest.mark.slow) for case in OTHERS)],
)
def test_every_kernel_compiles_and_fits(capability, precision, head_size, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile_ahead", str(capability), precision, str(head_size)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = list(map(json.loads, done.stdout.splitlines()))

    source = "".join(path.read_text() for path in ROOT.glob("trainer/kernels/triton/*.py"))
    launched = {name for name in re.findall(r"@triton.jit.*\ndef (\w+)", source) if f"{name}[" in source}
    assert launched and launched < {kernel["name"] for kernel in kernels}  # Liger's are there too
    for kernel in kernels:
        assert kernel["cubin"] and f".target sm_{capability}" in kernel["ptx"]
        assert kernel["shared"] <= SHARED_MEMORY, kernel["name"]
        if kernel["name"] == "_attend_chunk" and precision != "fp32" and head_size <= 128:
            # Though the pages' address comes from memory, they are fetched ahead, 16 bytes at a time, for tensor cores.
            assert "cp.async.cg" in kernel["ptx"] and "mma" in kernel["ptx"]
