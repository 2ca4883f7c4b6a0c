"""Saves between steps, and ends the run there if it has been interrupted."""

import shutil
import sys
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_only

from crt_lightning._console import say, status
from crt_lightning._errors import require
from crt_lightning._files import remove_folder
from crt_lightning._ranks import leave_to_first_rank
from crt_lightning.callbacks._lookup import needed_by
from crt_lightning.callbacks._upkeep._base import Upkeep, is_due
from crt_lightning.callbacks._upkeep.interruptions import Interruptions


class Checkpoints(Upkeep, Checkpoint):
    """Checkpoints in checkpoints/step-N. One is also saved at the switch, at the end and on an interruption.

    Args:
        every_n_steps: Save this often. null saves only on those occasions.
        keep: Keep this many of the newest. null keeps all.
    """

    def __init__(self, every_n_steps: int | None = 10, keep: int | None = 2) -> None:
        require(every_n_steps is None or every_n_steps >= 1, "checkpoints.every_n_steps must be at least 1, or null")
        require(keep is None or keep >= 1, "checkpoints.keep must be at least 1, or null")
        self._every_n_steps, self._keep = every_n_steps, keep

    @rank_zero_only
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for folder in self.run.unfinished():
            shutil.rmtree(folder)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step, stop_signal = trainer.global_step, needed_by(self, trainer, Interruptions).agreed_signal()
        is_last = trainer.should_stop or step == trainer.estimated_stepping_batches
        has_new_reference = self.module._reference.step == step
        if stop_signal or is_last or has_new_reference or is_due(step, self._every_n_steps):
            status(f"saving step {step}")
            trainer.save_checkpoint(self.run.checkpoint(step))
            self._remove_old()
        if stop_signal:
            leave_to_first_rank()
            say(f"Stopped after step {step}. {self.run.how_to_resume}")
            sys.exit(128 + stop_signal)

    @rank_zero_only
    def _remove_old(self) -> None:
        if self._keep:
            for folder in list(self.run.saved("checkpoints").values())[: -self._keep]:
                remove_folder(folder)
