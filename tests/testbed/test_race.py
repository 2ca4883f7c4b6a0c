"""The race against its definition, and what a report makes of it."""

import csv
import random
import re
from itertools import islice
from statistics import fmean

import pytest

from crt_lightning import report
from crt_lightning.grading import Verdict
from crt_lightning.results.rows import ModelDescription, QuestionRow, Reply, ResponseRow
from crt_lightning.results.store import ModelFolder
from crt_lightning.testbed import race
from crt_lightning.testbed.model import build_tokenizer

QUESTION = "(+3) a1 b8 c2 d5 e2 f6 g6 h5"
ROWS = list(islice(race.RACE.rows("test"), 3000))
TEACHER = race.RACE.lessons[-1][1]


def test_the_frontier():
    accuracies, tokens = zip(*race.frontier(), strict=True)
    assert [100 * each for each in accuracies] == pytest.approx(
        [81.90, 88.67, 89.97, 92.71, 93.36, 93.88, 97.53, 98.31, 98.70, 99.61, 99.87, 100], abs=0.005
    )
    assert tokens == pytest.approx(
        [7, 11.04, 11.90, 14.01, 14.77, 15.40, 19.92, 21.50, 22.47, 25.71, 27.02, 28.34], abs=0.005
    )
    assert race.excess_tokens(fmean(accuracies[:2]), 10) == pytest.approx(10 - fmean(tokens[:2]))


def test_the_answers_and_the_splits():
    for row in ROWS:
        lead, *digits = map(int, re.findall(r"[+-]?\d", row["question"]))
        assert row["difficulty"] == {1: "hard", 3: "medium", 5: "easy"}[abs(lead)]
        lead += sum(1 if sum(digits[: n + 1]) % 10 >= 5 else -1 for n in range(8))
        assert row["answer"] == str(int(lead > 0))
    assert not {row["question"][4:] for row in ROWS} & {row["question"][4:] for row in race.RACE.rows("train")}


def test_a_response_is_seven_tokens_and_four_for_each_step():
    tokenizer, generator = build_tokenizer(race.RACE.tokens), random.Random(0)
    responses = [TEACHER(row, generator) for row in ROWS[:200]]
    assert {text.count("=") for text in responses} == set(range(9))
    assert all(len(tokenizer.encode(text + "<|end|>")) == 7 + 4 * text.count("=") for text in responses)


def test_the_chance_of_being_right_is_the_share_that_are():
    assert race.chance_of_being_right(QUESTION, r"<think>(+3) a1=1(+2) b8=9(+3)</think>\boxed{1}") == 57 / 64
    assert race.chance_of_being_right(QUESTION, r"<think>(+3) a1=1(+2) b8=9(+3)</think>\boxed{0}") == 7 / 64
    assert race.chance_of_being_right(QUESTION, r"<think>(+3) a1=2(+2)</think>\boxed{1}") is None
    generator = random.Random(0)
    played = [(row, TEACHER(row, generator)) for row in ROWS]
    chance = fmean(race.chance_of_being_right(row["question"], text) for row, text in played)
    assert chance == pytest.approx(fmean(text[-2] == row["answer"] for row, text in played), abs=0.012)


def test_a_report_gives_the_excess_tokens_and_draws_the_frontier(tmp_path):
    questions = [f"({lead:+}){QUESTION[4:]}" for lead in (1, 3, 5)]
    for name, length in (("base", 19), ("short", 7)):
        folder = ModelFolder(tmp_path / name)
        folder.claim(ModelDescription(name=name, step=None, is_base=False, weights=name, location=name, dtype=""))
        results, sizes = folder.benchmark("held_out"), {"questions": 3, "questions_hash": "", "samples": 1}
        rows = [
            QuestionRow(id=text, question=text, prompt=text, answer="1", columns={}, original=n, unit=n)
            for n, text in enumerate(questions)
        ]
        results.begin(sizes | {"max_tokens": 48, "temperature": 1, "top_p": 1}, rows)
        for n, text in enumerate(questions):
            reply = Reply(text=f"<think>{text[:4]}</think>\\boxed{{1}}", length=length, truncated=False)
            results.add([ResponseRow(question=n, sample=0, reply=reply, correct=True, verdict=Verdict.CORRECT)])
    written = report([tmp_path / "base", tmp_path / "short"], tmp_path / "report.html")
    assert [record["excess_tokens"] for record in written.records] == pytest.approx([12, 0])
    assert re.search(r"short +81.90 +\+0.00 +7.0 +0.00", written.text)
    assert "The race and its optimal frontier" in (tmp_path / "report.html").read_text()
    assert "excess_tokens" in next(csv.reader((tmp_path / "report.csv").read_text().splitlines()))
