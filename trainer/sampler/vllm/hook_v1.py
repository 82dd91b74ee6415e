"""Hand each step's logits to `Draws`. vLLM imports this for its V1 model runner, which needs no Triton."""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates


class Hook(LogitsProcessor):
    def __init__(self, *_: Any) -> None:
        self.rows: dict[int, tuple[dict[str, Any], list[int]]] = {}  # Each has our arguments and vLLM's list of ids.

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        process_dict_updates(
            self.rows, batch_update, lambda params, _, ids: (params.extra_args, ids) if params.extra_args else None
        )

    def apply(self, logits: Tensor) -> Tensor:
        if not self.rows:  # vLLM is warming up.
            return logits
        # A row that is still in its prefill draws too, but its first real draw then overwrites the result.
        rows = [self.rows[place] for place in range(len(logits))]
        seats, counts = np.array([(ours["seat"], len(ids)) for ours, ids in rows]).T
        return rows[0][0]["draws"].choose(logits, seats, counts)
