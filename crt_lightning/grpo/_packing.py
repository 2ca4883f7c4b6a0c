"""Splits an update's sequences into micro-batches under a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Trajectory:
    prompt_ids: Tensor
    response_ids: Tensor
    sampler_log_probs: Tensor
    advantage: float

    @property
    def input_ids(self) -> Tensor:
        """The last token is predicted but predicts nothing, so it is no input."""
        return torch.cat([self.prompt_ids, self.response_ids[:-1]])

    @property
    def width(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids) - 1


@dataclass(frozen=True)
class MicroBatch:
    """One sequence a row, padded on the right: causal attention never sees the padding, so no mask is needed."""

    input_ids: Tensor  # [rows, width]
    predicts_response: Tensor  # [rows, width]; from the lengths, never from the pad id, which may be the end token
    targets: Tensor  # [tokens]
    advantages: Tensor  # [tokens]
    sampler_log_probs: Tensor  # [tokens]


def split_by_budget(trajectories: Sequence[Trajectory], token_budget: int) -> list[list[Trajectory]]:
    """Group similar lengths, at most `token_budget` tokens with padding. A longer sequence goes alone."""
    groups: list[list[Trajectory]] = []
    for trajectory in sorted(trajectories, key=lambda trajectory: -trajectory.width):
        if groups and (len(groups[-1]) + 1) * groups[-1][0].width <= token_budget:
            groups[-1].append(trajectory)
        else:
            groups.append([trajectory])
    return groups


def deal(trajectories: Sequence[Trajectory], token_budget: int, ranks: int) -> list[list[list[Trajectory]]]:
    """Each rank's micro-batches. All get the same number, and at least one, so some may be empty.

    Under FSDP a rank that ran fewer passes would leave the others waiting. And with no pass at all the optimiser
    would meet missing gradients where it should meet zeros.
    """
    longest_first = sorted(trajectories, key=lambda trajectory: -trajectory.width)
    shares = [split_by_budget(longest_first[rank::ranks], token_budget) for rank in range(ranks)]
    passes = max(1, *map(len, shares))
    return [share + [[]] * (passes - len(share)) for share in shares]


def collate(rows: Sequence[Trajectory], device: torch.device) -> MicroBatch:
    if not rows:  # one token that predicts nothing
        token, nothing = torch.zeros(1, 1, dtype=torch.long, device=device), torch.zeros(0, device=device)
        return MicroBatch(token, token.bool(), nothing.long(), nothing, nothing)
    predicts_response = [torch.arange(row.width) >= len(row.prompt_ids) - 1 for row in rows]
    return MicroBatch(
        input_ids=pad_sequence([row.input_ids for row in rows], batch_first=True).to(device),
        predicts_response=pad_sequence(predicts_response, batch_first=True).to(device),
        targets=torch.cat([row.response_ids for row in rows]).to(device),
        advantages=torch.cat([torch.full(row.response_ids.shape, row.advantage) for row in rows]).to(device),
        sampler_log_probs=torch.cat([row.sampler_log_probs for row in rows]).to(device),
    )
