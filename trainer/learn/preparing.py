"""Show a method many completions at once, so that it can compute what a single micro-batch cannot."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from rewards.errors import UserError
from rewards.user_code.blame import describe
from trainer.learn.micro_batches import IDLE, MicroBatcher
from trainer.methods.protocol import Method, uses_hidden
from trainer.model.collate import collate
from trainer.model.policy import Policy
from trainer.system.hardware import is_out_of_memory
from trainer.types import Batch, Completion, Scores, trained_batch, trained_only


def prepare(method: Method, hook: str, given: Sequence[Completion], policy: Policy, batcher: MicroBatcher) -> None:
    """Call `prepare_rollout` or `prepare_update`, and give each completion its share of the values that come back."""
    completions = [completion for completion in dict.fromkeys(given) if completion.trained_tokens]
    if not completions:
        return
    whole = trained_batch(collate(completions, torch.device("cpu")))

    def measure(function: Callable[[Scores, Batch], Tensor]) -> Tensor:
        faults: list[str] = []  # A rank on which the function fails must keep step with the others to the end.

        def forward(part: list[Completion], batch: Batch) -> Tensor:
            scores = policy.score(part, batch, uses_hidden(method))
            if part[0] is IDLE:
                return scores.logp
            try:
                values = function(*trained_only(scores, batch))
                if not isinstance(values, Tensor) or values.shape[:1] != (sum(one.trained_tokens for one in part),):
                    raise ValueError("it must return a tensor with one row for each token")
            except Exception as error:
                if isinstance(error, RuntimeError) and is_out_of_memory(error):
                    raise
                faults.append(describe(error))
                return scores.logp
            if batch.trained is None:
                return values
            rows = values.new_zeros(len(batch.tokens), *values.shape[1:])
            return rows.index_put_((batch.trained,), values)

        rows = batcher.token_values(completions, policy, forward)
        if fault := batcher.ranks.first(next(iter(faults), None)):
            raise UserError(f"the function that the method's {hook}() gave to measure failed: {fault}")
        return torch.cat([completion.of_trained(rows[completion]) for completion in completions])

    with torch.no_grad():
        found = getattr(method, hook)(whole, measure)
    if not isinstance(found, Mapping):
        raise UserError(f"the method's {hook}() must return a dict of tensors, not {type(found).__name__}")
    for name, values in found.items():
        if not isinstance(values, Tensor) or values.shape[:1] != whole.tokens.shape:
            raise UserError(
                f"the method's {hook}() must give {name!r} one row for each of the {len(whole.tokens)} tokens; "
                "batch.spread() turns completion values into token values"
            )
        for completion, own in zip(completions, values.cpu().split(whole.lengths.tolist()), strict=True):
            completion.extra = completion.extra | {name: completion.for_all_tokens(own)}
