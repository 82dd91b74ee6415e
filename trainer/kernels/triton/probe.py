"""Find out whether Triton can build and launch a kernel here, which takes a C compiler and a recent driver."""

import torch
import triton
import triton.language as tl


@triton.jit
def _set_one(x: tl.tensor) -> None:
    tl.store(x, 1.0)


def launch_a_kernel(device: torch.device) -> None:
    _set_one[(1,)](torch.zeros(1, device=device))
