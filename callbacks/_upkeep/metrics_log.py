"""Writes each step's metrics to metrics.jsonl and to every logger."""

import json
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only

from crt_lightning._files import write_text
from crt_lightning.callbacks._upkeep._base import Upkeep
from crt_lightning.rollouts import Rollouts


class MetricsLog(Upkeep):
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drop_steps_after(trainer.global_step)

    # A run that resumes with no step left gets no on_train_start.
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drop_steps_after(trainer.global_step)

    @rank_zero_only
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Rollouts, *__: Any
    ) -> None:
        metrics = {name: value if type(value) is int else float(value) for name, value in sorted(batch.metrics.items())}
        with self.run.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": trainer.global_step} | metrics) + "\n")
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)
            logger.save()

    @rank_zero_only
    def _drop_steps_after(self, step: int) -> None:
        """Steps after the checkpoint will run again. A crash may also have left half a line at the end."""
        if self.run.metrics.exists():
            whole_lines = self.run.metrics.read_text(encoding="utf-8").split("\n")[:-1]
            kept = [line for line in whole_lines if json.loads(line)["step"] <= step]
            write_text(self.run.metrics, "".join(f"{line}\n" for line in kept))
