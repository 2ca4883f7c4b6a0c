"""Runs that have moved, graders and data that were edited, and checkpoints that are damaged."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import toys
from crt_lightning import CRTError
from crt_lightning.grading import Verifier
from crt_lightning.grading.fingerprint import edited, grading_fingerprints
from crt_lightning.run.resume import allowed_changes

pytestmark = pytest.mark.slow

LAST = "--ckpt_path=last"
SMALL = ["--samples=2", "--max_tokens=4", "--dtype=float32"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path, toy_config, monkeypatch):
    """A model, data and a verifier in one folder, and the flags that name them."""
    folder = shutil.copytree(toy_config.parent, tmp_path / "project")
    monkeypatch.syspath_prepend(folder)  # ahead of an earlier test's rule.py
    (folder / "rule.py").write_text("WANTED = True\n")
    (folder / "check.py").write_text(
        "def score(response, level):\n    import rule\n    return (str(level) in response) == rule.WANTED\n"
    )
    rows = toys.read_rows(folder / "train.jsonl")
    toys.write_rows(folder / "train.jsonl", [row | {"level": 1, "note": "a"} for row in rows])
    grader = {"class_path": "Verifier", "init_args": {"function": f"{folder}/check.py:score", "workers": 1}}
    flags = [f"--model.name={folder}/model", f"--data.train_files={folder}/train.jsonl", "--data.val_files=null"]
    return folder, [*flags, "--data.val_fraction=0.3", f"--model.grader={json.dumps(grader)}"]


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_copy_is_trained_and_the_original_left_alone(fit, command, run, unbroken, tmp_path):
    fit("--trainer.max_steps=2", "--checkpoints.keep=1")
    before, copy = contents(run), shutil.copytree(run, tmp_path / "copy")
    command("fit", "--config", copy / "config.yaml", f"--ckpt_path={copy}/checkpoints/step-2", "--trainer.max_steps=6")
    toys.assert_same_run(copy, unbroken)
    assert contents(run) == before


def test_a_config_that_was_edited_to_name_another_folder_starts_a_run_there(fit, command, run, tmp_path):
    fit("--trainer.max_steps=1")
    edit(run / "config.yaml", f"default_root_dir: {run}", f"default_root_dir: {tmp_path}/next")
    command("fit", "--config", run / "config.yaml")
    assert toys.metrics(tmp_path / "next") == toys.metrics(run)
    assert "Say which" in command("fit", "--config", run / "config.yaml", LAST, status=1)


def test_a_run_follows_its_project_or_is_told_where_things_are(project, fit, command, tmp_path):
    folder, flags = project
    fit(*flags, "--trainer.max_steps=1", "--model.lora.rank=2", into=folder / "run")
    command("evaluate", folder / "run", *SMALL, "--out", folder / "results")
    moved = folder.rename(tmp_path / "moved")
    assert "reused" in command("evaluate", moved / "run", *SMALL, "--out", moved / "results")
    command("export", moved / "run", "--out", tmp_path / "first")
    command("fit", "--config", moved / "run/config.yaml", LAST, "--trainer.max_steps=4")

    run = (moved / "run").rename(tmp_path / "alone")
    elsewhere = moved.rename(tmp_path / "elsewhere")
    resume = ["fit", "--config", run / "config.yaml", LAST, "--trainer.max_steps=5"]
    resume += [f"--data.train_files={elsewhere}/train.jsonl", f"--model.grader.function={elsewhere}/check.py:score"]
    other = toys.save(tmp_path / "other", toys.model(seed=1))
    assert "--base_model" in command("export", run, "--out", tmp_path / "out", status=1)
    assert "is not the model" in command("export", run, "--out", tmp_path / "out", "--base_model", other, status=1)
    evaluate = ["evaluate", run, *SMALL, "--out", tmp_path / "results", f"--grader.function={elsewhere}/check.py:score"]
    assert "--base_model" in command(*evaluate, status=1)
    assert "is not the model" in command(*evaluate, "--base_model", other, status=1)
    command(*evaluate, "--base_model", elsewhere / "model", "--train_files", elsewhere / "train.jsonl")
    assert "is not it" in command(*resume, f"--model.name={other}", status=1)
    command(*resume, f"--model.name={elsewhere}/model")
    toys.assert_exports_as(run, toys.weights(run, 5), tmp_path / "out")


def test_a_checkpoint_of_adapters_holds_no_frozen_weight_and_resumes_exactly(fit, run, tmp_path):
    fit("--model.lora.rank=2", into=tmp_path / "whole")
    fit("--model.lora.rank=2", "--trainer.max_steps=4")
    stored = dcp.FileSystemReader(run / "checkpoints/step-4").read_metadata().state_dict_metadata
    assert {".lora_" in name for name in stored if name.startswith("state_dict.")} == {True}
    fit("--model.lora.rank=2", LAST)
    toys.assert_same_run(run, tmp_path / "whole")


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("rule.py", "True", "False", "the code of check.py:score"),
        ("train.jsonl", '"level": 1', '"level": 2', "'level'"),
    ],
)
def test_an_edit_to_the_grading_is_refused_until_it_is_accepted(file, old, new, named, project, fit, command, run):
    folder, flags = project
    fit(*flags, "--trainer.max_steps=3")
    evaluate = ["evaluate", run, *SMALL, "--out", folder / "results"]
    command(*evaluate)
    edit(folder / "check.py", "import rule", "import rule  # a comment changes nothing")
    edit(folder / "train.jsonl", '"note": "a"', '"note": "b"')
    fit(*flags, "--trainer.max_steps=4", LAST)
    old_score = json.loads((run / "summary.json").read_text())["before"]

    edit(folder / file, old, new)
    assert named in fit(*flags, LAST, status=1) and named in command(*evaluate, status=1)
    assert named in command("validate", "--config", run / "config.yaml", LAST, status=1)
    fit(*flags, LAST, "--regrade")
    assert "regrade" not in (run / "config.yaml").read_text()
    fit(*flags, "--trainer.max_steps=1", into=folder / "fresh")
    regraded, fresh = (json.loads((each / "summary.json").read_text())["before"] for each in (run, folder / "fresh"))
    assert regraded == fresh != old_score

    command(*evaluate, "--regrade")
    command(*evaluate[:-1], folder / "afresh", "--steps=3")
    for name in ("base", "step-3"):
        found, expected = ((folder / out / name / "held_out/responses.jsonl") for out in ("results", "afresh"))
        assert found.read_text() == expected.read_text()
    command("report", folder / "results", "--out", folder / "report.html")


def test_a_function_from_python_goes_by_its_code_and_constants():
    def fingerprints(limit):
        limits = {"length": [limit]}
        return grading_fingerprints([Verifier(lambda response, **columns: len(response) < limits["length"][0])], [])

    assert not edited(fingerprints(5), fingerprints(5))
    assert edited(fingerprints(5), fingerprints(6)) == ["the code of lambda"]


def test_an_edit_of_the_data_makes_no_trained_question_held_out(project, fit, command, run):
    folder, flags = project

    def held_out(out):
        output = command("evaluate", run, *SMALL, "--out", folder / out)
        return [row["question"] for row in toys.read_rows(folder / out / "base/held_out/questions.jsonl")], output

    fit(*flags, "--trainer.max_steps=1")
    questions, output = held_out("before")
    assert "has changed" not in output
    rows = toys.read_rows(folder / "train.jsonl")
    toys.write_rows(folder / "train.jsonl", [row for row in rows if row["question"] not in questions[2:]])
    found, output = held_out("after")
    assert found == questions[:2] and f"2 of the run's {len(questions)} held-out" in output


def test_a_damaged_record_of_the_held_out_questions_is_passed_over(project, fit, command, run):
    fit(*project[1], "--trainer.max_steps=1")
    cut(run / "held_out.json")
    assert "held_out.json is damaged" in command("evaluate", run, *SMALL, "--out", run.parent / "out")


def zero(path):
    data = path.read_bytes()
    middle = data.index(b"global_step") if path.name == "meta.pt" else len(data) // 2
    path.write_bytes(data[:middle] + bytes(len(data[middle:][:2000])) + data[middle + 2000 :])


def cut(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        *((file, zero) for file in ("meta.pt", ".metadata", "__0_0.distcp", "reference.safetensors")),
        ("model/config.json", cut),
        ("__0_0.distcp", cut),
        ("meta.pt", lambda path: path.unlink()),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(file, damage, fit, command, run, unbroken, tmp_path):
    shutil.copytree(unbroken, run)
    damage(run / "checkpoints/step-6" / file)
    assert "step-6 is " in fit(f"--ckpt_path={run}/checkpoints/step-6", status=1)
    assert "Exported step 5" in command("export", run, "--out", tmp_path / "out")
    output = fit(LAST)
    assert "step-6 is " in output and "Going back to step-5" in output
    toys.assert_same_run(run, unbroken)
    assert (run / "checkpoints/damaged-step-6-1").is_dir()


def test_with_every_checkpoint_damaged_nothing_is_touched(fit, run):
    fit("--trainer.max_steps=1")
    zero(run / "checkpoints/step-1/__0_0.distcp")
    before = contents(run)
    assert "no checkpoint in" in fit(LAST, status=1)
    assert contents(run) == before


def test_a_damaged_line_of_metrics_does_not_stop_a_resume(fit, run, unbroken):
    fit("--trainer.max_steps=2")
    edit(run / "metrics.jsonl", '{"step": 1,', "\0" * 9)
    assert "line 1 of" in fit(LAST)
    torch.testing.assert_close(toys.weights(run), toys.weights(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize("flags", [[], [LAST]])
def test_a_run_that_ended_before_its_first_checkpoint_begins_again(flags, command, run, unbroken):
    shutil.copytree(unbroken, run, ignore=shutil.ignore_patterns("checkpoints", "summary.json"))
    edit(run / "config.yaml", str(unbroken), str(run))
    assert "begins again" in command("fit", "--config", run / "config.yaml", *flags)
    toys.assert_same_run(run, unbroken)
    assert toys.metrics(run / "attempt-1") == toys.metrics(unbroken)


def test_a_judge_inside_another_grader_may_move_but_not_change():
    def settings(**arguments):
        judge = {"class_path": "PairwiseJudge", "init_args": {"url": "http://a", "model": "m"} | arguments}
        return {"model": {"grader": {"class_path": "BySource", "init_args": {"graders": {"chat": judge}}}}}

    def changes(**arguments):
        saved, current = (
            each | {"data": {"date": "", "reading_version": 1, "adapt_prompts": False}}
            for each in (settings(), settings(**arguments))
        )
        return allowed_changes(saved, current, current, regrade=False)

    assert changes(url="http://b") == ["model.grader.init_args.graders.chat.init_args.url: http://a -> http://b"]
    with pytest.raises(CRTError, match="give --regrade"):
        changes(model="other")
