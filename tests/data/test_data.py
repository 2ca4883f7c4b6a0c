from collections import Counter

import datasets
import pytest

import toys
from crt_lightning import CRTError
from crt_lightning.data.sources import named_rows
from toys import epoch, loaded


def numbered(tmp_path, count):
    return str(toys.write_rows(tmp_path / "rows.jsonl", [{"question": f"q{n}", "answer": n} for n in range(count)]))


def test_unusable_rows_are_counted_and_located(tmp_path, capsys):
    rows = [
        {"question": "fine", "answer": "Half of 8.\n#### 4"},
        {"question": "no gold", "answer": r"So $\boxed{}$."},
        {"question": "no answer", "answer": None},
        {"question": "so " * 50, "answer": "1"},
        {"question": " ", "answer": "1"},
        {"question": "day", "answer": r"\text{Friday}"},
    ]
    data = loaded(train_files=str(toys.write_rows(tmp_path / "rows.jsonl", rows)), max_prompt_tokens=40)
    assert {(p.question, p.gold) for (p,) in epoch(data)} == {("fine", "4"), ("day", r"\text{Friday}")}
    report = capsys.readouterr().out.replace(f"{tmp_path}/rows.jsonl, ", "")
    assert "2 skipped, with no usable gold answer: line 2; line 3" in report
    assert "1 skipped, with a prompt over data.max_prompt_tokens (40): line 4" in report
    assert "1 skipped, with no question: line 5" in report
    assert "compared as text, not as maths: line 6" in report


def test_answers_and_questions_keep_their_text(tmp_path):
    answers = ['"007"', "1.50", '"1/2"', '"null"', "12345678901234567890123"]
    lines = [f'{{"Problem": "{{x}}\u2028{n}", "Answer": {answer}}}\r\n\r\n' for n, answer in enumerate(answers)]
    (tmp_path / "rows.jsonl").write_text("".join(lines), encoding="utf-8-sig")
    problems = [problem for (problem,) in epoch(loaded(train_files=str(tmp_path / "rows.jsonl")))]
    assert {p.question: p.gold for p in problems} == {f"{{x}}\u2028{n}": a.strip('"') for n, a in enumerate(answers)}
    assert all(p.question in p.prompt and r"\boxed{}" in p.prompt for p in problems)


def test_each_epoch_is_a_fresh_permutation(tmp_path):
    data = loaded(train_files=numbered(tmp_path, 23), batch_size=5)
    first, second = ([problem.gold for batch in epoch(data, number) for problem in batch] for number in (0, 1))
    assert len(set(first)) == len(set(second)) == 20 and first != second


def test_a_sample_of_the_rows_is_even_and_leaves_the_held_out_ones_as_they_are(tmp_path, capsys, monkeypatch):
    def read(max_rows):
        data = loaded(train_files=numbered(tmp_path, 1000), val_size=50, max_rows=max_rows)
        return {int(problem.gold) for (problem,) in epoch(data)}, data

    (every, whole), (sample, data) = read(None), read(200)
    assert "Taking 200 of the 950 training rows" in capsys.readouterr().out
    assert len(sample) == 200 and sample < every and data.held_out == whole.held_out
    assert all(30 < count < 70 for count in Counter(number // 250 for number in sample).values())
    assert len(next(iter(data.trained.sets)).values) == 200
    assert read(950)[1].state_dict() == whole.state_dict() and "Taking" not in capsys.readouterr().out
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert read(200)[0] == sample
    with pytest.raises(CRTError, match="max_rows must be at least 1"):
        read(0)


def test_held_out_rows_are_never_trained_on_and_overlap_is_reported(tmp_path, capsys):
    path = numbered(tmp_path, 20)
    data = loaded(train_files=path, val_fraction=0.25, val_size=3)
    trained = {problem.id for (problem,) in epoch(data)}
    assert len(trained) == 15 and len({problem.id for problem in data.held_out} - trained) == 3
    with pytest.raises(CRTError, match="no held-out problem is usable"):
        loaded(train_files=path, val_files=path, val_size=3)
    assert "20 of the held-out problems are also in the training data, and are left out" in capsys.readouterr().err
    assert len(loaded(train_files=path, val_files=path, val_size=3, reading_version=2).held_out) == 3


@pytest.mark.parametrize(
    ("template", "message"), [(None, "has no chat template"), ("{{ raise_exception('no') }}", "refuses the prompt")]
)
def test_a_template_that_cannot_serve_is_named(template, message, tmp_path):
    with pytest.raises(CRTError, match=message):
        loaded(toys.tokenizer(template), train_files=numbered(tmp_path, 1))


@pytest.mark.parametrize("name", ["word_problems", "digit_sums", "chains"])
def test_generated_splits_share_no_question(name):
    train, test = ({row.question for row in named_rows(name, split, None)} for split in ("train", "test"))
    assert len(test) > 200 and not train & test


@pytest.mark.slow
def test_gsm8k_and_math_are_mixed_evenly_through_the_epoch(shared, capsys):
    batches = epoch(loaded(root=str(shared / "data"), batch_size=128))
    report = capsys.readouterr().out
    assert "14,965 problems (gsm8k 7,473, math 7,492)" in report and "8 skipped, with no usable gold" in report
    assert len(batches) == 116
    assert all(40 < Counter(problem.source for problem in batch)["math"] < 88 for batch in batches)


def test_the_hub_gives_the_same_problems_as_a_root_folder(tmp_path, monkeypatch):
    rows = {
        "gsm8k": [{"question": "a", "answer": "So 1,000.\n#### 1,000"}],
        "math": [{"problem": "b", "level": "Level 1", "solution": r"Not $\boxed{1}$ but $\boxed{\frac{1}{2}}$."}],
    }
    hub = {("openai/gsm8k", "main"): "gsm8k", ("DigitalLearningGmbH/MATH-lighteval", "default"): "math"}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split: datasets.Dataset.from_list(rows[hub[name]]))
    for name, contents in rows.items():
        toys.write_rows(tmp_path / name / "train.jsonl", contents)
    (batch,) = epoch(loaded(batch_size=2))
    assert {problem.gold for problem in batch} == {"1,000", r"\frac{1}{2}"}
    assert epoch(loaded(batch_size=2, root=str(tmp_path))) == [batch]
