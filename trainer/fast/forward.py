"""The training forward of the fast path, on the live weights of a transformers model, with or without LoRA."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.fast.attention import check_kernel
from trainer.fast.decoder import Attend, Layer, Rotation
from trainer.fast.head import ChunkedHead
from trainer.fast.matmul import FusedLinear, Linear
from trainer.fast.packing import Layout
from trainer.hardware import Hardware
from trainer.native.decoder import build_decoder


class PackedForward:
    def __init__(self, model: Any, hardware: Hardware) -> None:
        check_kernel(hardware)
        self.model, self.hardware = model, hardware
        self.decoder = build_decoder(model, hardware)
        for module in model.model.layers:
            # An attribute of the layer, so that FSDP2 can gather the layer's weights around the call.
            module.packed = partial(self._layer, module)

    def __call__(self, layout: Layout, ids: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        body = self.model.model
        x = body.embed_tokens(layout.ids).float()
        rotation = self.decoder.rotation(layout.positions)
        attend = partial(self.decoder.attend, layout)
        for module in body.layers:
            x = module.packed(x, rotation, attend)
        hidden = self.decoder.norm(x.index_select(0, layout.scored), body.norm.weight.float())
        return ChunkedHead.apply(hidden, self.model.lm_head.weight, ids, temperature, self.decoder.softmax)

    def _layer(self, module: Any, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        def run(x: Tensor) -> Tensor:
            return self.decoder.layer(Layer.of(module, _live_projection, Tensor.float), x, rotation, attend)

        if self.hardware.gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(run, x, use_reentrant=False)
        return run(x)


def base_of(module: Any) -> Any:
    return getattr(module, "base_layer", module)


def lora_of(module: Any) -> tuple[Tensor, Tensor, float] | None:
    """A, B and the scale of a linear module's adapter."""
    if not hasattr(module, "lora_A"):
        return None
    (name,) = module.active_adapters
    return module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name]


def _live_projection(*modules: Any) -> Linear:
    bases = [base_of(module) for module in modules]

    def project(x: Tensor) -> Tensor:
        y = FusedLinear.apply(x, *(base.weight for base in bases))
        if bases[0].bias is not None:
            y = y + torch.cat([base.bias for base in bases]).to(y.dtype)
        if any(map(lora_of, modules)):
            y = y + torch.cat([_lora_output(module, x) for module in modules], dim=1)
        return y

    return project


def _lora_output(module: Any, x: Tensor) -> Tensor:
    if (lora := lora_of(module)) is None:
        return x.new_zeros(len(x), module.out_features)
    a, b, scale = lora
    dropped = module.lora_dropout[module.active_adapters[0]](x)
    return F.linear(F.linear(dropped, a.to(x.dtype)) * scale, b.to(x.dtype))
