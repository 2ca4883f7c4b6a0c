"""The steps of `methods/crt_exits`: which problems each one asks, and which stored thoughts it trains on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from crt_lightning.base.seeds import derive_seed
from crt_lightning.collect.regimen import Dealt, Phase
from crt_lightning.core.problem import Problem
from crt_lightning.grpo.optimizer import learning_rate
from crt_lightning.settings.run import ModelSettings
from crt_lightning.settings.update import LoraSettings

READING_STEPS = 2
_UPDATES = 120
_SHARE_IN_HINDSIGHT = 0.25  # of the updates. The guard waits for these
_RATE_OF_ONE_WEIGHT, _RATE_EXPONENT, _ADAPTERS_RATE = 0.008, -0.25, 10


@dataclass(frozen=True, kw_only=True)
class Exits(Phase):
    """In its `reading_steps` the policy is still the original, and answers `batches` of the run's and of the guard's.

    The last of those makes the first updates. In each later step the policy answers some guard problems that have a
    stored thought, and is then trained on the other thoughts.
    With no `lr`, the peak rate follows from the number of the model's `weights` and `blocks`.
    """

    reading_steps: int
    batches: int
    passes: float
    lr: float | None
    weights: int
    blocks: int
    title, is_rewarded, is_as_served = "learning the exits", False, True

    def group_sizes(self, settings: ModelSettings) -> tuple[int, int]:
        return 1, 1

    def is_typical(self, step: int) -> bool:
        return step > self.reading_steps

    def batches_read_in(self, step: int) -> list[int]:
        """Each goes by the step that it would be dealt to. Sampling waits for the longest, so a step reads several."""
        return np.array_split(np.arange(self.batches) + 1, self.reading_steps)[step - 1].tolist()

    def problems(self, step: int, dealt: Dealt) -> Sequence[Problem]:
        assert dealt.of_guard
        if step > self.reading_steps:
            return dealt.of_guard((step - self.reading_steps - 1) % self.batches + 1)
        sides = dealt.of_training, dealt.of_guard
        return [problem for side in sides for number in self.batches_read_in(step) for problem in side(number)]

    def learning_rate(self, settings: ModelSettings, step: int, last_step: float) -> float:
        peak = rate_for(self.weights, self.blocks, settings.lora) if self.lr is None else self.lr
        optimizer = replace(settings.optimizer, lr=peak, schedule="cosine", warmup_steps=0)
        idle = self.reading_steps - 1
        return learning_rate(optimizer, step - idle, last_step - idle) if step > idle else 0.0

    def mini_batches(self, step: int, thoughts: int) -> list[list[int]]:
        """The places of the thoughts in each update. Every pass has a shuffle of its own."""
        first, last = (self._share_done(each) for each in (step - 1, step))
        start, stop = (round(self.passes * thoughts * share) for share in (first, last))
        turns = [divmod(turn, thoughts) for turn in range(start, max(stop, start + 1))]
        orders = {each: np.random.default_rng(derive_seed("exits", each)).permutation(thoughts) for each in dict(turns)}
        places = [orders[number][turn] for number, turn in turns]
        updates = min(max(round(_UPDATES * (last - first)), 1), len(places))
        return [part.tolist() for part in np.array_split(places, updates)]

    def _share_done(self, step: int) -> float:
        steered = (step - self.reading_steps) / (self.steps - self.reading_steps)
        return _SHARE_IN_HINDSIGHT + (1 - _SHARE_IN_HINDSIGHT) * steered if steered >= 0 else 0.0


def rate_for(weights: int, blocks: int, lora: LoraSettings) -> float:
    """Every boundary has a label, so the gradient is less noisy than GRPO's, and a large model bears a higher rate.

    The fewer blocks have adapters, the further each of them must move.
    """
    of_adapters = _ADAPTERS_RATE * math.sqrt(blocks / min(lora.top_blocks or blocks, blocks)) if lora.rank else 1
    return float(f"{_RATE_OF_ONE_WEIGHT * weights**_RATE_EXPONENT * of_adapters:.1e}")
