"""Two relatives of torch's Muon: one that works under FSDP2, and Dimuon for LoRA factors."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainer.system.shards import shard_like, whole

# These are the (a, b, c) of Polar Express (arXiv 2505.16932), whose steps are X ← aX + (bS + cS²)X with S = XXᵀ.
POLAR_STEPS = (
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
)
SAFETY = 1.01  # This margin keeps rounding from pushing a singular value to where those steps diverge.
DAMPING = 1e-4


class ShardedMuon(torch.optim.Muon):
    """Steps one whole matrix at a time. On shards, Muon's bf16 sums would round differently for each world size."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is None:
                    continue
                state = self.state[matrix]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(matrix)
                full, momentum = whole(matrix), whole(state["momentum_buffer"])
                full.grad = whole(matrix.grad)
                muon = torch.optim.Muon([{**group, "params": [full]}])
                muon.state[full]["momentum_buffer"] = momentum
                muon.step()
                matrix.copy_(shard_like(full, matrix))
                state["momentum_buffer"].copy_(shard_like(momentum, matrix))
        return loss


class Dimuon(torch.optim.Optimizer):
    """Takes Muon's orthogonal step inside a diagonal preconditioner on each side of a LoRA factor.

    The algorithm is unpublished. This follows a third party's reconstruction.
    """

    def __init__(self, params: Iterable[Tensor], lr: float, momentum: float = 0.9, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            # Factors are small and many, so those of one shape are stacked to save kernel launches.
            by_shape = defaultdict(list)
            for factor in group["params"]:
                if factor.grad is not None:
                    by_shape[factor.shape].append(factor)
            for factors in by_shape.values():
                self._update(factors, group)
        return loss

    def _update(self, factors: list[Any], group: dict[str, Any]) -> None:
        for factor in factors:
            if not self.state[factor]:
                self.state[factor]["momentum"] = torch.zeros_like(factor)
        previous = torch.stack([whole(self.state[factor]["momentum"]) for factor in factors])
        gradients = torch.stack([whole(factor.grad) for factor in factors])
        momenta = gradients.lerp(previous, group["momentum"])

        squares = _unit(previous).square()
        scale = _preconditioner(squares.sum(2, keepdim=True)) * _preconditioner(squares.sum(1, keepdim=True))
        directions = _unit(scale * _polar(scale * momenta))

        rank = min(factors[0].shape)
        length = group["lr"] * math.sqrt(rank) * (rank / 32) ** 0.175
        for factor, momentum, direction in zip(factors, momenta, directions, strict=True):
            self.state[factor]["momentum"].copy_(shard_like(momentum, factor))
            factor.mul_(1 - group["lr"] * group["weight_decay"]).sub_(shard_like(direction, factor), alpha=length)


def _preconditioner(energy: Tensor) -> Tensor:
    """Scale rows or columns by their share of the squared momentum. Zero momentum scales them all alike."""
    return (_over_largest(energy) + DAMPING) ** -0.25


def _polar(matrices: Tensor) -> Tensor:
    """Push each matrix's singular values towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _polar(matrices.mT).mT
    x = _unit(matrices) / SAFETY
    for a, b, c in POLAR_STEPS:
        s = x @ x.mT
        x = a / SAFETY * x + (b / SAFETY**3 * s + c / SAFETY**5 * s @ s) @ x
    return x


def _unit(matrices: Tensor) -> Tensor:
    """Scale each matrix to a Frobenius norm of 1; zero stays zero. Two steps keep tiny squares from underflowing."""
    matrices = _over_largest(matrices)
    return matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1.0)


def _over_largest(matrices: Tensor) -> Tensor:
    largest = matrices.abs().amax((1, 2), keepdim=True)
    return matrices / largest.masked_fill(largest == 0, 1.0)
