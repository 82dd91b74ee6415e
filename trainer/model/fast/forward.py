"""The training forward of the fast path, on the live weights of a transformers model, with or without LoRA."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.kernels.choice import build_decoder
from trainer.kernels.packing import Layout
from trainer.kernels.protocol import Attend, Kernels, Layer, Linear, Rotation
from trainer.kernels.torch.attention import check_kernel
from trainer.kernels.torch.matmul import Products
from trainer.model.fast.head import choose_head
from trainer.model.fast.lora import base_of, lora_factors, lora_of
from trainer.system.hardware import Hardware


class PackedForward:
    def __init__(self, model: Any, hardware: Hardware) -> None:
        check_kernel(hardware)
        self.model, self.hardware = model, hardware
        self.decoder: Kernels = build_decoder(model, hardware)
        for module in model.model.layers:
            # An attribute of the layer, so that FSDP2 can gather the layer's weights around the call.
            module.packed = partial(self._layer, module)

    def __call__(self, layout: Layout, ids: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        body, head, decoder = self.model.model, self.model.lm_head.weight, self.decoder
        x = decoder.embed(body.embed_tokens, layout.ids, tied=body.embed_tokens.weight is head).float()
        rotation, attend = decoder.rotation(layout.positions), partial(decoder.attend, layout)
        pending = None  # a layer's output, which the next norm adds to the residual stream
        for module in body.layers:
            x, pending = module.packed(x, pending, rotation, attend)
        x = x if pending is None else decoder.add(x, pending)
        _, hidden = decoder.add_norm(x.index_select(0, layout.scored), None, body.norm.weight.float())
        return choose_head(hidden, head, ids).apply(hidden, head, ids, temperature, decoder.softmax, decoder.products)

    def _layer(
        self, module: Any, x: Tensor, pending: Tensor | None, rotation: Rotation, attend: Attend
    ) -> tuple[Tensor, Tensor | None]:
        layer = partial(Layer.of, module, partial(_live_projection, self.decoder.products), Tensor.float)
        if self.hardware.gradient_checkpointing and torch.is_grad_enabled():
            # With nothing left pending, only one tensor is kept for each layer.
            return checkpoint(lambda x: self.decoder.layer(layer(), x, rotation, attend), x, use_reentrant=False), None
        return self.decoder.block(layer(), x, pending, rotation, attend)


def _live_projection(products: Products, *modules: Any) -> Linear:
    bases = [base_of(module) for module in modules]

    def project(x: Tensor) -> Tensor:
        weights = [base.weight for base in bases]
        if bases[0].bias is None:
            y = products.linear(x, *weights)
        else:
            y = products.biased_linear(x, torch.cat([base.bias for base in bases]).to(x.dtype), *weights)
        if any(map(lora_of, modules)):
            y = y + _lora_output(products, modules, x)
        return y

    return project


def _lora_output(products: Products, modules: Sequence[Any], x: Tensor) -> Tensor:
    downs, up = lora_factors(modules)
    inputs = [module.lora_dropout[module.active_adapters[0]](x) for module in modules if lora_of(module)]
    if all(dropped is x for dropped in inputs):
        return products.linear(products.linear(x, *downs), up)
    return products.linear(torch.cat(list(map(products.linear, inputs, downs)), dim=1), up)
