"""Keep the backward pass within fp16's range, however large the loss's own gradient is.

A loss scale suits one size of gradient. A sequence ratio can grow a millionfold from one update to the next, and no
single scale then serves both: the large gradient overflows, or the small one rounds to zero.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from trainer.system.ranks import Ranks
from trainer.types import Scores

# This bounds a log-probability's scaled gradient, so that the model can amplify it a thousandfold without overflow.
LARGEST = 64.0


@contextmanager
def within_range(scores: Scores, parameters: Sequence[Tensor], ranks: Ranks) -> Iterator[Scores]:
    """Yield scores on which to call the loss's `backward`, and then take their gradient through the model.

    A gradient that is too large is divided by a power of two on its way, and multiplied back in fp32.
    """
    outputs = {name: output for name, output in vars(scores).items() if output is not None}
    leaves = {name: output.detach().requires_grad_() for name, output in outputs.items()}
    yield Scores(**leaves)

    used = [name for name, leaf in leaves.items() if leaf.grad is not None or name == "logp"]
    gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in map(leaves.__getitem__, used)]
    largest = torch.cat([gradient.flatten() for gradient in gradients]).abs().max().item()
    divisor = 2.0 ** math.ceil(math.log2(largest / LARGEST)) if LARGEST < largest < math.inf else 1.0
    if ranks.sharded:  # The ranks' gradients are summed during the backward pass.
        divisor = max(ranks.gather(divisor))
    _scale_gradients(parameters, 1 / divisor)
    torch.autograd.backward([outputs[name] for name in used], [gradient / divisor for gradient in gradients])
    _scale_gradients(parameters, divisor)


def _scale_gradients(parameters: Sequence[Tensor], factor: float) -> None:
    if factor != 1 and (gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]):
        torch._foreach_mul_(gradients, factor)
