"""Gives the planner what it needs to know of a run, once the data has been read, and holds the run to a safe plan."""

import importlib.util
from collections.abc import Sequence

import torch
from lightning import Callback

from crt_lightning.base.console import say, warn
from crt_lightning.base.devices import named_dtype
from crt_lightning.base.errors import require
from crt_lightning.callbacks.reward import Guard, RewardCallback
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import LocalSampler
from crt_lightning.sampling.memory_budget import Budget, ModelSize, Training, memory_of_each_rank
from crt_lightning.settings.fields import as_list
from crt_lightning.settings.run import RunSettings
from crt_lightning.settings.update import NO_LORA
from crt_lightning.training.planner import Circumstances, choices, repeats_rows, steps_in_a_pass

_SAID = {
    "trainer.max_steps": "{:,} steps",
    "data.batch_size": "{} problems a step",
    "model.group_size": "{} responses to each",
    "model.optimizer.lr": "a rate of {:g}",
    "model.lora.rank": "adapters of rank {}, since the whole model does not fit",
    "data.guard_fraction": "{:.0%} of the rows kept for the guard",
}
_ONLY_OF_GRPO = ("model.group_size", "model.optimizer.lr")


def circumstances_of(
    settings: RunSettings,
    source: ModelSource,
    rows: int,
    repeated: float,
    longest_prompt: int,
    device: torch.device,
    ranks: int,
) -> Circumstances:
    """Every rank that has started must call it."""
    model, guard = settings.model, guard_in(method := as_list(settings.trainer.callbacks))
    size = ModelSize.of(source, named_dtype(model.compute_dtype, device))
    samplers = [each for each in (model.reference_sampler, model.sampler) if isinstance(each, LocalSampler)]
    whole = Training(model.update, NO_LORA, model.loss.kl_weight > 0, bool(model.warm_start))
    longest = longest_prompt + model.served_decoding.max_tokens
    memory = memory_of_each_rank(device)
    budget = Budget(size, samplers, longest, device.type, memory, whole, ranks, model.reference_sampler).fitted()
    return Circumstances(
        rows=rows,
        weights=size.weights,
        repeated=repeated,
        needs_adapters=not budget.fits and budget.with_adapters().fitted().fits and _has_peft(),
        gpus=ranks * (device.type == "cuda"),
        uses_guard_rows=bool(guard and guard.uses_guard_rows),
        must_see_rows_once=bool(guard and not guard.uses_guard_rows),
        own_steps=next((each.own_steps for each in method if isinstance(each, RewardCallback)), None),
        usual_settings=guard.usual_settings if guard else {},
    )


def guard_in(method: Sequence[Callback]) -> Guard | None:
    return next((each for each in method if isinstance(each, Guard)), None)


def announce(given: RunSettings, chosen: RunSettings, has_grpo: bool) -> None:
    values = {name: value for name, value in choices(given, chosen).items() if has_grpo or name not in _ONLY_OF_GRPO}
    if words := [text.format(values[name]) for name, text in _SAID.items() if (values.get(name) or 0) > 0]:
        say(f"Chosen for the settings left at auto: {', '.join(words)}")


def require_honest_guard(settings: RunSettings, rows: int) -> None:
    """A guard that measures on rows that the policy has learnt by heart sees a gain where there is a loss."""
    guard, share = guard_in(as_list(settings.trainer.callbacks)), settings.data.guard_fraction
    if not (guard and repeats_rows(settings, rows)) or (share and guard.uses_guard_rows):
        return
    first_pass = f"step {steps_in_a_pass(settings, rows):,}"
    require(
        share is not None or not guard.uses_guard_rows,
        f"after {first_pass} this run would meet its rows again, and it has kept none for the guard, which could then "
        "miss a loss. Begin a new run of that length with data.guard_fraction auto, or accept the risk with 0",
    )
    remedy = "data.guard_fraction auto" if guard.uses_guard_rows else "methods/crt_steady"
    warn(
        f"after {first_pass} the guard measures on problems that the policy has been trained on, so it can miss a "
        f"loss. A new run with {remedy} keeps rows apart for it"
    )


def _has_peft() -> bool:
    return importlib.util.find_spec("peft") is not None
