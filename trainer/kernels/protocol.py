"""What the packed forward pass and the built-in sampler need from a back end.

`Kernels` writes the decoder layer of Llama, Qwen2 and Qwen3 once, in terms of a few operations. `torch/` implements
those operations as the reference. `cpu/` and `triton/` replace some of them with faster ones that add no maths.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.kernels.packing import Layout
from trainer.kernels.torch.matmul import Products
from trainer.kernels.torch.pairs import Pairs
from trainer.kernels.torch.softmax import Softmax

Linear = Callable[[Tensor], Tensor]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # It maps queries, keys and values to the attention's output.
Rotation = tuple[Tensor, Tensor]  # The rotary embedding's cosines, and its sines with their first half negated.
Room = tuple[int, int]  # A number of rows or slots, and the tokens that each of them holds.


@dataclass(frozen=True)
class Layer:
    """One decoder layer's weights: the gain of each norm, and a function for each linear projection."""

    attention_norm: Tensor
    qkv: Linear
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear

    @classmethod
    def of(cls, module: Any, fuse: Callable[..., Linear], read: Callable[[Tensor], Tensor]) -> Self:
        """Read a transformers layer. `fuse` joins linear modules into one function, and `read` prepares a gain."""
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


@dataclass(frozen=True)
class DrawSettings:
    """How a token is drawn from a row of logits."""

    vocabulary: int  # Ids from this one up are never drawn, because the tokenizer could not decode them.
    _: KW_ONLY
    temperature: float = 1.0  # At 0, the likeliest token is taken.
    top_p: float = 1.0
    top_k: int = 0
    support_size: int = 0  # This many of the likeliest ids are reported, with their log-probabilities.


class Drawn(NamedTuple):
    """What one draw gives for each row."""

    token: Tensor
    logp: Tensor
    entropy: Tensor
    support_ids: Tensor
    support_logp: Tensor


class Seats(NamedTuple):
    """Where the rows of a decode step find their keys. A *row* is a completion that is being sampled.

    Each prompt is cached once, in a *slot*. The rows that share a prompt are numbered, and that number is a row's
    *lane*. A lane without a row may name any reader, since its result is never used.
    """

    counts: Tensor  # [rows] How many tokens each row has drawn, which is also where its next key goes.
    slots: Tensor  # [rows]
    lanes: Tensor  # [rows]
    readers: Tensor  # [slots, lanes] Which row is in each lane.
    prompt_lengths: Tensor  # [slots] These leave out a prompt's last token, which is each row's first input.


class Kernels(Protocol):
    """A back end. Tensors are [tokens, ...]. The residual stream is fp32, and everything else is in `dtype`."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    products: Products  # It multiplies by the weights.
    softmax: Softmax  # It turns logits into probabilities and gradients.
    pairs: Pairs  # It runs the layer's operations on a value together with its change, for `model/fast/change.py`.
    cache_type: "type[KVCache]"

    def run_layer(
        self, layer: Layer, x: Tensor, pending: Tensor | None, rotation: Rotation, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """Run one decoder layer on the residual stream `x + pending`, and return the new stream in the same two parts.

        The MLP's output is left pending so that the next norm can add it while it reads the stream anyway.
        """
        x, hidden = self.add_norm(x, pending, layer.attention_norm)
        qkv = layer.qkv(hidden).view(len(x), -1, self.head_size)
        qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], dim=1)
        if layer.q_norm is not None and layer.k_norm is not None:
            scales = torch.cat([layer.q_norm.expand(self.heads, -1), layer.k_norm.expand(self.kv_heads, -1)])
            qk = F.rms_norm(qk.float(), [self.head_size], eps=self.eps) * scales
        q, k = self.rotate_pair(qk, rotation)
        x, hidden = self.add_norm(x, layer.out(attend(q, k, v).flatten(1)), layer.mlp_norm)
        return x, layer.down(self.gate(layer.gate_up(hidden)))

    def run_layers(self, layers: Sequence[Layer], x: Tensor, rotation: Rotation, attend: Callable[..., Any]) -> Tensor:
        """Run all the layers for the sampler. `attend` takes the layer's index before the queries, keys and values."""
        pending = None
        for index, layer in enumerate(layers):
            x, pending = self.run_layer(layer, x, pending, rotation, partial(attend, index))
        return x if pending is None else self.add(x, pending)

    def embed(self, table: nn.Embedding, ids: Tensor, tied: bool) -> Tensor:
        """Look up the ids, with a gradient. `tied` says that the head shares the table."""
        return table(ids)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Add `y` to the residual stream `x`."""
        return x + y

    def add_norm(self, x: Tensor, pending: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return `x + pending`, and the RMSNorm of that sum."""

    def rotation(self, positions: Tensor) -> Rotation:
        """Compute the rotary embedding of these positions, which all the layers share."""

    def rotate_pair(self, qk: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Apply the rotary embedding to queries and keys that lie side by side, and return them apart."""

    def attend(self, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Compute causal attention over packed completions."""

    def gate(self, gate_up: Tensor) -> Tensor:
        """Compute silu(gate) · up from the two projections, which lie side by side."""

    def draw(self, logits: Tensor, seeds: Tensor, counts: Tensor, settings: DrawSettings) -> Drawn:
        """Draw a token for each row. Every back end uses the same noise, a function of the row's seed and count."""


class KVCache(Protocol):
    """Holds the keys and values of each prompt by slot, and those of the drawn tokens by row.

    The rows share `pages` pages of `page_tokens` tokens. A cache that is not `paged` has one full-length page a row.
    """

    paged: ClassVar[bool]  # A CUDA graph stays valid when a paged cache is closed and opened again.
    decoder: Kernels
    pages: int
    page_tokens: int

    def __init__(self, decoder: Kernels, layers: int, own: Room, prompts: Room, device: torch.device) -> None:
        """`own` is the most room that the rows may ever take, and `prompts` the most that the slots may."""

    @classmethod
    def number_type(cls, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        """Return the type that the cache stores when the model computes in `dtype`."""
        return dtype

    def decode(self, layers: Sequence[Layer], x: Tensor, rotation: Rotation, metadata: Any) -> Tensor:
        """Take one token of each row through all the layers."""
        return self.decoder.run_layers(layers, x, rotation, lambda index, *qkv: self.attend(index, metadata, *qkv))

    def open(self, tokens: int, prompts: Room) -> None:
        """Allocate memory for these prompts, and for `tokens` drawn tokens or at least one whole row."""

    def close(self) -> None:
        """Free the memory that holds the keys and values."""

    def reserve(self, lengths: Sequence[int]) -> None:
        """Make room for the first rows to reach these lengths. The other rows give up their pages."""

    def store_prompt(self, layer: int, slots: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
        """Store the key and value of each prompt token at its slot and position."""

    def store_row(self, layer: int, row: int, k: Tensor, v: Tensor) -> None:
        """Store a row's keys and values from its first token on."""

    def move_row(self, source: int, target: int, tokens: int) -> None:
        """Give the row `target` the first `tokens` keys and values of the row `source`."""

    def locate(self, seats: Seats, tokens: int) -> Any:
        """Prepare the metadata for `attend` and `decode`, in a step whose rows each hold fewer than `tokens`."""

    def attend(self, layer: int, metadata: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store each row's new key and value, and attend to the row's prompt and to its own tokens."""
