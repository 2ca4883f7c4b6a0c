"""The rows that are being decoded, with their KV cache.

`RollingBatch` serves standard decoders. Rows join it while others are under way, and a prefix that prompts share is
computed once. `PaddedBatch` serves any model through Transformers' own cache, and takes rows only while it is empty.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from operator import eq
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel

from crt_lightning.base.console import tracked
from crt_lightning.sampling.torch.kv_cache import Kept, RowCache, Span, preallocate_layers

Prompt = tuple[int, ...]

# In tokens. It bounds the activations, and on a CPU the time between two signs of progress.
_PREFILLED_AT_ONCE = {"cpu": 2**9, "cuda": 2**14}


class Batch(ABC):
    """`logits` are those of each row's next token."""

    logits: Tensor
    takes_rows_under_way: bool

    @abstractmethod
    def add(self, prompts: Sequence[Prompt], kept: Sequence[Kept | None] = ()) -> None:
        """They become the last rows. `kept` is empty, or has for each of them any copy that it begins with."""

    def copy_of(self, row: int) -> Kept | None:
        """Of all that the row has read, if this kind of batch can take such a copy back."""
        return None

    @abstractmethod
    def keep(self, rows: np.ndarray) -> None:
        """Drop the other rows. These are in ascending order."""

    @abstractmethod
    def advance(self, tokens: Tensor) -> None: ...


class RollingBatch(Batch):
    """For a model that `takes_layouts`. Prompts should come sorted, since each shares only with the one before."""

    takes_rows_under_way = True

    def __init__(self, model: PreTrainedModel, rows: int, positions: int) -> None:
        self._model, self._device = model, model.device
        self.cache = RowCache(rows, positions)
        self._prompts: list[Prompt] = []
        self._lengths = np.zeros(0, dtype=np.int64)
        self._left_in_first_row: Prompt = ()  # when the batch has emptied

    def add(self, prompts: Sequence[Prompt], kept: Sequence[Kept | None] = ()) -> None:
        held, spans = len(self._prompts), []
        leaders: list[int] = []  # for each new row, the first with its prompt
        donor, known = (held - 1, self._prompts[-1]) if held else (0, self._left_in_first_row)
        for prompt, repeats in groupby(prompts):
            row = held + len(leaders)
            # The last token is always read, for its logits.
            if copy := kept[len(leaders)] if kept else None:
                self.cache.restore(row, copy)
            shared, donor = (copy.length, row) if copy else (_common_length(known, prompt[:-1]), donor)
            spans.append(Span(row, shared, len(prompt), donor))
            leaders += [row] * len(list(repeats))
            donor, known = row, prompt
        self._prompts += prompts
        passes = list(_in_passes(spans, _PREFILLED_AT_ONCE[self._device.type]))
        logits = torch.cat([self._read(some) for some in tracked(passes, "reading the prompts")])
        # The other responses to a prompt begin from a copy.
        self.cache.copy_rows(leaders, held, max(map(len, prompts)))
        logits = logits[np.unique(leaders, return_inverse=True)[1]]
        self.logits = torch.cat([self.logits, logits]) if held else logits
        self._lengths = np.append(self._lengths, [len(prompt) for prompt in prompts])

    def copy_of(self, row: int) -> Kept:
        return self.cache.copy_of(row, int(self._lengths[row]))

    def keep(self, rows: np.ndarray) -> None:
        self._left_in_first_row = self._prompts[0]
        self._prompts, self._lengths = [self._prompts[row] for row in rows], self._lengths[rows]
        self.cache.copy_rows(rows.tolist(), 0, self._lengths.max(initial=0))
        self.logits = self.logits[rows]

    def advance(self, tokens: Tensor) -> None:
        layout = self.cache.for_next_tokens(self._lengths, self._device)
        inputs = {"input_ids": tokens[:, None], "position_ids": layout.positions[:, None], "layout": layout}
        self.logits = self._model(**inputs, use_cache=False).logits[:, 0]
        self._lengths = self._lengths + 1

    def _read(self, spans: list[Span]) -> Tensor:
        """The logits of the prompts that end in this pass."""
        ids = [token for span in spans for token in self._prompts[span.row][span.start : span.stop]]
        positions = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        lasts = np.cumsum([span.stop - span.start for span in spans]) - 1
        output = self._model(
            input_ids=torch.tensor([ids], device=self._device),
            position_ids=torch.as_tensor(positions, device=self._device)[None],
            layout=self.cache.for_spans(spans),
            logits_to_keep=torch.as_tensor(lasts, device=self._device),
            use_cache=False,
        )
        return output.logits[0, : sum(span.stop == len(self._prompts[span.row]) for span in spans)]


def _common_length(first: Prompt, second: Prompt) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))


def _in_passes(spans: list[Span], budget: int) -> Iterator[list[Span]]:
    """A span that does not fit goes on in the next pass."""
    some: list[Span] = []
    room = budget
    for row, start, stop, donor in spans:
        while start < stop:
            end = min(stop, start + room)
            some.append(Span(row, start, end, donor))
            room, start, donor = room - (end - start), end, row
            if not room:
                yield some
                some, room = [], budget
    if some:
        yield some


@dataclass
class PaddedBatch(Batch):
    """Rows are padded on the left. `longest` holds back the positions of those that go on after they have finished.

    With `room`, the most tokens in a response, the cache is allocated once.
    """

    model: PreTrainedModel
    room: int | None = None
    longest: int | None = None
    _positions: Tensor = field(init=False)
    takes_rows_under_way = False

    def add(self, prompts: Sequence[Prompt], kept: Sequence[Kept | None] = ()) -> None:
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        ids = [torch.tensor(prompt, device=self.model.device) for prompt in distinct]
        input_ids = pad_sequence(ids, batch_first=True, padding_side="left")
        self._cache = DynamicCache(config=self.model.config)
        if self.room:
            preallocate_layers(self._cache, len(prompts), input_ids.shape[1] + self.room)
        # A model takes any keyword, and would ignore a cache that came under a name which it has dropped.
        takes_cache = "cache" in inspect.signature(self.model.forward).parameters
        self._cache_name = "cache" if takes_cache else "past_key_values"
        self._mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True, padding_side="left")
        self._forward(input_ids, (self._mask.cumsum(1) - 1).clamp(min=0))
        self.keep(np.array([distinct[prompt] for prompt in prompts]))

    def keep(self, rows: np.ndarray) -> None:
        kept = torch.as_tensor(rows, device=self.model.device)
        self._cache.reorder_cache(cast(torch.LongTensor, kept))
        self._mask, self._positions, self.logits = self._mask[kept], self._positions[kept], self.logits[kept]

    def advance(self, tokens: Tensor) -> None:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        positions = self._positions + 1
        self._forward(tokens[:, None], positions.clamp(max=self.longest - 1) if self.longest else positions)

    def _forward(self, input_ids: Tensor, positions: Tensor) -> None:
        output = self.model(
            input_ids=input_ids,
            attention_mask=self._mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: self._cache},
        )
        self._positions = positions[:, -1:]
        self.logits = output.logits[:, -1]
