"""Near-duplicates and conversations, and the record of the questions that were trained on."""

import pytest

from crt_lightning.base.errors import CRTError
from crt_lightning.data.readers.table import Row
from crt_lightning.data.screening import split_rows
from crt_lightning.data.trained import TrainedQuestions
from crt_lightning.data.units import Outline, Units


def chat(*said, system="", **columns):
    turns = [{"role": "system", "content": system}]
    for text in said:
        turns += [{"role": "user", "content": text}, {"role": "assistant", "content": "So."}]
    return Row("log", "", said[-1], "", columns, turns[:-1], identity=repr(turns))


def units(*rows):
    return Units.of([*map(Outline.of, rows)]).units.tolist()


def document(number):
    return " ".join(f"word{number}x{place}" for place in range(30))


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("What is 3 + 4?", "Hi, what is 3+4", True),
        ("2026-01-02T10:00:01Z Is it up?", "2026-01-03 11:30 is it up? Thanks!", True),
        ("What is 3 + 4?", "What is 3 - 4?", False),
        ("Round 3.5", "Round 35", False),
        ("An hour after 10:15?", "An hour after 11:15?", False),
        ("Hi", "Thanks", False),
    ],
)
def test_what_makes_a_near_duplicate(first, second, is_same):
    assert (units(chat(first), chat(second)) == [0, 0]) == is_same


def test_a_system_prompt_tells_questions_apart_only_if_it_holds_their_material():
    assert units(*(chat("Summarise", system=f"You help {name}") for name in "abcdef")) == [0] * 6
    assert units(*(chat("Summarise", system=document(n)) for n in range(6))) == [*range(6)]


def test_turns_join_by_their_opening_or_an_id_but_not_by_what_many_begin_with():
    assert units(chat("a"), chat("b"), chat("a", "yes"), chat("b", "yes"), chat("a", "no")) == [0, 1, 0, 1, 0]
    few_shot = [chat("example", text) for text in "abcde"]
    assert units(*few_shot, chat("example", "b", "more")) == [0, 1, 2, 3, 4, 1]
    assert units(chat("a", conversation_id=1), chat("b", conversation_id=2), chat("c", conversation_id=1)) == [0, 1, 0]
    assert units(*(chat(str(n), session_id="nightly") for n in range(30))) == [*range(30)]


def test_a_split_keeps_each_conversation_on_one_side():
    rows = [chat(f"start {n}", *["go on"] * turn) for turn in range(5) for n in range(40)]
    with split_rows(rows, 0.25, by_units=True) as (trained, held_out, hashes):
        sides = [{row.messages[1]["content"] for row in side} for side in (trained, held_out)]
    assert (len(sides[0]), len(sides[1]), len(hashes)) == (30, 10, 50)


def test_the_record_knows_any_turn_or_wording_of_what_was_trained_on_and_holds_no_text(tmp_path):
    rows = [chat("My PIN is 1234"), chat("help"), *(chat("help", text) for text in "abcde")]
    rows += [chat("Summarise", system=document(n)) for n in range(6)]
    (file := tmp_path / "record.json").write_text(TrainedQuestions.of([*map(Outline.of, rows)]).as_text())
    trained = TrainedQuestions.in_files([file, tmp_path / "absent.json"])
    known = [*rows, chat("my pin is 1234!", system="Be kind"), chat("My PIN is 1234", "Why?"), chat("help", "a", "b")]
    assert all(Outline.of(row) in trained for row in known) and "PIN" not in file.read_text()
    strangers = [chat("help", "f"), chat("Summarise", system=document(7)), chat("My PIN is 1235")]
    assert not any(Outline.of(row) in trained for row in strangers)
    file.write_text("{")
    with pytest.raises(CRTError, match="is damaged"):
        TrainedQuestions.in_files([file])
