"""Rows of our own in the layouts of published datasets."""

import json

import pytest

import toys
from crt_lightning import CRTError
from crt_lightning.base.seeds import digest
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.data.readers.rows import RowReader
from crt_lightning.data.sources import own_rows
from crt_lightning.grading import ExactGrader, Verifier
from toys import epoch, loaded

METALS = ["tin", "gold", "lead"]
LISTED = "Which is yellow?\n\nA. tin\nB. gold\nC. lead"
ASKED = LISTED + "\n\nAnswer with the letter of the right option."


@pytest.fixture
def write(tmp_path):
    return lambda rows, name="rows.jsonl": str(toys.write_rows(tmp_path / name, rows))


@pytest.fixture
def read(write):
    return lambda *records, **reader: list(own_rows(write(records), "train", RowReader(**reader)))


def chat(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


@pytest.mark.parametrize(
    "columns",
    [
        {"options": METALS, "answer": "B", "answer_index": 1},
        {"options": METALS, "answer_index": 1},
        {"choices": METALS, "answer": 1},
        {"choices": METALS, "answer": "gold"},
        {"choices": METALS, "answer": "(B) gold"},
        {"choices": ["(A)tin", "(B)gold", "(C)lead"], "gold": [1]},
        {"choices": {"text": METALS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"choices": [{"text": text, "label": label} for text, label in zip(METALS, "xyz", strict=True)], "answer": "y"},
        {"options": {"A": "tin", "B": "gold", "C": "lead", "D": None}, "answer": "gold"},
        {"options": str(METALS), "answer": "1"},
        {"Possible Answers": "A. tin\nB. gold\nC. lead", "Answer": "B"},
        {"A": "tin", "B": "gold", "C": "lead", "D": "", "answer": "b"},
    ],
    ids=str,
)
def test_options_are_lettered_and_the_gold_is_a_letter(read, columns):
    (row,) = read({"question": "Which is yellow?"} | columns)
    assert (row.question, row.gold) == (ASKED, "B")


def test_options_join_a_chat_and_are_never_listed_twice(read):
    joined, listed = read(
        *({"prompt": chat(text), "options": METALS, "answer": 1} for text in ("Which is yellow?", LISTED))
    )
    assert (joined.messages, listed.messages, listed.gold) == (chat(ASKED), chat(LISTED), "B")


def test_a_grader_of_text_keeps_the_wording_and_the_split(read):
    record = {"question": "Which is yellow?", "options": METALS, "answer": "gold"}
    (row,) = read(record, grader=ExactGrader())
    assert (row.question, row.gold, row.asked) == (LISTED, "gold", read(record)[0].asked)


def test_a_number_among_numbers_is_an_index_unless_it_is_in_quotes(read):
    record = {"question": "q", "choices": ["1", "2", "5"]}
    assert [read(record | {"answer": answer})[0].gold for answer in (2, "2")] == ["C", "B"]
    with pytest.raises(CRTError, match=r"index of an option in .*line 1, but the text of an option in .*line 2"):
        read(record | {"answer": 2}, record | {"answer": 5})
    with pytest.raises(CRTError, match=r"line 1: the answer is 3, of 3 options\. An index counts from 0"):
        read(record | {"answer": 3})
    assert read(record | {"answer": "F"})[0].flaw == "an answer that is none of its options"


def test_columns_that_only_look_like_options_are_left_alone(read):
    rows = read({"question": "q", "a": 2, "b": 3, "answer": 5}, {"question": "q", "options": {"fast": 1}, "answer": 1})
    assert [(row.question, row.gold) for row in rows] == [("q", "5"), ("q", "1")]
    rows = read(*({"question": "q", "a": cell, "b": cell, "answer": "x"} for cell in (2, [2])))
    assert [(row.question, row.gold) for row in rows] == [("q", "x")] * 2


def test_a_sum_that_is_labelled_as_one_is_no_total(read):
    assert read({"kind": "sum", "question": "2 + 3", "answer": 5})[0].gold == "5"


@pytest.mark.parametrize("name", ["mmlu", "arc_challenge", "agieval_sat_math", "sat_math", "olympiadbench"])
def test_every_published_row_has_a_gold(shared, name):
    rows = list(own_rows(str(shared / "data" / name), "test", RowReader()))
    assert all(row.question and row.gold for row in rows)
    if name in ("mmlu", "arc_challenge"):
        for row in rows:
            options, right = row.columns["choices"], row.columns.get("answer")
            if name == "arc_challenge":
                options, right = options["text"], options["label"].index(row.columns["answerKey"])
            assert f"\n{row.gold}. {options[right].strip()}\n" in row.question


def test_a_story_is_joined_to_its_question(read):
    assert read({"Body": "Al has 2.", "Question": "How many?", "Answer": 2})[0].question == "Al has 2. How many?"


def test_a_list_of_one_gold_is_that_gold(read):
    assert read({"prompt": chat("q"), "reward_model": {"ground_truth": ["\\frac{2}{7}"]}})[0].gold == "\\frac{2}{7}"


BARE = [r"2 \pi", "y = 3x - 1", r"x = 1 \text{ or } x = 4", "a = 1, b = 2", "does not exist", "(1, 2)", "No solution"]
BARE += [r"\begin{pmatrix} 1 & 0 \\ 0 & 1 \end{pmatrix}", "12 square units", r"\sin x + C", "f(x) = 2x for all x"]
BARE += ["x = y = z = 0"]
WORKED = ["Add 2 and 3 to get 5.", "2 + 3 = 5", "The answer is 5", "x = 2 + 3 = 5", "so x = 4", "Take 1.\nAdd 4"]


def test_a_bare_answer_under_solution_is_a_gold_and_working_is_not(read):
    rows = read(*({"prompt": chat("q"), "solution": text} for text in BARE + WORKED))
    assert [row.gold for row in rows] == BARE + [""] * len(WORKED)


def test_final_answer_beats_a_solution_but_not_a_ground_truth(read):
    record = {"question": "q", "final_answer": "3"}
    assert [row.gold for row in read(record | {"solution": "\\boxed{4}"}, record | {"ground_truth": "5"})] == ["3", "5"]
    assert read(record | {"final_answer": None, "solution": "\\boxed{4}"})[0].gold == "4"


def test_placeholders_are_no_gold(write, read, capsys):
    record = {"solution": "\\boxed{1}", "question_type": "math-word-problem", "problem_is_valid": "Yes", "answer": "1"}
    changes = [{}, {"answer": "proof"}, {"answer": "notfound"}, {"answer": None}, {"problem_is_valid": "Incomplete"}]
    data = loaded(train_files=write([record | {"problem": f"q{n}"} | change for n, change in enumerate(changes)]))
    assert [problem.question for (problem,) in epoch(data)] == ["q0"]
    assert "2 skipped, with no usable gold answer (it has a placeholder" in capsys.readouterr().out
    assert read({"question": "What ends in QED?", "answer": "proof"}, grader=ExactGrader())[0].gold == "proof"


def copies(count, times):
    return [
        {"prompt": chat(f"q{n}"), "reward_model": {"ground_truth": "1"}, "extra_info": {"index": f"{copy}-{n}"}}
        for copy in range(times)
        for n in range(count)
    ]


def test_repeats_are_left_out_before_they_are_tokenised(write, capsys, monkeypatch):
    rendered, render = [], PromptFormat.render
    monkeypatch.setattr(PromptFormat, "render", lambda s, rows, *rest: rendered.extend(rows) or render(s, rows, *rest))
    data = loaded(train_files=write(copies(10, 7)), val_size=256, val_fraction=0.3)
    assert (len(epoch(data)), len(data.held_out), len(rendered)) == (7, 3, 10)
    assert "60 left out, as repeats of an earlier row" in capsys.readouterr().out


def test_rows_that_a_verifier_can_tell_apart_are_not_repeats(write):
    rows = [{"question": "q", "answer": "1", "task_id": task, "index": place} for place, task in enumerate("aabc")]
    others = write([row | {"question": "r"} for row in rows], "val.jsonl")
    files = {"train_files": write(rows), "val_files": others, "val_size": 9}
    verified = loaded(grader=Verifier("operator.truth", workers=1), **files)
    assert len(epoch(verified)) == len(verified.held_out) == 3
    assert len(loaded(**files).held_out) == 1


def test_chats_are_told_apart_by_all_their_messages(write, capsys):
    rows = [{"prompt": chat(f"Is {n} odd?", "Shall I say?", "yes"), "answer": "1"} for n in range(8)]
    data = loaded(train_files=write(rows), val_size=9, val_fraction=0.25)
    assert len({problem.id for (problem,) in epoch(data)} | {problem.id for problem in data.held_out}) == 8
    assert len(data.held_out) == 2 and not capsys.readouterr().err
    loaded(train_files=write(rows[:5]), val_files=write(rows[4:], "val.jsonl"), val_size=9)
    assert "1 of the held-out problems are also" in capsys.readouterr().err


def test_a_lone_question_has_the_same_id_as_text_and_as_a_chat(write):
    for prompt in ("q", chat("q")):
        ((problem,),) = epoch(loaded(train_files=write([{"prompt": prompt, "answer": "1"}])))
        assert problem.id == digest("q", "1")


def test_a_dated_template_prints_the_runs_day(fit, command, run, tmp_path):
    template = json.dumps({"chat_template": "{{ strftime_now('%d %b %Y') }} {{ messages[-1].content }}"})
    (tmp_path / "day.yaml").write_text("data: {date: 2024-02-29}")
    dated = [f"--data.chat_template_kwargs={template}", "--data.val_size=2"]
    fit(*dated, "--config", tmp_path / "day.yaml", "--trainer.max_steps=1")
    fit(*dated, "--ckpt_path=last", "--trainer.max_steps=2")
    command("evaluate", run, "--samples=1", "--max_tokens=2", "--out", tmp_path / "out")
    questions = toys.read_rows(tmp_path / "out/step-2/held_out/questions.jsonl")
    assert all(question["prompt"].startswith("29 Feb 2024") for question in questions)
    assert "data.date must be a date such as" in fit("--data.date=tomorrow", into=tmp_path / "other", status=1)
