"""Between whole tensors and FSDP2's sharded ones. An unsharded tensor passes through."""

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def gather(tensor: Tensor) -> Tensor:
    """The whole tensor. Every rank must call this, in the same order."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(whole: Tensor, parameter: Tensor) -> Tensor:
    """Lay out a tensor that every rank holds whole as `parameter` is laid out, with no communication."""
    whole = whole.to(parameter.device)
    if isinstance(parameter, DTensor):
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return whole
