import math
from statistics import fmean
from typing import Any

from lightning import LightningModule, Trainer

from crt_lightning._errors import require
from crt_lightning.callbacks._stage_switch import StageSwitch
from crt_lightning.rollouts import Rollouts


class PlateauSwitch(StageSwitch):
    """Begins Stage II once length has stopped falling, or when only its share of the run is left.

    Args:
        window: Steps over which length, as a share of the reference's, is averaged.
        min_fall: Length has stopped falling when one window's is less than this share under the last one's.
        stage_two_share: The least share of the run's steps that Stage II gets.
    """

    def __init__(self, window: int = 10, min_fall: float = 0.02, stage_two_share: float = 0.25) -> None:
        require(0 <= stage_two_share < 1, "PlateauSwitch: stage_two_share must be from 0 to under 1")
        super().__init__(window)
        self.min_fall, self.stage_two_share = min_fall, stage_two_share
        self._ratios: list[float] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.at_latest = math.floor(trainer.estimated_stepping_batches * (1 - self.stage_two_share))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Rollouts, batch_idx: int
    ) -> None:
        self._ratios.append((batch.lengths.mean() / batch.reference.lengths.mean()).item())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"ratios": self._ratios}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._ratios = list(state_dict["ratios"])

    def _is_due(self) -> bool:
        if len(self._ratios) < 2 * self.window:
            return False
        earlier, latest = fmean(self._ratios[-2 * self.window : -self.window]), fmean(self._ratios[-self.window :])
        return latest < 1 - self.min_fall and latest > earlier * (1 - self.min_fall)
