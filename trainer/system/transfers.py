"""Copy to a GPU without waiting for it, so that the host prepares one micro-batch while the GPU runs the last."""

from collections.abc import Sequence

import torch
from torch import Tensor

Values = Tensor | Sequence[float] | Sequence[Sequence[float]]


def to_device(values: Values, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return the values, which are on the host, as a tensor on `device`.

    An ordinary copy waits until the GPU has done all its work. A copy from pinned memory only joins the queue, ahead of
    the kernels that read it. Nothing else refers to the pinned copy, and torch does not reuse it until it is sent.
    """
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
