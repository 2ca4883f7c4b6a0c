import csv
import shutil

import pytest
import yaml

import toys
from crt_lightning.study.trials import Runner, run_command

pytestmark = pytest.mark.slow

RATE = "model.optimizer.lr"


@pytest.fixture
def ran(monkeypatch):
    """The commands that the study starts."""
    commands = []

    def call(command, *rest):
        commands.append(command)
        return run_command(command, *rest)

    monkeypatch.setattr("crt_lightning.study.trials.run_command", call)
    return commands


@pytest.fixture
def study(command, toy_config, tmp_path):
    plan = {"config": [str(toy_config)], "seeds": [1, 2], "fit": {"trainer.max_steps": 3, "data.val_size": 0}}
    plan["evaluate"] = {"samples": 8, "max_tokens": 12, "accelerator": "cpu"}
    plan["variants"] = {
        "crt_1s": {"fit": {"trainer.callbacks": toys.crt(at_latest=9)}},
        "short": {"method": "length_only", "tune": [{RATE: 0.0}, {RATE: 0.003}]},
    }
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan))
    return lambda *flags, status=0: command(
        "study", "--plan", tmp_path / "plan.yaml", "--out", tmp_path / "out", *flags, status=status
    )


def test_it_tunes_on_other_problems_counts_the_tokens_and_restarts(study, ran, tmp_path):
    assert "3 steps on 2 seeds, and was scored on 7 held-out questions that tuning never saw" in study()
    out = tmp_path / "out"
    with (out / "report.csv").open() as file:
        rows = {(row["method"], row["seed"]): row for row in csv.DictReader(file)}
    assert [float(rows[name, "1"]["responses_over_grpo"]) for name in ("crt_1s", "short")] == [2, 1]
    steps = toys.metrics(out / "crt_1s/seed-2/run")
    tokens = sum(20 * (step["policy/length"] + step["reference/length"]) for step in steps)
    assert float(rows["crt_1s", "2"]["sampled_tokens"]) == pytest.approx(tokens)
    trials = [line.split(" | ") for line in (out / "report.md").read_text().splitlines() if RATE in line]
    best = max(trials, key=lambda cells: float(cells[2]))
    used = yaml.safe_load((out / "short/seed-1/run/config.yaml").read_text())["model"]["optimizer"]["lr"]
    assert "chosen" in best[3] and best[1] == f"{RATE} {used}"

    report, run = (out / "report.csv").read_text(), out / "crt_1s/seed-1/run"
    for path in (run / "checkpoints/step-3", run.with_name("results")):
        shutil.rmtree(path)
    for path in (run / "summary.json", run.with_name("finished"), out / ".report.written"):
        path.unlink()
    ran.clear()
    study()
    assert [(words[0], "--ckpt_path=last" in words) for words in ran] == [("fit", True), ("evaluate", False)]
    assert (out / "report.csv").read_text() == report
    assert "trainer.max_steps: 3 against 4" in study("--fit={trainer.max_steps: 4}", status=1)


def test_a_trial_can_have_two_ranks(study, tmp_path):
    study("--methods=crt_1s", "--seeds=1", "--fit={trainer.max_steps: 1, trainer.devices: 2, data.val_size: 0}")
    assert "on 2 x cpu" in (tmp_path / "out/crt_1s/seed-1/log.txt").read_text()


def test_a_failed_run_is_quoted(study):
    output = study("--methods=crt_1s", "--fit={model.group_size: 1}", status=1)
    assert "seed-1/log.txt ends" in output and "group_size must be at least 2" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--methods", "crt", "magic"], "there is no file methods/magic"),
        (["--seeds", "0", "1"], "--tuning_seed must not be among --seeds"),
        (["--variants={pd: {tune: [{}]}, crt: {tune: [{}, {}]}}"], "the same number of trials"),
        (["--variants={pd: {fit: {trainer.max_steps: 9}}}"], "as many steps"),
    ],
)
def test_an_unfair_or_broken_plan_runs_nothing(study, flags, message, monkeypatch):
    monkeypatch.delattr(Runner, "finish")
    assert message in study(*flags, status=1)


def test_methods_are_not_compared_at_different_decodings(study, command, tmp_path):
    plan = yaml.safe_load((file := tmp_path / "plan.yaml").read_text()) | {"seeds": [1]}
    plan["fit"]["trainer.max_steps"] = 1
    file.write_text(yaml.safe_dump(plan | {"variants": {"crt": {"fit": {"model.sampling.temperature": 1.5}}}}))
    assert "crt changes the decoding" in study(status=1)

    (tmp_path / "hot.yaml").write_text("model: {sampling: {temperature: 1.5}}")
    file.write_text(yaml.safe_dump(plan | {"variants": {"crt": {}, "hot": {"method": str(tmp_path / "hot.yaml")}}}))
    assert "at temperature 1.5 and top-p 1, so they cannot be compared" in study(status=1)
