"""The typed rows keep the stored form, and the loader fills in what earlier releases left out."""

from dataclasses import replace

import pytest

import saved
import toys
from crt_lightning import CRTError, select
from crt_lightning.core.condition import Condition
from crt_lightning.core.effort import Level
from crt_lightning.results.rows import ModelDescription, QuestionRow, Reply, ResponseRow
from crt_lightning.results.store import ModelFolder, model_folders


@pytest.mark.parametrize("release", sorted((toys.TESTS / "released").iterdir()), ids=lambda path: path.name)
def test_what_a_release_stored_loads_and_would_be_stored_alike(release):
    base, export = model_folders(release / "results")
    assert base.description.is_base and (export.description.step, export.description.max_loss) == (4, None)
    folder = export.benchmark("problems")
    assert [row.to_stored() for row in folder.responses()] == toys.read_rows(folder.path / "responses.jsonl")
    for place, row in enumerate(folder.questions):
        assert row.original <= place and row.unit <= place and row.columns["prompt_length"] == "0 to 127 characters"
        assert row.max_tokens is None and not row.is_pseudo_labelled


def test_renamed_fields_keep_their_stored_keys():
    question = saved.question(0, "Why?", has_no_majority=False, max_tokens=9)
    assert question.to_stored()["is_split"] is False and QuestionRow.from_stored(question.to_stored()) == question
    level, condition = Level("low", "Be brief", max_loss=0.05), Condition.no_thinking(("thinking_budget", 0))
    model = saved.description(condition=condition, level=level, place=0)
    assert model.to_stored()["shortcut"]["switch"] == ["thinking_budget", 0]
    assert ModelDescription.from_stored(model.to_stored()) == model


def test_a_count_of_0_and_an_answer_that_was_not_found_are_stored():
    reply = Reply(text="", length=0, truncated=False, reasoning_tokens=0, failure="", status=500, concurrency=2)
    row = replace(saved.response(0, 0, "error", 0, "", extracted=""), reply=reply)
    stored = row.to_stored()
    assert (stored["reasoning_tokens"], stored["extracted"], stored["seconds"]) == (0, None, None)
    assert ResponseRow.from_stored(stored) == row and row.reply.has_failed


def test_regrading_with_gold_answers_leaves_no_trace_of_the_pseudo_labels(tmp_path):
    model = ModelFolder(tmp_path)
    model.benchmark("q").begin({"samples": 1}, [saved.question(0, "Why?", has_no_majority=True, was_trained_on=True)])
    model.benchmark("q").replace_grading({"samples": 1}, [saved.question(0, "Why?")], [])
    (row,) = model.benchmark("q").questions
    assert row.was_trained_on and not row.is_pseudo_labelled


@pytest.mark.parametrize("name", ["questions.jsonl", "responses.jsonl"])
def test_rows_of_another_form_are_named(tmp_path, name):
    run = saved.save_run(tmp_path, {0: (1, 9), 1: (1, 5)}, questions=2)
    toys.write_rows(run / "base/gsm8k" / name, [{"text": "mine"}] * 2)
    with pytest.raises(CRTError, match=f"{name}: it is not as `evaluate` writes it"):
        select(run)
