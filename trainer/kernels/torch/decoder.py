"""The decoder layer's operations in plain torch, and the models that this layer describes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels.packing import Layout
from trainer.kernels.protocol import Drawn, DrawSettings, Kernels, KVCache, Rotation
from trainer.kernels.torch.attention import packed_attention
from trainer.kernels.torch.cache import Cache
from trainer.kernels.torch.draw import draw
from trainer.kernels.torch.matmul import PRODUCTS
from trainer.kernels.torch.pairs import Pairs
from trainer.kernels.torch.softmax import SOFTMAX
from trainer.system.hardware import Hardware


def unsupported(config: Any) -> str | None:
    """Say why a model with this transformers config cannot take the fast path, or return None if it can."""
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
    """Return the number of query heads, the number of key heads, and the size of a head."""
    heads = config.num_attention_heads
    return heads, config.num_key_value_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


class Decoder(Kernels):
    """The reference back end. The other two inherit from it, and override what they can do faster."""

    cache_type: type[KVCache] = Cache

    def __init__(self, model: Any, hardware: Hardware) -> None:
        config = model.config
        self.heads, self.kv_heads, self.head_size = attention_shape(config)
        self.eps = config.rms_norm_eps
        self.dtype, self.attention = hardware.dtype, hardware.attention
        self.products, self.softmax = PRODUCTS, SOFTMAX
        self.pairs = Pairs(self.dtype, self.eps, self.products)
        self.frequencies = model.model.rotary_emb.inv_freq.float()
        self.amplitude: float = model.model.rotary_emb.attention_scaling
        self.lean = not hardware.compile  # torch's compiler decides for itself what a backward pass keeps.
        if hardware.compile:
            for name in ("norm", "rotate", "gate"):
                setattr(self, name, torch.compile(getattr(self, name), dynamic=True))

    def add_norm(self, x: Tensor, pending: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        x = x if pending is None else self.add(x, pending)
        return x, self.norm(x, weight)

    def rotate_pair(self, qk: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        q, k = self.rotate(qk, *rotation).split([self.heads, self.kv_heads], dim=1)
        return q, k

    def draw(self, logits: Tensor, seeds: Tensor, counts: Tensor, settings: DrawSettings) -> Drawn:
        return draw(logits, seeds, counts, settings, self.softmax)

    def attend(self, layout: Layout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return packed_attention(self.attention, layout, q, k, v)

    def rotation(self, positions: Tensor) -> Rotation:
        angles = positions[:, None, None].float() * self.frequencies
        cos, sin = angles.cos() * self.amplitude, angles.sin() * self.amplitude
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

    def rotate(self, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        return torch.addcmul(x * cos, x.roll(self.head_size // 2, dims=-1), signed_sin).to(self.dtype)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.lean and torch.is_grad_enabled() and x.is_cpu:  # On a GPU, torch has a fused kernel.
            return LeanNorm.apply(x, weight, self.eps, self.dtype)
        return F.rms_norm(x, weight.shape, weight, self.eps).to(self.dtype)

    def gate(self, gate_up: Tensor) -> Tensor:
        if self.lean and torch.is_grad_enabled():
            return LeanGate.apply(gate_up)
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate) * up


class LeanNorm(torch.autograd.Function):
    """RMSNorm of fp32 rows, rounded to `dtype`. It keeps only its input and one scale a row for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        scale = (x * x).mean(1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        gradient, unit = gradient.float(), x * scale
        both = gradient * unit
        along = (both @ weight)[:, None] / len(weight)
        grad_input = (gradient * weight).addcmul_(unit, along, value=-1).mul_(scale)
        return grad_input, both.sum(0) if ctx.needs_input_grad[1] else None, None, None


class LeanGate(torch.autograd.Function):
    """silu(gate) · up. It keeps only its input for the backward pass, where autograd would keep silu(gate) too."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        result = torch.empty_like(gate_up)
        (gate, up), (grad_gate, grad_up) = gate_up.chunk(2, dim=1), result.chunk(2, dim=1)
        torch.mul(F.silu(gate), gradient, out=grad_up)
        torch.ops.aten.silu_backward(gradient * up, gate, grad_input=grad_gate)
        return result
