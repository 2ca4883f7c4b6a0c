"""The margin and production's cap come from the run, unless the user gives others."""

import json
import subprocess
import sys

import pytest

import saved
import toys
from crt_lightning import CRTError, report, select
from crt_lightning.compare.gate import margin_for


def run_of(path, questions=200, **described):
    return saved.save_run(path, {0: (0.8, 100), 1: (0.8, 50)}, questions, described=described)


def test_no_promise_is_tested_at_under_one_point():
    assert [margin_for(each) for each in (None, 0, 0.004, 0.01, 0.05)] == [0.02, 0.01, 0.01, 0.01, 0.05]


@pytest.mark.parametrize(
    ("max_loss", "given", "margin", "decision", "origin"),
    [
        (None, None, 0.02, "ship this", "The margin of 2 points is the default"),
        (0.07, None, 0.07, "ship this", "The margin of 7 points is the most that the run promised to lose."),
        (0, None, 0.01, "cannot tell yet", "loss of exactly 0, so that is tested at a margin of 1 point."),
        (0.005, None, 0.01, "cannot tell yet", "promised to lose at most 0.5 points."),
        (0, 0.03, 0.03, "ship this", "The margin of 3 points was set with --margin."),
        (0.07, 0, 0, "cannot tell yet", "The margin of 0 points was set with --margin."),
    ],
)
def test_the_margin_and_where_it_came_from(tmp_path, max_loss, given, margin, decision, origin):
    choice = select(run_of(tmp_path, max_loss=max_loss), margin=given)
    assert (choice.margin, choice.decision) == (margin, decision) and origin in choice.explanation


def test_the_commands_and_the_page_say_how_a_promise_of_0_is_tested(command, tmp_path):
    run, page = run_of(tmp_path / "run", max_loss=0), tmp_path / "r.html"
    for text in (command("select", run, status=3), command("report", run, "--out", page), page.read_text()):
        assert "No finite sample can show a loss of exactly 0" in text
    assert "Ship this" in command("select", run, "--margin=0.02")


def test_among_several_runs_the_smallest_promise_counts(tmp_path):
    runs = [run_of(tmp_path / str(loss), max_loss=loss) for loss in (0.05, None, 0.03)]
    choice = select(runs)
    assert choice.margin == 0.03 and "the strictest of the runs promised" in choice.explanation


def with_cut_off_base(run):
    rows = toys.read_rows(path := run / "base/gsm8k/responses.jsonl")
    toys.write_rows(path, [row | {"truncated": not row["correct"]} for row in rows])
    return run


def test_a_response_that_productions_cap_would_cut_off_is_just_wrong(tmp_path):
    assert select(with_cut_off_base(run_of(tmp_path / "unknown"))).decision == "cannot tell yet"
    run = with_cut_off_base(run_of(tmp_path / "capped", production_cap=100))
    assert select(run).decision == report(run, tmp_path / "r.html").decision == "ship this"
    assert select(run, production_cap=4096).decision == "cannot tell yet"


@pytest.mark.parametrize(
    ("own", "productions", "decision"),
    [(100, 4096, "ship this"), (4096, 100, "ship this"), (4096, 8192, "cannot tell yet")],
)
def test_the_lower_of_a_questions_own_cap_and_productions_counts(tmp_path, own, productions, decision):
    run = with_cut_off_base(run_of(tmp_path, production_cap=productions))
    rows = toys.read_rows(path := run / "base/gsm8k/questions.jsonl")
    toys.write_rows(path, [row | {"max_tokens": own} for row in rows])
    assert select(run).decision == decision


def test_results_can_be_added_to_under_another_promise_and_keep_the_latest(tmp_path):
    def stored(**described):
        saved.save(tmp_path, {}, described=described)
        found = json.loads((tmp_path / "model.json").read_text())
        return {key: found[key] for key in ("max_loss", "production_cap") if key in found}

    assert stored() == {}
    assert stored(max_loss=0, production_cap=64) == {"max_loss": 0, "production_cap": 64}
    assert stored(max_loss=0.05) == {"max_loss": 0.05}


def test_a_mistyped_argument_gets_a_suggestion(tmp_path):
    with pytest.raises(CRTError, match=r"select takes no margn\. Did you mean margin\?"):
        select(tmp_path, margn=0.1)


def test_the_commands_that_read_results_load_no_torch(tmp_path):
    script = """
import sys
from crt_lightning.cli import main
import crt_lightning.evaluation.judge
assert main(["select", "run"]) == main(["report", "run"]) == 0
sys.exit("torch" in sys.modules)
"""
    run_of(tmp_path / "run")
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
