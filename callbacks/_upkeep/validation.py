"""The evaluation metrics, on the held-out problems, whenever Lightning validates."""

import math
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from crt_lightning._aes import GAMMAS
from crt_lightning._console import say
from crt_lightning._ranks import rank, world_size
from crt_lightning.callbacks._upkeep._base import is_due
from crt_lightning.callbacks._upkeep.metrics_log import MetricsLog
from crt_lightning.callbacks._upkeep.summary import Summary
from crt_lightning.evaluation._comparison import Scores
from crt_lightning.evaluation.metrics import AES, Accuracy, GzipRatio, Length, Stability, Truncated
from crt_lightning.rollouts import Rollouts

_SHOWN = {"accuracy": ".1%", "length": ".1f", "aes1": ".2f", "aes2": ".2f"}


class Validation(Callback):
    """The base is the summary's score from before training. With no `log`, nothing is written."""

    def __init__(self, summary: Summary, log: MetricsLog | None) -> None:
        self._summary, self._log = summary, log

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Rollouts, *_: Any) -> None:
        batch.metrics |= _measure(batch, self._summary.before, pl_module.device)
        if self._log:
            self._log.add_to_last_step(trainer, batch.metrics)
            found = {name: batch.metrics[f"val/{name}"] for name in _SHOWN if f"val/{name}" in batch.metrics}
            say("Held out: " + "  ".join(f"{name} {value:{_SHOWN[name]}}" for name, value in found.items()))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """A checkpoint comes before its step's validation, which Lightning then skips on resuming."""
        was_due = (
            trainer.global_step
            and trainer.limit_val_batches
            and is_due(trainer.global_step, trainer.val_check_interval)
        )
        if was_due and self._log and not self._log.last_step_has("val/accuracy"):
            self.on_validation_batch_start(trainer, pl_module, pl_module.roll_out(trainer.datamodule.held_out))


def _measure(batch: Rollouts, base: Scores | None, device: torch.device) -> dict[str, float]:
    # Every rank holds the whole batch, and torchmetrics adds up what the ranks give it.
    share = slice(rank(), None, world_size())
    correct, lengths = batch.correct[share], batch.lengths[share]
    texts = [[response.text for response in group] for group in batch.responses[share]]
    inputs: dict[str, tuple[Any, ...]] = {
        "accuracy": (Accuracy(), correct),
        "length": (Length(), lengths),
        "truncated": (Truncated(), batch.truncated[share]),
        "gzip": (GzipRatio(), texts, correct),
    }
    if base:
        paired = (correct, lengths, *torch.tensor([base["accuracy"], base["length"]], dtype=torch.float64)[:, share])
        inputs |= {name: (AES(gamma), *paired) for name, gamma in GAMMAS.items()} | {
            "stability": (Stability(), *paired)
        }
    values: dict[str, torch.Tensor] = {}
    for name, (metric, *arguments) in inputs.items():
        metric.to(device).update(*arguments)
        result = metric.compute()
        values |= result if isinstance(result, dict) else {name: result}
    return {f"val/{name}": float(value) for name, value in values.items() if math.isfinite(value)}
