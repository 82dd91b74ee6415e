"""The KV cache in the compute type, read by one kernel that stops at each row's own length."""

from __future__ import annotations

from torch import Tensor

from trainer.native.decoder import NativeDecoder
from trainer.sampler.cache import Cache, Reach


class NativeCache(Cache):
    decoder: NativeDecoder

    def attend(self, layer: int, reach: Reach, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert reach.prompt_lengths is not None
        library, own, prompts, output = self.decoder.library, self.own[layer], self.prompts[layer], q.new_empty(q.shape)
        library(
            "decode",
            *(*library.strided(q), *library.strided(k), *library.strided(v)),
            *(own, own.shape[1], own.shape[3], prompts, prompts.shape[1], prompts.shape[3]),
            *(reach.prompt_lengths, reach.slots, reach.counts, q.shape[0], output),
        )
        return output
