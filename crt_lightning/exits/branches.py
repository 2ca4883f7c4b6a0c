"""Exits as branches off their thought, so that one forward pass scores the thought and reads all of its exits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from crt_lightning.exits.thought import Thought
from crt_lightning.grpo.packing import Predictions, lay_out, pack, predictions_in
from crt_lightning.models.attention import Layout, masked_attention


@dataclass(frozen=True, eq=False)
class Exit:
    """The first `place` tokens of a thought go on with the `forced` ones, and then with a `draft` of the answer.

    The likeliest token is read before each token of the draft and after its last, as in speculative decoding.
    """

    place: int
    forced: list[int]
    draft: list[int]

    @property
    def ids(self) -> list[int]:
        return self.forced + self.draft

    def greedy_answer(self, likeliest: list[int]) -> list[int]:
        """What greedy decoding would give, up to and including its first departure from the draft."""
        departures = (at for at, token in enumerate(self.draft) if likeliest[at] != token)
        return likeliest[: next(departures, len(self.draft)) + 1]


@dataclass(frozen=True, eq=False)
class Tree:
    """A row of a pass: a thought and then its exits. The targets are the thought's, and then those that are read.

    One that `is_lone_exit` ends the thought at its only exit, and is a plain sequence with no targets of the thought's.
    """

    thought: Thought
    exits: Sequence[Exit]
    is_lone_exit: bool = False

    @cached_property
    def input_ids(self) -> np.ndarray:
        return np.concatenate([self.thought.token_ids[: self._trunk], *(each.ids for each in self.exits)])

    @property
    def width(self) -> int:
        return len(self.input_ids)

    @cached_property
    def trained(self) -> np.ndarray:
        ends = self._trunk + np.cumsum([len(each.ids) for each in self.exits])
        read = [np.arange(end - len(each.draft), end + 1) for each, end in zip(self.exits, ends, strict=True)]
        return np.concatenate(read if self.is_lone_exit else [self.thought.trained, *read])

    @cached_property
    def targets(self) -> np.ndarray:
        own = np.zeros(0, np.int64) if self.is_lone_exit else self.thought.targets
        return np.concatenate([own, np.zeros(len(self.trained) - len(own), np.int64)])

    @property
    def is_read(self) -> np.ndarray:
        """Of each target."""
        return np.arange(len(self.targets)) >= (0 if self.is_lone_exit else len(self.thought.targets))

    def unbranched(self) -> Iterator["Tree"]:
        """For a model that takes no layouts. Each exit then reads the thought again."""
        yield Tree(self.thought, ())
        yield from (Tree(self.thought, [each], is_lone_exit=True) for each in self.exits)

    @property
    def _trunk(self) -> int:
        return self.exits[0].place if self.is_lone_exit else self.thought.width


def lay_out_trees(trees: Sequence[Tree], packed: bool, device: torch.device) -> Predictions:
    """Packed, the thoughts lie as in any pass, and all their exits follow."""
    if not (packed and any(tree.exits for tree in trees)):
        return lay_out(trees, packed, device)
    inputs, trunks = pack([tree.thought for tree in trees], device)
    size, places, forks = inputs["input_ids"].shape[1], [], []
    for tree, trunk in zip(trees, trunks, strict=True):
        places.append(np.append(trunk, np.arange(size, size := size + tree.width - len(trunk))))
        forks += [_Fork.of(tree, places[-1], device)] if tree.exits else []
    ids = torch.tensor([[token for tree in trees for each in tree.exits for token in each.ids]], device=device)
    branched = {
        "input_ids": torch.cat([inputs["input_ids"], ids], 1),
        "position_ids": torch.cat([inputs["position_ids"], *(fork.positions[None] for fork in forks)], 1),
        "layout": _Branched(inputs["layout"], forks),
    }
    return predictions_in(branched, trees, places)


@dataclass(frozen=True)
class _Fork:
    """What the tokens of one thought's exits attend to. They are the last of `places`, which are in the packed row."""

    places: Tensor
    key_positions: Tensor
    is_seen: Tensor  # [tokens of the exits, places]

    @classmethod
    def of(cls, tree: Tree, places: np.ndarray, device: torch.device) -> "_Fork":
        trunk, sizes = np.arange(tree.thought.width), [len(each.ids) for each in tree.exits]
        owners, forks = np.repeat(np.arange(len(sizes)), sizes), np.repeat([each.place for each in tree.exits], sizes)
        positions = np.concatenate([trunk, *(each.place + np.arange(len(each.ids)) for each in tree.exits)])
        is_seen = np.hstack([trunk < forks[:, None], np.tril(owners == owners[:, None])])
        return cls(*(torch.as_tensor(each, device=device) for each in (places, positions, is_seen)))

    @property
    def positions(self) -> Tensor:
        return self.key_positions[-len(self.is_seen) :]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        mask = self.is_seen & (self.positions[:, None] - self.key_positions < window) if window else self.is_seen
        queries = query[:, :, self.places[-len(mask) :]]
        return masked_attention(queries, key[:, :, self.places], value[:, :, self.places], mask, scale).transpose(1, 2)


@dataclass(frozen=True)
class _Branched:
    thoughts: Layout
    forks: list[_Fork]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        parts: list[Layout | _Fork] = [self.thoughts, *self.forks]
        return torch.cat([part.attend(query, key, value, scale, window) for part in parts], 1)
