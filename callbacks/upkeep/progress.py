"""One terminal line for each step, and the warnings that a step can give."""

import shlex
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Timer

from crt_lightning.base.console import say, warn
from crt_lightning.callbacks.reward import attached, reward_callback
from crt_lightning.callbacks.upkeep import Upkeep, is_due
from crt_lightning.collect import labelling
from crt_lightning.core.measure import Measure
from crt_lightning.results.measures import MOST_CUT_OFF
from crt_lightning.rollouts import ROLES, Rollouts
from crt_lightning.settings.fields import built_from
from crt_lightning.settings.run import ModelSettings, ProgressSettings

_SAMPLER_GAP_LIMIT = 0.15
_STEPS_BETWEEN_WARNINGS = 25
_STEPS_IN_ESTIMATE = 5


class Progress(Upkeep):
    """The terminal's line for each step. Warnings come even where that is turned off."""

    @built_from(ProgressSettings)
    def __init__(self, settings: ProgressSettings) -> None:
        self.settings = settings
        self._durations: list[float] = []
        self._warned_at: dict[str, int] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model, dtype = self.job.settings.model, str(self.module.models.dtype).removeprefix("torch.")
        ranks = f"{trainer.world_size} x " if trainer.world_size > 1 else ""
        served = str(model.served_decoding)
        sampled = served if self.job.regimen.is_as_served(_last_step(trainer)) else str(model.training_decoding)
        decoding = sampled if sampled == served else f"{sampled}. The promise is for {served}, as in production"
        hardware = f"{ranks}{pl_module.device.type} in {dtype}"
        say(f"Training {self.job.source.name} on {hardware}, sampling at {decoding}. To watch:")
        say(
            f"  tensorboard --logdir {shlex.quote(str(self.run.path))}    then open http://localhost:6006/#custom_scalars"
        )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Rollouts, *__: Any
    ) -> None:
        step, metrics, model = trainer.global_step, batch.metrics, self.job.settings.model
        window = _STEPS_IN_ESTIMATE * model.reference_steps  # one step in so many draws the reference
        phase, within = self.job.regimen.phase_at(step)
        earlier = self._durations if within > 1 else []
        self._durations = [*earlier, metrics["time/step"]][-window:] if phase.is_typical(within) else []
        if is_due(step, self.settings.every_n_steps):
            words = reward_callback(trainer).step_words(metrics, self.job.measure)
            say(_step_line(step, _last_step(trainer), words, metrics, self._seconds_left(trainer)))
        for kind, message in _warnings(batch, model, self.job.measure).items():
            if step - self._warned_at.get(kind, -_STEPS_BETWEEN_WARNINGS) >= _STEPS_BETWEEN_WARNINGS:
                self._warned_at[kind] = step
                warn(message)

    def _seconds_left(self, trainer: Trainer) -> float | None:
        """Until the last step or `max_time`, whichever comes first."""
        limits = [timer.time_remaining() for timer in attached(trainer, Timer)]
        if (total := _last_step(trainer)) and self._durations:
            limits.append((total - trainer.global_step) * fmean(self._durations))
        return min((limit for limit in limits if limit is not None), default=None)


def _last_step(trainer: Trainer) -> int | None:
    total = trainer.estimated_stepping_batches
    return int(total) if 0 < total < float("inf") else None


def _step_line(
    step: int, total: int | None, words: list[str], metrics: Mapping[str, float], seconds_left: float | None
) -> str:
    parts = [f"step {step:>{len(str(total))}}/{total}" if total else f"step {step}", *words]
    parts += labelling.step_words(metrics)
    parts += [f"cut off {metrics['policy/truncated']:3.0%}", f"{metrics['time/step']:.1f} s"]
    if seconds_left is not None and seconds_left > 0:
        parts.append(f"{timedelta(seconds=round(seconds_left))} left")
    return "  ".join(parts)


def _warnings(batch: Rollouts, model: ModelSettings, measure: Measure) -> dict[str, str]:
    found, metrics = {}, batch.metrics
    truncated, role = max((metrics.get(f"{role}/truncated", 0), role) for role in ROLES)
    if truncated > MOST_CUT_OFF and not model.is_cut_by_budget:  # a budget is meant to cut
        found["truncated"] = (
            f"{truncated:.0%} of the {role}'s responses hit the cap of {model.served_decoding.max_tokens} tokens, "
            f"which understates their length and {measure}. {model.cap_setting} raises it"
        )
    for failure in ("timeouts", "errors"):
        if count := sum(metrics.get(f"{role}/grader_{failure}", 0) for role in ROLES):
            found[failure] = f"grader {failure} in this step: {count:.0f}. Those responses count as wrong"
    if (gap := metrics.get("train/sampler_gap", 0)) > _SAMPLER_GAP_LIMIT:
        found["sampler_gap"] = (
            f"the sampler's log-probabilities are {gap:.2f} from the trainer's on average, which is more than "
            "rounding explains. The sampler may not hold the policy's weights"
            + ", or one step moves them too far for model.staleness"
            * ("policy/staleness" in metrics)
        )
    if unlabelled := labelling.step_warning(metrics):
        found["split"] = unlabelled
    elif "reference/accuracy" in metrics and not any(metrics.get(f"{role}/accuracy") for role in ROLES):
        found["no_evidence"] = (
            f"neither model got any response right in this step, so there is no evidence that {measure} holds. If that "
            "goes on, check the grader with `grade`"
        )
    elif metrics["train/no_signal"] == 1 and batch.is_rewarded:
        found["no_signal"] = "every group's rewards were equal in this step, so it taught nothing"
    return found
