"""A draft is a completion in the making. It grows by the sampler's tokens, and in an episode by the answers too."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from trainer.sampler import Request, Sampler, Sampling
from trainer.types import Completion

# These tensors of a completion have a row for each token. The tokens of an answer get the blank value.
BLANKS = {"sampler_logp": math.nan, "token_entropies": math.nan, "support_ids": 0, "support_logp": math.nan}
KEPT = ("ids", "trained", "truncated", "sampler_entropy", "versions")


@dataclass(eq=False)
class Draft:
    request: Request  # This asks the sampler for the tokens that come next.
    whole: Completion = field(init=False)  # This holds everything so far.
    done: bool = False

    def __post_init__(self) -> None:
        self.whole = Completion(self.request.prompt, [])

    @property
    def wants_tokens(self) -> bool:
        return not self.done and len(self.request.start) < self.request.end

    @property
    def behind(self) -> bool:
        """Whether the draft has yet to get as far as this step asks."""
        return self.wants_tokens

    def add_drawn(self, piece: Completion) -> bool:
        """Append the sampler's tokens, and say whether they end the turn. Otherwise the sampler has only paused."""
        whole, entropy = self.whole, piece.sampler_entropy
        whole.sampler_entropy = None if entropy is None else (whole.sampler_entropy or 0.0) + entropy
        self._append(piece, begun=self.request.begun + len(piece.ids))
        whole.truncated = piece.truncated and len(whole.ids) >= self.request.max_new_tokens
        return whole.truncated or not piece.truncated

    def add_answer(self, ids: list[int]) -> None:
        self._append(Completion(self.request.prompt, ids, trained=[False] * len(ids)), begun=0)

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps of the draft. The rest of its request follows from its problem."""
        kept = {name: getattr(self.whole, name) for name in (*BLANKS, *KEPT)}
        return {"done": self.done, "begun": self.request.begun, **kept}

    def load(self, state: dict[str, Any]) -> None:
        self.whole = Completion(self.request.prompt, **{name: state[name] for name in (*BLANKS, *KEPT)})
        self.done, self.request = state["done"], replace(self.request, start=tuple(state["ids"]), begun=state["begun"])

    def _append(self, piece: Completion, begun: int) -> None:
        whole = self.whole
        for name, blank in BLANKS.items():
            earlier, new = getattr(whole, name), getattr(piece, name)
            if earlier is not None:
                rows = earlier.new_full((len(piece.ids), *earlier.shape[1:]), blank) if new is None else new
                new = torch.cat([earlier, rows])
            setattr(whole, name, new)
        if whole.trained is not None:
            whole.trained += [True] * len(piece.ids) if piece.trained is None else piece.trained
        whole.ids += piece.ids
        self.request = replace(self.request, start=tuple(whole.ids), begun=begun)


def advance(sampler: Sampler, drafts: Sequence[Draft], sampling: Sampling) -> Iterator[Draft]:
    """Sample drafts of one turn as far as their requests allow, and yield those that end."""
    going = [draft for draft in drafts if draft.wants_tokens]
    for index, piece in sampler.generate([draft.request for draft in going], sampling):
        if (draft := going[index]).add_drawn(piece):
            draft.done = True
            yield draft
