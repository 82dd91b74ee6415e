"""Room for the kernels' results."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

LINE = 64  # bytes


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.empty`, by plain malloc.

    torch asks for aligned blocks, and glibc cannot fit one into the hole that another of the same size left. Between
    the activations that a pass keeps, such holes would add up to hundreds of MB.
    """
    count = math.prod(shape)
    try:
        block = np.empty(count * dtype.itemsize + LINE, np.uint8)
    except MemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from error
    return torch.frombuffer(block, dtype=dtype, count=count, offset=-block.ctypes.data % LINE).resize_(tuple(shape))
