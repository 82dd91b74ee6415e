"""The decoder layer of Llama, Qwen2 and Qwen3 over flat tokens. The caller supplies the weights and the attention."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.kernels.packing import Layout
from trainer.kernels.protocol import Attend, Drawn, KVCache, Layer, Rotation
from trainer.kernels.torch.attention import packed_attention
from trainer.kernels.torch.cache import Cache
from trainer.kernels.torch.draw import draw
from trainer.kernels.torch.lean import LeanGate, LeanNorm
from trainer.kernels.torch.matmul import PRODUCTS
from trainer.kernels.torch.pairs import Pairs
from trainer.kernels.torch.softmax import SOFTMAX
from trainer.system.hardware import Hardware

if TYPE_CHECKING:
    from trainer.sampler.protocol import Sampling


def unsupported(config: Any) -> str | None:
    """Why a model with this transformers config cannot take the fast path, or None when it can."""
    if config.model_type not in ("llama", "qwen2", "qwen3"):
        return f"it covers dense Llama, Qwen2 and Qwen3 models, not {config.model_type}"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "it has no sliding-window attention"
    if config.hidden_act != "silu":
        return f"it has no {config.hidden_act} activation"
    if config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        return "it has no rotary frequencies that change with the length"
    if getattr(config, "quantization_config", None):
        return "it reads no quantised weights"
    return None


def attention_shape(config: Any) -> tuple[int, int, int]:
    """Query heads, key heads, and the size of a head."""
    heads = config.num_attention_heads
    return heads, config.num_key_value_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


class Decoder:
    """`Kernels` in plain torch. The layer is written here alone: other back ends replace the operations under it."""

    native = False
    cache_type: type[KVCache] = Cache

    def __init__(self, model: Any, hardware: Hardware) -> None:
        config = model.config
        self.heads, self.kv_heads, self.head_size = attention_shape(config)
        self.eps: float = config.rms_norm_eps
        self.dtype, self.attention = hardware.dtype, hardware.attention
        self.products, self.softmax = PRODUCTS, SOFTMAX
        self.pairs = Pairs(self.dtype, self.eps, self.products)
        self.frequencies = model.model.rotary_emb.inv_freq.float()
        self.amplitude: float = model.model.rotary_emb.attention_scaling
        self.lean = not hardware.compile  # the compiler makes its own choice of what to keep
        if hardware.compile:
            for name in ("norm", "rotate", "gate"):
                setattr(self, name, torch.compile(getattr(self, name), dynamic=True))

    def block(
        self, layer: Layer, x: Tensor, pending: Tensor | None, rotation: Rotation, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        x, hidden = self.add_norm(x, pending, layer.attention_norm)
        qkv = layer.qkv(hidden).view(len(x), -1, self.head_size)
        qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], dim=1)
        if layer.q_norm is not None and layer.k_norm is not None:
            scales = torch.cat([layer.q_norm.expand(self.heads, -1), layer.k_norm.expand(self.kv_heads, -1)])
            qk = F.rms_norm(qk.float(), [self.head_size], eps=self.eps) * scales
        q, k = self.rotate_pair(qk, rotation)
        x, hidden = self.add_norm(x, layer.out(attend(q, k, v).flatten(1)), layer.mlp_norm)
        return x, layer.down(self.gate(layer.gate_up(hidden)))

    def layer(self, layer: Layer, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        return self.add(*self.block(layer, x, None, rotation, attend))

    def embed(self, table: nn.Embedding, ids: Tensor, tied: bool) -> Tensor:
        return table(ids)

    def add_norm(self, x: Tensor, pending: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        x = x if pending is None else self.add(x, pending)
        return x, self.norm(x, weight)

    def rotate_pair(self, qk: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        q, k = self.rotate(qk, *rotation).split([self.heads, self.kv_heads], dim=1)
        return q, k

    def draw(self, logits: Tensor, seeds: Tensor, counts: Tensor, sampling: Sampling) -> Drawn:
        return draw(logits, seeds, counts, sampling, self.softmax)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def attend(self, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return packed_attention(self.attention, layout, q, k, v)

    def rotation(self, positions: Tensor) -> Rotation:
        angles = positions[:, None, None].float() * self.frequencies
        cos, sin = angles.cos() * self.amplitude, angles.sin() * self.amplitude
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

    def rotate(self, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        return torch.addcmul(x * cos, x.roll(self.head_size // 2, dims=-1), signed_sin).to(self.dtype)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.lean and torch.is_grad_enabled() and x.is_cpu:  # a GPU has a fused kernel
            return LeanNorm.apply(x, weight, self.eps, self.dtype)
        return F.rms_norm(x, weight.shape, weight, self.eps).to(self.dtype)

    def gate(self, gate_up: Tensor) -> Tensor:
        if self.lean and torch.is_grad_enabled():
            return LeanGate.apply(gate_up)
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate) * up
