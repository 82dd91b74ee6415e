"""The model as the update sees it: completions go in, and their log-probabilities come out.

The *fast path* packs the completions and runs Tether's own forward pass, in `fast/`. The *plain path* pads them and
calls the transformers model, so it serves any architecture. Both use the same weights.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from trainer.kernels.packing import pack
from trainer.model.exact import SplitProducts, in_fp32
from trainer.model.fast.change import ChangeForward, Snapshot
from trainer.model.fast.forward import PackedForward
from trainer.system.hardware import Hardware
from trainer.types import Batch, Completion, Scores

PLAIN_CHUNK = 256  # The plain path takes the softmax of this many positions at a time, to bound its fp32 buffers.


class Policy(nn.Module):
    def __init__(self, model: Any, hardware: Hardware, fast: bool, temperature: float = 1.0, dropout: bool = False):
        super().__init__()
        self.model, self.hardware, self.fast = model, hardware, fast
        self.temperature, self.dropout = temperature, dropout
        self.packed_forward = PackedForward(self.base, hardware) if fast else None
        self.change_forward = ChangeForward(self.base, self.packed_forward.decoder) if self.packed_forward else None
        if hardware.gradient_checkpointing and not fast:
            name = "activation_checkpointing_enable"  # Newer versions of transformers use this name.
            getattr(self.base, name if hasattr(self.base, name) else "gradient_checkpointing_enable")()

    @property
    def base(self) -> Any:
        """The transformers model, without peft's wrapper."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def layers(self) -> list[nn.Module]:
        """The decoder layers, which are the units of sharding and of gradient checkpointing."""
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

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
        with in_fp32(self.model, self.layers), SplitProducts(self.hardware.dtype) if on_tensor_cores else nullcontext():
            return self._plain_forward(completions, tokens[:, None], exact=True)[0][:, 0]

    def forward(self, completions: Sequence[Completion], ids: Tensor, hidden: bool = False) -> tuple[Tensor, ...]:
        """At each of the T completion positions, return log p of `ids` [T, K] and the entropy [T].

        With `hidden`, the last hidden states [T, H] follow.
        """
        self.model.train(self.dropout and torch.is_grad_enabled())
        if self.packed_forward:
            return self.packed_forward(pack(completions, ids.device), ids, self.temperature)[: 2 + hidden]
        return self._plain_forward(completions, ids, hidden=hidden)

    def _plain_forward(
        self, completions: Sequence[Completion], ids: Tensor, exact: bool = False, hidden: bool = False
    ) -> tuple[Tensor, ...]:
        """Use the model's own forward pass and logits, so that soft caps and recurrent layers need no code here."""
        if self.hardware.gradient_checkpointing and torch.is_grad_enabled() and not self.dropout:
            self._checkpoint_without_dropout()
        rows = [torch.tensor([*completion.prompt, *completion.ids[:-1]]) for completion in completions]
        # Padding comes after the real tokens, so under causal attention it cannot affect them.
        inputs = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(ids.device)
        # No logits are needed before the last token of the shortest prompt.
        trims = "logits_to_keep" in inspect.signature(self.base.forward).parameters
        skipped = min(len(completion.prompt) for completion in completions) - 1 if trims else 0
        options = {"logits_to_keep": inputs.shape[1] - skipped} if trims else {}
        states: list[Tensor] = []  # These are the head's input.
        with nullcontext() if exact else self.hardware.autocast(), ExitStack() as hooks:
            if hidden:
                head = self.base.get_output_embeddings()
                hooks.enter_context(head.register_forward_pre_hook(lambda _, given: states.append(given[0])))
            logits = self.base(inputs, attention_mask=torch.ones_like(inputs), use_cache=False, **options).logits

        def scored(padded: Tensor) -> Tensor:
            pairs = zip(padded, completions, strict=True)
            return torch.cat([row[len(one.prompt) - 1 - skipped :][: len(one.ids)] for row, one in pairs])

        picked, entropies = [], []
        for chunk, chosen in zip(scored(logits).split(PLAIN_CHUNK), ids.split(PLAIN_CHUNK), strict=True):
            logp = (chunk.float() / self.temperature).log_softmax(1)
            picked.append(logp.gather(1, chosen))
            entropies.append(_Entropy.apply(logp))
        return torch.cat(picked), torch.cat(entropies), *map(scored, states)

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


class _Entropy(torch.autograd.Function):
    """Each row's entropy. Autograd's own would keep p beside log p, and so double the memory of every update."""

    @staticmethod
    def forward(ctx: Any, logp: Tensor) -> Tensor:
        ctx.save_for_backward(logp)
        return -(logp.exp() * logp).nansum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (logp,) = ctx.saved_tensors
        return (logp.exp() * (logp + 1)).masked_fill_(logp.isinf(), 0.0).mul_(-gradient[:, None])


def trainable(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return ((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
