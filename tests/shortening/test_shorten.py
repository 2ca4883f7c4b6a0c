"""`shorten` from end to end, on the testbed's digit sums."""

import json
import shutil
from itertools import islice
from pathlib import Path

import pytest
import yaml

import toys
from crt_lightning import CRTError, shorten
from crt_lightning.callbacks import Checkpoints
from crt_lightning.collect.responder import Responder
from crt_lightning.shortening import budget, findings, job
from crt_lightning.shortening.plan import plan_for
from crt_lightning.shortening.survey import Surveyor
from crt_lightning.testbed.digit_sums import DIGIT_SUMS

pytestmark = pytest.mark.slow
MODEL = "testbed:digit_sums"
ROWS = list(islice({row["question"]: row for row in DIGIT_SUMS.rows("train")}.values(), 600))
SMALL = ["--trainer.max_steps=30", "--data.batch_size=16", "--model.group_size=4", "--model.optimizer.lr=2e-4"]


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(toys.TESTS.parent / ".pytest_cache" / "testbed"))
    monkeypatch.setattr(budget, "MOST_SURVEYED", 48)
    monkeypatch.setattr(budget, "_MOST_SAMPLES", 2)
    toys.write_rows(Path("rows.jsonl"), ROWS)


@pytest.fixture
def no_free_setting(monkeypatch):
    """One of them solves this task."""
    monkeypatch.setattr(findings, "_AS_GOOD_AS_TRAINING", 2)


def interrupt_once(monkeypatch, owner, name, when=lambda *_, **__: True):
    """After the call has done its work."""
    original = getattr(owner, name)

    def interrupted(*args, **kwargs):
        result = original(*args, **kwargs)
        if when(*args, **kwargs):
            monkeypatch.setattr(owner, name, original)
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, interrupted)


def test_the_job_goes_on_after_a_stop_at_each_stage_and_its_plan_reruns(command, no_free_setting, monkeypatch):
    args = ["shorten", MODEL, "rows.jsonl", "--out=job", "--time", "1h", "--margin=0.1", *SMALL]
    args.append("--checkpoints.every_n_steps=5")
    interrupt_once(monkeypatch, Surveyor, "probe")
    command(*args, status=130)
    interrupt_once(monkeypatch, Surveyor, "survey")
    command(*args, status=130)
    timed = json.loads(Path("job/shorten.json").read_text())["timed"]
    with monkeypatch.context() as patch:
        patch.setattr(job, "plan_for", lambda *_: patch.undo() or plan_for(*_))
        patch.setattr(Responder, "draw", None)  # the survey goes on from what it has stored
        planned = command(*args, "--dry_run")
    survey = json.loads(Path("job/shorten.json").read_text())["survey"]
    assert survey["seconds_a_response"] == timed["results"] / (2 * survey["questions"])
    assert "MathGrader" in planned and "200 for the verdict" in planned and not Path("job/run").exists()
    interrupt_once(monkeypatch, Checkpoints, "_save", lambda _, trainer: trainer.global_step == 10)
    monkeypatch.setattr(job, "Surveyor", None)
    monkeypatch.setattr(job, "plan_for", None)
    command(*args, status=130)
    interrupt_once(monkeypatch, job, "evaluate")
    assert "Resuming after step 10" in command(*args, status=130)
    output = command(*args, "--price_in=1", "--price_out=4")
    assert "Ship this: run step 30 is" in output and "at your prices" in output and "Training " not in output
    assert "Ship this" in Path("job/model/README.md").read_text()

    judged = toys.read_rows(Path("job/results/base/held_out/questions.jsonl"))
    surveyed = toys.read_rows(Path("job/survey/results/survey/questions.jsonl"))
    assert len(judged) == 200 and not any(row.get("was_trained_on") for row in judged)
    assert not {row["question"] for row in judged} & {row["question"] for row in surveyed}
    assert all(row["prompt"] == f" {row['question']}?" for row in judged)

    command("fit", "--config=job/plan.yaml", "--trainer.default_root_dir=again")
    prices = [[row["steady/price"] for row in toys.metrics(Path(run))] for run in ("job/run", "again")]
    assert prices[0] == prices[1] and "guard_policy/length" in toys.metrics(Path("again"))[0]
    assert "holds a job with" in command(*args, "--epsilon=0.05", status=1)
    shutil.rmtree("job/run/checkpoints")
    assert "holds a job with" in command(*args, "--epsilon=0.05", status=1)
    shutil.rmtree("job/run")
    assert "results and model of a run that is gone" in command(*args, status=1)
    Path("job/plan.yaml").write_text("# my notes\n")
    assert "has been edited" in command(*args, status=1)


def test_with_little_time_it_trains_by_exits_and_says_why(capsys, no_free_setting, monkeypatch):
    monkeypatch.setattr(budget, "time_for_training", lambda *_: 0.0)
    monkeypatch.setattr(budget, "_MOST_SAMPLES", 1)
    changes = {"data": {"batch_size": 16}, "trainer": {"max_time": {"hours": 1}}}
    assert shorten(MODEL, "rows.jsonl", "job", time="1h", changes=changes).report.is_file()
    output = capsys.readouterr().out
    assert "crt_exits, since it learns from a few hundred responses" in output and "4 passes over 32 thoughts" in output
    assert [row["policy/responses"] for row in toys.metrics(Path("job/run"))] == [32] * 2 + [16] * 5


def test_a_free_setting_that_is_as_good_ends_the_job_with_no_training():
    outcome = shorten(MODEL, ROWS, "job", epsilon=0.1)
    assert outcome.decision == "ship this" and outcome.setting and not outcome.model
    assert "within 10 points" in outcome.explanation and "97.5% confidence" in outcome.explanation
    assert outcome.report.is_file() and not Path("job/run").exists()


def test_logs_are_judged_by_the_originals_vote_on_two_ranks(command, no_free_setting):
    toys.write_rows(Path("logs.jsonl"), [{"messages": [{"role": "user", "content": row["question"]}]} for row in ROWS])
    flags = ["--trainer.max_steps=2", "--data.batch_size=4", "--trainer.devices=2"]
    output = command("shorten", MODEL, "logs.jsonl", "--out=job", *flags, status=3)
    assert "Grader: ReferenceVote" in output and "agreement and not accuracy" in output
    assert len(toys.metrics(Path("job/run"))) == 2 and not Path("job/model").exists()


def test_a_plan_from_python_keeps_its_rows_and_its_verifier(no_free_setting):
    def is_right(response, answer):
        return response.endswith(f"{{{answer}}}")

    changes = {"model": {"grader": is_right}, "data": {"batch_size": 4}}
    outcome = shorten(MODEL, ROWS, "job", dry_run=True, changes=changes)
    plan = yaml.safe_load(outcome.plan.read_text())
    assert outcome.decision == "planned" and plan["model"]["grader"]["class_path"].endswith("Verifier")
    assert len(toys.read_rows(Path(plan["data"]["train_files"][0]))) == 600
    assert {path.parent.name for path in map(Path, plan["data"]["train_files"])} == {"from_python"}


@pytest.mark.parametrize(
    ("rows", "flags", "reason"),
    [
        (ROWS[:200], [], "too few questions: 200. It needs at least 500"),
        (ROWS, ["--time=1s"], "too little time"),
        ([row | {"answer": "77"} for row in ROWS], [], "no accuracy to guard"),
    ],
    ids=["rows", "time", "always wrong"],
)
def test_it_declines_before_any_training(rows, flags, reason, command):
    toys.write_rows(Path("rows.jsonl"), rows)
    assert reason in command("shorten", MODEL, "rows.jsonl", "--out", "job", *flags, status=3)
    assert not Path("job/plan.yaml").exists() and not Path("job/run").exists()


def test_it_leaves_what_is_not_its_own_alone(command):
    Path("job/model").mkdir(parents=True)
    with pytest.raises(CRTError, match="already holds model"):
        shorten(MODEL, "rows.jsonl", "job")
    Path("job/shorten.json").write_text(json.dumps({"mine": 1}))
    with pytest.raises(CRTError, match="is damaged, or is not ours"):
        shorten(MODEL, "rows.jsonl", "job")
    Path("other").mkdir()
    Path("other/report.md").write_text("my notes")
    assert "which it did not write" in command("shorten", MODEL, "rows.jsonl", "--out=other", status=1)
    assert "no short column 'levl'" in command("shorten", MODEL, "rows.jsonl", "--out=a", "--by=levl", status=1)
    assert "Did you mean --epsilon?" in command("shorten", MODEL, "rows.jsonl", "--out=a", "--epsilom=0.1", status=1)
    assert "takes no --ckpt_path" in command("shorten", MODEL, "rows.jsonl", "--out=a", "--ckpt_path=last", status=1)
