"""Plans the run for the time that there is, by timing a step of it, and says the plan in words."""

import math
import time
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from crt_lightning.base.console import quietly, status, warn
from crt_lightning.callbacks import AccuracyGuard, Plateau
from crt_lightning.compare.gate import Rule, in_points
from crt_lightning.core.measure import Measure
from crt_lightning.settings.fields import filled, updated
from crt_lightning.settings.run import ModelSettings, RunSettings
from crt_lightning.shortening import budget
from crt_lightning.shortening.budget import VerdictSize
from crt_lightning.shortening.findings import Survey
from crt_lightning.shortening.request import Request
from crt_lightning.shortening.rows import Rows
from crt_lightning.training.configured import Parts
from crt_lightning.training.planner import Circumstances, choices, last_step, nested, planned
from crt_lightning.training.planning import circumstances_of

_MOST_TRIALS = 2
_CLOSE_ENOUGH = 1.3  # the ratio between the responses a step that were timed and those that are now planned
_COST_OF_GUARD_ROWS = 1.3
_OVERRUN = 1.25  # of the time for training, after which the run is stopped
_SECONDS_BETWEEN_SAVES = 120
_SHORTEST_PLATEAU = 20


@dataclass(frozen=True)
class Plan:
    """`chosen` has the value of each setting that can be auto, by the flag's name.

    `seconds` is the estimate for training, and `most_seconds` is when the run is stopped, if it turns out slower.
    """

    chosen: dict[str, Any]
    steps: int
    seconds: float
    most_seconds: int | None
    verdict: VerdictSize

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Plan":
        return replace(cls(**stored), verdict=VerdictSize(**stored["verdict"]))

    def applied_to(self, settings: RunSettings) -> RunSettings:
        """What the user gave stays."""
        settings, trainer = filled(settings, nested(self.chosen)), settings.trainer
        has_guard = any(isinstance(each, AccuracyGuard) for each in trainer.callbacks)
        has_ending = any(isinstance(each, Plateau) for each in trainer.callbacks)
        ending = [Plateau(max(self.steps // 6, _SHORTEST_PLATEAU))] if has_guard and not has_ending else []
        is_as_planned = settings.trainer.max_steps == self.chosen["trainer.max_steps"]
        limit = trainer.max_time or ({"seconds": self.most_seconds} if self.most_seconds and is_as_planned else None)
        changes: dict[str, Any] = {"trainer": {"callbacks": [*trainer.callbacks, *ending], "max_time": limit}}
        usual = RunSettings(model=settings.model)
        if settings.checkpoints == usual.checkpoints:
            often = round(_SECONDS_BETWEEN_SAVES * self.steps / self.seconds)
            changes["checkpoints"] = {"every_n_steps": min(max(often, 1), 50)}
        if settings.progress == usual.progress:
            changes["progress"] = {"every_n_steps": max(self.steps // 30, 1)}
        return updated(settings, changes)


def plan_for(
    request: Request, settings: RunSettings, rows: Rows, survey: Survey, verdict: VerdictSize, seconds: float
) -> Plan:
    """`seconds` are left for the trials and for training. The batch that is planned is the last that was timed."""
    sizes = rows.for_training, rows.repeated, rows.longest_prompt
    case = circumstances_of(settings, request.source, *sizes, request.device, request.ranks)
    cost = budget.COST_OF_TRAINING * survey.seconds_a_response / max(case.gpus, 1)
    timed = _within(seconds, cost, settings, case)
    # A run on several devices may not fit into this process's one, so it goes by the survey alone.
    for trial in range(_MOST_TRIALS if request.ranks == 1 else 0):
        latest = _within(seconds, cost, settings, case)
        if trial and 1 / _CLOSE_ENOUGH <= _responses_a_step(latest) / _responses_a_step(timed) <= _CLOSE_ENOUGH:
            break
        timed, began = latest, time.monotonic()
        cost = _seconds_a_step(timed) / _responses_a_step(timed)
        seconds -= time.monotonic() - began
    size = {"model": {"group_size": timed.model.group_size}, "data": {"batch_size": timed.data.batch_size}}
    final = _within(seconds, cost, filled(settings, size), case)
    if final.data.guard_fraction and not timed.data.guard_fraction:
        final = _within(seconds, cost := cost * _COST_OF_GUARD_ROWS, filled(settings, size), case)
    if (lacking := budget.FEWEST_TRAINED * cost - seconds) > 0:
        budget.require_about(request.seconds + lacking, request.seconds, survey.seconds_a_response)
    steps = last_step(final, _trained(rows, final)) or 0
    estimate = max(steps, 1) * _responses_a_step(final) * cost
    if estimate > _OVERRUN * max(seconds, budget.FEWEST_TRAINED * cost):
        warn(
            f"the run that you have asked for takes about {budget.in_words(estimate)}, which is more than --time allows"
        )
    most = round(_OVERRUN * max(seconds, estimate)) if math.isfinite(seconds) else None
    return Plan(choices(RunSettings(model=ModelSettings("")), final), steps, estimate, most, verdict)


def _within(seconds: float, cost: float, settings: RunSettings, case: Circumstances) -> RunSettings:
    return planned(settings, replace(case, affordable=max(seconds / cost, budget.FEWEST_TRAINED)))


def _seconds_a_step(settings: RunSettings) -> float:
    status("timing a step")
    trainer, model, data = Parts.of(settings)
    with quietly(), closing(model):
        return trainer.time_a_step(model, data)


def _responses_a_step(settings: RunSettings) -> int:
    return settings.data.batch_size * settings.model.group_size


def _trained(rows: Rows, settings: RunSettings) -> int:
    return int(rows.for_training * (1 - (settings.data.guard_fraction or 0)))


def plan_in_words(plan: Plan, settings: RunSettings, rows: Rows, survey: Survey, rule: Rule, measure: Measure) -> str:
    """`settings` have the plan applied."""
    model, verdict, trained = settings.model, plan.verdict, _trained(rows, settings)
    guard = f"about {rows.for_training - trained:,} for the guard"
    if not settings.data.guard_fraction:
        guard = "no separate ones for the guard, since each is seen once"
    weights = f"adapters of rank {model.lora.rank}" if model.lora.rank else "all weights"
    steps = last_step(settings, trained) or 0
    method = ", ".join(type(each).__name__ for each in settings.trainer.callbacks)
    passes = steps * settings.data.batch_size / max(trained, 1)
    least, tie = verdict.least_change(survey, rule), verdict.questions_for_a_tie(survey, rule)
    outlook = (
        f"It can pass a model that measures about {100 * least:+z.1f} points or better. To pass one that exactly keeps "
        f"its {measure} takes about {tie:,} questions"
    )
    if least > 0:
        outlook += ', so expect "cannot tell yet" unless the model gains'
    lines = {
        "rows": f"about {trained:,} to train on, {guard}, and {len(rows.verdict):,} for the verdict",
        "method": method,
        "training": f"{weights}, at a rate of {model.optimizer.lr:g}, with {type(model.sampler).__name__} and a cap "
        f"of {model.served_decoding.max_tokens:,} tokens",
        "steps": f"up to {steps:,}, each of {settings.data.batch_size} problems with {model.group_size} "
        f"responses. That is {passes:.2g} passes over the rows",
        "time": f"up to about {budget.in_words(plan.seconds)} to train, and {budget.in_words(verdict.seconds)} for the "
        "verdict",
        "verdict": f"{verdict.questions:,} questions with {verdict.samples} response{'s' * (verdict.samples > 1)} "
        f"each, at a margin of {in_points(rule.margin)}",
        "": outlook,
    }
    return "\n".join(["The plan:", *(f"  {name:10}{text}" for name, text in lines.items())])
