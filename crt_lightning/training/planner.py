"""Chooses the settings that are left at auto, from the rows, the model, the hardware and any limit on time.

docs/shorten.md gives the rules, and what they have been tried on.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from crt_lightning.settings.fields import AUTO, declarations, filled, updated
from crt_lightning.settings.run import RunSettings
from crt_lightning.settings.update import USUAL_RANK

# The run that the guard's gains were set on. A smaller one gives up steps and responses a step in equal measure.
_FULL_STEPS, _FULL_BATCH, _GROUP, _SMALL_GROUP = 300, 32, 8, 4
# However few its responses, a step lasts as long as the longest, and the guard needs some problems to go by.
_SMALLEST_BATCH, _SMALLEST_BATCH_OF_FULL_GROUPS, _LARGEST_BATCH = 8, 16, 128
_MOST_PASSES = 20  # after these the policy gains more by remembering answers than by learning when to stop
_GUARD_SHARE, _MOST_GUARD_ROWS = 0.5, 2000
_RATE_OF_ONE_WEIGHT, _RATE_EXPONENT, _MOST_HASTE, _ADAPTERS_RATE = 0.7, -0.6, 4.0, 10
_MOST_REPEATED = 0.1  # beyond this share, even one pass meets too many questions twice
_LEAST_TRAVEL = 0.05  # of the full run's steps times its rate
FULL_RUN = _FULL_STEPS * _FULL_BATCH * _GROUP  # in responses
_OTHERWISE = {
    "model": {"reference_samples": None, "reference_steps": 1, "optimizer": {"schedule": "constant"}},
    "data": {"max_rows": None},
}


@dataclass(frozen=True)
class Circumstances:
    """`rows` are the problems to train on, with any that the guard will get. `gpus` is 0 on a CPU.

    `repeated` is the share of them that ask what an earlier one does.
    A guard that `must_see_rows_once` cannot use rows of its own. `own_steps` and `usual_settings` are the method's.
    `affordable` is the number of responses that there is time to train on.
    """

    rows: int
    weights: int
    repeated: float = 0.0
    needs_adapters: bool = False
    gpus: int = 0
    uses_guard_rows: bool = False
    must_see_rows_once: bool = False
    own_steps: int | None = None
    usual_settings: Mapping[str, Any] = field(default_factory=dict)
    affordable: float = math.inf


def with_rows_to_take(given: RunSettings, own_batches: int | None) -> RunSettings:
    """This is chosen before the rows are read. A run that ends with its method's `own_batches` needs few of them."""
    rows = None
    if own_batches and given.trainer.max_steps == AUTO and given.data.guard_fraction == AUTO:
        batch = _LARGEST_BATCH if given.data.batch_size == AUTO else given.data.batch_size
        # Training keeps at least as many rows as the guard, since a resume may add steps of GRPO.
        rows = _MOST_GUARD_ROWS + max(own_batches * batch, _MOST_GUARD_ROWS)
    return filled(given, {"data": {"max_rows": rows}})


def planned(given: RunSettings, case: Circumstances) -> RunSettings:
    """With no setting left at auto."""
    given = filled(given, {"trainer": {"max_steps": case.own_steps}}) if case.own_steps else given
    sized = _sized(given, case, case.rows)
    if given.data.guard_fraction == AUTO:
        is_seen_twice = repeats_rows(sized, case.rows) or case.repeated > _MOST_REPEATED
        is_needed = case.own_steps or (case.uses_guard_rows and is_seen_twice)
        share = round(min(_GUARD_SHARE, _MOST_GUARD_ROWS / case.rows), 4) or _MOST_GUARD_ROWS / case.rows
        given = updated(given, {"data": {"guard_fraction": share if is_needed else None}})
    rows = max(int(case.rows * (1 - (given.data.guard_fraction or 0))), 1)
    settings = _sized(given, case, rows)

    steps = last_step(settings, rows)
    if steps is None:  # a schedule needs an end
        settings = filled(settings, {"model": {"optimizer": {"schedule": "constant"}}})
    # A rate that the user gave is meant for the whole model, and would hardly move adapters.
    rank = USUAL_RANK if case.needs_adapters and given.model.optimizer.lr == AUTO else None
    settings = filled(settings, {"model": {"lora": {"rank": rank}}})
    steps_of_grpo = max((steps or 0) - (case.own_steps or 0), 0)
    rate = learning_rate_for(case.weights, steps_of_grpo or _FULL_STEPS, bool(settings.model.lora.rank))
    return reduce(filled, [{"model": {"optimizer": {"lr": rate}}}, case.usual_settings, _OTHERWISE], settings)


def _sized(given: RunSettings, case: Circumstances, rows: int) -> RunSettings:
    """With the group, the batch and the steps."""
    settings = _with_groups_of(_GROUP, given, case, rows)
    is_small = given.data.batch_size == AUTO and settings.data.batch_size < _SMALLEST_BATCH_OF_FULL_GROUPS
    # When time is short, the guard needs more problems in a step more than GRPO needs large groups.
    is_hurried = case.affordable < _GROUP * rows * _passes(case)
    return _with_groups_of(_SMALL_GROUP, given, case, rows) if is_small and is_hurried else settings


def _with_groups_of(group: int, given: RunSettings, case: Circumstances, rows: int) -> RunSettings:
    settings = filled(given, {"model": {"group_size": group}})
    full_batch = min(_FULL_BATCH * max(case.gpus, 1), _LARGEST_BATCH)
    problems = min(rows * _passes(case), case.affordable / settings.model.group_size)
    scale = min(problems * settings.model.group_size / (_FULL_STEPS * full_batch * _GROUP), 1)
    batch = round(full_batch * _GROUP / settings.model.group_size * math.sqrt(scale))
    settings = filled(settings, {"data": {"batch_size": min(max(batch, _SMALLEST_BATCH), full_batch, rows)}})
    steps = min(int(problems / settings.data.batch_size), _FULL_STEPS)
    return filled(settings, {"trainer": {"max_steps": max(steps, 1)}})


def most_responses(rows: int) -> int:
    """That GRPO can usefully train on, under a guard that has other rows."""
    return rows * _MOST_PASSES * _GROUP


def _passes(case: Circumstances) -> int:
    return 1 if case.must_see_rows_once else _MOST_PASSES


def learning_rate_for(weights: int, steps: int, has_adapters: bool) -> float:
    """AdamW moves every weight by about the rate, so a larger model needs a lower one. A short run must hurry."""
    haste = min(math.sqrt(_FULL_STEPS / min(steps, _FULL_STEPS)), _MOST_HASTE)
    rate = _RATE_OF_ONE_WEIGHT * weights**_RATE_EXPONENT * haste * (_ADAPTERS_RATE if has_adapters else 1)
    return float(f"{rate:.1e}")


def too_small_a_run(settings: RunSettings, steps: int, weights: int) -> list[str]:
    """For `check`: a concern, if the steps and the rate together come to far less than the planner would give."""
    rate, has_adapters = settings.model.optimizer.lr, bool(settings.model.lora.rank)
    if steps * rate >= _LEAST_TRAVEL * _FULL_STEPS * learning_rate_for(weights, _FULL_STEPS, has_adapters):
        return []
    return [
        f"{steps:,} steps at a rate of {rate:g} will hardly change the model. Give more rows or steps, or leave "
        "trainer.max_steps, data.batch_size and model.optimizer.lr at auto"
    ]


def steps_in_a_pass(settings: RunSettings, rows: int) -> int:
    return max(rows // settings.data.batch_size, 1)


def last_step(settings: RunSettings, rows: int) -> int | None:
    """`rows` are those that are trained on."""
    return settings.trainer.step_limit(steps_in_a_pass(settings, rows))


def repeats_rows(settings: RunSettings, rows: int) -> bool:
    steps = last_step(settings, rows)
    return steps is None or steps > steps_in_a_pass(settings, rows)


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """From `choices` to the form of a config."""
    config: dict[str, Any] = {}
    for name, value in values.items():
        *groups, key = name.split(".")
        reduce(lambda holder, group: holder.setdefault(group, {}), groups, config)[key] = value
    return config


def choices(given: RunSettings, chosen: RunSettings) -> dict[str, Any]:
    """By the flag's name, the value of each setting that was auto."""

    def value(settings: RunSettings, name: str) -> Any:
        return reduce(getattr, name.split("."), settings)

    names = (each.name for each in declarations(RunSettings) if each.default == AUTO and each.rules.inherited)
    return {name: value(chosen, name) for name in names if value(given, name) == AUTO}
