"""Lays a micro-batch's sequences out as the model's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crt_lightning._attention import Layout
from crt_lightning.grpo._micro_batches import Trajectory, common_length

# A block of attention takes rows down to this share of its longest.
_SHORTEST_IN_BLOCK = 0.8
# One token that predicts nothing, for a rank that has no work.
_FILLER = Trajectory(torch.zeros(1, dtype=torch.long), torch.zeros(0, dtype=torch.long), torch.zeros(0), 0.0)


@dataclass(frozen=True)
class MicroBatch:
    """Which positions count comes from the lengths, never from the pad id, which may be the end token."""

    inputs: dict[str, Any]  # the model's arguments
    predictors: Tensor  # [positions]; the flat positions of the input that predict a response's token
    predictor_of: Tensor  # [tokens]; an index into `predictors`
    targets: Tensor  # [tokens]
    advantages: Tensor  # [tokens]
    sampler_log_probs: Tensor  # [tokens]


def collate(rows: Sequence[Trajectory], packed: bool, device: torch.device) -> MicroBatch:
    rows = rows or [_FILLER]
    inputs, places = (_pack if packed else _pad)(rows, device)
    predicting = [place[len(place) - len(row.response_ids) :] for row, place in zip(rows, places, strict=True)]
    predictors, predictor_of = np.unique(np.concatenate(predicting), return_inverse=True)
    advantages = np.repeat([row.advantage for row in rows], [len(row.response_ids) for row in rows])
    return MicroBatch(
        inputs,
        torch.as_tensor(predictors, device=device),
        torch.as_tensor(predictor_of, device=device),
        targets=torch.cat([row.response_ids for row in rows]).to(device),
        advantages=torch.as_tensor(advantages, dtype=torch.float32, device=device),
        sampler_log_probs=torch.cat([row.sampler_log_probs for row in rows]).to(device),
    )


def _pad(rows: Sequence[Trajectory], device: torch.device) -> tuple[dict[str, Any], list[np.ndarray]]:
    """One sequence a row, padded on the right: causal attention never sees the padding, so no mask is needed."""
    ids = _padded([row.input_ids for row in rows])
    places = [index * ids.shape[1] + np.arange(row.width) for index, row in enumerate(rows)]
    return {"input_ids": torch.as_tensor(ids, device=device)}, places


def _pack(rows: Sequence[Trajectory], device: torch.device) -> tuple[dict[str, Any], list[np.ndarray]]:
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
