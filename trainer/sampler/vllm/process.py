"""Keep vLLM, which expects a process to itself, from changing the state of the trainer's process."""

import logging
import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist

SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The engine lives in this process.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # An engine talks to no other engine.
    "VLLM_CONFIGURE_LOGGING": "0",  # Its messages go through our handlers.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # The draws are ours, and compiling that sampler at the start needs nvcc.
}


@contextmanager
def contained(device: torch.device) -> Iterator[None]:
    """Import or start vLLM inside this block. Whatever it sets is undone, except for its own VLLM_ variables."""
    environment = dict(os.environ)
    python_rng, numpy_rng = random.getstate(), np.random.get_state()
    threads, set_threads = torch.get_num_threads(), torch.set_num_threads
    precision, cudnn = torch.get_float32_matmul_precision(), torch.backends.cuda.cudnn_sdp_enabled()
    os.environ.update(SETTINGS)
    os.environ.setdefault("TRITON_PRINT_AUTOTUNING", "0")  # vLLM would turn it on for the trainer's kernels too.
    if not dist.is_initialized():  # vLLM then makes a process group of one.
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    logging.getLogger("vllm").setLevel(os.environ.get("VLLM_LOGGING_LEVEL", "ERROR").upper())
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=FutureWarning, module="vllm")
            yield
    finally:
        for name in {*os.environ, *environment}:
            if name.startswith("VLLM_"):
                continue
            if name in environment:
                os.environ[name] = environment[name]
            else:
                del os.environ[name]
        random.setstate(python_rng)
        np.random.set_state(numpy_rng)
        torch.set_num_threads = set_threads  # vLLM's CPU worker replaces the function.
        if torch.get_num_threads() != threads:
            set_threads(threads)
        if torch.get_float32_matmul_precision() != precision:
            torch.set_float32_matmul_precision(precision)
        torch.backends.cuda.enable_cudnn_sdp(cudnn)


@contextmanager
def process_group_kept() -> Iterator[None]:
    """Stop vLLM's shutdown from ending the default process group, which belongs to the trainer."""
    destroy = dist.destroy_process_group
    dist.destroy_process_group = lambda group=None: None if group is None else destroy(group)
    try:
        yield
    finally:
        dist.destroy_process_group = destroy
