"""Torn writes and halves of characters stop no command, and block no rerun."""

import json

import pytest

import saved
import served
import toys
from crt_lightning import CRTError, evaluate, report
from crt_lightning.base.files import append, keep_whole_groups, read_log
from crt_lightning.compare.labels import Disagreement, Disagreements
from crt_lightning.evaluation.judge import DIMENSIONS

HALF = "\ud83d"


def test_a_row_after_a_torn_one_is_whole(tmp_path):
    (log := tmp_path / "log.jsonl").write_text('{"n": 1}\n{"n": ')
    append(log, [{"n": 3}])
    assert list(read_log(log)) == [{"n": 1}, {"n": 3}]


def test_a_hole_in_the_last_write_is_dropped_with_what_follows(tmp_path):
    (log := tmp_path / "log.jsonl").write_bytes(b'{"n": 1}\n{"n": 2}\n\0\0\0": 3}\n{"n": 4}\n')
    assert keep_whole_groups(log, 2) == 1 and list(read_log(log)) == [{"n": 1}, {"n": 2}]


def test_a_damaged_reply_is_the_only_one_that_is_asked_for_again(tmp_path):
    asked, is_down = [], True

    def answer(request):
        asked.append(served.number(request))
        return (503, "down") if is_down and 4 in asked else served.right(request)

    with served.endpoint(answer) as flags:
        flags["benchmarks"] = served.questions(tmp_path / "q.jsonl")
        with pytest.raises(CRTError, match="503"):
            evaluate("m", tmp_path / "out", **flags)
        lines = (unsaved := tmp_path / "out/q/unsaved.jsonl").read_text().splitlines(keepends=True)
        unsaved.write_text("".join([lines[0], lines[1][:30] + "\n", *lines[2:]]))
        asked, is_down = [], False
        assert evaluate("m", tmp_path / "out", **flags).scores[0].accuracy == 1
    assert asked == [1, 4, 5]


@pytest.mark.parametrize("half", [rb"\ud83d", "\N{GRINNING FACE}".encode()[:2]], ids=["escaped", "as bytes"])
def test_a_reply_with_half_a_character_is_stored_whole_and_can_be_graded(half, command, tmp_path):
    def answer(request):
        return 200, json.dumps(served.reply("HALF \N{GRINNING FACE} \\boxed{1}")[1]).encode().replace(b"HALF", half)

    with served.endpoint(answer) as flags:
        evaluate("m", tmp_path / "out", benchmarks=served.questions(tmp_path / "q.jsonl"), **flags)
    stored = tmp_path / "out/q/responses.jsonl"
    assert toys.read_rows(stored)[0]["response"] == "\N{REPLACEMENT CHARACTER} \N{GRINNING FACE} \\boxed{1}"
    assert "1 of 6 correct" in command("grade", stored)


def test_stored_halves_are_reported_judged_and_put_on_a_sheet(command, tmp_path):
    results = saved.save_run(tmp_path / "results", {0: (1, 9), 1: (1, 5)}, questions=2, text=HALF, name=f"run{HALF}")
    scores = served.reply(json.dumps(dict.fromkeys(DIMENSIONS, 3)))
    with served.endpoint(lambda request: scores) as flags:
        judge = ["judge", results, "--url", flags["url"], "--model=m"]
        command(*judge)
        (log := results / "base/gsm8k/judgements.jsonl").write_text(log.read_text()[9:])
        assert command(*judge).count("2 responses scored, 0 unusable") == 2
    assert r"\ud83d" in report(results, tmp_path / "r.html").files[0].read_text()
    Disagreements(1, [Disagreement("q", "p", HALF, "1")]).write(tmp_path / "sheet.csv")
    assert r"\ud83d" in (tmp_path / "sheet.csv").read_text()
