"""Each method against values worked out from its authors' definitions, and each overlay from the command line."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

import toys
from crt_lightning.callbacks import baselines, normalised_lengths
from crt_lightning.collect.responder import Responder
from crt_lightning.grading import MathGrader, Verdict
from crt_lightning.grpo import LossSettings, leave_one_out, standardised
from crt_lightning.grpo.loss import clipped_loss
from crt_lightning.sampling import Completion

ROOT = Path(__file__).parents[2]
OVERLAYS = sorted(path.stem for path in (ROOT / "configs" / "methods").glob("*.yaml"))
OVERLAYS.remove("crt_effort")  # the toy cannot read its markers, and it has tests of its own
OVERLAYS.remove("crt_exits")  # likewise, since the toy does not think
NEED_A_REFERENCE = {name for name in OVERLAYS if name.startswith("crt")} | {"pd", "o1_pruner"}
LENGTHS = [400, 800, 1200, 2000]


def example(correct=(1, 0, 1, 0), reference=None, **changes):
    batch = toys.rollouts([LENGTHS], [correct])
    batch.responses[0] = [replace(response, **changes) for response in batch.responses[0]]
    batch._draw_reference = lambda: toys.rollouts([LENGTHS], [reference or correct])
    return batch


def assert_values(found, *expected):
    assert found.flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_thinkprune_and_dler_reward_an_answer_that_comes_within_the_budget():
    problems, groups = example().problems, [[]]
    for length, answer in zip(LENGTHS, "1212", strict=True):
        ids = [toys.WORDS.index(word) for word in ["so"] * (length - 2) + [answer, "</s>"]]
        groups[0].append(Completion(torch.tensor(ids[:1000]), torch.zeros(length)[:1000], truncated=length > 1000))
    batch = Responder(None, toys.tokenizer(), MathGrader("last_number")).graded(problems, groups)
    assert_values(rewards := baselines.AccuracyOnly().rewards(batch), 1, 0, 0, 0)
    assert_values(baselines.AccuracyOnly().advantages(rewards, batch), 1.499997, -0.499999, -0.499999, -0.499999)
    assert_values(baselines.DLER().rewards(batch), 1, 0, 0, 0)


def test_dler_standardises_over_the_tokens_of_groups_that_vary():
    batch = toys.rollouts([[1, 3], [2, 2], [9, 9]], [[1, 0], [0, 1], [1, 1]])
    tokens = torch.tensor([0.5] * 3 + [-0.5] * 5)
    high, low = ((value - tokens.mean().item()) / tokens.std(correction=0).item() for value in (0.5, -0.5))
    assert_values(baselines.DLER().advantages(batch.correct.double(), batch), high, low, low, high, 0, 0)
    assert_values(baselines.DLER().advantages(torch.ones(3, 2), batch), *[0] * 6)
    assert_values(standardised(torch.full((3, 2), 0.1), batch.lengths), *[0] * 6)


def test_o1_pruner():
    method, batch = baselines.O1Pruner(), example()
    assert_values(rewards := method.rewards(batch), 3.75, -1.625, 1.916667, -2)
    # What a response's tokens weigh together, in a mean over tokens, is its advantage in a mean over responses.
    assert_values(method.advantages(rewards, batch) * batch.lengths / 1100, 1.341278, -0.884122, 0.582227, -1.039382)
    loss = clipped_loss(torch.tensor([0.3, 0.3]), torch.tensor([1.0, -1.0]), LossSettings(dual_clip=None))[0]
    assert_values(loss, -1.2, 1.349859)


def test_shorter_better():
    assert_values(baselines.ShorterBetter().rewards(example()), 2, -0.4, 1.2, -1.6)
    assert_values(baselines.ShorterBetter().rewards(example((0, 0, 0, 0))), -0.7, -0.3, -0.1, -0.9)


def test_acpo():
    plain = (1.122671, -1.080825, 1.028379, -0.919175)
    assert_values(baselines.ACPO().rewards(example()), *plain)
    tagged = example(text="<fast_think>a</fast_think> <slow_think>bb</slow_think><slow_think>c</slow_think>")
    assert_values(baselines.ACPO().rewards(tagged), *(value + 0.075 for value in plain))
    assert_values(baselines.ACPO(0.6, 0.3, 0.1).rewards(example()), 0.784007, -0.721238, 0.642568, -0.478762)
    assert_values(baselines.ACPO().rewards(example((0, 0, 0, 0))), -1, -1, -1, -1)
    assert_values(baselines.ACPO(0, 0, 0).rewards(example()), 0.1, -0.1, 0.1, -0.1)


def test_arora_and_zanette():
    method, batch = baselines.AroraZanette(), example()
    assert_values(rewards := method.rewards(batch), 0.973106, 0, 0.926894, 0)
    assert_values(leave_one_out(rewards), 0.664141, -0.633333, 0.602526, -0.633333)
    tokens = method.advantages(rewards, batch)[0].repeat_interleave(torch.tensor(LENGTHS))
    assert_values(torch.stack([tokens.mean(), tokens.std(correction=0)]), 0, 1)
    assert_values(method.rewards(example(truncated=True)), 0, 0, 0, 0)


def test_primal_dual():
    method, batch = baselines.PrimalDual(1.0, 0.5), example(reference=(1, 1, 1, 0))
    assert_values(normalised_lengths(batch.lengths), 0.234474, 0.375875, 0.542157, 0.820727)
    assert_values(method.rewards(batch), 0.765526, -0.375875, 0.457843, -0.820727)
    assert method.multiplier == 1.125
    (method := baselines.PrimalDual(0.1, 0.5)).rewards(example(reference=(0, 0, 0, 0)))
    assert method.multiplier == 0


def test_laser():
    assert_values(baselines.Laser(1000).rewards(example()), 1.5, -0.5, 1, -0.5)
    assert_values(baselines.Laser(1000).rewards(example(verdict=Verdict.NO_ANSWER)), -1, -1, -1, -1)


@pytest.mark.slow
@pytest.mark.parametrize("name", OVERLAYS)
def test_an_overlay_runs_with_a_reference_only_if_it_needs_one(name, fit, run):
    fit(f"--config=methods/{name}", "--trainer.max_steps=2", "--data.val_size=0")
    assert all(("reference/length" in row) == (name in NEED_A_REFERENCE) for row in toys.metrics(run))
    assert all(row["train/grad_norm"] > 0 for row in toys.metrics(run))


@pytest.mark.slow
def test_the_multiplier_survives_a_resume(fit, run, tmp_path):
    fit("--config=methods/pd", into=tmp_path / "whole")
    fit("--config=methods/pd", "--trainer.max_steps=3")
    fit("--config=methods/pd", "--ckpt_path=last")
    toys.assert_same_run(run, tmp_path / "whole")
    assert toys.metrics(run)[3]["pd/multiplier"] != 1


@pytest.mark.slow
def test_a_budget_and_its_sentence_stay_in_training(fit, command, run, tmp_path):
    output = fit("--config=methods/thinkprune_500", "--model.budget=2", "--trainer.max_steps=1")
    rows = toys.read_rows(run / "samples/step-1.jsonl")
    assert max(row["length"] for row in rows) == 2 and all("fit in 2 tokens" in row["prompt"] for row in rows)
    assert "hit the cap" not in output and yaml.safe_load((run / "summary.json").read_text())["before"]["length"] > 2
    command("evaluate", run, "--out", tmp_path / "out", "--samples=2")
    assert "fit in" not in (tmp_path / "out/step-1/held_out/questions.jsonl").read_text()


def test_a_flag_reaches_a_callback_by_its_name(fit, run):
    assert "the method has no Laser" in fit("--trainer.callbacks.Laser.target=3", status=1)
    assert "colour" in fit("--trainer.callbacks.StageSwitch.colour=3", status=1)
    assert "a whole number" in fit("--trainer.callbacks.StageSwitch.window=wide", status=1)
    fit("--trainer.callbacks.StageSwitch.at_latest", "1", "--trainer.max_steps=2")
    assert [row["crt/stage"] for row in toys.metrics(run)] == [1, 2]
    assert "at_latest: 1" in (run / "config.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", [[sys.executable, "-m", "crt_lightning"], [Path(sys.executable).with_name("crt-lightning")]]
)
def test_the_manuals_own_method_runs_on_two_ranks(program, toy_config, tmp_path, run):
    page = (ROOT / "docs" / "python.md").read_text().partition("## Your own method")[2]
    for language, name in (("python", "my_method.py"), ("yaml", "my_method.yaml")):
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1])
    flags = [f"--config={toy_config}", "--config=my_method.yaml", "--trainer.devices=2", "--trainer.max_steps=2"]
    command = [*program, "fit", *flags, f"--trainer.default_root_dir={run}"]
    subprocess.run(command, cwd=tmp_path, env=toys.clean_environment, check=True, timeout=600)
    assert all(row["mine/shortest"] > 0 and row["train/grad_norm"] > 0 for row in toys.metrics(run))
