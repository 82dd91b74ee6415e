"""Run a job in its own process and watch its memory; measure the machine's limits; count a step's work."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.workloads import Job
from trainer.kernels.cpu.library import Library
from trainer.kernels.cpu.products import NativeProducts
from trainer.kernels.torch.matmul import PRODUCTS

GIB = 2**30


@dataclass(frozen=True)
class Measured:
    steps: list[dict[str, Any]]  # without the warm-up
    peak_bytes: int  # allocated on a GPU; on a CPU, resident in the process and its workers

    def __add__(self, other: Measured) -> Measured:
        return Measured(self.steps + other.steps, max(self.peak_bytes, other.peak_bytes))

    def mean(self, key: str) -> float:
        return sum(step[key] for step in self.steps) / len(self.steps)

    @property
    def tokens(self) -> float:
        return sum(sum(step["lengths"]) for step in self.steps) / len(self.steps)


def run_job(job: Job, python: str = sys.executable) -> Measured:
    with tempfile.TemporaryDirectory() as name, (Path(name) / "log").open("w") as log:
        folder, peak = Path(name), 0
        (folder / "job.json").write_text(json.dumps(asdict(job)))
        command = [python, "-m", "benchmarks.engines", name]
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=Path(__file__).parent.parent)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children()]))
            time.sleep(0.1)
        if process.returncode:
            raise RuntimeError(f"{job.engine} ended with {process.returncode}:\n{(folder / 'log').read_text()[-2000:]}")
        measured = json.loads((folder / "measured.json").read_text())
    return Measured(measured["steps"][1:] or measured["steps"], measured["gpu_bytes"] or peak)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started


@dataclass(frozen=True)
class Limits:
    flops: float
    bytes_a_second: float

    def __str__(self) -> str:
        return f"matmul {self.flops / 1e9:,.0f} GFLOP/s, memory {self.bytes_a_second / 1e9:,.1f} GB/s"


def machine_limits(device: torch.device, dtype: torch.dtype, library: Library | None = None) -> Limits:
    """The best of a few large products by torch or `library`, and of a few reads of a buffer far beyond any cache."""
    side, numbers = (8192, 2**29) if device.type == "cuda" else (2048, 2**27)  # so that a launch's delay is small
    square, buffer = torch.randn(side, side, device=device, dtype=dtype), torch.ones(numbers, device=device)
    products = [lambda: square @ square.T, lambda: PRODUCTS.product(square, square)]
    if library and library.functions.has_products():
        own = NativeProducts(library)
        products.append(partial(own.product, square, own.prepack([square], dtype)))
    fastest = min(seconds(work, device) for work in products * 4)
    return Limits(2 * side**3 / fastest, buffer.nbytes / min(seconds(buffer.sum, device) for _ in range(6)))


@dataclass(frozen=True)
class Work:
    """The least that a step needs: each prompt once, no padding, nothing computed twice."""

    sample_flops: float
    update_flops: float
    decode_bytes: float


def count_sizes(config: Any) -> tuple[int, int, int, int]:
    """The weights in a dense decoder's layers and in its head, and a token's queries and keys over all layers."""
    hidden, layers = config.hidden_size, config.num_hidden_layers
    size = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    queries = layers * config.num_attention_heads * size
    keys = layers * (getattr(config, "num_key_value_heads", None) or config.num_attention_heads) * size
    mlp = layers * getattr(config, "intermediate_size", 4 * hidden)
    return hidden * (2 * queries + 2 * keys + 3 * mlp), hidden * config.vocab_size, queries, keys


def count_work(
    config: Any, prompts: Sequence[int], lengths: Sequence[int], itemsize: int, lora: bool = False, common: int = 0
) -> Work:
    """For a dense decoder. `lengths` holds each prompt's completions in turn. All prompts share `common` tokens."""
    body, head, queries, keys = count_sizes(config)
    group = len(lengths) // len(prompts)
    groups = [(prompt, lengths[index * group :][:group]) for index, prompt in enumerate(prompts)]
    repeated = common * (len(prompts) - 1)
    pairs = sum(p * p / 2 + sum(n * (p + n / 2) for n in own) for p, own in groups) - repeated * common / 2
    products = 2 * (body * (sum(prompts) - repeated + sum(lengths)) + head * sum(lengths))
    attention = 4 * queries * pairs
    cached = sum(p * max(own) + sum(n * n / 2 for n in own) for p, own in groups)
    read = itemsize * ((body + head) * max(lengths) + 2 * keys * cached)
    return Work(products + attention, products * (2 if lora else 3) + attention * 3, read)
