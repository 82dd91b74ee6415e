"""Run the model for the built-in sampler: the prefill, and a decode step that never waits for the host."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.kernels.packing import Layout, pack
from trainer.kernels.protocol import Drawn, Kernels, Seats
from trainer.sampler.protocol import Sampling
from trainer.sampler.rows import Row
from trainer.sampler.weights import SamplingWeights
from trainer.types import Completion


class Shape(NamedTuple):
    """The size of the cache, or of the part of it that a step reads. `tokens` counts the drawn tokens of one row."""

    rows: int
    tokens: int
    slots: int


class Stepper:
    """Owns the KV cache, and the tensors on the device that describe each row."""

    def __init__(
        self, decoder: Kernels, weights: SamplingWeights, sampling: Sampling, size: Shape, lanes: int, prompt_room: int
    ) -> None:
        """Each slot holds a prompt of up to `prompt_room` tokens, which up to `lanes` rows may share."""
        self.decoder, self.weights, self.sampling, self.size = decoder, weights, sampling, size
        self.device = device = weights.embeddings.device
        own, prompts = (size.rows, size.tokens), (size.slots, prompt_room)
        self.cache = decoder.cache_type(decoder, len(weights.layers), own, prompts, device)
        # The inputs stay at fixed addresses, so that a CUDA graph can be replayed. `load` fills them.
        self.state = torch.zeros(5, size.rows, dtype=torch.long, device=device)
        self.readers = torch.zeros(size.slots, lanes, dtype=torch.long, device=device)
        self.prompt_lengths = torch.zeros(size.slots, dtype=torch.long, device=device)

    def prefill(self, prompts: dict[int, tuple[int, ...]]) -> None:
        """Cache each prompt in its slot, except for its last token, which is the first input of each of its rows."""
        for slot, prompt in prompts.items():
            self.prompt_lengths[slot] = len(prompt) - 1
        # `pack` makes inputs of all but a completion's last token, so a prompt's last token poses as the completion.
        stretches = {slot: Completion(p[:-1], [p[-1]]) for slot, p in prompts.items() if len(p) > 1}
        if not stretches:
            return
        layout = pack(list(stretches.values()), self.device)
        slots = torch.tensor([slot for slot, s in stretches.items() for _ in s.prompt], device=self.device)
        keys, positions = layout.keys, layout.positions[layout.keys]
        self._forward(layout, lambda layer, k, v: self.cache.store_prompt(layer, slots, positions, k[keys], v[keys]))

    def restore(self, rows: dict[int, Row]) -> None:
        """Cache the tokens that rows, given by place, already hold because they had to wait or are in a later turn."""
        layout = pack([Completion(row.request.prompt, row.ids) for row in rows.values()], self.device)
        ends = list(accumulate(layout.query_sizes))

        def store(layer: int, k: Tensor, v: Tensor) -> None:
            for (place, row), end in zip(rows.items(), ends, strict=True):
                self.cache.store_row(layer, place, k[end - len(row.ids) : end], v[end - len(row.ids) : end])

        self._forward(layout, store)

    def _forward(self, layout: Layout, store: Callable[[int, Tensor, Tensor], None]) -> None:
        """Run the layers over packed tokens, and hand each layer's keys and values to `store`."""

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            store(layer, k, v)
            return self.decoder.attend(layout, q, k, v)

        x, rotation = self.weights.embeddings[layout.ids].float(), self.decoder.rotation(layout.positions)
        self.decoder.run_layers(self.weights.layers, x, rotation, attend)

    def load(self, rows: Sequence[Row]) -> None:
        """Copy each row's input token, count, seed, slot and lane to the device. Any further rows are padding."""
        state = torch.zeros(self.state.shape, dtype=torch.long)
        state[:, : len(rows)] = torch.tensor(
            [((row.ids or row.request.prompt)[-1], len(row.ids), row.request.seed, row.slot, row.lane) for row in rows]
        ).T
        readers = torch.zeros(self.readers.shape, dtype=torch.long)
        readers[state[3, : len(rows)], state[4, : len(rows)]] = torch.arange(len(rows))
        self.state.copy_(state)
        self.readers.copy_(readers)

    def step(self, shape: Shape) -> Drawn:
        """Draw one token for each row, and make it the row's next input."""
        tokens, counts, seeds, slots, lanes = self.state[:, : shape.rows]
        seats = Seats(counts, slots, lanes, self.readers[: shape.slots], self.prompt_lengths[: shape.slots])
        metadata = self.cache.locate(seats, shape.tokens)
        x = self.weights.embeddings[tokens].float()
        rotation = self.decoder.rotation(self.prompt_lengths[slots] + counts)
        x = self.cache.decode(self.weights.layers, x, rotation, metadata)
        _, hidden = self.decoder.add_norm(x, None, self.weights.norm)
        logits = self.weights.products.product_fp32(hidden, self.weights.head)
        drawn = self.decoder.draw(logits, seeds, counts, self.sampling)
        tokens.copy_(drawn.token)
        counts.add_(1)
        return drawn


class GraphedStepper(Stepper):
    """Captures a CUDA graph for each shape of step, and replays it: one launch a token in place of several hundred."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()
        self.graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Drawn]] = {}

    def step(self, shape: Shape) -> Drawn:
        if shape in self.graphs:
            graph, outputs = self.graphs[shape]
            graph.replay()
            return Drawn(*(output.clone() for output in outputs))
        # A capture needs a warm-up, which serves as this call's real step. The capture itself runs nothing.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            drawn = super().step(shape)
        torch.cuda.current_stream().wait_stream(self.stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"):
            self.graphs[shape] = (graph, super().step(shape))
        return drawn
