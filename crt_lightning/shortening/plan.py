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
from crt_lightning.shortening.method import Method, method_for
from crt_lightning.shortening.request import Request
from crt_lightning.shortening.rows import Rows
from crt_lightning.training.configured import Parts
from crt_lightning.training.planner import Circumstances, choices, last_step, nested, planned
from crt_lightning.training.planning import circumstances_of

_MOST_TRIALS = 2
_CLOSE_ENOUGH = 1.3  # the ratio between the responses a step that were timed and those that are now planned
_COST_OF_GUARD_ROWS = 1.3
_OVERRUN = 1.25  # of the time for training, after which the run is stopped
_OVERRUN_OF_EXITS = 2.0  # their estimate is rougher, and a model that is stopped early has not settled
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
    method: Method

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Plan":
        verdict, method = VerdictSize(**stored["verdict"]), Method.from_stored(stored["method"])
        return replace(cls(**stored), verdict=verdict, method=method)

    def applied_to(self, settings: RunSettings) -> RunSettings:
        """What the user gave stays."""
        settings = self.method.applied_to(settings)
        settings, trainer = filled(settings, nested(self.chosen)), settings.trainer
        has_guard = self.method.has_grpo and any(isinstance(each, AccuracyGuard) for each in trainer.callbacks)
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
    """`seconds` are left for the trials and for training."""
    sizes = rows.for_training, rows.repeated, rows.longest_prompt
    case = circumstances_of(settings, request.source, *sizes, request.device, request.ranks)
    method, devices = method_for(request, settings, survey, case, seconds), max(case.gpus, 1)
    if not method.exits:
        final, estimate, seconds = _run_of_grpo(request, settings, rows, survey, case, seconds)
    else:
        exits = method.exits
        batch = {"data": {"batch_size": exits.batch_size}}
        final, estimate = planned(filled(settings, batch), replace(case, own_steps=exits.steps)), 0.0
        if method.has_grpo:
            guarded = filled(settings, {"data": {"guard_fraction": final.data.guard_fraction}})
            left = seconds - exits.seconds(survey, devices)
            final, estimate, _ = _run_of_grpo(request, guarded, rows, survey, case, left)
        if method.has_grpo and request.leaves_method_open:
            method = replace(method, exits=(exits := exits.with_batches_of(final.data.batch_size, survey, devices)))
            final = updated(final, {"trainer": {"max_steps": final.trainer.max_steps + exits.steps}})
        estimate += exits.seconds(survey, devices)
        if request.leaves_method_open and not method.has_grpo:
            budget.require_about(
                request.seconds + max(estimate - seconds, 0), request.seconds, survey.seconds_a_response
            )
    if estimate > _OVERRUN * seconds and (not method.exits or not request.leaves_method_open):
        warn(
            f"the run that you have asked for takes about {budget.in_words(estimate)}, which is more than --time allows"
        )
    overrun = _OVERRUN if method.has_grpo else _OVERRUN_OF_EXITS
    most = round(overrun * max(seconds, estimate)) if math.isfinite(seconds) else None
    steps = last_step(final, _trained(rows, final)) or 0
    return Plan(choices(RunSettings(model=ModelSettings("")), final), steps, estimate, most, verdict, method)


def _run_of_grpo(
    request: Request, settings: RunSettings, rows: Rows, survey: Survey, case: Circumstances, seconds: float
) -> tuple[RunSettings, float, float]:
    """Its settings, its seconds, and those that the trials have left. Its batch is the last that was timed."""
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
    return final, max(steps, 1) * _responses_a_step(final) * cost, max(seconds, budget.FEWEST_TRAINED * cost)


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
    weights += f" on the last {model.lora.top_blocks} blocks" * bool(model.lora.top_blocks)
    exits = plan.method.exits
    steps = (last_step(settings, trained) or 0) - (exits.steps if exits else 0)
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
        "method": f"{plan.method.name}, since {plan.method.reason}",
        "training": f"{weights}, with {type(model.sampler).__name__} and a cap of "
        f"{model.served_decoding.max_tokens:,} tokens",
        "exits": exits
        and f"{exits.steps} steps, {exits.passes:g} passes over {exits.thoughts:,} thoughts. The guard has as many",
        "GRPO": plan.method.has_grpo
        and f"up to {steps:,} steps, each of {settings.data.batch_size} problems with {model.group_size} responses, at "
        f"a rate of {model.optimizer.lr:g}. That is {passes:.2g} passes over the rows",
        "time": f"up to about {budget.in_words(plan.seconds)} to train, and {budget.in_words(verdict.seconds)} for the "
        "verdict",
        "verdict": f"{verdict.questions:,} questions with {verdict.samples} response{'s' * (verdict.samples > 1)} "
        f"each, at a margin of {in_points(rule.margin)}",
        "": outlook,
    }
    return "\n".join(["The plan:", *(f"  {name:10}{text}" for name, text in lines.items() if text)])
