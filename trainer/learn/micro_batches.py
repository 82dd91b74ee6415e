"""Run completions through the policy in micro-batches that fit in memory. Each rank takes its share."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from rewards.errors import UserError
from trainer.config import Config
from trainer.kernels.choice import pass_tokens
from trainer.kernels.packing import packed_sizes
from trainer.learn.batching import split_micro_batches
from trainer.model.collate import collate
from trainer.model.policy import Policy
from trainer.system.hardware import is_out_of_memory
from trainer.system.ranks import Ranks
from trainer.types import Batch, Completion

log = logging.getLogger(__name__)
T = TypeVar("T")

PASS_TOKENS = {"cpu": 1536, "cuda": 4096}
HELD_BYTES = 2**24  # Token values wait on the device until there are this many bytes of them.
IDLE = Completion((0,), [0])  # This fills a micro-batch that a rank runs only to keep step with the others.


class MicroBatcher:
    def __init__(self, ranks: Ranks, tokens: int) -> None:
        self.ranks = ranks
        self.asked_tokens = tokens
        self.tokens = tokens  # This is halved whenever memory runs out.

    def split(self, completions: Sequence[Completion], policy: Policy, exact: bool = False) -> list[list[Completion]]:
        """Return this rank's micro-batches. Their size counts the padding, if the forward pass has any."""
        packs = policy.packs(exact)
        sizes = packed_sizes(completions) if packs else [len(one.prompt) + len(one.ids) for one in completions]
        parts = split_micro_batches(self.ranks.share(completions, sizes), self.tokens, packs)
        if self.ranks.sharded:  # Each forward pass gathers weights from every rank, so all must run equally many.
            most = max(self.ranks.gather(len(parts)))
            parts += [[IDLE]] * (most - len(parts))
        return parts

    def run(self, work: Callable[[], T]) -> list[T]:
        """Return each rank's result of `work`, which begins again with smaller micro-batches if memory runs out."""
        return self.ranks.gather(self._within_memory(work))

    def log_probabilities(
        self, completions: Sequence[Completion], policy: Policy, exact: bool = False
    ) -> dict[Completion, Tensor]:
        """`exact` asks for values that are free of half precision's rounding, which costs several times as much."""

        def score(part: list[Completion], batch: Batch) -> Tensor:
            return policy.exact_logp(part, batch.tokens) if exact else policy.score(part, batch).logp

        return self.token_values(completions, policy, score, exact)

    @torch.no_grad()
    def token_values(
        self,
        completions: Sequence[Completion],
        policy: Policy,
        forward: Callable[[list[Completion], Batch], Tensor],
        exact: bool = False,
    ) -> dict[Completion, Tensor]:
        """Run `forward` on each micro-batch, and give every rank the values of all the completions."""
        unique = list(dict.fromkeys(completions))

        def work() -> list[Tensor]:
            results = TokenValues()
            for part in self.split(unique, policy, exact):
                values = forward(part, collate(part, policy.hardware.device))
                if part[0] is not IDLE:
                    results.add(values, part)
            return results.by_completion()

        every_row = [row for rows in self.run(work) for row in rows]
        return dict(zip(unique, every_row, strict=True))

    def _within_memory(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.ranks.sharded or self.tokens == 1:  # Sharded ranks are stuck in a collective operation.
                    raise UserError(
                        f"out of memory with train.micro_batch_tokens={self.tokens}; lower it, shorten "
                        "the sequences, or set hardware.gradient_checkpointing=true or adapter=lora"
                    ) from error
            self.tokens //= 2
            log.warning("Out of memory: going on with train.micro_batch_tokens=%d", self.tokens)
            torch.cuda.empty_cache()


def build_micro_batcher(policy: Policy, config: Config, ranks: Ranks) -> MicroBatcher:
    """Size the micro-batches by `train.micro_batch_tokens`, else by the hardware's preset, else by the device."""
    # The plain path keeps more for each token, and a sharded run cannot halve a micro-batch that proves too large.
    preset = config.hardware.pass_tokens if policy.fast and not ranks.sharded else None
    usual = pass_tokens(policy.hardware) or PASS_TOKENS[policy.hardware.device.type]
    return MicroBatcher(ranks, config.train.micro_batch_tokens or preset or usual)


class TokenValues:
    """Gathers the token values of many micro-batches, and fetches them together, since a fetch waits for the device."""

    def __init__(self) -> None:
        self.held: list[Tensor] = []
        self.lengths: list[int] = []  # These are the lengths of the completions whose values are held.
        self.fetched: list[Tensor] = []

    def add(self, values: Tensor, completions: Sequence[Completion]) -> None:
        kinds = {(part.shape[1:], part.dtype, part.device) for part in (values, *self.held[-1:])}
        if len(kinds) > 1 or sum(part.nbytes for part in self.held) > HELD_BYTES:
            self._fetch()
        self.held.append(values.detach().contiguous())  # A view could keep a much larger tensor alive.
        self.lengths += [len(completion.ids) for completion in completions]

    def by_completion(self) -> list[Tensor]:
        """Return one CPU tensor for each completion so far."""
        self._fetch()
        return self.fetched

    def _fetch(self) -> None:
        if self.held:  # Each row is copied, because a view would take all the others with it to another rank.
            self.fetched += [row.clone() for row in torch.cat(self.held).cpu().split(self.lengths)]
        self.held, self.lengths = [], []
