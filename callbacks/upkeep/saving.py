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
from crt_lightning.base.files import atomic_folder, remove_folder
from crt_lightning.base.ranks import (
    is_known_to_all,
    leave_to_first_rank,
    on_every_rank,
    on_first_rank,
    rank,
    require_every_rank,
    settle,
    tell_others,
)
from crt_lightning.base.signals import defer_stop_signals, obey_stop_signals, stop_signal
from crt_lightning.callbacks.reward import attached, needed_by
from crt_lightning.callbacks.upkeep import Upkeep, is_due
from crt_lightning.callbacks.upkeep.collapse import CollapseWatch
from crt_lightning.callbacks.upkeep.logs import MetricsLog
from crt_lightning.data.trained import TRAINED_FILE, TrainedQuestions
from crt_lightning.models.files import Weights
from crt_lightning.models.sharding import read_by_first_rank
from crt_lightning.models.source import NOTHING
from crt_lightning.run import production
from crt_lightning.run.checkpoint import trained_questions_in, writing
from crt_lightning.settings.fields import built_from
from crt_lightning.settings.production import PRODUCTION_FILE
from crt_lightning.settings.run import CheckpointSettings, ExportSettings


class Checkpoints(Upkeep, Checkpoint):
    """Checkpoints in checkpoints/step-N. One is also saved at the switch, at the end, on a signal and on an error."""

    @built_from(CheckpointSettings)
    def __init__(self, settings: CheckpointSettings) -> None:
        self.settings = settings
        self._saved_step: int | None = None  # None until training has begun
        self._between_steps: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step, self._between_steps = trainer.global_step, {}
        for folder in self.run.unfinished() if trainer.is_global_zero else []:
            shutil.rmtree(folder)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step, agreed_signal = trainer.global_step, max(on_every_rank(stop_signal))
        is_last = bool(agreed_signal) or trainer.should_stop or step == trainer.estimated_stepping_batches
        if is_last or self.module.models.reference_step == step or is_due(step, self.settings.every_n_steps):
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
        keep = self.settings.keep
        for step, folder in list(self.run.saved("checkpoints").items())[:-keep] if keep else []:
            if step != spared:
                remove_folder(folder)


def _state_besides_weights(trainer: Trainer) -> dict[str, Any]:
    """Under the keys of Lightning's checkpoint."""
    states = {each.state_key: state for each in attached(trainer, Callback) if (state := each.state_dict())}
    counters = {"global_step": trainer.global_step, "epoch": trainer.current_epoch}
    return deepcopy(counters | {"callbacks": states, "loops": {"fit_loop": trainer.fit_loop.state_dict()}})


class ModelFiles(Upkeep):
    """Checkpoints and exports say how the model is called, and what it was trained on, in earlier runs too."""

    _additions = NOTHING  # only the first rank writes them

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        on_first_rank(lambda: self._prepare(trainer.datamodule.trained))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["model_additions"] = self._additions

    def export(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the current policy and its tokenizer for `from_pretrained`, in place of whatever `folder` holds."""
        require_every_rank()

        def write(weights: Weights) -> None:
            with atomic_folder(folder) as partial:
                self.job.source.save(partial, weights, dtype, self._additions)

        read_by_first_rank(self.module.models.weights.for_export(dtype), write)

    def _prepare(self, trained: TrainedQuestions) -> None:
        job = self.job
        job.source.prepare_to_save()
        earlier = [job.source.side_folder]
        earlier += [job.warm_start.location] if job.warm_start else []
        earlier += [job.resumption.checkpoint] if job.resumption else []
        files = {
            TRAINED_FILE: (trained | trained_questions_in(*earlier)).as_text().encode(),
            PRODUCTION_FILE: production.as_file(job.production, is_own=True),
        }
        self._additions = job.additions.with_files(files)


class WarmStarting(Upkeep):
    """Puts the weights of `model.warm_start` into the policy."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if start := self.job.warm_start:
            on_every_rank(lambda: start.require_same_origin(self.module.models.fingerprint))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (start := self.job.warm_start) and trainer.global_step == 0:
            on_every_rank(lambda: start.load_into(self.module.models.weights, self.job.settings.model.lora))
            say(f"The policy starts from {start.path}. The reference is {self.job.source.name}")


class Export(Upkeep):
    """Models in exports/step-N. The last step is always exported."""

    @built_from(ExportSettings)
    def __init__(self, settings: ExportSettings) -> None:
        self.settings = settings
        self._last_step: int | None = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if is_due(trainer.global_step, self.settings.every_n_steps):
            self._export(trainer.global_step)

    # Unlike on_train_end, this also runs on resuming a run that was stopped after its last step.
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._last_step != trainer.global_step:
            self._export(trainer.global_step)

    def _export(self, step: int) -> None:
        status(f"exporting step {step}")
        with writing(self.run.export(step)):
            needed_by(self, self.module.trainer, ModelFiles).export(
                self.run.export(step), getattr(torch, self.settings.dtype)
            )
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
