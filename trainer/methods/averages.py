"""Each token's weight in an update. It is fixed before the update is split, so the split cannot change it."""

from collections.abc import Sequence

from trainer.methods.arguments import check_choice
from trainer.methods.protocol import AVERAGES


def token_weights(average: str, lengths: Sequence[int], max_new_tokens: int) -> list[float]:
    """Return the weight of one token of each completion. `lengths` counts the trained tokens on all the ranks.

    A completion with no trained tokens gets 0 and stays out of the denominators.
    """
    check_choice("average", average, AVERAGES)
    completions = sum(length > 0 for length in lengths)
    if average == "sequence":
        return [1 / (completions * length) if length else 0.0 for length in lengths]
    denominator = {"token": sum(lengths), "budget": completions * max_new_tokens, "sum": completions}[average]
    return [1 / denominator if length else 0.0 for length in lengths]
