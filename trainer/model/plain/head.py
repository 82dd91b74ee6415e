"""Put the sliced head in place of a transformers model's own, so that the logits never exist whole."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.kernels.torch.matmul import PRODUCTS
from trainer.kernels.torch.softmax import SOFTMAX, Softmax
from trainer.model.fast.head import ChunkedHead, choose_head

TINY, HUGE = 2.0**-20, 2.0**30  # A soft cap leaves the first of these as it is, and flattens the second.


@dataclass(frozen=True)
class Head:
    """A head whose logits are `scale` · `cap` · tanh(z / `cap`), where z is the output of its linear layer."""

    width: int  # Some models drop the last columns of z.
    scale: float = 1.0
    cap: float | None = None

    def __call__(
        self, linear: Any, hidden: Tensor, ids: Tensor, temperature: float, softmax: Softmax = SOFTMAX
    ) -> tuple[Tensor, Tensor]:
        """Return log p of `ids` [T, K], and the entropy [T]."""
        weight = linear.weight if len(linear.weight) == self.width else linear.weight[: self.width]
        given = hidden, weight, ids, temperature / self.scale, softmax, PRODUCTS
        if linear.bias is None and self.cap is None:
            return choose_head(hidden, weight, ids).apply(*given)
        return ChunkedHead.apply(*given, None if linear.bias is None else linear.bias[: self.width], self.cap)


def measure_head(model: Any) -> Head | None:
    """Find what the model does after its last linear layer, by giving that layer outputs that are known.

    Configs have many names for a scale or a cap, and some models ignore theirs. None says that no `Head` fits.
    """
    linear, ids = model.get_output_embeddings(), torch.zeros(1, 2, dtype=torch.long, device=model.device)
    if type(linear) is not nn.Linear:
        return None
    known = torch.linspace(-100, 100, linear.out_features, dtype=torch.float64)
    known[0], known[1] = TINY, HUGE
    shapes = []

    def replace(_: nn.Module, __: Any, z: Tensor) -> Tensor:
        shapes.append(z.shape[:-1])
        return known.to(z.device).expand(z.shape).clone()

    with linear.register_forward_hook(replace):
        logits = model(ids, use_cache=False).logits[0, -1].double().cpu()
    scale = logits[0].item() / TINY
    if shapes != [ids.shape] or not scale > 0:  # The layer must run once, on one state for each token.
        return None
    top = logits[1].item() / scale
    head, z = Head(len(logits), scale, top if top < HUGE / 2 else None), known[: len(logits)]
    expected = scale * (z if head.cap is None else head.cap * (z / head.cap).tanh())
    return head if torch.allclose(logits, expected, rtol=1e-5) else None


class _AtTheHead(Exception):
    """This ends a forward pass that has reached the head."""


def head_input(model: Any, ids: Tensor, **options: Any) -> Tensor:
    """Run the model's own forward pass up to its last linear layer, and return that layer's input [B, L, H]."""
    seen: list[Tensor] = []

    def stop(_: nn.Module, given: tuple[Tensor, ...]) -> None:
        seen.append(given[0])
        raise _AtTheHead

    with model.get_output_embeddings().register_forward_pre_hook(stop, prepend=True), suppress(_AtTheHead):
        # Without a mask, transformers would look for packed sequences by itself.
        model(ids, attention_mask=torch.ones_like(ids), use_cache=False, **options)
    return seen[0]
