"""The two earlier policies that a loss compares with: `old`, and the KL penalty's reference.

A log ratio must not be the difference of two forward passes in half precision, whose rounding would swamp it. So in
half precision the ratio is computed on its own, and subtracted from the training forward pass's log-probability to
give the earlier one. The rounding then cancels in `scores.logp - batch.old_logp` and `scores.logp - batch.ref_logp`.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from rewards.errors import UserError
from trainer.learn.micro_batches import MicroBatcher
from trainer.model.collate import collate
from trainer.model.fast.change import Snapshot
from trainer.model.policy import Policy
from trainer.system.transfers import to_device
from trainer.types import Batch, Completion, Scores


def carries_changes(policy: Policy) -> bool:
    """Say whether the policy's log ratios come from a change pass, which needs no reference model."""
    return policy.fast and policy.hardware.precision != "fp32"


def _snapshot(policy: Policy, compact: bool = False) -> Snapshot:
    try:
        return Snapshot(policy.model, compact)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "out of memory for a copy of the trainable weights, which several updates a rollout or a KL penalty need; "
            "use adapter=lora or hardware.strategy=fsdp2, or train.minibatches=1 without kl.beta"
        ) from error


class EarlierPolicies:
    """How a log ratio is found depends on the policy.

    - In fp32, the completions are scored under the earlier weights, and keep those scores.
    - In half precision on the plain path, exact forward passes score them, under the earlier and the present weights.
    - In half precision on the fast path, the earlier weights are kept, and a change pass measures the change since.
    """

    def __init__(self, policy: Policy, batcher: MicroBatcher, penalised: bool = False, reference: Policy | None = None):
        """`penalised` says that there is a KL penalty. The policy must then still have its starting weights."""
        self.policy, self.batcher = policy, batcher
        self.half, self.carried = policy.hardware.precision != "fp32", carries_changes(policy)
        self.reference = reference  # None stands for the policy with its adapter switched off.
        self.start = _snapshot(policy, compact=True) if penalised and self.carried else None
        self.forget_rollout()

    def forget_rollout(self) -> None:
        self.has_old = False
        self.old: Snapshot | None = None
        self.from_reference: dict[Completion, Tensor] = {}  # In half precision, this holds log old - log ref.

    def keep_reference(self, completions: Sequence[Completion]) -> None:
        """Compare the completions with the reference. The weights must still be those that began the step."""
        if start := self.start:
            self.from_reference = self.batcher.token_values(
                completions, self.policy, lambda part, batch: self.policy.change_since(start, part, batch.tokens)
            )
            return
        with nullcontext() if self.reference else self.policy.adapter_off():
            scored = self.batcher.log_probabilities(completions, self.reference or self.policy, exact=self.half)
        for completion, logp in scored.items():
            completion.ref_logp = logp
        if self.half:
            for completion, logp in self.batcher.log_probabilities(completions, self.policy, exact=True).items():
                completion.old_logp, self.from_reference[completion] = logp, logp - scored[completion]

    def keep_old(self, completions: Sequence[Completion], in_next_update: Collection[Completion] = ()) -> None:
        """Remember `old` for these completions. The weights must still be those that began the step."""
        self.has_old = self.has_old or bool(completions)
        if self.carried:
            if self.has_old and self.old is None:
                self.old = _snapshot(self.policy)
            return
        free = () if self.half else in_next_update  # `keep_updated` takes these from the update itself.
        missing = [c for c in completions if c not in free and c.old_logp is None]
        for completion, logp in self.batcher.log_probabilities(missing, self.policy, exact=self.half).items():
            completion.old_logp = logp

    def keep_updated(self, scored: Mapping[Completion, Tensor]) -> None:
        """In fp32, the first update's own scores serve as `old` when its completions return in later epochs."""
        if not self.half:
            for completion, logp in scored.items():
                completion.old_logp = logp

    def score(self, completions: Sequence[Completion], on_policy: bool, hidden: bool = False) -> tuple[Scores, Batch]:
        """Make the forward pass of a micro-batch. `on_policy` says that the weights have not moved in this step."""
        policy, batch = self.policy, collate(completions, self.policy.hardware.device)
        ratio = None  # This is found first, while no activations take up memory.
        if self.half and self.has_old and not on_policy:
            if self.old:
                ratio = policy.change_since(self.old, completions, batch.tokens)
            else:
                ratio = policy.exact_logp(completions, batch.tokens) - batch.old_logp
        scores = policy.score(completions, batch, hidden)
        if on_policy:
            batch = replace(batch, old_logp=scores.logp.detach())
        elif ratio is not None:
            batch = replace(batch, old_logp=scores.logp.detach() - ratio)
        if completions[0] in self.from_reference:
            from_reference = torch.cat([self.from_reference[completion] for completion in completions])
            batch = replace(batch, ref_logp=batch.old_logp - to_device(from_reference, batch.old_logp.device))
        return scores, batch
