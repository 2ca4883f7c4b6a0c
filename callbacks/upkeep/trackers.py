"""Gives the user's loggers the run's settings, and has a resumed run go on in the same run of MLflow or W&B."""

from copy import deepcopy
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from crt_lightning.base.console import warn
from crt_lightning.run.job import job_of

_KEY = "tracker_runs"


class Trackers(Callback):
    """Each checkpoint holds the trackers' ids for the run. A logger that was given an id keeps it."""

    def __init__(self, loggers: list[Logger]) -> None:
        self.loggers = loggers
        self._continued: list[Logger] = []

    @rank_zero_only
    def continue_runs(self, checkpoint: dict[str, Any]) -> None:
        """Before Lightning first uses the loggers, which is when they open a run."""
        for name, logger in self._named().items():
            if (run_id := checkpoint.get(_KEY, {}).get(name)) and _continue(logger, run_id):
                self._continued.append(logger)

    @rank_zero_only
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        shared = deepcopy(job_of(trainer).config.settings)
        del shared["trainer"]["logger"]  # a logger's own arguments may hold its API key
        for logger in self.loggers:
            # MLflow refuses to change a parameter, and a resume may raise max_steps.
            if not (logger in self._continued and isinstance(logger, MLFlowLogger)):
                logger.log_hyperparams(shared)

    @rank_zero_only
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if ids := {name: logger.version for name, logger in self._named().items()}:
            checkpoint[_KEY] = ids

    def _named(self) -> dict[str, MLFlowLogger | WandbLogger]:
        trackers = [each for each in self.loggers if isinstance(each, MLFlowLogger | WandbLogger)]
        return {f"{type(each).__name__} {place}": each for place, each in enumerate(trackers)}


def _continue(logger: Any, run_id: str) -> bool:
    """Lightning's loggers take an id only when they are built, which is before the checkpoint is known."""
    if isinstance(logger, WandbLogger):
        arguments = logger._wandb_init
        arguments["id"] = arguments["id"] or run_id
        return arguments["id"] == run_id
    if not logger._run_id:
        try:
            is_there = logger._mlflow_client.get_run(run_id).info.lifecycle_stage == "active"
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            is_there = False
        if is_there:
            logger._run_id = run_id
        else:
            warn(f"MLflow no longer has this run, {run_id}, so the remaining steps go to a new one")
    return logger._run_id == run_id
