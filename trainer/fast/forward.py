"""The training forward of the fast path, on the live weights of a transformers model, with or without LoRA."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.fast.head import choose_head
from trainer.hardware import Hardware
from trainer.kernels.cpu.decoder import build_decoder
from trainer.kernels.packing import Layout
from trainer.kernels.torch.attention import check_kernel
from trainer.kernels.torch.decoder import Attend, Layer, Rotation
from trainer.kernels.torch.matmul import Linear, Products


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
        x = self._embed(layout.ids).float()
        rotation = self.decoder.rotation(layout.positions)
        attend = partial(self.decoder.attend, layout)
        for module in body.layers:
            x = module.packed(x, rotation, attend)
        hidden = self.decoder.norm(x.index_select(0, layout.scored), body.norm.weight.float())
        inputs = hidden, self.model.lm_head.weight, ids
        return choose_head(*inputs).apply(*inputs, temperature, self.decoder.softmax, self.decoder.products)

    def _embed(self, ids: Tensor) -> Tensor:
        table = self.model.model.embed_tokens
        if self.decoder.native and table.weight is self.model.lm_head.weight:
            # A sparse gradient is added into the head's dense one, which spares a second table of that size.
            return F.embedding(ids, table.weight, table.padding_idx, sparse=True)
        return table(ids)

    def _layer(self, module: Any, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        def run(x: Tensor) -> Tensor:
            fuse = partial(_live_projection, self.decoder.products)
            return self.decoder.layer(Layer.of(module, fuse, Tensor.float), x, rotation, attend)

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


def lora_factors(
    modules: Sequence[Any], read: Callable[[Tensor], Tensor] = lambda weight: weight
) -> tuple[list[Tensor], Tensor]:
    """Each A of a fused projection's adapters, and one scaled, block-diagonal B for them all."""
    downs, ups = [], []
    for module in modules:
        if lora := lora_of(module):
            downs.append(read(lora[0]))
            ups.append(read(lora[1]) * lora[2])
        else:
            ups.append(torch.zeros(module.out_features, 0, device=module.weight.device))
    return downs, torch.block_diag(*ups)


def _live_projection(products: Products, *modules: Any) -> Linear:
    bases = [base_of(module) for module in modules]

    def project(x: Tensor) -> Tensor:
        y = products.linear(x, *(base.weight for base in bases))
        if bases[0].bias is not None:
            y = y + torch.cat([base.bias for base in bases]).to(y.dtype)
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
