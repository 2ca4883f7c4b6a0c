import json
import subprocess
import sys
from pathlib import Path

import pytest

from crt_lightning.cli import main

ROW = '{"answer": "4", "response": "\\\\boxed{4}"}\n'


@pytest.fixture
def grade(tmp_path, capsys):
    def run(content, *flags):
        path = tmp_path / "rows.jsonl"
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return main(["grade", str(path), *flags]), *capsys.readouterr()

    return run


def test_rows_keep_their_fields_and_gain_a_verdict(grade):
    fields = r'"id": 7, "answer": 1.50, "more": {"a": [1e400, "007", null, true]}, "response": "\\boxed{3/2}"'
    status, out, err = grade(f'{{{fields}}}\n{{"answer": "2", "response": "2", "correct": true}}\n')
    assert status == 0
    assert out.splitlines() == [
        f'{{{fields}, "correct": true, "verdict": "correct", "extracted": "3/2"}}',
        '{"answer": "2", "response": "2", "correct": false, "verdict": "no_answer", "extracted": null}',
    ]
    assert err == "1 of 2 correct (50.0%), 1 no_answer\n"


def test_flags_reach_the_grader(grade):
    row = '{"answer": 4, "response": "It is 4.", "prompt": "<think>"}'
    flags = ["--answer_format", "last_number", "--timeout", "9", "--workers", "1"]
    assert json.loads(grade(row, *flags)[1])["verdict"] == "no_answer"
    assert json.loads(grade(row, *flags, "--allow_unclosed_reasoning")[1])["verdict"] == "correct"


def test_files_saved_on_windows_are_read(grade):
    assert grade("\N{BYTE ORDER MARK}" + (ROW + "\n" + ROW).replace("\n", "\r\n"))[2] == "2 of 2 correct (100.0%)\n"


def test_an_empty_gold_is_reported_and_not_counted_as_wrong(grade):
    said = grade(ROW + '{"answer": "", "response": "x"}')[2]
    assert "rows.jsonl, line 2" in said and "1 of 1 correct" in said


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("", "has no rows"),
        (ROW + "{oops\n", "line 2"),
        (ROW + "[1]\n", "line 2"),
        pytest.param(ROW + "[" * 100_000, "line 2", id="deep nesting"),
        (ROW + '{"answer": "4"}', "line 2: no `response` column; found 'answer'"),
        ('{"answer": [], "response": ""}', "line 1: `answer` must be text or a number"),
        ('{"answer": "4", "response": ["4"]}', "line 1: `response` must be"),
        (r'{"answer": "4", "response": "\boxed{4}"}', "line 1: `response` holds"),
        (ROW.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_input_gives_one_message_and_no_rows(grade, content, message):
    status, out, err = grade(content)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "rows.jsonl" in err
    assert message in err


def test_a_closed_pipe_is_not_an_error(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(ROW * 5000)
    command = [sys.executable, "-m", "crt_lightning", "grade", path]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
