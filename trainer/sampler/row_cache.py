"""A transformers cache that rows can join and leave, whether a layer holds keys, a window of them, or a state.

The model sees what `generate` would show it for a batch that is padded on the left: each row's keys end in the same
column, and a mask hides the columns before the row began. A step writes one column, and copies nothing.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

SPARE_COLUMNS = 64  # Keys move to a new buffer once in this many steps.
# These layers of transformers hold nothing for a row but keys, values, and convolution and recurrent states.
KNOWN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer"}
KNOWN_LAYERS |= {"LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"}


class RowCache(DynamicCache):
    def __init__(self, example: DynamicCache, seats: int, dtype: torch.dtype) -> None:
        """`example` is a cache that the model has filled. Keys are held in `dtype`, to which attention rounds them."""
        super().__init__()
        self.layers = copy.deepcopy(example.layers)
        self.rows = self.width = 0  # The width is the length of the longest row.
        self.states = [held[name].new_zeros(seats, *held[name].shape[1:]) for held, name in _states(example)]
        self.columns = {place: _Columns(x, seats, dtype) for place, x in _keys_and_values(example)}
        for index, _ in self.columns:  # A model that reads these directly must fail, and not get the example's.
            self.layers[index].keys = self.layers[index].values = None

    def resize(self, rows: int, width: int) -> None:
        """Show the model the first `rows` rows, and their last `width` columns."""
        self.rows, self.width = rows, width
        for (held, name), state in zip(_states(self), self.states, strict=True):
            held[name] = state[:rows]  # The model updates this in place.

    def put(self, rows: slice, source: DynamicCache, place: int) -> None:
        """Give each of these rows a copy of the row at `place` in a cache that was padded on the left."""
        for (held, name), state in zip(_states(source), self.states, strict=True):
            state[rows] = held[name][place]
        for (index, kind), x in _keys_and_values(source):
            count = min(x.shape[2], visible := self._visible(index))
            self.columns[index, kind].last(self.rows, visible)[rows, :, visible - count :] = x[place, :, -count:]

    def move(self, source: int, target: int) -> None:
        for state in self.states:
            state[target] = state[source]
        for (index, _), columns in self.columns.items():
            held = columns.last(self.rows, self._visible(index))
            held[target] = held[source]

    def row_bytes(self, tokens: int) -> int:
        """Return the memory that a row takes while the longest has this many tokens."""
        keys = (one.bytes * (self._visible(index, tokens) + SPARE_COLUMNS) for (index, _), one in self.columns.items())
        return sum(keys) + sum(state[0].nbytes for state in self.states)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        held, visible = self.columns, self._visible(layer_idx)
        return held[layer_idx, "keys"].append(keys, visible), held[layer_idx, "values"].append(values, visible)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.width

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._visible(layer_idx) + query_length, self.width - self._visible(layer_idx)

    def _visible(self, index: int, width: int | None = None) -> int:
        """Count the earlier columns that a layer's next query can see."""
        width, window = width or self.width, getattr(self.layers[index], "sliding_window", None)
        return width if window is None else min(width, window - 1)


class _Columns:
    """One layer's keys or values [rows, heads, columns, head size], with room for more columns after `end`."""

    def __init__(self, example: Tensor, seats: int, dtype: torch.dtype) -> None:
        _, heads, _, size = example.shape
        self.buffer, self.end, self.seats = example.new_zeros(0, heads, 0, size, dtype=dtype), 0, seats
        self.bytes = heads * size * dtype.itemsize

    def last(self, rows: int, count: int) -> Tensor:
        """Return the last `count` columns of the first rows. A new buffer drops any columns before those."""
        room, heads, columns, size = self.buffer.shape
        if rows > room or not count <= self.end < columns:
            kept = self.buffer[:rows, :, max(0, self.end - count) : self.end]
            self.buffer = kept.new_zeros(min(2 * rows, self.seats), heads, count + SPARE_COLUMNS, size)
            self.buffer[: len(kept), :, count - kept.shape[2] : count], self.end = kept, count
        return self.buffer[:rows, :, self.end - count : self.end]

    def append(self, column: Tensor, earlier: int) -> Tensor:
        """Store a column, and return it after the `earlier` columns before it."""
        self.last(len(column), earlier)
        self.end += 1
        shown = self.buffer[: len(column), :, self.end - earlier - 1 : self.end]
        shown[:, :, -1:] = column
        return shown


def _keys_and_values(cache: DynamicCache) -> Iterator[tuple[tuple[int, str], Tensor]]:
    for index, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            yield from (((index, kind), getattr(layer, kind)) for kind in ("keys", "values"))


def _states(cache: DynamicCache) -> Iterator[tuple[dict[int, Tensor], int]]:
    """Yield each convolution or recurrent state, as the dict that holds it and its name there."""
    for layer in cache.layers:
        for held in (getattr(layer, kind, {}) for kind in ("conv_states", "recurrent_states")):
            yield from ((held, name) for name, state in held.items() if state is not None)
