"""What a model was trained on is left out of its verdict, wherever the model has gone."""

import shutil

import pytest

import toys
from crt_lightning import select


def questions(path, numbers, wording="{} and 1"):
    return toys.write_rows(path, [{"question": wording.format(n), "answer": "1"} for n in numbers])


@pytest.fixture
def train(fit, tmp_path):
    def train(name, numbers, *flags):
        file = questions(tmp_path / f"{name}.jsonl", numbers)
        return fit(f"--data.train_files={file}", "--trainer.max_steps=1", *flags, into=tmp_path / name)

    return train


@pytest.fixture
def evaluate(command, tmp_path):
    def evaluate(model, out, numbers):
        file = questions(tmp_path / "test.jsonl", numbers, "{} AND 1?")
        command("evaluate", model, "--benchmarks", file, "--out", tmp_path / out, "--samples=1", "--max_tokens=4")
        return tmp_path / out

    return evaluate


def test_the_verdict_leaves_them_out_and_says_how_many(train, evaluate, tmp_path):
    train("run", range(10), "--data.val_size=0")
    assert (
        "4 of 12 questions match the training data"
        in select(evaluate(tmp_path / "run", "some", range(6, 18))).explanation
    )
    assert "Cannot tell yet: every question was in" in select(evaluate(tmp_path / "run", "all", range(5))).explanation


@pytest.mark.slow
def test_an_export_knows_those_of_its_warm_start_too_and_holds_no_text(train, evaluate, command, tmp_path):
    train("first", range(10), "--data.val_size=0")
    train("second", range(10, 20), "--data.val_size=0", f"--model.warm_start={tmp_path / 'first'}")
    command("export", tmp_path / "second", "--out", tmp_path / "shipped")
    for name in ("first", "second"):
        shutil.rmtree(tmp_path / name)
    rows = toys.read_rows(evaluate(tmp_path / "shipped", "out", [5, 15, 25]) / "test/questions.jsonl")
    assert [row.get("was_trained_on") for row in rows] == [True, True, None]
    assert "and 1" not in (tmp_path / "shipped/trained_questions.json").read_text()


def test_held_out_files_lose_the_problems_that_are_trained_on(train, tmp_path):
    output = train(
        "run", range(10), f"--data.val_files={questions(tmp_path / 'val.jsonl', range(7, 12))}", "--data.val_size=9"
    )
    assert "3 of the held-out problems are also in the training data" in output and "Held out: 2 problems" in output
