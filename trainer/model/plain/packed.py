"""Run a transformers model on packed completions, as one long row that holds each prompt once.

Most layers treat every token alone, and need no care. The two kinds that mix tokens get their sequences back:

- Attention runs once for each stretch of the `Layout`, with the model's own function and its own kind of mask. Windows,
  soft caps and sinks therefore need no code here.
- A *mixer* is a module with a convolution over the tokens, such as linear attention or Mamba. Its state would leak from
  one completion into the next, so it runs on padded rows that each hold a prompt and one completion.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from trainer.kernels.packing import Layout
from trainer.system.transfers import to_device

NAME = "tether_packed"
_CURRENT: ContextVar["Packing"] = ContextVar("packing")


def find_mixers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if any(isinstance(part, nn.Conv1d) for part in module.children())]


class Packing:
    """Inside this context, the model reads its input as laid out by `layout`. Outside it, the model is unchanged."""

    def __init__(self, model: Any, mixers: list[nn.Module], layout: Layout) -> None:
        self.config, self.mixers, self.layout = model.config, mixers, layout
        self.own: str = self.config._attn_implementation
        self.undo = ExitStack()

    def __enter__(self) -> None:
        self.undo.callback(_CURRENT.reset, _CURRENT.set(self))
        self.undo.callback(setattr, self.config, "_attn_implementation", self.own)
        self.config._attn_implementation = NAME
        for mixer in self.mixers:
            self.undo.enter_context(mixer.register_forward_pre_hook(self._unpack, with_kwargs=True))
            self.undo.enter_context(mixer.register_forward_hook(self._repack))

    def __exit__(self, *_: object) -> None:
        self.undo.close()

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """Return where the padded rows [B, L] find their tokens, and where the packed tokens lie in those rows."""
        layout, width = self.layout, max(self.layout.key_sizes)
        sizes = enumerate(zip(layout.query_sizes, layout.key_sizes, strict=True))
        packed = [row * width + place for row, (queries, keys) in sizes for place in range(keys - queries, keys)]
        padded = nn.utils.rnn.pad_sequence(list(layout.keys.split(layout.key_sizes)), batch_first=True)
        return padded, to_device(packed, padded.device)

    def _unpack(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, padded = args[0] if args else kwargs.pop("hidden_states"), self._places[0]
        if "attention_mask" in kwargs:  # Padding comes after the real tokens, and so needs no mask.
            kwargs["attention_mask"] = None
        return (x[0].index_select(0, padded.flatten()).unflatten(0, padded.shape), *args[1:]), kwargs

    def _repack(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.flatten(0, 1).index_select(0, self._places[1])[None]


def checkpoint_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Make a checkpointed layer recompute under the packing of its forward pass. This is torch's `context_fn`."""
    return nullcontext(), _CURRENT.get(None) or nullcontext()


def _masks(**given: Any) -> Callable[[int, int], Tensor | None]:
    """Stand in for a mask, which would be as large as the packed row squared, with a maker of each stretch's."""
    make = AttentionMaskInterface()[_CURRENT.get().own]

    @cache
    def mask(queries: int, keys: int) -> Tensor | None:
        stretch = {"q_length": queries, "kv_length": keys, "q_offset": keys - queries, "attention_mask": None}
        return make(**given | stretch)

    return mask


def _attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
    """Tensors are [1, heads, tokens, head size], and the output is [1, tokens, heads, head size]."""
    packing = _CURRENT.get()
    layout, outputs = packing.layout, []
    eager = packing.own == "eager"
    attend = (
        sys.modules[type(module).__module__].eager_attention_forward if eager else AttentionInterface()[packing.own]
    )
    gathered = (x.index_select(2, layout.keys).split(layout.key_sizes, dim=2) for x in (k, v))
    for queries, keys, values in zip(q.split(layout.query_sizes, dim=2), *gathered, strict=True):
        own, shared = queries.shape[2], keys.shape[2] - queries.shape[2]
        if not eager and 0 < shared < own:  # Idle queries make the scores square, which SDPA's causal kernel needs.
            queries = F.pad(queries, (0, 0, shared, 0))
        output, _ = attend(module, queries, keys, values, attention_mask(queries.shape[2], keys.shape[2]), **options)
        outputs.append(output[:, -own:])
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _masks)
