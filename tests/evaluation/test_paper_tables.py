"""From the paper's figures for each benchmark, our averages and scores must give its own."""

import re
import subprocess
import sys

import pytest

from crt_lightning import CRTError, aes
from crt_lightning.reporting.records import averages, comparison_record
from crt_lightning.results.statistics import Scores

MATHS = ["gsm8k", "math500", "sat_math", "amc23", "aime24", "olympiadbench"]


def rows_of(shared, number):
    text = (shared / "paper.txt").read_text().split(f"\nTable {number}. ")[1].split("\n\n")[1]
    cells = (line.split("\t")[1:] for line in text.splitlines())
    return [list(map(float, row)) for row in cells if row and re.fullmatch(r"[\d.]+", row[0])]


def record(base, row, places):
    def scores(figures, place):
        return Scores(samples=1, accuracy=[figures[2 * place]], length=[figures[2 * place + 1]], truncated=[0])

    return comparison_record([(scores(base, place), scores(row, place)) for place in places], is_base=False)


def assert_agrees(found, accuracy, length, aes1, aes2):
    assert [found["accuracy"], found["aes1"], found["aes2"]] == pytest.approx([accuracy, aes1, aes2], abs=0.01)
    assert found["length"] == pytest.approx(length, abs=0.55)


@pytest.mark.parametrize(("table", "count"), [(7, 7), (8, 7), (9, 5), (10, 7), (11, 7), (12, 7), (13, 4)])
def test_averages_and_scores(shared, table, count):
    rows = rows_of(shared, table)
    assert len(rows) == count
    for row in rows:
        assert_agrees(record(rows[0], row, range(6 if len(row) > 4 else 1)), *row[-4:])


def test_table_4_is_table_13_by_domain(shared):
    (base, *rows), scopes = rows_of(shared, 13), averages(MATHS)
    ours = [
        record(base, row, [MATHS.index(n) for n in scopes[s]]) for s in ("in-domain", "out-of-domain") for row in rows
    ]
    theirs = rows_of(shared, 4)
    assert len(theirs) == 6
    for found, printed in zip(ours, theirs, strict=True):
        assert_agrees(found, *printed)


def test_an_average_says_when_it_lacks_members():
    assert list(averages(["gsm8k", "amc23", "aime24"])) == ["out-of-domain (2 of 4)", "maths (3 of 6)"]
    assert list(averages([*MATHS, "mmlu"])) == [
        "in-domain",
        "out-of-domain",
        "maths",
        "maths without olympiadbench",
        "all",
    ]


def test_aes():
    assert aes(0.5, 100, 0.55, 80) == pytest.approx(0.5)
    assert aes(50, 100, 45, 80) == pytest.approx(-0.3) and aes(50, 100, 45, 80, gamma=10) == pytest.approx(-0.8)
    with pytest.raises(CRTError, match="above 0"):
        aes(0, 100, 0.1, 80)
    light = "import sys; from crt_lightning import aes, report, select; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", light], check=True)
