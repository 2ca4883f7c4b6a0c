"""What each release wrote still opens.

A folder under released/ holds a model, a table, and what that commit made of them in /example with:

    crt-lightning fit --config settings.yaml
    crt-lightning evaluate run EVALUATION --out=results
    crt-lightning report results --out=report.html

Two of the four checkpoints were then removed, and of the report only its verdict file was kept. The run of 80a561a
trains adapters over a model that is stored in bfloat16. Never write these files again with later code.
"""

import json
import re
import shutil

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import toys

pytestmark = pytest.mark.slow

EVALUATION = ["--benchmarks", "held_out", "problems.jsonl", "--samples=2", "--max_tokens=8", "--dtype=float32"]
# The cache's key holds these, so an entry is found only where they are the same.
WRITTEN_WITH = {"torch": "2.13.0+cpu", "transformers": "5.19.0", "cpu": "AVX2"}
STORED_ACCURACY = {"1df8fee": "31.8", "80a561a": "21.74"}


@pytest.fixture(params=sorted((toys.TESTS / "released").iterdir()), ids=lambda path: path.name)
def released(request, tmp_path, monkeypatch):
    """The stored folder. The working folder is a copy, and so a run that has moved."""
    copy = shutil.copytree(request.param, tmp_path / "example")
    monkeypatch.chdir(copy)
    return request.param


def assert_goes_on_as(run, released, first_step):
    """Another processor rounds differently."""
    for row, expected in zip(toys.metrics(run), toys.metrics(released / "run")[first_step - 1 :], strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    torch.testing.assert_close(toys.weights(run, 4), toys.weights(released / "run", 4), rtol=0, atol=1e-3)


@pytest.mark.parametrize("config", ["run/config.yaml", "settings.yaml"])
def test_a_run_resumes_and_its_next_checkpoint_does_too(config, released, command, tmp_path):
    command("fit", f"--config={config}", "--ckpt_path=last")
    assert_goes_on_as(tmp_path / "example/run", released, first_step=1)

    def rounded(number):
        return round(float(number), 12)

    def without_intervals(part):  # the first release took a question's repeats for further evidence
        return {name: value for name, value in part.items() if released.name != "1df8fee" or "_interval" not in name}

    summary, expected = (
        json.loads((root / "run/summary.json").read_text(), object_hook=without_intervals, parse_float=rounded)
        for root in (tmp_path / "example", released)
    )
    assert {name: summary[name] for name in expected} == expected
    assert "Resuming after step 4" in command("fit", f"--config={config}", "--ckpt_path=last", "--trainer.max_steps=5")


def test_a_branch_from_stage_one_finds_the_reference_in_the_cache(released, command, run, monkeypatch):
    if transformers.__version__ != WRITTEN_WITH["transformers"]:
        pytest.skip("the cache is keyed by the version of Transformers, and was written with another")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(WRITTEN_WITH["torch"]))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: WRITTEN_WITH["cpu"])
    command(
        "fit", "--config=run/config.yaml", "--ckpt_path=run/checkpoints/step-1", f"--trainer.default_root_dir={run}"
    )
    assert toys.read_rows(run / "metrics.jsonl")[0]["reference/cached"] == 1
    assert_goes_on_as(run, released, first_step=2)


def test_a_checkpoint_validates_and_exports(released, command, tmp_path):
    assert "val/aes1" in command("validate", "--config=run/config.yaml", "--ckpt_path=last")
    command("export", "run", "--out=exported", "--dtype=float32")
    exported, next_step = (
        AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in ("exported", "run/exports/step-4")
    )
    torch.testing.assert_close(exported, next_step, rtol=0, atol=0.02)  # one step of Adam at 0.01


def test_results_are_reused_and_reported(released, command, tmp_path):
    assert STORED_ACCURACY[released.name] in command("report", "results", "--out=report.html")
    assert command("evaluate", "run", *EVALUATION, "--out=results").count("questions reused") == 4
    for path in (released / "results").rglob("*.jsonl"):
        found = toys.read_rows(tmp_path / "example" / path.relative_to(released))
        for row in found if path.name == "questions.jsonl" else ():
            del row["unit"], row["original"], row["columns"]["prompt_length"]
            row.pop("was_trained_on", None)
        assert found == toys.read_rows(path)
    assert re.search(r"On problems, \d+ of \d+ questions match", command("report", "results", "--out=report.html"))


def test_a_stored_verdict_knows_the_weights_of_a_new_export(released, command, tmp_path):
    if not (released / "report.verdict.json").exists():
        pytest.skip("this release wrote no verdict file")
    command("export", "run/exports/step-4", "--out=exported", "--dtype=float32", "--report=report.html")
    assert "run step 4 is no shorter than the base" in (tmp_path / "example/exported/README.md").read_text()


@pytest.mark.parametrize("released", [toys.TESTS / "released/1df8fee"], indirect=True)
def test_stored_verdicts_that_the_grader_would_now_change_are_brought_up_to_date(released, command, tmp_path):
    assert "another verdict" not in command("evaluate", "run", *EVALUATION, "--out=results")
    rows = toys.read_rows(path := tmp_path / "example/results/base/held_out/responses.jsonl")
    hedge = f"\\boxed{{7}} or \\boxed{{{rows[0]['answer']}}}"  # the first release took the last box
    toys.write_rows(path, [rows[0] | {"response": hedge, "correct": True, "verdict": "correct"}, *rows[1:]])
    assert "another verdict on 1 of the stored" in command("evaluate", "run", *EVALUATION, "--out=results")
    assert not toys.read_rows(path)[0]["correct"]


def test_the_held_out_problems_of_a_run_are_still_the_same(released, command, tmp_path):
    command("evaluate", "run", "--samples=1", "--max_tokens=2", "--out=again")
    found, expected = (
        {row["id"] for row in toys.read_rows(folder / "base/held_out/questions.jsonl")}
        for folder in (tmp_path / "example/again", released / "results")
    )
    assert found == expected


def test_an_edit_of_the_data_makes_no_trained_question_held_out(released, command, tmp_path):
    rows = toys.read_rows(path := tmp_path / "example/problems.jsonl")
    expected = toys.read_rows(released / "results/base/held_out/questions.jsonl")
    gone = {row["question"] for row in expected[1:]}
    toys.write_rows(path, [row for row in rows if row.get("question") not in gone])
    assert "the training data has changed" in command("evaluate", "run", "--samples=1", "--max_tokens=2", "--out=again")
    found = toys.read_rows(tmp_path / "example/again/base/held_out/questions.jsonl")
    assert set() < {row["id"] for row in found} < {row["id"] for row in expected}
