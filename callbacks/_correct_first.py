import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from crt_lightning.callbacks._controller import RectificationController
from crt_lightning.callbacks._lookup import needed_by
from crt_lightning.rollouts import Rollouts


class CorrectFirst(Callback):
    """Keeps the length reward from going to a wrong response for being short: each counts as endlessly long."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        needed_by(self, trainer, RectificationController)._length_reward = _reward


def _reward(batch: Rollouts, normalised_lengths: Tensor) -> Tensor:
    return -torch.where(batch.correct, normalised_lengths, 1.0)
