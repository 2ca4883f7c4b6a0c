"""Repeated questions, and results that the first reading made."""

import json
import shutil

import numpy as np
import pytest
import yaml

import toys
from crt_lightning.compare.gate import Rule
from crt_lightning.compare.selection import select_among
from crt_lightning.reporting.records import build_records
from crt_lightning.results.loading import load_results
from saved import save


def results_of(path, times, grader="MathGrader", own=lambda place: {}):
    generator = np.random.default_rng(0)
    for name in ("base", "step-1"):
        tables = [
            np.tile(table, (times, 1)) for table in (generator.random((9, 4)) < 0.6, generator.integers(9, 99, (9, 4)))
        ]
        save(path / name, {"sums": tables}, name=name, grader={"class": grader})
        questions = [
            {"id": str(n % 9), "question": str(n % 9), "prompt": "", "answer": "1", "columns": {"extra_info.index": n}}
            for n in range(9 * times)
        ]
        toys.write_rows(path / name / "sums/questions.jsonl", [row | own(n) for n, row in enumerate(questions)])
    return load_results([path])


@pytest.mark.parametrize("grader", ["MathGrader", "Verifier"])
def test_stored_repeats_narrow_no_interval(tmp_path, grader):
    once, often = results_of(tmp_path / "once", 1), results_of(tmp_path / "often", 20, grader)
    for name in ("questions", "accuracy_change_low", "length_change_high"):
        assert build_records(often)["sums"][1][name] == pytest.approx(build_records(once)["sums"][1][name])
    assert select_among(often, Rule()).subject.bound.worst == pytest.approx(
        select_among(once, Rule()).subject.bound.worst
    )
    assert "171 of 180 rows repeat" in often.notes[0]


@pytest.mark.parametrize("own", [lambda n: {"prompt": str(n)}, lambda n: {"columns": {"words": str(n)}}])
def test_rows_with_one_id_count_apart_if_their_prompts_or_verified_columns_differ(tmp_path, own):
    assert build_records(results_of(tmp_path, 2, "Verifier", own))["sums"][0]["questions"] == 18


def test_evaluate_reads_as_the_run_or_the_stored_results_did(command, unbroken, tmp_path):
    file = toys.write_rows(tmp_path / "sums.jsonl", [{"question": "1", "answer": "1"}] * 3)
    run = shutil.copytree(unbroken, tmp_path / "run")

    def evaluate(out, *flags):
        command("evaluate", run, "--benchmarks", file, "--samples=1", "--max_tokens=2", "--out", tmp_path / out, *flags)
        settings = json.loads((tmp_path / out / "base/sums/settings.json").read_text())
        return settings["questions"], settings.get("reading_version")

    assert evaluate("new") == (1, 3)
    assert evaluate("second", "--reading_version=2") == evaluate("second") == (1, 2)
    assert evaluate("old", "--reading_version=1") == evaluate("old") == (3, None)
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["data"]["reading_version"] = 2
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert evaluate("of a run with the second") == (1, 3)
    del config["data"]["reading_version"], config["data"]["date"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert (evaluate("of the run"), evaluate("new")) == ((3, None), (1, 3))
    assert "its own reading, 1" in command("evaluate", run, "--reading_version=2", "--out", tmp_path / "x", status=1)
