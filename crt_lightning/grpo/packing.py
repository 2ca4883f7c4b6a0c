"""Shares an update's sequences among the ranks, splits each share into micro-batches, and lays those out as input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from crt_lightning.grpo.examples import Example
from crt_lightning.models.attention import Layout

# A block of attention takes rows down to this share of its longest.
_SHORTEST_IN_BLOCK = 0.8


class Row(Protocol):
    """A sequence to run the model on. Each of `targets` is predicted from as many tokens as `trained` says."""

    @property
    def input_ids(self) -> np.ndarray: ...
    @property
    def width(self) -> int: ...
    @property
    def trained(self) -> np.ndarray: ...
    @property
    def targets(self) -> np.ndarray: ...


_Row = TypeVar("_Row", bound=Row)


def deal(rows: Sequence[_Row], token_budget: int, ranks: int, packed: bool) -> list[list[list[_Row]]]:
    """Each rank's micro-batches. All get the same number, and at least one, so some may be empty.

    Under FSDP a rank that ran fewer passes would leave the others waiting. And with no pass at all the optimiser
    would meet missing gradients where it should meet zeros.
    """
    if packed:
        # In this order, neighbours have the longest beginnings in common.
        shares = _even_runs(sorted(rows, key=lambda row: row.input_ids.tobytes()), ranks)
    else:
        shares = [sorted(rows, key=lambda row: -row.width)[rank::ranks] for rank in range(ranks)]
    parts = [_split(share, token_budget, packed) for share in shares]
    passes = max(1, *map(len, parts))
    return [part + [[]] * (passes - len(part)) for part in parts]


def common_length(first: Row, second: Row) -> int:
    width = min(first.width, second.width)
    differs = first.input_ids[:width] != second.input_ids[:width]
    return int(differs.argmax()) if differs.any() else width


def _even_runs(rows: list[_Row], count: int) -> list[list[_Row]]:
    """Runs of neighbours, whose tokens differ by no more than two rows'."""
    widths = np.array([row.width for row in rows])
    places = (widths.cumsum() - widths / 2) * count // max(widths.sum(), 1)
    return [[rows[index] for index in np.flatnonzero(places == place)] for place in range(count)]


# Attention still sees each sequence whole, and keeps about this share of what a token costs in memory.
_COST_OF_A_SHARED_TOKEN = 1 / 8


def _split(rows: list[_Row], token_budget: int, packed: bool) -> list[list[_Row]]:
    """A sequence over the budget goes alone."""
    parts: list[list[_Row]] = []
    room = 0.0
    for row in rows:
        if parts and packed:
            room -= row.width - common_length(parts[-1][-1], row) * (1 - _COST_OF_A_SHARED_TOKEN)
        elif parts:
            room -= parts[-1][0].width  # it is padded to the longest
        if parts and room >= 0:
            parts[-1].append(row)
        else:
            parts.append([row])
            room = token_budget - row.width
    return parts


# One token that predicts nothing, for a rank that has no work.
_FILLER = Example(np.zeros(2, np.int64), np.zeros(2, bool), *np.zeros((3, 2), np.float32))


@dataclass(frozen=True)
class Predictions:
    """The tokens whose probabilities are wanted of a pass.

    Which positions count comes from the lengths, never from the pad id, which may be the end token.
    """

    inputs: dict[str, Any]  # the model's arguments
    places: Sequence[np.ndarray]  # for each row, the flat positions of its tokens in the input
    predictors: Tensor  # [positions]; the flat positions of the input that predict a target
    predictor_of: Tensor  # [tokens]; an index into `predictors`
    targets: Tensor  # [tokens]


@dataclass(frozen=True)
class MicroBatch(Predictions):
    """Each of these is [tokens], and as in `Example`."""

    is_sampled: Tensor
    sampler_log_probs: Tensor
    advantages: Tensor
    imitation: Tensor


def lay_out(rows: Sequence[Row], packed: bool, device: torch.device) -> Predictions:
    rows = rows or [_FILLER]
    inputs, places = (pack if packed else _pad)(rows, device)
    return predictions_in(inputs, rows, places)


def predictions_in(inputs: dict[str, Any], rows: Sequence[Row], places: Sequence[np.ndarray]) -> Predictions:
    predicting = [place[row.trained - 1] for row, place in zip(rows, places, strict=True)]
    predictors, predictor_of = np.unique(np.concatenate(predicting), return_inverse=True)
    arrays = predictors, predictor_of, np.concatenate([row.targets for row in rows])
    return Predictions(inputs, places, *(torch.as_tensor(each, device=inputs["input_ids"].device) for each in arrays))


def collate(rows: Sequence[Example], packed: bool, device: torch.device) -> MicroBatch:
    def of_trained_tokens(name: str) -> Tensor:
        values = [getattr(row, name)[row.trained] for row in rows or [_FILLER]]
        return torch.as_tensor(np.concatenate(values), device=device)

    own = map(of_trained_tokens, ("is_sampled", "sampler_log_probs", "advantages", "imitation"))
    return MicroBatch(*vars(lay_out(rows, packed, device)).values(), *own)


def _pad(rows: Sequence[Row], device: torch.device) -> tuple[dict[str, Any], list[np.ndarray]]:
    """One sequence a row, padded on the right: causal attention never sees the padding, so no mask is needed."""
    ids = _padded([row.input_ids for row in rows])
    places = [index * ids.shape[1] + np.arange(row.width) for index, row in enumerate(rows)]
    return {"input_ids": torch.as_tensor(ids, device=device)}, places


def pack(rows: Sequence[Row], device: torch.device) -> tuple[dict[str, Any], list[np.ndarray]]:
    """One row with no padding, in which a sequence shares whatever beginning it has in common with the one before."""
    places: list[np.ndarray] = []
    ids, positions, size = [], [], 0
    for index, row in enumerate(rows):
        shared = common_length(rows[index - 1], row) if index else 0
        own = np.arange(size, size := size + row.width - shared)
        places.append(np.concatenate([places[-1][:shared], own]) if index else own)
        ids.append(row.input_ids[shared:])
        positions.append(np.arange(shared, row.width))
    inputs = {
        "input_ids": torch.as_tensor(np.concatenate(ids), device=device)[None],
        "position_ids": torch.as_tensor(np.concatenate(positions), device=device)[None],
        "layout": _layout([place for place, own in zip(places, ids, strict=True) if len(own)], device),
    }
    return inputs, places


def _layout(places: list[np.ndarray], device: torch.device) -> Layout:
    groups: list[list[np.ndarray]] = []
    for place in sorted(places, key=lambda place: -len(place)):
        if not groups or len(place) < _SHORTEST_IN_BLOCK * len(groups[-1][0]):
            groups.append([])
        groups[-1].append(place)
    blocks = [_padded(group) for group in groups]
    tokens = np.concatenate([block.ravel() for block in blocks])
    # Padding repeats what stands earlier in its row, so it is never the first cell of a token.
    cells = np.unique(tokens, return_index=True)[1]
    shapes = [(len(block), block.shape[1]) for block in blocks]
    return Layout(shapes, torch.as_tensor(tokens, device=device), torch.as_tensor(cells, device=device))


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """Each row goes on with its own first value."""
    table = np.empty((len(rows), max(map(len, rows))), dtype=np.int64)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)], padded[len(row) :] = row, row[0]
    return table
