"""Steps that are only tried, and leave the model and the method as they were. `check` and `time_a_step` take them."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from statistics import fmean
from typing import Any

from lightning import Callback, LightningModule, Trainer

from crt_lightning.base.ranks import on_first_rank
from crt_lightning.rollouts import ROLES, Rollouts
from crt_lightning.run.job import Job
from crt_lightning.settings.fields import updated

_MOST_STEPS, _SECONDS = 4, 6


def trial_of(job: Job, batch_size: int) -> Job:
    """The weights do not move, nothing is cached, and each step pays for its own reference."""
    model = {"optimizer": {"lr": 0.0, "schedule": "constant"}, "reference_cache": False, "reference_steps": 1}
    settings = updated(job.settings, {"model": model, "data": {"batch_size": batch_size}})
    return replace(job, settings=settings, regimen=job.regimen.for_trial())


@contextmanager
def keeping_state(method: Sequence[Callback]) -> Iterator[None]:
    """As across a resume. The callbacks are not copied, since a user's may hold a client or a lock."""
    states = [deepcopy(callback.state_dict()) for callback in method]
    try:
        yield
    finally:
        for callback, state in zip(method, states, strict=True):
            if state:
                callback.load_state_dict(state)


class Stopwatch(Callback):
    """Ends the trial after a few seconds. The first step is slower, so it counts only if it is the only one."""

    def __init__(self) -> None:
        self._steps: list[float] = []

    @property
    def seconds(self) -> float:
        return fmean(self._steps[1:] or self._steps)

    def trial_of(self, job: Job) -> Job:
        self._reference_steps = job.settings.model.reference_steps
        return trial_of(job, job.settings.data.batch_size)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Rollouts, *__: Any
    ) -> None:
        reference = sum(batch.metrics.get(f"time/{role}", 0) for role in ROLES if role.endswith("reference"))
        # One batch for several steps takes longer than one step's, and less than all of theirs.
        self._steps.append(batch.metrics["time/step"] - reference * (1 - 1 / math.sqrt(self._reference_steps)))
        is_late = on_first_rank(lambda: time.monotonic() - self._began > _SECONDS)
        trainer.should_stop = is_late or len(self._steps) == _MOST_STEPS
