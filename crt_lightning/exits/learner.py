"""Runs the sharded policy over stored thoughts, to read its chances of stopping or to train them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from crt_lightning.base.console import tracked
from crt_lightning.base.ranks import on_every_rank, rank, world_size
from crt_lightning.exits.stopping import chances_as_served, gains_from_stopping, losses, odds_of_stopping
from crt_lightning.exits.thought import Thought
from crt_lightning.grpo.log_probs import response_log_probs
from crt_lightning.grpo.packing import deal, lay_out
from crt_lightning.models.architecture import longrope_threshold
from crt_lightning.models.attention import takes_layouts
from crt_lightning.settings.decoding import Decoding


@dataclass(frozen=True)
class Learner:
    """Log-probabilities are at `temperature`. Every rank must make the same calls."""

    policy: PreTrainedModel
    temperature: float
    served: Decoding
    token_budget: int

    @torch.no_grad()
    def log_probs(self, thoughts: Sequence[Thought], title: str) -> list[np.ndarray]:
        """Of each thought's `targets`."""
        places = {each: place for place, each in enumerate(thoughts)}
        own: dict[int, np.ndarray] = {}
        for rows, scores in self._passes(thoughts, title):
            own |= dict(zip((places[row] for row in rows), _by_thought(scores, rows), strict=True))
        found = {place: scores for share in on_every_rank(lambda: own) for place, scores in share.items()}
        return [found[place] for place in range(len(thoughts))]

    def chances(self, odds: np.ndarray) -> np.ndarray:
        return chances_as_served(odds, self.temperature, self.served)

    def accumulate_gradient(
        self, lessons: Sequence[tuple[Thought, np.ndarray]], backward: Callable[[Tensor], None], title: str
    ) -> dict[str, float]:
        """Each thought comes with a reward for each way in which it can end. Metrics are means over thoughts."""
        own: Counter[str] = Counter()
        rewards = dict(lessons)
        for rows, scores in self._passes([thought for thought, _ in lessons], title):
            gains = [
                gains_from_stopping(self.chances(odds_of_stopping(row, part)), rewards[row])
                for row, part in zip(rows, _by_thought(scores, rows), strict=True)
            ]
            terms = losses(scores, rows, np.concatenate([np.zeros(0), *gains]))
            # FSDP averages the ranks' gradients, where we want their sum.
            backward(terms["loss"] * world_size() / len(lessons))
            own.update({name: value.item() for name, value in terms.items()})
        shares = on_every_rank(lambda: own)
        return {name: sum(share[name] for share in shares) / len(lessons) for name in own}

    def _passes(self, thoughts: Sequence[Thought], title: str) -> Iterator[tuple[list[Thought], Tensor]]:
        packs, kinds = takes_layouts(self.policy), [list(thoughts)]
        if threshold := longrope_threshold(self.policy.config):  # the longest row sets a pass's rotary tables
            kinds = [[each for each in thoughts if (each.width > threshold) == is_long] for is_long in (False, True)]
        parts = [rows for some in kinds for rows in deal(some, self.token_budget, world_size(), packs)[rank()]]
        for rows in tracked(parts, title, lambda rows: sum(row.width for row in rows)):
            yield rows, response_log_probs(self.policy, lay_out(rows, packs, self.policy.device), self.temperature)[0]


def _by_thought(scores: Tensor, rows: Sequence[Thought]) -> list[np.ndarray]:
    return [part.numpy() for part in scores.detach().double().cpu().split([len(row.targets) for row in rows])]
