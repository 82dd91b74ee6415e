"""How often the Triton draw reads a row of logits: `TRITON_INTERPRET=1 python -m benchmarks.draws`.

That depends on the logits, so the kernels run in Triton's interpreter, and their loads are counted.
"""

from __future__ import annotations

import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from triton.runtime.interpreter import InterpreterBuilder

from benchmarks.synthetic import FULL
from trainer.kernels.protocol import DrawSettings
from trainer.kernels.triton.draw import draw

EVALUATION = DrawSettings(151665, temperature=0.6, top_p=0.95)


class Reads(NamedTuple):
    usual: float  # The n-th likeliest id has a probability in proportion to 1/n², so the entropy is 1.6 nats.
    flat: float  # Nearly every id is in the nucleus, which is the worst case.


def count_reads(logits: Tensor, settings: DrawSettings) -> float:
    """Return the logits that a draw loads, as a multiple of all of them. Triton must be interpreting."""
    load, loaded, start = InterpreterBuilder.create_masked_load, 0, logits.data_ptr()

    def counted(builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        nonlocal loaded
        loaded += int(np.sum(mask.data & (pointers.data >= start) & (pointers.data < start + logits.nbytes)))
        return load(builder, pointers, mask, *rest)

    with patch.object(InterpreterBuilder, "create_masked_load", counted), np.errstate(all="ignore"):
        draw(logits, torch.arange(len(logits)), torch.arange(len(logits)), settings)
    return loaded / logits.numel()


def zipf_logits(width: int, exponent: float) -> Tensor:
    """Make a row whose n-th likeliest id has a probability in proportion to n^-exponent in an evaluation.

    The likely ids are scattered over the vocabulary, which makes the draw read more than if they were neighbours.
    """
    places = torch.randperm(width, generator=torch.Generator().manual_seed(0)) + 1
    return 25 - EVALUATION.temperature * exponent * places[None].log()


@cache
def top_p_reads() -> Reads:
    """Count in a new process, because Triton chooses its interpreter when it is first imported."""
    command, root = [sys.executable, "-m", "benchmarks.draws"], Path(__file__).parents[1]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    return Reads(*map(float, subprocess.check_output(command, cwd=root, env=environment).split()))


if __name__ == "__main__":
    print(*(count_reads(zipf_logits(FULL["vocab_size"], exponent), EVALUATION) for exponent in (2, 0.1)))
