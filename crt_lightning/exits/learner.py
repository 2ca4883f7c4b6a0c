"""Runs the sharded policy over stored thoughts, to read their exits and its chances of stopping, or to train those."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from crt_lightning.base.console import tracked
from crt_lightning.base.ranks import on_every_rank, rank, world_size
from crt_lightning.exits.branches import Tree, lay_out_trees
from crt_lightning.exits.frozen_blocks import FrozenBlocks
from crt_lightning.exits.stopping import (
    chances_as_served,
    gains_from_stopping,
    gains_in_hindsight,
    losses,
    odds_of_stopping,
)
from crt_lightning.exits.thought import Excerpt, Thought
from crt_lightning.grpo.log_probs import log_probs_and_likeliest, response_log_probs
from crt_lightning.grpo.packing import Row, deal, lay_out
from crt_lightning.models.architecture import longrope_threshold
from crt_lightning.models.attention import takes_layouts
from crt_lightning.settings.decoding import Decoding

_Row = TypeVar("_Row", bound=Row)
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Learner:
    """Log-probabilities are at `temperature`. Every rank must make the same calls."""

    policy: PreTrainedModel
    frozen: FrozenBlocks
    temperature: float
    served: Decoding
    token_budget: int

    def read(self, trees: Sequence[Tree], title: str) -> list[tuple[np.ndarray, list[list[int]]]]:
        """For each thought, the log-probabilities of its `targets`, and the greedy answer at each of its exits."""
        packs, device = takes_layouts(self.policy), self.policy.device
        parts = [[tree] if packs else list(tree.unbranched()) for tree in trees]

        def read_some(some: list[Tree]) -> list[tuple[np.ndarray, list[list[int]]]]:
            batch = lay_out_trees(some, packs, device)
            is_read = torch.as_tensor(np.concatenate([np.zeros(0, bool), *(each.is_read for each in some)]))
            rows = [(tree.thought, at) for tree, at in zip(some, batch.places, strict=False) if not tree.is_lone_exit]
            with self.frozen.keeping(rows):
                scores, likeliest = log_probs_and_likeliest(self.policy, batch, self.temperature, is_read.to(device))
            tokens = iter(likeliest.tolist())
            answers = [
                [each.greedy_answer(list(islice(tokens, len(each.draft) + 1))) for each in tree.exits] for tree in some
            ]
            return list(zip(_split(scores, [(~tree.is_read).sum() for tree in some]), answers, strict=True))

        found = iter(self._of_each([row for rows in parts for row in rows], read_some, title))
        by_tree = [list(islice(found, len(rows))) for rows in parts]
        return [(own[0][0], [answer for _, answers in own for answer in answers]) for own in by_tree]

    @torch.no_grad()
    def log_probs_of_closing(self, thoughts: Sequence[Thought], title: str) -> list[np.ndarray]:
        """At each thought's boundaries."""

        def score_some(some: list[Excerpt]) -> list[np.ndarray]:
            return _split(self._scores(some), [len(each.targets) for each in some])

        return self._of_each([*map(Excerpt.of_closings, thoughts)], score_some, title)

    def chances(self, odds: np.ndarray) -> np.ndarray:
        return chances_as_served(odds, self.temperature, self.served)

    def accumulate_gradient(
        self,
        lessons: Sequence[tuple[Excerpt, np.ndarray]],
        backward: Callable[[Tensor], None],
        title: str,
        has_learnt: bool,
    ) -> dict[str, float]:
        """Each thought comes with a reward for each way in which it can end. Metrics are means over thoughts.

        Until the model `has_learnt`, going on is valued in hindsight. The original's own stops would undervalue it, and
        teach stopping everywhere, from which a model finds its way back only slowly.
        """
        own: Counter[str] = Counter()
        rewards = dict(lessons)
        for excerpts in self._passes(list(rewards), title):
            scores = self._scores(excerpts)
            parts = _split(scores, [len(row.targets) for row in excerpts])
            gains = [
                gains_from_stopping(self.chances(odds_of_stopping(row.thought, part)), rewards[row])
                if has_learnt
                else gains_in_hindsight(rewards[row])
                for row, part in zip(excerpts, parts, strict=True)
            ]
            terms = losses(scores, excerpts, np.concatenate([np.zeros(0), *gains]))
            # FSDP averages the ranks' gradients, where we want their sum.
            backward(terms["loss"] * world_size() / len(lessons))
            own.update({name: value.item() for name, value in terms.items()})
        shares = on_every_rank(lambda: own)
        return {name: sum(share[name] for share in shares) / len(lessons) for name in own}

    def _scores(self, rows: Sequence[Row]) -> Tensor:
        batch = lay_out(rows, takes_layouts(self.policy), self.policy.device)
        with self.frozen.skipping_or_keeping(list(zip(rows, batch.places, strict=False))):
            return response_log_probs(self.policy, batch, self.temperature)[0]

    def _of_each(self, rows: list[_Row], find: Callable[[list[_Row]], list[_Found]], title: str) -> list[_Found]:
        """Each rank works on its share of the rows, and gets the results of all."""
        places, own = {id(row): place for place, row in enumerate(rows)}, dict[int, _Found]()
        for some in self._passes(rows, title):
            own |= dict(zip((places[id(row)] for row in some), find(some), strict=True))
        found = {place: each for share in on_every_rank(lambda: own) for place, each in share.items()}
        return [found[place] for place in range(len(rows))]

    def _passes(self, rows: list[_Row], title: str) -> Iterator[list[_Row]]:
        packs, kinds = takes_layouts(self.policy), [rows]
        if threshold := longrope_threshold(self.policy.config):  # the longest row sets a pass's rotary tables
            kinds = [[each for each in rows if (each.width > threshold) == is_long] for is_long in (False, True)]
        parts = [some for kind in kinds for some in deal(kind, self.token_budget, world_size(), packs)[rank()]]
        yield from tracked(parts, title, lambda some: sum(row.width for row in some))


def _split(scores: Tensor, sizes: list[int]) -> list[np.ndarray]:
    return [part.numpy() for part in scores.detach().double().cpu().split(sizes)]
