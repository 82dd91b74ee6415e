"""Turn the completions of a micro-batch into the flat tensors that the policy and the method read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.system.transfers import to_device
from trainer.types import Batch, Completion


def collate(completions: Sequence[Completion], device: torch.device) -> Batch:
    """Log-probabilities that were never computed, such as the sampler's in SFT, are NaN, so that any use shows."""
    lengths = torch.tensor([len(completion.ids) for completion in completions])
    total = int(lengths.sum())

    def join(name: str, missing: Tensor) -> Tensor:
        parts = [getattr(completion, name) for completion in completions]
        return to_device(missing if any(part is None for part in parts) else torch.cat(parts), device)

    def optional(name: str) -> Tensor | None:
        return None if getattr(completions[0], name) is None else join(name, unknown)

    unknown = torch.full((total,), torch.nan)
    masked = any(completion.trained_tokens < len(completion.ids) for completion in completions)
    flags = [flag for c in completions for flag in c.trained or [True] * len(c.ids)] if masked else None
    stale = any(completion.lag is not None for completion in completions)
    prepared = [name for name in completions[0].extra if all(name in c.extra for c in completions)]
    return Batch(
        tokens=to_device([token for completion in completions for token in completion.ids], device),
        lengths=to_device(lengths, device),
        owner=to_device(torch.repeat_interleave(lengths), device),
        advantages=to_device([completion.advantage for completion in completions], device),
        sampler_logp=join("sampler_logp", unknown),
        old_logp=join("old_logp", unknown),
        support_ids=join("support_ids", torch.zeros(total, 0, dtype=torch.long)),
        support_logp=join("support_logp", torch.zeros(total, 0)),
        ref_logp=optional("ref_logp"),
        trained=None if flags is None else to_device(flags, device),
        teacher_logp=optional("teacher_logp"),
        teacher_support_logp=optional("teacher_support_logp"),
        sampler_entropy=optional("token_entropies"),
        own_advantages=optional("token_advantages"),
        lag=to_device(torch.cat([token_lags(c) for c in completions]), device) if stale else None,
        extra={name: to_device(torch.cat([c.extra[name] for c in completions]), device) for name in prepared},
    )


def token_lags(completion: Completion) -> Tensor:
    return torch.zeros(len(completion.ids), dtype=torch.int32) if completion.lag is None else completion.lag


def trained_rows(completions: Sequence[Completion], device: torch.device) -> Tensor | None:
    """Index the tokens that carry loss, unless all do. To find them in `Batch.trained` would wait for a GPU."""
    if all(completion.trained_tokens == len(completion.ids) for completion in completions):
        return None
    flags = [flag for c in completions for flag in c.trained or [True] * len(c.ids)]
    return to_device(torch.tensor(flags).nonzero()[:, 0], device)
