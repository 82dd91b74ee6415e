"""The fast path's forward pass. It reads the weights of a transformers model, and runs its own layers on them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.kernels.choice import build_decoder
from trainer.kernels.packing import Layout
from trainer.kernels.protocol import Attend, Kernels, Layer, Rotation
from trainer.kernels.torch.matmul import Products
from trainer.model.adapters import base_of, lora_factors, lora_of
from trainer.model.fast.four_bit import FourBitLinear, is_4_bit
from trainer.model.fast.head import choose_head
from trainer.system.hardware import Hardware


class PackedForward:
    def __init__(self, model: Any, hardware: Hardware) -> None:
        self.model, self.hardware = model, hardware
        self.decoder: Kernels = build_decoder(model, hardware)
        for module in model.model.layers:
            # FSDP2 gathers a layer's weights only around the layer's own methods, so this becomes one of them.
            module.packed = partial(self._layer, module)

    def __call__(self, layout: Layout, ids: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return log p of `ids` [T, K], the entropy [T] and the hidden state [T, H] at the T scored positions."""
        body, head, decoder = self.model.model, self.model.lm_head.weight, self.decoder
        x = decoder.embed(body.embed_tokens, layout.ids, tied=body.embed_tokens.weight is head).float()
        rotation, attend = decoder.rotation(layout.positions), partial(decoder.attend, layout)
        pending = None  # This is a layer's output, which the next norm adds to the residual stream `x`.
        for module in body.layers:
            x, pending = module.packed(x, pending, rotation, attend)
        x = x if pending is None else decoder.add(x, pending)
        _, hidden = decoder.add_norm(x.index_select(0, layout.scored), None, body.norm.weight.float())
        project = choose_head(hidden, head, ids).apply
        logp, entropy = project(hidden, head, ids, temperature, decoder.softmax, decoder.products)
        return logp, entropy, hidden

    def _layer(
        self, module: Any, x: Tensor, pending: Tensor | None, rotation: Rotation, attend: Attend
    ) -> tuple[Tensor, Tensor | None]:
        def layer() -> Layer:  # A checkpoint must read the weights again when it recomputes.
            return Layer.of(module, lambda *parts: partial(_project, self.decoder.products, parts), Tensor.float)

        if not (self.hardware.gradient_checkpointing and torch.is_grad_enabled()):
            return self.decoder.run_layer(layer(), x, pending, rotation, attend)

        def whole_layer(x: Tensor) -> Tensor:  # It leaves nothing pending, so a checkpoint keeps only one tensor.
            return self.decoder.add(*self.decoder.run_layer(layer(), x, None, rotation, attend))

        return checkpoint(whole_layer, x, use_reentrant=False), None


def _project(products: Products, modules: Sequence[Any], x: Tensor) -> Tensor:
    """Apply linear modules that share an input as one product, and add the output of their LoRA adapters."""
    bases = [base_of(module) for module in modules]
    weights = [base.weight for base in bases]
    bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases]).to(x.dtype)
    if is_4_bit(weights[0]):
        y = FourBitLinear.apply(products, x, weights)
        y = y if bias is None else y + bias
    else:
        y = products.linear(x, *weights) if bias is None else products.biased_linear(x, bias, *weights)
    if not any(map(lora_of, modules)):
        return y
    downs, up = lora_factors(modules)
    inputs = [module.lora_dropout[module.active_adapters[0]](x) for module in modules if lora_of(module)]
    if all(dropped is x for dropped in inputs):  # Without dropout, the adapters share one product too.
        return y + products.linear(products.linear(x, *downs), up)
    return y + products.linear(torch.cat(list(map(products.linear, inputs, downs)), dim=1), up)
