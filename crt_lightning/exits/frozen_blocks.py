"""Skips the blocks under the first one that trains, since their output for a stored thought never changes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from crt_lightning.grpo.packing import Row
from crt_lightning.models.architecture import text_blocks
from crt_lightning.models.attention import agrees_with_plain_model

# Each with the flat positions of its tokens in a pass.
Placed = Sequence[tuple[Row, np.ndarray]]


class FrozenBlocks:
    """Keeps their output in host memory, up to `room` bytes. Every rank must build it.

    A skipped block's hooks still run, so ranks may differ in what they have kept.
    """

    def __init__(self, policy: PreTrainedModel, room: int) -> None:
        self._room, self._kept = room, dict[bytes, Tensor]()
        self._blocks = list(takewhile(_is_frozen, text_blocks(policy)))
        if not (self._blocks and _is_frozen(policy.get_input_embeddings()) and self._can_be_skipped(policy)):
            self._blocks = []

    def keeping(self, rows: Placed) -> AbstractContextManager[Any]:
        """Around one forward pass."""

        def keep(_block: nn.Module, _inputs: Any, output: Tensor) -> None:
            states = output.detach().flatten(0, 1)
            for row, places in rows:
                if _key(row) not in self._kept and (size := row.width * states[0].nbytes) <= self._room:
                    self._kept[_key(row)], self._room = states[places[: row.width]].cpu(), self._room - size

        return self._blocks[-1].register_forward_hook(keep) if self._blocks else nullcontext()

    def skipping_or_keeping(self, rows: Placed) -> AbstractContextManager[Any]:
        """Around one forward pass that holds nothing but these rows."""

        def restore(inputs: Tensor) -> Tensor:
            states = torch.zeros_like(inputs).flatten(0, 1)
            for row, places in rows:
                states[places] = self._kept[_key(row)].to(states)
            return states.view_as(inputs)

        has_all = self._blocks and all(_key(row) in self._kept for row, _ in rows)
        return self._skipped(restore) if has_all else self.keeping(rows)

    @contextmanager
    def _skipped(self, output_for: Callable[[Tensor], Tensor]) -> Iterator[None]:
        for block in self._blocks:
            block.forward = lambda hidden_states, *_, **__: hidden_states
        self._blocks[-1].forward = lambda hidden_states, *_, **__: output_for(hidden_states)
        try:
            yield
        finally:
            for block in self._blocks:
                del block.forward

    @torch.no_grad()
    def _can_be_skipped(self, policy: PreTrainedModel) -> bool:
        """In some models a block hands more than its output to later ones, such as its keys."""
        ids, outputs = torch.arange(4, device=policy.device)[None], []
        with self._blocks[-1].register_forward_hook(lambda _block, _inputs, states: outputs.append(states)):
            plain = policy(input_ids=ids, use_cache=False).logits

        def skipping() -> Tensor:
            with self._skipped(lambda inputs: outputs[0].view_as(inputs).view(*ids.shape, -1)):
                return policy(input_ids=ids, use_cache=False).logits

        return agrees_with_plain_model("Skipping the frozen blocks", skipping, plain)


def _key(row: Row) -> bytes:
    return row.input_ids.tobytes()


def _is_frozen(layer: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in layer.parameters())
