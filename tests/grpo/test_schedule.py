"""The learning rate at each step."""

import pytest
import torch
from transformers import get_scheduler

import toys
from crt_lightning.grpo.optimizer import learning_rate
from crt_lightning.settings.update import OptimizerSettings


@pytest.mark.parametrize("schedule", ["constant", "cosine", "linear"])
@pytest.mark.parametrize("warmup", [0, 4])
def test_after_the_warmup_it_is_that_of_transformers(schedule, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    theirs = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, warmup, 10).lr_lambdas[0]
    ours = [learning_rate(OptimizerSettings(2.0, warmup_steps=warmup, schedule=schedule), n, 10) for n in range(1, 11)]
    assert ours == pytest.approx([0.5, 1, 1.5, 2][:warmup] + [2 * theirs(done) for done in range(warmup, 10)])


@pytest.mark.slow
def test_it_is_applied_logged_and_exact_across_a_resume(fit, run, tmp_path, monkeypatch):
    flags = ["--model.optimizer.warmup_steps=2", "--model.optimizer.schedule=linear", "--trainer.callbacks+=toys.Spy"]
    flags += ["--trainer.callbacks+=toys.Signal", "--trainer.max_steps=-1", "--trainer.max_epochs=2"]
    fit(*flags, into=tmp_path / "whole")
    assert toys.Spy.optimizer.param_groups[0]["lr"] == pytest.approx(0.25e-3)
    monkeypatch.setenv("SIGNAL", "SIGTERM 4")
    fit(*flags, status=143)
    fit(*flags, "--ckpt_path=last")
    assert [1e3 * row["train/lr"] for row in toys.metrics(run)] == pytest.approx([0.5, 1, 1, 0.75, 0.5, 0.25])
    toys.assert_same_run(run, tmp_path / "whole")


def test_a_decay_needs_an_end(fit):
    endless = ["--trainer.max_steps=-1", "--trainer.max_epochs=-1", "--model.optimizer.schedule=cosine"]
    assert "needs to know the run's length" in fit(*endless, status=1)
