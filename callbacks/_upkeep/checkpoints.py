"""Saves between steps, and turns Ctrl-C and SIGTERM into a save and an exit."""

import os
import shlex
import signal
import sys
import threading
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from crt_lightning._console import say, status
from crt_lightning._errors import require
from crt_lightning._files import remove_folder
from crt_lightning.callbacks._upkeep._base import Upkeep, is_due

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
        self._stop_signal: int | None = None
        self._usual_handlers: dict[signal.Signals, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            self._usual_handlers = {number: signal.signal(number, self._stop_after_step) for number in _STOP_SIGNALS}

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step, stop_signal = trainer.global_step, self._stop_signal
        is_last = trainer.should_stop or step == trainer.estimated_stepping_batches
        has_new_reference = self.module._reference.step == step
        if stop_signal or is_last or has_new_reference or is_due(step, self._every_n_steps):
            self._save(trainer)
        if stop_signal:
            config = shlex.quote(str(self.run.config))
            say(f"Stopped after step {step}. To go on:\n  crt-lightning fit --config {config} --ckpt_path last")
            sys.exit(128 + stop_signal)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_handlers()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._restore_handlers()

    def _save(self, trainer: Trainer) -> None:
        status(f"saving step {trainer.global_step}")
        trainer.save_checkpoint(self.run.checkpoint(trainer.global_step))
        if self._keep:
            for folder in list(self.run.saved("checkpoints").values())[: -self._keep]:
                remove_folder(folder)

    def _stop_after_step(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self._stop_signal:
            raise KeyboardInterrupt
        self._stop_signal = number
        # print is not safe in a signal handler.
        os.write(2, b"\nSaving and stopping at the end of this step. Ctrl-C stops at once, without saving.\n")

    def _restore_handlers(self) -> None:
        while self._usual_handlers:
            signal.signal(*self._usual_handlers.popitem())
