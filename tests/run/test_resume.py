"""Stopping and going on."""

import shutil
from functools import reduce
from operator import getitem

import pytest
import torch

import toys
from toys import Spy

pytestmark = pytest.mark.slow

LAST = "--ckpt_path=last"


@pytest.fixture
def stopped_after(unbroken, run):
    """The unbroken run's folder, as a crash after that step's checkpoint might have left it."""

    def stop(step):
        shutil.copytree(unbroken, run)
        for folder in [run / "exports", *(run / f"checkpoints/step-{later}" for later in range(step + 1, 7))]:
            shutil.rmtree(folder)
        (run / "summary.json").unlink()
        with (run / "metrics.jsonl").open("a") as file:
            file.write('{"step": 7, "pol')

    return stop


@pytest.mark.parametrize("step", [1, 2, 3, 4, 6])
def test_resuming_after_any_step_gives_the_unbroken_run(step, stopped_after, fit, run, unbroken):
    stopped_after(step)
    assert f"Resuming after step {step}" in fit(LAST)
    toys.assert_same_run(run, unbroken)


@pytest.mark.parametrize("step", [2, 3, 5])
def test_a_finished_run_can_be_extended(step, fit, run, unbroken):
    fit(f"--trainer.max_steps={step}")
    assert f"trainer.max_steps: {step} -> 6" in fit(LAST)
    toys.assert_same_run(run, unbroken)


def test_a_run_counted_in_epochs_resumes_to_the_same_end(fit, run, unbroken, monkeypatch):
    settings = ["--trainer.max_steps=-1", "--trainer.max_epochs=2", "--trainer.callbacks+=toys.Signal"]
    for step in (2, 3, 4):
        monkeypatch.setenv("SIGNAL", f"SIGTERM {step}")
        fit(*settings, *[LAST] * (step > 2), status=143)
    fit(*settings, LAST)
    toys.assert_same_run(run, unbroken)


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_a_signal_saves_at_the_end_of_the_step(name, status, fit, run, unbroken, monkeypatch):
    monkeypatch.setenv("SIGNAL", f"{name} 2")
    settings = ["--trainer.callbacks+=toys.Signal", "--checkpoints.every_n_steps=null"]
    assert "--ckpt_path last" in fit(*settings, status=status)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-2"]
    fit(*settings, "--config", run / "config.yaml", LAST)
    toys.assert_same_run(run, unbroken)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-2", "step-3", "step-6"]


def test_only_the_newest_checkpoints_are_kept(fit, run):
    fit("--checkpoints.keep=2", "--trainer.max_steps=11")
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-10", "step-11"]


def test_a_changed_learning_rate_applies(fit):
    fit("--trainer.callbacks+=toys.Spy", "--trainer.max_steps=2")
    assert "model.optimizer.lr: 0.001 -> 0.5" in fit("--trainer.callbacks+=toys.Spy", "--model.optimizer.lr=0.5", LAST)
    assert Spy.optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--data.batch_size=4", "data.batch_size: 5 -> 4"),
        ("--seed_everything=1", "seed_everything: 0 -> 1"),
        ("--trainer.callbacks.min_deviation=0.5", "FreezeLengthStats.min_deviation: 0.1 -> 0.5"),
        ("--config=methods/crt_1s", "StageSwitch: present -> absent"),
        ("--trainer.max_steps=1", "the checkpoint is from step 2"),
    ],
)
def test_a_change_that_cannot_apply_is_refused_and_costs_nothing(change, message, stopped_after, fit, run):
    stopped_after(2)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert message in fit(change, LAST, status=1)
    assert all(path.read_bytes() == contents for path, contents in before.items())


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (["samples"], "--data.batch_size=4", "data.batch_size: 5 -> 4"),
        (["model", "val_samples"], "--model.val_samples=2", "model.val_samples: 4 -> 2"),
        (["model", "loss"], "--model.loss.clip_low=0.1", "model.loss.clip_low: 0.2 -> 0.1"),
        (["model", "grader", "init_args", "reasoning_tags"], "--model.grader.reasoning_tags=[a, b]", "reasoning_tags"),
        (
            ["trainer", "callbacks", 0, "init_args", "tau"],
            "--trainer.callbacks.RectificationController.tau=1",
            "0.0 ->",
        ),
        (["trainer", "callbacks", 2, "init_args"], "--trainer.callbacks.min_deviation=0.5", "deviation: 0.1 -> 0.5"),
        (["data", "chat_template_kwargs"], "--data.chat_template_kwargs={a: 1}", "kwargs.a: absent -> 1"),
    ],
)
def test_a_setting_that_is_newer_than_the_checkpoint_had_its_default(place, change, message, stopped_after, fit, run):
    stopped_after(5)
    metadata = torch.load(path := run / "checkpoints/step-5/meta.pt")
    del reduce(getitem, place[:-1], metadata["config"])[place[-1]]
    torch.save(metadata, path)
    assert message in fit(change, LAST, status=1)
    assert "Resuming after step 5" in fit(LAST)


def test_changed_data_is_refused(stopped_after, fit, toy_config, tmp_path):
    stopped_after(2)
    other = toys.write_rows(tmp_path / "train.jsonl", toys.read_rows(toy_config.with_name("train.jsonl"))[::-1])
    assert "the data has changed" in fit(f"--data.train_files={other}", LAST, status=1)


def test_a_run_is_never_overwritten_but_can_be_branched(stopped_after, fit, run, unbroken, tmp_path):
    assert "there is no checkpoint" in fit(LAST, status=1)
    stopped_after(4)
    assert "already holds" in fit(status=1)
    earlier = f"--ckpt_path={run}/checkpoints/step-2"
    assert "would overwrite" in fit(earlier, status=1)
    fit(earlier, into=tmp_path / "branch")
    assert toys.metrics(tmp_path / "branch") == toys.metrics(unbroken)[2:]


def test_a_later_format_is_refused(stopped_after, fit, run):
    stopped_after(2)
    path = run / "checkpoints/step-2/meta.pt"
    torch.save(torch.load(path) | {"format_version": 3}, path)
    assert "checkpoint format 3" in fit(LAST, status=1)
