from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from crt_lightning._errors import require
from crt_lightning.callbacks._controller import RectificationController
from crt_lightning.callbacks._lookup import needed_by
from crt_lightning.callbacks._rules import floored, length_statistics, normalised_lengths
from crt_lightning.rollouts import Rollouts


class FreezeLengthStats(Callback):
    """In Stage II, measures all lengths against the frozen Stage I policy's mean and deviation on each prompt.

    A prompt's statistics are taken when it first comes up, and never change.

    Args:
        min_deviation: The least deviation, as a share of the mean. Under it the sigmoid saturates on tight groups,
            and their advantages vanish.
    """

    def __init__(self, min_deviation: float = 0.1) -> None:
        require(min_deviation >= 0, "FreezeLengthStats: min_deviation must be 0 or more")
        self.min_deviation = min_deviation
        self._frozen = False
        self._statistics: dict[str, list[float]] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._controller = needed_by(self, trainer, RectificationController)

    def on_stage_switch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._frozen = True
        self._controller._normaliser = self._normalise

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._frozen:
            self._controller._normaliser = self._normalise

    def state_dict(self) -> dict[str, Any]:
        return {"frozen": self._frozen, "statistics": self._statistics}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._frozen, self._statistics = state_dict["frozen"], dict(state_dict["statistics"])

    def _normalise(self, batch: Rollouts) -> tuple[Tensor, Tensor]:
        latest = floored(length_statistics(batch.reference.lengths), self.min_deviation).tolist()
        kept = [
            self._statistics.setdefault(problem.id, new) for problem, new in zip(batch.problems, latest, strict=True)
        ]
        statistics = torch.tensor(kept, dtype=torch.float64)
        return normalised_lengths(batch.lengths, statistics), normalised_lengths(batch.reference.lengths, statistics)
