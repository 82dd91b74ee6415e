"""Try a faster way of running a model against the simple way, on the model's own weights and a few tokens."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer.model.exact import in_fp32
from trainer.system.downloads import one_line
from trainer.system.hardware import is_out_of_memory

TOKENS = 16
LIMITS = {"cpu": 1e-3, "cuda": 1e-2}  # A GPU's convolutions and Triton kernels may round fp32 to 10 bits.


@torch.no_grad()
def find_fault(
    model: Any, both_ways: Callable[[list[int]], tuple[Tensor, Tensor]], must_run: bool = True
) -> str | None:
    """Say how the two results of `both_ways(ids)` differ in fp32, or return None if each pair of rows agrees.

    An error in the trial is a fault too, unless `must_run` is false.
    """
    vocabulary = model.config.get_text_config().vocab_size
    for seed in range(2):  # A tie between two experts can spoil one trial, but a real fault spoils every trial.
        try:
            with in_fp32(model):
                ours, simple = both_ways(random.Random(seed).choices(range(vocabulary // 2), k=TOKENS))
            gap = ((ours - simple).norm(dim=1) / simple.norm(dim=1)).max().item()
        except Exception as error:  # A model may refuse in any way.
            if is_out_of_memory(error):
                raise
            return f"a trial ended in {type(error).__name__} ({one_line(error)})" if must_run else None
        if gap <= LIMITS["cpu" if model.device.type == "cpu" else "cuda"]:
            return None
    return f"a trial changed its outputs by {gap:.1%}"
