"""KV caches that are allocated once. The stock one copies itself for every token."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import DynamicCache, DynamicLayer, PreTrainedConfig

from crt_lightning.base.errors import require
from crt_lightning.models.attention import causal_attention

_CLEARED_AT_ONCE = 64  # positions
_WORTH_A_CALL = 4096  # cached positions that attention is spared


class Span(NamedTuple):
    """Positions of a row's prompt that one pass reads. Those before them are the same as in the `donor` row."""

    row: int
    start: int
    stop: int
    donor: int


class Kept(NamedTuple):
    """A copy of a row's first `length` positions, from each table of the cache."""

    length: int
    tables: list[Tensor]


class RowCache:
    """Each row's keys and values from position 0, as [rows, heads, positions, head size] for each call of attention.

    A pass uses it through a layout, from `for_spans` or `for_next_tokens`.
    """

    def __init__(self, rows: int, positions: int) -> None:
        self._rows, self._positions, self._cleared = rows, positions, 0
        self._layers: list[list[Tensor]] = []

    @property
    def bytes_a_position(self) -> int:
        return sum(table[0, :, 0].nbytes for layer in self._layers for table in layer)

    def for_spans(self, spans: Sequence[Span]) -> "_Reading":
        self._clear_to(max(span.stop for span in spans))
        return _Reading(self, spans)

    def for_next_tokens(self, lengths: np.ndarray, device: torch.device) -> "_Stepping":
        self._clear_to(lengths.max() + 1)
        return _Stepping(self, lengths, device)

    def copy_rows(self, sources: list[int], first: int, positions: int) -> None:
        """To the rows from `first` on."""
        moves = [(target, source) for target, source in enumerate(sources, first) if target != source]
        if moves:
            targets, origins = torch.tensor(moves, device=self._layers[0][0].device).T
            for table in (table[:, :, :positions] for layer in self._layers for table in layer):
                table.index_copy_(0, targets, table.index_select(0, origins))

    def copy_of(self, row: int, length: int) -> Kept:
        return Kept(length, [table[row, :, :length].clone() for layer in self._layers for table in layer])

    def restore(self, row: int, kept: Kept) -> None:
        for table, states in zip((table for layer in self._layers for table in layer), kept.tables, strict=True):
            table[row, :, : kept.length] = states

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if index == len(self._layers):
            shapes = ((self._rows, each.shape[1], self._positions, each.shape[3]) for each in (key, value))
            self._layers.append([key.new_empty(shape) for shape in shapes])
            for table in self._layers[index]:
                table[:, :, : self._cleared] = 0
        return self._layers[index]

    def _clear_to(self, position: int) -> None:
        """A mask cannot hide NaN. Clearing only as rows grow leaves the rest of a CPU's memory untouched."""
        if position > self._cleared:
            start, self._cleared = self._cleared, position + _CLEARED_AT_ONCE
            for table in (table for layer in self._layers for table in layer):
                table[:, :, start : self._cleared] = 0


class _Reading:
    """The layout of one row that holds spans of several prompts."""

    def __init__(self, cache: RowCache, spans: Sequence[Span]) -> None:
        self._cache, self._spans, self._calls = cache, spans, count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        tables, outputs = self._cache.layer(next(self._calls), key, value), []
        sizes = [span.stop - span.start for span in self._spans]
        parts = zip(self._spans, *(states.split(sizes, 2) for states in (query, key, value)), strict=True)
        for (row, start, stop, donor), queries, *new in parts:
            for table, states in zip(tables, new, strict=True):
                if donor != row:
                    table[row, :, :start] = table[donor, :, :start]
                table[row, :, start:stop] = states[0]
            keys, values = (table[row : row + 1, :, :stop] for table in tables)
            outputs.append(causal_attention(queries, keys, values, scale, window).transpose(1, 2))
        return torch.cat(outputs, 1)


class _Stepping:
    """The layout of one new token for each row."""

    def __init__(self, cache: RowCache, lengths: np.ndarray, device: torch.device) -> None:
        self._cache, self._lengths, self._calls = cache, lengths, count()
        self.positions, self._rows = torch.as_tensor(lengths, device=device), torch.arange(len(lengths), device=device)
        self._runs: dict[int | None, list[tuple[slice, slice, Tensor | None]]] = {}  # by window

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        keys, values = self._cache.layer(next(self._calls), key, value)
        keys[self._rows, :, self.positions], values[self._rows, :, self.positions] = key[:, :, 0], value[:, :, 0]
        if window not in self._runs:
            self._runs[window] = [self._reach(rows, window, query.dtype) for rows in _of_like_length(self._lengths)]
        # The heads that share a key stand where further positions would, so that it is read once for all of them.
        queries = query.reshape(len(query), key.shape[1], -1, query.shape[3])
        outputs = [
            scaled_dot_product_attention(queries[rows], keys[rows, :, seen], values[rows, :, seen], bias, scale=scale)
            for rows, seen, bias in self._runs[window]
        ]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).reshape(len(query), 1, query.shape[1], -1)

    def _reach(self, rows: slice, window: int | None, dtype: torch.dtype) -> tuple[slice, slice, Tensor | None]:
        """The positions that any of these rows sees, and what hides the others from each."""
        shortest, longest = int(self._lengths[rows].min()), int(self._lengths[rows].max())
        seen = slice(max(shortest + 1 - window, 0) if window else 0, longest + 1)
        if shortest == longest:
            return rows, seen, None
        ages = self.positions[rows, None] - torch.arange(seen.start, seen.stop, device=self.positions.device)
        is_seen = (ages >= 0) & (ages < (window or seen.stop))
        return rows, seen, is_seen.to(dtype).log_()[:, None, None]


def _of_like_length(lengths: np.ndarray) -> Iterator[slice]:
    """Runs of rows. Later rows joined later and are shorter, so they need not attend as far as the first."""
    reach = np.maximum.accumulate(lengths[::-1])[::-1]
    start = 0
    while start < len(lengths):
        spared = (reach[start] - reach[start:]) * np.arange(len(lengths) - start, 0, -1)
        stop = start + int(spared.argmax()) if spared.max() >= _WORTH_A_CALL else len(lengths)
        yield slice(start, stop)
        start = stop


def preallocate_layers(cache: DynamicCache, rows: int, positions: int) -> None:
    """Layers of other kinds, such as sliding windows, stay as Transformers makes them."""
    cache.layers = [
        _PreallocatedLayer(rows, positions) if type(layer) is DynamicLayer else layer for layer in cache.layers
    ]


def bytes_per_position(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """At most: layers with a window or a recurrent state are counted as if they kept every position."""

    def values(layer: PreTrainedConfig) -> int:
        require(hasattr(layer, "num_attention_heads"), "model.name: a model with no attention layer is not supported")
        heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
        return 2 * heads * (getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads)

    return sum(map(values, config.get_text_config().per_layer_config)) * dtype.itemsize


class _PreallocatedLayer(DynamicLayer):
    """`keys` and `values` are views of the filled corner of two buffers, [rows, heads, positions, head size]."""

    def __init__(self, rows: int, positions: int) -> None:
        super().__init__()
        self._rows, self._positions = rows, positions

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        super().lazy_initialization(key_states, value_states)
        self._buffers = [
            states.new_empty(self._rows, states.shape[1], self._positions, states.shape[3])
            for states in (key_states, value_states)
        ]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        return self._write(key_states, value_states, start=self.get_seq_length())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.keys is not None and self.values is not None:
            self._write(self.keys[beam_idx], self.values[beam_idx], start=0)

    def _write(self, keys: Tensor, values: Tensor, start: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (buffer[: len(keys), :, : start + keys.shape[2]] for buffer in self._buffers)
        self.keys[:, :, start:] = keys
        self.values[:, :, start:] = values
        return self.keys, self.values
