"""All that the packed forward pass and the built-in sampler know of a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from trainer.kernels.packing import Layout

if TYPE_CHECKING:
    from trainer.kernels.torch.matmul import Products
    from trainer.kernels.torch.pairs import Pairs
    from trainer.kernels.torch.softmax import Softmax
    from trainer.sampler.protocol import Sampling

Linear = Callable[[Tensor], Tensor]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Rotation = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear

    @classmethod
    def of(cls, module: Any, fuse: Callable[..., Linear], read: Callable[[Tensor], Tensor]) -> Layer:
        """From a transformers layer. `fuse` turns linear modules into one function, and `read` takes a vector."""
        attention, mlp = module.self_attn, module.mlp
        return cls(
            read(module.input_layernorm.weight),
            fuse(attention.q_proj, attention.k_proj, attention.v_proj),
            read(attention.q_norm.weight) if hasattr(attention, "q_norm") else None,
            read(attention.k_norm.weight) if hasattr(attention, "k_norm") else None,
            fuse(attention.o_proj),
            read(module.post_attention_layernorm.weight),
            fuse(mlp.gate_proj, mlp.up_proj),
            fuse(mlp.down_proj),
        )


class Drawn(NamedTuple):
    token: Tensor
    logp: Tensor
    entropy: Tensor
    support_ids: Tensor
    support_logp: Tensor


class Seats(NamedTuple):
    """Who sits where in a decode step. A prompt is cached once, in a *slot*, and each of its rows has a *lane*."""

    counts: Tensor  # [rows] tokens drawn so far, which is where each row's new key goes
    slots: Tensor  # [rows]
    lanes: Tensor  # [rows]
    readers: Tensor  # [slots, lanes] the row in each lane; any row will do for an empty lane
    prompt_lengths: Tensor  # [slots] less the last token, which is each row's first input


class Kernels(Protocol):
    """Tensors are [tokens, ...]. The residual stream is fp32, and all else is in `dtype`."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_size: int
    products: Products  # with the weights
    softmax: Softmax  # the head's passes over logits
    pairs: Pairs  # the same operations on a value and its change
    cache_type: type[KVCache]

    def embed(self, table: nn.Embedding, ids: Tensor, tied: bool) -> Tensor:
        """Look up the ids, with a gradient. `tied` says that the head shares the table."""

    def rotation(self, positions: Tensor) -> Rotation: ...

    def block(
        self, layer: Layer, x: Tensor, pending: Tensor | None, rotation: Rotation, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """A decoder layer of x + pending. Its result is a sum too, left for the next norm to add as it reads."""

    def layer(self, layer: Layer, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        """The same with nothing pending, before or after."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def add_norm(self, x: Tensor, pending: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        """x + pending, and its RMSNorm."""

    def attend(self, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention over a packed pass."""

    def draw(self, logits: Tensor, seeds: Tensor, counts: Tensor, sampling: Sampling) -> Drawn:
        """A token for each row. Every back end uses the same noise, a function of (seed, count)."""


class KVCache(Protocol):
    """The keys and values of prompts, by slot, and of the tokens drawn after them, by row.

    Rows share `pages` pages of `page_tokens` tokens. A cache that is not `paged` has one page a row, of full length.
    """

    paged: ClassVar[bool]  # then it may also be closed and opened again under a CUDA graph
    pages: int
    page_tokens: int

    def __init__(
        self, decoder: Any, layers: int, own: tuple[int, int], prompts: tuple[int, int], device: torch.device
    ) -> None:
        """`own` is (rows, tokens a row), and `prompts` is (slots, tokens a slot)."""

    @classmethod
    def number_type(cls, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        """What it stores, when the model computes in `dtype`."""

    def open(self, tokens: int, prompts: tuple[int, int]) -> None:
        """Take memory for this many of the rows' tokens, or one whole row, and for (slots, tokens a slot)."""

    def close(self) -> None:
        """Give that memory back."""

    def reserve(self, lengths: Sequence[int]) -> None:
        """Make room for the first rows to reach these lengths. The other rows give up their pages."""

    def store_prompt(self, layer: int, slots: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None: ...

    def store_row(self, layer: int, row: int, k: Tensor, v: Tensor) -> None:
        """Fill a row from its start."""

    def move_row(self, source: int, target: int, tokens: int) -> None: ...

    def locate(self, seats: Seats, tokens: int) -> Any:
        """What `attend` and `decode` need to know in a step whose rows have fewer than `tokens` cached."""

    def attend(self, layer: int, metadata: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Cache each row's new key and value, and attend to its prompt and its own tokens."""

    def decode(self, layers: Sequence[Layer], x: Tensor, rotation: Rotation, metadata: Any) -> Tensor:
        """Take one token of each row through the layers."""


def through_layers(
    kernels: Kernels, layers: Sequence[Layer], x: Tensor, rotation: Rotation, attend: Callable[[int], Attend]
) -> Tensor:
    """`attend` gives the attention of the layer with that index."""
    pending = None
    for index, layer in enumerate(layers):
        x, pending = kernels.block(layer, x, pending, rotation, attend(index))
    return x if pending is None else kernels.add(x, pending)
