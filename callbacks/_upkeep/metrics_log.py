"""Writes each step's metrics to metrics.jsonl and to every logger."""

import json
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only

from crt_lightning._files import write_text
from crt_lightning._logs import as_lines, read_log
from crt_lightning._ranks import on_first_rank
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
        _log(trainer, metrics)

    @rank_zero_only
    def add_to_last_step(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        *earlier, last = self._rows() or [{"step": trainer.global_step}]
        self._rewrite([*earlier, last | metrics])
        _log(trainer, metrics)

    def last_step_has(self, name: str) -> bool:
        return on_first_rank(lambda: any(name in row for row in self._rows()[-1:]))

    @rank_zero_only
    def _drop_steps_after(self, step: int) -> None:
        """Steps after the checkpoint will run again. A crash may also have left half a line at the end."""
        if self.run.metrics.exists():
            self._rewrite([row for row in self._rows() if row["step"] <= step])

    def _rows(self) -> list[dict[str, Any]]:
        return list(read_log(self.run.metrics)) if self.run.metrics.exists() else []

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        write_text(self.run.metrics, as_lines(rows))


def _log(trainer: Trainer, metrics: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=trainer.global_step)
        logger.save()
