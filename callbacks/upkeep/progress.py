"""One terminal line for each step, and the warnings that a step can give."""

import shlex
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Timer

from crt_lightning.base.console import say, warn
from crt_lightning.base.errors import require
from crt_lightning.callbacks.reward import attached
from crt_lightning.callbacks.upkeep import Upkeep, is_due
from crt_lightning.results.measures import MOST_CUT_OFF
from crt_lightning.rollouts import ROLES, Rollouts
from crt_lightning.settings.decoding import decoding_in_words

_SAMPLER_GAP_LIMIT = 0.15
_STEPS_BETWEEN_WARNINGS = 25
_STEPS_IN_ESTIMATE = 5


class Progress(Upkeep):
    """The terminal's line for each step.

    Args:
        every_n_steps: Print the step's line this often. null prints none; warnings still come.
    """

    def __init__(self, every_n_steps: int | None = 1) -> None:
        require(every_n_steps is None or every_n_steps >= 1, "progress.every_n_steps must be at least 1, or null")
        self._every_n_steps = every_n_steps
        self._durations: list[float] = []
        self._warned_at: dict[str, int] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        dtype = str(self.module.compute_dtype).removeprefix("torch.")
        ranks = f"{trainer.world_size} x " if trainer.world_size > 1 else ""
        decoding = decoding_in_words(self.module.sampling.temperature, self.module.sampling.top_p)
        hardware = f"{ranks}{pl_module.device.type} in {dtype}"
        say(f"Training {self.module.source.name} on {hardware}, sampling at {decoding}. To watch:")
        say(
            f"  tensorboard --logdir {shlex.quote(str(self.run.path))}    then open http://localhost:6006/#custom_scalars"
        )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Rollouts, *__: Any
    ) -> None:
        step, metrics = trainer.global_step, batch.metrics
        window = _STEPS_IN_ESTIMATE * self.module.reference_steps  # one step in so many draws the reference
        self._durations = [*self._durations, metrics["time/step"]][-window:]
        if is_due(step, self._every_n_steps):
            say(self.module.measure.worded(_step_line(step, _last_step(trainer), metrics, self._seconds_left(trainer))))
        warnings = _warnings(metrics, self.module.sampling.max_tokens)
        if self.module.training_sampling != self.module.sampling:  # a budget is meant to cut
            warnings.pop("truncated", None)
        for kind, message in warnings.items():
            if step - self._warned_at.get(kind, -_STEPS_BETWEEN_WARNINGS) >= _STEPS_BETWEEN_WARNINGS:
                self._warned_at[kind] = step
                warn(self.module.measure.worded(message))

    def _seconds_left(self, trainer: Trainer) -> float | None:
        """Until the last step or `max_time`, whichever comes first."""
        limits = [timer.time_remaining() for timer in attached(trainer, Timer)]
        if total := _last_step(trainer):
            limits.append((total - trainer.global_step) * fmean(self._durations))
        return min((limit for limit in limits if limit is not None), default=None)


def _last_step(trainer: Trainer) -> int | None:
    total = trainer.estimated_stepping_batches
    return int(total) if 0 < total < float("inf") else None


def _step_line(step: int, total: int | None, metrics: Mapping[str, float], seconds_left: float | None) -> str:
    def with_reference(name: str, form: str) -> str:
        reference = f" (ref {metrics[f'reference/{name}']:{form}})" if f"reference/{name}" in metrics else ""
        return f"{name} {metrics[f'policy/{name}']:{form}}{reference}"

    parts = [f"step {step:>{len(str(total))}}/{total}" if total else f"step {step}"]
    if "crt/stage" in metrics:
        parts.append(f"stage {'I' * int(metrics['crt/stage']):<2}")
        parts.append(f"reward {_active_reward(metrics):<8}")
    levels = [name.split("/")[1] for name in metrics if name.startswith("effort/") and name.endswith("/length")]
    if metrics.get("effort/cold_start"):
        parts.append("cold start")
    if "steady/price" in metrics and not levels:
        parts.append(f"price {metrics['steady/price']:.3f}")
    if "steady/gap" in metrics:
        half_width = metrics["steady/gap_high"] - metrics["steady/gap"]
        parts.append(f"gap {100 * metrics['steady/gap']:+z5.1f} ± {100 * half_width:.1f}")
    if levels:
        roles = {name: f"effort/{name}" for name in levels} | {"ref": "reference"}
        shown = {name: role for name, role in roles.items() if f"{role}/length" in metrics}
        parts += [
            f"{name} {metrics[f'{at}/accuracy']:4.0%} in {metrics[f'{at}/length']:.1f}" for name, at in shown.items()
        ]
    else:
        parts += [with_reference("accuracy", "6.1%"), with_reference("length", "5.1f")]
    if "standard/split" in metrics:
        parts.append(f"split {metrics['standard/split']:3.0%}")
    if "judge/calls" in metrics:
        parts.append(f"{metrics['judge/calls']:,} judge calls")
    parts += [f"cut off {metrics['policy/truncated']:3.0%}", f"{metrics['time/step']:.1f} s"]
    if seconds_left is not None and seconds_left > 0:
        parts.append(f"{timedelta(seconds=round(seconds_left))} left")
    return "  ".join(parts)


def _active_reward(metrics: Mapping[str, float]) -> str:
    if metrics.get("constraints/rectifying"):
        return "score"
    return "length" if metrics["crt/length_reward"] else "accuracy"


def _warnings(metrics: Mapping[str, float], max_tokens: int) -> dict[str, str]:
    found = {}
    truncated, role = max((metrics.get(f"{role}/truncated", 0), role) for role in ROLES)
    if truncated > MOST_CUT_OFF:
        found["truncated"] = (
            f"{truncated:.0%} of the {role}'s responses hit the cap of {max_tokens} tokens, which understates their "
            "length and accuracy. model.sampling.max_tokens raises it"
        )
    for failure in ("timeouts", "errors"):
        if count := sum(metrics.get(f"{role}/grader_{failure}", 0) for role in ROLES):
            found[failure] = f"grader {failure} in this step: {count:.0f}. Those responses count as wrong"
    if (gap := metrics["train/sampler_gap"]) > _SAMPLER_GAP_LIMIT:
        found["sampler_gap"] = (
            f"the sampler's log-probabilities are {gap:.2f} from the trainer's on average, which is more than "
            "rounding explains. The sampler may not hold the policy's weights"
            + ", or one step moves them too far for model.staleness"
            * ("policy/staleness" in metrics)
        )
    if metrics.get("standard/split") == 1:
        found["split"] = "the original model has no clear answer to any of this step's problems, so none was rewarded"
    elif "reference/accuracy" in metrics and not any(metrics.get(f"{role}/accuracy") for role in ROLES):
        found["no_evidence"] = (
            "neither model got any response right in this step, so there is no evidence that accuracy holds. If that "
            "goes on, check the grader with `grade`"
        )
    elif metrics["train/no_signal"] == 1 and not metrics.get("effort/cold_start"):
        found["no_signal"] = "every group's rewards were equal in this step, so it taught nothing"
    return found
