"""Saves checkpoints and exports between steps, and saves the finished steps when a signal or an error ends the run."""

import os
import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_only

from crt_lightning.base.console import say, status, warn
from crt_lightning.base.devices import DtypeName
from crt_lightning.base.errors import require
from crt_lightning.base.files import remove_folder
from crt_lightning.base.ranks import is_known_to_all, leave_to_first_rank, on_every_rank, rank, settle, tell_others
from crt_lightning.base.signals import defer_stop_signals, obey_stop_signals, stop_signal
from crt_lightning.callbacks.reward import attached, needed_by
from crt_lightning.callbacks.upkeep import Upkeep, is_due
from crt_lightning.callbacks.upkeep.collapse import CollapseWatch
from crt_lightning.callbacks.upkeep.logs import MetricsLog
from crt_lightning.data.trained import TRAINED_FILE
from crt_lightning.run.checkpoint import trained_questions_in, writing


class Checkpoints(Upkeep, Checkpoint):
    """Checkpoints in checkpoints/step-N. One is also saved at the switch, at the end, on a signal and on an error.

    Args:
        every_n_steps: Save this often. null saves only on those occasions.
        keep: Keep this many of the newest, and the last at which accuracy held. null keeps all.
    """

    def __init__(self, every_n_steps: int | None = 10, keep: int | None = 2) -> None:
        require(every_n_steps is None or every_n_steps >= 1, "checkpoints.every_n_steps must be at least 1, or null")
        require(keep is None or keep >= 1, "checkpoints.keep must be at least 1, or null")
        self._every_n_steps, self._keep = every_n_steps, keep
        self._saved_step: int | None = None  # None until training has begun
        self._between_steps: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step, self._between_steps = trainer.global_step, {}
        for folder in self.run.unfinished() if trainer.is_global_zero else []:
            shutil.rmtree(folder)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step, agreed_signal = trainer.global_step, max(on_every_rank(stop_signal))
        is_last = bool(agreed_signal) or trainer.should_stop or step == trainer.estimated_stepping_batches
        if is_last or self.module.reference_step == step or is_due(step, self._every_n_steps):
            self._save(trainer)
        else:
            self._between_steps = _state_besides_weights(trainer)
        self._remove_old(trainer, has_finished=False)
        if agreed_signal:
            say(f"Stopped after step {step}. {self.run.how_to_resume}")
            leave_to_first_rank(SystemExit(128 + agreed_signal))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A callback such as EarlyStopping ends the run only after the step's own chance to save."""
        if self._saved_step != trainer.global_step:
            self._save(trainer)
        self._remove_old(trainer, has_finished=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Save the finished steps, if every rank can take part and the weights are those of a whole step."""
        if isinstance(exception, KeyboardInterrupt) or self._saved_step is None:
            return
        if not (tell_others(exception) if isinstance(exception, Exception) else is_known_to_all(exception)):
            return
        try:
            states = on_every_rank(lambda: (trainer.global_step, self.module.is_consistent))
            if set(states) == {(trainer.global_step, True)} and self._saved_step != trainer.global_step:
                needed_by(self, trainer, MetricsLog).complete(trainer)
                self._save(trainer)
                self._remove_old(trainer, has_finished=False)
                say(f"Saved the {trainer.global_step} finished steps.")
            settle()
        except (Exception, SystemExit) as error:  # the first error is the one to report
            warn(f"the finished steps could not be saved: {error}")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """A step that failed may have changed the callbacks' state already, and will be run again."""
        if self._between_steps.get("global_step") == trainer.global_step and trainer.interrupted:
            checkpoint.update(self._between_steps | {"loops": checkpoint["loops"] | self._between_steps["loops"]})

    def _save(self, trainer: Trainer) -> None:
        status(f"saving step {trainer.global_step}")
        self._saved_step = trainer.global_step  # if this fails, a second try on the way out would too
        trainer.save_checkpoint(self.run.checkpoint(trainer.global_step))

    @rank_zero_only
    def _remove_old(self, trainer: Trainer, has_finished: bool) -> None:
        """A new checkpoint is known to hold its accuracy only after the next step, which a finished run never takes."""
        record = needed_by(self, trainer, CollapseWatch).record
        spared = None if has_finished and record.holds else record.last_held
        for step, folder in list(self.run.saved("checkpoints").items())[: -self._keep] if self._keep else []:
            if step != spared:
                remove_folder(folder)


def _state_besides_weights(trainer: Trainer) -> dict[str, Any]:
    """Under the keys of Lightning's checkpoint."""
    states = {each.state_key: state for each in attached(trainer, Callback) if (state := each.state_dict())}
    counters = {"global_step": trainer.global_step, "epoch": trainer.current_epoch}
    return deepcopy(counters | {"callbacks": states, "loops": {"fit_loop": trainer.fit_loop.state_dict()}})


class Export(Upkeep):
    """Models in exports/step-N. The last step is always exported.

    Args:
        every_n_steps: Export the model this often, as well as after the last step.
        dtype: The precision of the exported weights.
    """

    def __init__(self, every_n_steps: int | None = None, dtype: DtypeName = "bfloat16") -> None:
        require(every_n_steps is None or every_n_steps >= 1, "export.every_n_steps must be at least 1, or null")
        self._every_n_steps, self._dtype = every_n_steps, getattr(torch, dtype)
        self._last_step: int | None = None

    @rank_zero_only
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Checkpoints and exports record what their weights were trained on, in earlier runs too."""
        earlier = [
            pl_module.source.side_folder,
            pl_module.warm_start and pl_module.warm_start.location,
            trainer.ckpt_path,
        ]
        trained = trainer.datamodule.trained | trained_questions_in(
            *(Path(each).expanduser() for each in earlier if each)
        )
        pl_module.source.add_to_exports(TRAINED_FILE, trained.as_text().encode())

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if is_due(trainer.global_step, self._every_n_steps):
            self._export(trainer.global_step)

    # Unlike on_train_end, this also runs on resuming a run that was stopped after its last step.
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._last_step != trainer.global_step:
            self._export(trainer.global_step)

    def _export(self, step: int) -> None:
        status(f"exporting step {step}")
        with writing(self.run.export(step)):
            self.module.export(self.run.export(step), self._dtype)
        self._last_step = step


class Interruptions(Callback):
    """Goes first in the list, since later callbacks take minutes to start. Lightning restores the handlers.

    Its own would save in the middle of a step (SIGUSR1) or talk to other ranks there (SIGTERM).
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        defer_stop_signals(_acknowledge)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        obey_stop_signals()  # there is no further step to wait for


def _acknowledge() -> None:
    if rank() == 0:  # print is not safe in a signal handler
        os.write(2, b"\nSaving and stopping at the end of this step. Ctrl-C stops at once, without saving.\n")
