"""Hand each step's logits to `Draws`. vLLM imports this for its V2 model runner, which GPUs use."""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from trainer.sampler.vllm.draws import Draws


class Hook(LogitsProcessor):
    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self.states = req_states
        self.seats = np.zeros(req_states.max_num_reqs, np.int64)  # This maps vLLM's slots to our seats.
        self.draws: Draws | None = None

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        ours = sampling_params.extra_args  # vLLM's warm-up requests have none.
        if ours:
            self.draws, self.seats[req_idx] = ours["draws"], ours["seat"]
        return bool(ours)

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        if self.draws is None:
            return logits
        slots = ctx.idx_mapping_np
        seen = ctx.seq_lens_upper_bound_np[: len(slots)]
        # After a pre-emption the prefill covers the tokens already drawn as well.
        counts = np.where(seen < self.states.prefill_len.np[slots], -1, seen - self.states.prompt_len.np[slots])
        return self.draws.choose(logits, self.seats[slots], counts)
