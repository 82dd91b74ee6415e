"""The plain path's forward pass, and the trials that decide how much of it a model may have."""

import inspect
import logging
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from rewards.errors import UserError
from trainer.kernels.choice import logit_kernels
from trainer.kernels.packing import pack
from trainer.model.plain.experts import autocast_experts
from trainer.model.plain.head import Head, head_input, measure_head
from trainer.model.plain.packed import Packing, find_mixers
from trainer.model.plain.trial import find_fault
from trainer.system.hardware import Hardware
from trainer.system.transfers import to_device
from trainer.types import Completion

log = logging.getLogger(__name__)

CHUNK = 256  # Whole logits take their softmax this many positions at a time, to bound its fp32 buffers.


class PlainForward:
    """Until `speed_up` is called, this pads the completions and reads the model's own, whole logits."""

    def __init__(self, model: Any, hardware: Hardware) -> None:
        self.model, self.hardware, self.mixers = model, hardware, find_mixers(model)
        self.head: Head | None = None
        self.softmax = logit_kernels(hardware).softmax
        self.packed = False

    @torch.no_grad()
    def speed_up(self) -> None:
        """Slice the head and pack the completions, each if a trial on this model shows that it changes nothing."""
        model, kind = self.model.eval(), self.model.config.model_type
        if self.hardware.precision != "fp32":
            autocast_experts(model)
        if find_fault(model, self._with_two_endings, must_run=False):
            raise UserError(f"model.name: this {kind} sees the tokens that it should predict; choose a causal model")
        with self.hardware.autocast():
            self.head = measure_head(model)
        if self.head is None:
            log.warning("Tether cannot slice the head of %s, so it pads completions and keeps whole logits", kind)
            return
        if getattr(model.config, "attn_temperature_tuning", False):  # Llama 4 does so beyond any trial's length.
            fault: str | None = "it scales queries by their place in the row"
        else:
            fault = find_fault(model, self._packed_and_padded)
        self.packed = fault is None
        if fault:
            log.warning("Tether pads the completions of %s, which is slower than packing them: %s", kind, fault)

    def describe(self) -> dict[str, str]:
        """Say what the trials allowed, for the run's record."""
        return {"head": "sliced" if self.head else "whole", "completions": "packed" if self.packed else "padded"}

    def __call__(
        self, completions: Sequence[Completion], ids: Tensor, temperature: float, exact: bool = False
    ) -> tuple[Tensor, ...]:
        """Return log p of `ids` [T, K], the entropy [T] and the head's input [T, H] at the T scored positions."""
        with nullcontext() if exact else self.hardware.autocast():
            if self.head is None:
                return self._whole(completions, ids, temperature)
            hidden = self._packed(completions) if self.packed else self._padded(completions)
        rounded = hidden.to(torch.float32 if exact else self.hardware.dtype)
        return *self.head(self.model.get_output_embeddings(), rounded, ids, temperature, self.softmax), hidden

    def _packed(self, completions: Sequence[Completion]) -> Tensor:
        layout = pack(completions, self.hardware.device)
        with Packing(self.model, self.mixers, layout):
            hidden = head_input(self.model, layout.ids[None], position_ids=layout.positions[None])
        return hidden[0].index_select(0, layout.scored)

    def _padded(self, completions: Sequence[Completion]) -> Tensor:
        return _scored(head_input(self.model, self._rows(completions)), completions)

    def _with_two_endings(self, ids: list[int]) -> tuple[Tensor, Tensor]:
        """Return the centred logits of the same four tokens, with and without the tokens that follow them."""
        rows = to_device([ids, ids[:4] + [0] * (len(ids) - 4)], self.hardware.device)
        logits = self.model(rows, attention_mask=torch.ones_like(rows), use_cache=False).logits[:, :4].float()
        first, second = logits - logits.mean(2, keepdim=True)
        return first, second

    def _packed_and_padded(self, ids: list[int]) -> tuple[Tensor, Tensor]:
        """The trial has a shared prompt, a shared beginning, and a completion that shares nothing."""
        spans = [(0, 4, 4, 6), (0, 4, 6, 7), (0, 3, 7, 12), (12, 14, 14, 16)]
        completions = [Completion(tuple(ids[a:b]), ids[c:d]) for a, b, c, d in spans]
        return self._packed(completions), self._padded(completions)

    def _rows(self, completions: Sequence[Completion]) -> Tensor:
        """Padding comes after the real tokens, so in a causal model it cannot affect them."""
        rows = [[*completion.prompt, *completion.ids[:-1]] for completion in completions]
        width = max(map(len, rows))
        return to_device([row + [0] * (width - len(row)) for row in rows], self.hardware.device)

    def _whole(self, completions: Sequence[Completion], ids: Tensor, temperature: float) -> tuple[Tensor, ...]:
        inputs, head = self._rows(completions), self.model.get_output_embeddings()
        # No logits are needed before the last token of the shortest prompt.
        trims = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        skipped = min(len(completion.prompt) for completion in completions) - 1 if trims else 0
        options = {"logits_to_keep": inputs.shape[1] - skipped} if trims else {}
        states: list[Tensor] = []
        with ExitStack() as hooks:
            if head is not None:
                hooks.enter_context(head.register_forward_pre_hook(lambda _, given: states.append(given[0])))
            logits = self.model(inputs, attention_mask=torch.ones_like(inputs), use_cache=False, **options).logits
        picked, entropies = [], []
        for chunk, chosen in zip(_scored(logits, completions, skipped).split(CHUNK), ids.split(CHUNK), strict=True):
            logp = (chunk.float() / temperature).log_softmax(1)
            picked.append(logp.gather(1, chosen))
            entropies.append(_Entropy.apply(logp))
        return (
            torch.cat(picked),
            torch.cat(entropies),
            *(_scored(x, completions, skipped) for x in states if x.ndim == 3),
        )


def _scored(padded: Tensor, completions: Sequence[Completion], skipped: int = 0) -> Tensor:
    """Take the positions that predict a completion's token from padded rows that lack their first `skipped`."""
    pairs = zip(padded, completions, strict=True)
    return torch.cat([row[len(one.prompt) - 1 - skipped :][: len(one.ids)] for row, one in pairs])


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
