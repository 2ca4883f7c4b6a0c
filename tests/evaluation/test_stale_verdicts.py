"""A verdict file holds only for the results that it was about."""

import json
import shutil
from dataclasses import replace

import pytest

import saved
from crt_lightning import CRTError, export, report
from crt_lightning.results.store import ModelFolder
from crt_lightning.results.verdict import Verdict, evidence_of

STEPS = {0: (0.8, 100), 1: (0.8, 50)}


@pytest.fixture
def project(tmp_path):
    results = saved.save_run(tmp_path / "project/results", STEPS, questions=400)
    assert report(results, tmp_path / "project/r.html").decision == "ship this"
    return tmp_path / "project"


def regraded(results):
    folder = ModelFolder(results / "step-1").benchmark("gsm8k")
    folder.replace_responses(replace(row, correct=False) for row in folder.responses())


def with_another_step(results):
    saved.save_run(results, {2: (0.8, 40)}, questions=400)


def with_another_benchmark(results):
    saved.save(results / "step-1", {"amc23": saved.steady(5, 0.1, 50)}, "results", step=1)


def replaced(results):
    shutil.rmtree(results)
    saved.save_run(results, {0: (0.8, 100), 1: (0.3, 50)}, questions=400)


@pytest.mark.parametrize("change", [regraded, with_another_step, with_another_benchmark, replaced, shutil.rmtree])
def test_export_refuses_a_verdict_whose_results_have_changed(change, project):
    assert Verdict.of_report(project / "r.html").step == 1
    change(project / "results")
    with pytest.raises(CRTError, match="Run report again"):
        export(project / "run", project / "out", report=project / "r.html")


def test_a_verdict_follows_a_copy_of_its_project_and_outlasts_a_judge(project, tmp_path, monkeypatch):
    copy = shutil.copytree(project, tmp_path / "copy")
    (copy / "results/base/gsm8k/judgements.jsonl").write_text("{}\n")
    ModelFolder(copy / "results/base").claim(saved.description("start", is_base=True, location="elsewhere"))
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
        assert Verdict.of_report(copy / "r.html").decision == "ship this"
    regraded(copy / "results")
    with pytest.raises(CRTError, match="has changed since"):
        Verdict.of_report(copy / "r.html")


def test_results_that_lie_elsewhere_are_checked_without_being_named(project, tmp_path):
    report(project / "results", page := tmp_path / "pages/r.html")
    assert "project" not in page.with_suffix(".verdict.json").read_text()
    assert Verdict.of_report(page).decision == "ship this"
    regraded(project / "results")
    with pytest.raises(CRTError, match="has changed since"):
        Verdict.of_report(page)


def test_the_labels_are_part_of_the_evidence(project):
    (labels := project / "labels.csv").write_text("yes")
    before = evidence_of(project / "results", labels, project / "r.html")
    labels.write_text("no")
    assert evidence_of(project / "results", labels, project / "r.html") != before


def test_a_later_report_that_fails_leaves_no_verdict(project):
    with pytest.raises(CRTError, match="colour"):
        report(project / "results", project / "r.html", by="colour")
    assert not (project / "r.verdict.json").exists()


def test_a_later_report_of_one_model_leaves_no_verdict(project):
    assert report(project / "results/base", project / "r.html").decision is None
    assert not (project / "r.verdict.json").exists()


def test_a_verdict_with_no_evidence_cannot_ship_a_model(project):
    found = json.loads((path := project / "r.verdict.json").read_text())
    del found["evidence"]
    path.write_text(json.dumps(found | {"format_version": 1}))
    with pytest.raises(CRTError, match="may be out of date"):
        Verdict.of_report(path)
