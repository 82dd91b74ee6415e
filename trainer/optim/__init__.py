"""Optimisers, their schedule, and their state as flat tensors."""

from trainer.optim.build import build_optimizers, learning_rate
from trainer.optim.state import load_optimizer_tensors, optimizer_tensors

__all__ = ["build_optimizers", "learning_rate", "load_optimizer_tensors", "optimizer_tensors"]
