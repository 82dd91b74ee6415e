"""The model as the update sees it: completions go in, and their log-probabilities come out.

The *fast path* packs the completions and runs Tether's own forward pass, in `fast/`. The *plain path*, in
`plain/`, calls the transformers model, so it serves any architecture. Both use the same weights.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from trainer.kernels.packing import pack
from trainer.model.exact import SplitProducts, decoder_layers, in_fp32
from trainer.model.fast.change import ChangeForward, Snapshot
from trainer.model.fast.forward import PackedForward
from trainer.model.plain.forward import PlainForward
from trainer.model.plain.packed import checkpoint_contexts
from trainer.system.hardware import Hardware
from trainer.types import Batch, Completion, Scores

log = logging.getLogger(__name__)


class Policy(nn.Module):
    def __init__(
        self,
        model: Any,
        hardware: Hardware,
        fast: bool,
        temperature: float = 1.0,
        dropout: bool = False,
        oracle: bool = False,
    ):
        """An `oracle` on the plain path pads the completions and keeps whole logits, as transformers itself does."""
        super().__init__()
        self.model, self.hardware, self.fast = model, hardware, fast
        self.temperature, self.dropout = temperature, dropout
        self.packed_forward = PackedForward(self.base, hardware) if fast else None
        self.change_forward = ChangeForward(self.base, self.packed_forward.decoder) if self.packed_forward else None
        self.plain_forward = PlainForward(self.base, hardware)
        if not (fast or oracle):
            self.plain_forward.speed_up()
        if getattr(self.base.config, "output_router_logits", False) and any(trainable(model)):
            log.warning("The model's config sets output_router_logits, but Tether adds no loss that balances experts")
        if hardware.gradient_checkpointing and not fast:
            name = "activation_checkpointing_enable"  # Newer versions of transformers use this name.
            enable = getattr(self.base, name if hasattr(self.base, name) else "gradient_checkpointing_enable")
            enable({"use_reentrant": False, "context_fn": checkpoint_contexts})

    @property
    def base(self) -> Any:
        """The transformers model, without peft's wrapper."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def layers(self) -> list[nn.Module]:
        """The decoder layers, which are the units of sharding and of gradient checkpointing."""
        return decoder_layers(self.model)

    def packs(self, exact: bool = False) -> bool:
        """Say whether every layer sees packed completions, in an ordinary or an `exact` forward pass."""
        plain = self.plain_forward
        return not exact if self.fast else plain.packed and not plain.mixers

    def score(self, completions: Sequence[Completion], batch: Batch, hidden: bool = False) -> Scores:
        """Score each completion token, and the support: the ids that the sampler found likeliest at its position."""
        logp, entropy, *states = self(completions, torch.cat([batch.tokens[:, None], batch.support_ids], dim=1), hidden)
        return Scores(logp[:, 0], logp[:, 1:], entropy, *(state.float() for state in states))

    def change_since(self, snapshot: Snapshot, completions: Sequence[Completion], tokens: Tensor) -> Tensor:
        """Return each token's log p now, minus its log p under the snapshot's weights. This needs the fast path."""
        assert self.change_forward
        return self.change_forward(pack(completions, tokens.device), tokens[:, None], self.temperature, snapshot)

    @torch.no_grad()
    def exact_logp(self, completions: Sequence[Completion], tokens: Tensor, split: bool = True) -> Tensor:
        """Return each token's log p without half precision's rounding, by the plain path.

        A GPU runs the linear layers as `SplitProducts`, which is faster, unless `split` is false.
        """
        self.model.eval()
        on_tensor_cores = split and self.hardware.device.type != "cpu" and self.hardware.precision != "fp32"
        with in_fp32(self.model), SplitProducts(self.hardware.dtype) if on_tensor_cores else nullcontext():
            return self.plain_forward(completions, tokens[:, None], self.temperature, exact=True)[0][:, 0]

    def forward(self, completions: Sequence[Completion], ids: Tensor, hidden: bool = False) -> tuple[Tensor, ...]:
        """At each of the T completion positions, return log p of `ids` [T, K] and the entropy [T].

        With `hidden`, the last hidden states [T, H] follow.
        """
        self.model.train(self.dropout and torch.is_grad_enabled())
        if self.packed_forward:
            return self.packed_forward(pack(completions, ids.device), ids, self.temperature)[: 2 + hidden]
        if self.hardware.gradient_checkpointing and torch.is_grad_enabled() and not self.dropout:
            self._checkpoint_without_dropout()
        return self.plain_forward(completions, ids, self.temperature)[: 2 + hidden]

    def _checkpoint_without_dropout(self) -> None:
        """transformers checkpoints only a layer in training mode, so set that mode on the layer but not its parts."""
        for layer in self.layers:
            layer.training = True
            for name, value in vars(layer).items():
                if "dropout" in name and isinstance(value, float):
                    setattr(layer, name, 0.0)

    @contextmanager
    def adapter_off(self) -> Iterator[None]:
        """Run the model without its LoRA. peft's own switch also flips requires_grad, which FSDP2 reads only once."""
        adapted: list[Any] = [module for module in self.model.modules() if hasattr(module, "lora_A")]
        scales = [module.scaling for module in adapted]
        for module in adapted:
            module.scaling = dict.fromkeys(module.scaling, 0.0)
        try:
            yield
        finally:
            for module, scale in zip(adapted, scales, strict=True):
                module.scaling = scale


def trainable(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return ((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
