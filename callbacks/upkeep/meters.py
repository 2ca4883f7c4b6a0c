"""Adds to each step's metrics what it took in time, memory and paid calls."""

import time
from typing import Any

from lightning import LightningModule, Trainer

from crt_lightning.base.devices import gpu_bytes_in_use
from crt_lightning.base.ranks import on_every_rank
from crt_lightning.callbacks.upkeep import Upkeep
from crt_lightning.collect.pseudo_labels import paid_calls
from crt_lightning.rollouts import Rollouts


class StepMeter(Upkeep):
    """It comes before the method, so that every other callback sees the step's figures."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Rollouts, *__: Any
    ) -> None:
        assert batch.rewards is not None and batch.advantages is not None
        metrics = batch.metrics
        metrics["train/reward"] = batch.rewards.double().mean().item()
        metrics["train/no_signal"] = (batch.advantages == 0).all(1).double().mean().item()
        metrics["time/step"] = time.perf_counter() - self.module.collector.step_began
        metrics |= paid_calls(self.job.settings.model.grader)
        # For callbacks that monitor a metric, such as EarlyStopping.
        figures = {name: float(value) for name, value in metrics.items()}
        pl_module.log_dict(self.job.measure.keyed(figures), logger=False, batch_size=1)


class PeakMemory(Upkeep):
    """It comes after the method, which may have sampled the reference, and looks before and after the update."""

    _peak_bytes = 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if pl_module.device.type == "cuda":
            self._peak_bytes = max(self._peak_bytes, gpu_bytes_in_use())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Rollouts, *__: Any
    ) -> None:
        if pl_module.device.type == "cuda":
            self._peak_bytes = max(on_every_rank(lambda: max(self._peak_bytes, gpu_bytes_in_use())))
            batch.metrics["memory/peak_gib"] = self._peak_bytes / 2**30
