"""What the planner chooses for settings that are left at auto, and the method of a run that names none."""

from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import toys
from crt_lightning.callbacks.steering import SteeringGuard
from crt_lightning.run.shipped import find_config
from crt_lightning.settings.fields import updated
from crt_lightning.settings.run import ModelSettings, RunSettings
from crt_lightning.training.planner import (
    Circumstances,
    choices,
    last_step,
    planned,
    repeats_rows,
    too_small_a_run,
    with_rows_to_take,
)

UNSET = RunSettings(model=ModelSettings("any"))
STEADY = Circumstances(rows=450, weights=200_000, uses_guard_rows=True, usual_settings=SteeringGuard.usual_settings)


def plan(changes=None, **case):
    return planned(updated(UNSET, changes or {}), replace(STEADY, **case))


@given(
    rows=st.integers(2, 10**7),
    weights=st.integers(10**4, 10**11),
    gpus=st.integers(0, 16),
    affordable=st.floats(160, 1e9),
    uses_guard_rows=st.booleans(),
)
def test_every_plan_is_whole_affordable_and_honestly_guarded(rows, weights, gpus, affordable, uses_guard_rows):
    guard = {"uses_guard_rows": uses_guard_rows, "must_see_rows_once": not uses_guard_rows}
    chosen = plan(rows=rows, weights=weights, gpus=gpus, affordable=affordable, **guard)
    trained = int(rows * (1 - (chosen.data.guard_fraction or 0)))
    assert not choices(chosen, chosen) and 1 <= chosen.data.batch_size <= trained
    assert last_step(chosen, trained) * chosen.data.batch_size * chosen.model.group_size <= affordable
    assert chosen.data.guard_fraction if repeats_rows(chosen, trained) else True
    assert uses_guard_rows or not repeats_rows(chosen, trained)


@pytest.mark.parametrize("rows", [200, 450, 5000, 10**6])
def test_no_default_run_is_a_null_one(rows):
    chosen = plan(rows=rows)
    assert chosen.trainer.max_steps > 100 and not too_small_a_run(chosen, chosen.trainer.max_steps, STEADY.weights)
    assert (chosen.data.guard_fraction is None) == (rows == 10**6)


def test_one_pass_over_a_log_that_repeats_its_questions_keeps_rows_for_the_guard():
    log = [{"question": f"so {number % 5}{'!' * number}", "answer": "1", "id": number} for number in range(20)]
    repeated = toys.loaded(train_files=log).repeated_share
    assert repeated == 0.75 and plan(rows=20_000, repeated=repeated).data.guard_fraction == 0.1


def test_check_objects_to_three_steps_at_the_papers_rate():
    (concern,) = too_small_a_run(plan({"model": {"optimizer": {"lr": 1e-6}}}), 3, 1_500_000_000)
    assert "3 steps at a rate of 1e-06 will hardly change the model" in concern
    assert not too_small_a_run(plan({"model": {"optimizer": {"lr": 1e-6}}}), 116, 1_500_000_000)


def test_what_the_user_gives_stays():
    model = {"group_size": 3, "reference_samples": None, "optimizer": {"lr": 0.5, "schedule": "linear"}}
    chosen = plan({"model": model, "data": {"batch_size": 7, "guard_fraction": 0}, "trainer": {"max_steps": 900}})
    assert choices(UNSET, chosen) == {
        "model.group_size": 3,
        "model.reference_samples": None,
        "model.optimizer.lr": 0.5,
        "model.optimizer.schedule": "linear",
        "model.lora.rank": None,
        "model.reference_steps": 8,
        "data.max_rows": None,
        "data.guard_fraction": 0,
        "data.batch_size": 7,
        "trainer.max_steps": 900,
    }


def test_adapters_come_with_their_own_rate_and_never_with_the_users():
    whole, adapted = plan(weights=10**9), plan(weights=10**9, needs_adapters=True)
    assert adapted.model.lora.rank == 32 and adapted.model.optimizer.lr == pytest.approx(10 * whole.model.optimizer.lr)
    assert plan({"model": {"optimizer": {"lr": 1e-6}}}, needs_adapters=True).model.lora.rank is None


def test_a_run_with_no_end_keeps_rows_for_the_guard_and_a_constant_rate():
    chosen = plan({"trainer": {"max_steps": -1, "max_epochs": -1}}, rows=10**6)
    assert chosen.model.optimizer.schedule == "constant" and chosen.data.guard_fraction == 0.002


@pytest.mark.parametrize(
    ("changes", "own_batches", "rows"),
    [
        ({}, None, None),
        ({}, 8, 4000),
        ({}, 100, 14_800),
        ({"data": {"batch_size": 1000}}, 8, 10_000),
        ({"trainer": {"max_steps": 300}}, 8, None),
        ({"data": {"guard_fraction": 0.01}}, 8, None),
        ({"data": {"max_rows": None}}, 8, None),
        ({"data": {"max_rows": 50}}, None, 50),
    ],
)
def test_only_a_run_that_cannot_use_them_leaves_rows_out(changes, own_batches, rows):
    assert with_rows_to_take(updated(UNSET, changes), own_batches).data.max_rows == rows


def method(*flags):
    return [
        each["class_path"].rpartition(".")[2]
        for each in toys.config("--model.name=any", *flags)["trainer"]["callbacks"]
    ]


def test_the_default_method_is_crt_steady_with_its_configs_settings():
    config = yaml.safe_load(find_config("methods/crt_steady").read_bytes())
    assert toys.config("--model.name=any")["trainer"]["callbacks"] == config["trainer"]["callbacks"]
    assert SteeringGuard.usual_settings == {"model": config["model"]}


@pytest.mark.parametrize(
    "flags",
    [
        ["--trainer.callbacks.StageSwitch.window=10"],
        [toys.callbacks(toys.entry("CorrectFirst"))],
        *([f"--config={name}"] for name in ("tiny", "deepseek-1.5b", "deepseek-1.5b-lora", "deepseek-7b", "qwen3-4b")),
    ],
)
def test_the_papers_configs_and_its_callbacks_ask_for_the_papers_method(flags):
    assert set(method(*flags)) >= {"RectificationController", "StageSwitch", "FreezeLengthStats"}
