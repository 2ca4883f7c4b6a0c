"""Folders, compressed files and workbooks, and what files do to answers."""

import datetime
import gzip
import json
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import toys
from crt_lightning import CRTError
from crt_lightning.data.readers.released.readers import FirstReader, SecondReader
from crt_lightning.data.readers.rows import RowReader
from crt_lightning.data.sources import own_rows
from crt_lightning.grading import CodeGrader, ExactGrader
from toys import epoch, loaded


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    (tmp_path / "my [data]").mkdir()
    monkeypatch.chdir(tmp_path / "my [data]")


def rows_of(entry, split="train", reader=RowReader()):
    return list(own_rows(entry, split, reader))


def golds_of(*arguments, **more):
    return [row.gold for row in rows_of(*arguments, **more)]


def saved(name, text):
    Path(name).write_text(text)
    return name


def shards(*names):
    for number, name in enumerate(names, 1):
        toys.write_rows(Path("set", name), [{"question": name, "answer": number, "response": "\\boxed{1}"}])
    saved("set/README.md", "Sums")
    saved("set/dataset_info.json", "{}")


def test_a_folder_or_a_glob_gives_one_split_in_order(capsys):
    shards("data/train-1.jsonl", "data/train-0.jsonl", "data/test-0.jsonl", "dev/0.jsonl", ".cache/train.jsonl")
    for entry in ("set", "set/**/*.jsonl"):
        assert (golds_of(entry), golds_of(entry, "test")) == (["2", "1"], ["3"])
    assert (golds_of("set/data/test-*"), golds_of("set/dev")) == (["3"], ["4"])
    loaded(train_files="set")
    assert "Left out as not of that split: data/test-0.jsonl, dev/0.jsonl" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "entry", "message"),
    [
        (["test-0.jsonl", "validation-0.jsonl"], "set/*.jsonl", "holds only held-out splits"),
        (["code-00000-of-00001.jsonl", "math-00000-of-00001.jsonl"], "set", "holds the splits code, math"),
        (["a.jsonl"], "set/*.csv", "holds no file that ends in"),
    ],
)
def test_a_folder_with_no_clear_training_data_is_refused(names, entry, message):
    shards(*names)
    with pytest.raises(CRTError, match=message):
        rows_of(entry)


def test_the_commands_take_folders_and_globs_from_anywhere(fit, command, run, tmp_path, monkeypatch):
    shards("train-0.jsonl", "train-1.jsonl", "test-0.jsonl")
    assert "1 of 2 correct" in command("grade", "set/train-*")
    Path("linked.jsonl").symlink_to(toys.write_rows(tmp_path / "blob", [{"question": "1", "answer": 1}]))
    files = ['--data.train_files=["set/*.jsonl", "linked.jsonl"]', "--data.val_files=set", "--data.batch_size=2"]
    fit(*files, "--trainer.max_steps=1")
    data, folder = yaml.safe_load((run / "config.yaml").read_text())["data"], Path.cwd()
    assert (data["val_files"], data["train_files"][1]) == (str(folder / "set"), str(folder / "linked.jsonl"))
    monkeypatch.chdir(tmp_path)
    command("fit", "--config", run / "config.yaml", "--ckpt_path=last", "--trainer.max_steps=2")
    benchmarks = ["--benchmarks", folder / "set", folder / "set/train-*"]
    command("evaluate", run, *benchmarks, "--samples=1", "--max_tokens=2", "--out=out")
    found = {path.parent.name: len(toys.read_rows(path)) for path in Path("out/base").glob("*/questions.jsonl")}
    assert found == {"set": 1, "set-train": 2}


@pytest.mark.parametrize("ending", [".gz", ".zst"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"question": "é", "answer": 1.50}'),
        ("a.json", '[{"question": "é", "answer": 1.50}]'),
        ("a.csv", "\N{BYTE ORDER MARK}question,answer\r\né,1.50\r\n"),
    ],
)
def test_compressed_text_is_read_and_a_cut_file_is_refused(name, text, ending):
    packed = gzip.compress(text.encode()) if ending == ".gz" else pa.compress(text.encode(), "zstd", asbytes=True)
    Path(name + ending).write_bytes(packed)
    assert [(row.question, row.gold) for row in rows_of(name + ending)] == [("é", "1.50")]
    Path(name + ending).write_bytes(packed[:-9])
    with pytest.raises(CRTError, match=f"cannot read {name}"):
        rows_of(name + ending)


def workbook(**sheets):
    """Each sheet is its answers, with any number format after a value."""
    book = openpyxl.Workbook()
    book.active.append(["Notes on each", "question"])
    for title, answers in sheets.items():
        sheet = book.create_sheet(title)
        for row in (["Our sums"], [], [None, "Question", "Answer"]):
            sheet.append(row)
        for answer in answers:
            value, number_format = answer if isinstance(answer, tuple) else (answer, None)
            sheet.append([None, "q", value])
            if number_format:
                sheet.cell(sheet.max_row, 3).number_format = number_format
    book.save("a.xlsx")
    return "a.xlsx"


def test_a_workbooks_cells_are_what_they_stand_for():
    cells = {"007": "007", 3.0: "3", 0.1 + 0.2: "0.3", 1e-7: "0.0000001", (0.075, "0%"): "7.5%", (1, "0%"): "100%"}
    cells |= {(1 / 3, "# ?/?"): "1/3", (42, "0000"): "0042", (1.256, "0.0"): "1.256", True: "true", "#DIV/0!": ""}
    assert golds_of(workbook(sums=cells)) == list(cells.values())


def test_what_a_workbook_leaves_in_doubt_is_refused():
    day = datetime.date(2025, 1, 2)
    assert golds_of(workbook(sums=[day]), reader=RowReader(grader=ExactGrader())) == ["2025-01-02"]
    assert [golds_of(workbook(test=[1], train=[2]), split) for split in ("train", "test")] == [["2"], ["1"]]
    for sheets, message in [
        ({"sums": [day]}, "sheet sums, row 4: `Answer` is the date or time 2025-01-02"),
        ({"sums": [1, "=1+1"]}, "row 5: `Answer` is a formula whose result is not in the file"),
        ({"sums": ["12,5"]}, "row 4: `Answer` is '12,5', .* decimal comma"),
        ({"old": [1], "new": [2]}, "the sheets old, new each hold a table"),
    ]:
        with pytest.raises(CRTError, match=message):
            rows_of(workbook(**sheets))


@pytest.mark.parametrize("answer", ["1,5", "-0,25", "0,125", "1.234,5", "1 234,50", "12,5 %", "2,5E-03", "x = 1,5"])
def test_a_decimal_comma_is_refused(answer):
    with pytest.raises(CRTError, match=r"line 2: `answer` is .* decimal comma"):
        rows_of(saved("a.csv", f"question;answer\nq;{answer}\n"))


def test_other_commas_are_kept():
    answers = ["(1,5)", "1, 5", "1,2,3", "1,000,000", "(3)"]
    rows = rows_of(saved("a.csv", "question;answer\n" + "".join(f"q;{answer}\n" for answer in answers)))
    assert [row.gold for row in rows] == answers and [row.gold for row in rows if row.remark] == ["(3)"]


def test_a_comma_that_may_be_either_sign_gives_no_gold():
    (row,) = rows_of(saved("a.csv", "question;answer\nq;1,500\n"))
    assert not row.gold and "1500 or 1.5" in row.flaw
    assert golds_of("a.csv", reader=SecondReader()) == ["1,500"]


def test_a_float32_is_the_number_that_was_written(monkeypatch):
    nested = pa.array([{"ground_truth": [0.7]}], pa.struct({"ground_truth": pa.list_(pa.float32())}))
    table = pa.table({"question": ["q"], "answer": pa.array([0.1], pa.float32()), "wide": [0.1 + 0.2], "more": nested})
    pq.write_table(table, "a.parquet")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split: datasets.Dataset(table))
    for entry in ("a.parquet", "me/sums"):
        (row,) = rows_of(entry)
        assert (row.gold, row.columns["more"], row.columns["wide"]) == ("0.1", {"ground_truth": [0.7]}, 0.1 + 0.2)
        assert golds_of(entry, reader=FirstReader()) == ["0.10000000149011612"]


@pytest.mark.parametrize(
    ("question", "answer", "command"),
    [
        ("q", r"2\times3", "times"),
        ("q", r"\theta", "theta"),
        ("q", r"x \ne 1", "ne"),
        ("q", r"\nu", "nu"),
        ("q", r"\tan x", "tan"),
        ("q", r"\beta", "beta"),
        ("q", r"5\text{ m}", "text"),
        ("q", r"\\left(1\right)", "right"),
        (r"Let x \neq 0.", "1", "neq"),
        (r"As $x \to 0$?", "1", "to"),
        (r"\theta is?", "1", "theta"),
    ],
)
def test_latex_with_one_backslash_is_refused_in_json(question, answer, command):
    with pytest.raises(CRTError, match=rf"line 1: .* holds \\{command} with one backslash"):
        rows_of(saved("a.jsonl", f'{{"question": "{question}", "answer": "{answer}"}}'))


def test_honest_tabs_and_line_breaks_are_read_and_damaged_parquet_is_skipped():
    code = "def f(a):\n\tan = a\n\text = 1\n\ttop = 2\neq = f(1)\nassert eq"
    texts = [code, "Let $d = 1\ne = 2$.\r\nequal?", "a\tb\nu v", "It costs $5\ni think, or $6."]
    toys.write_rows(Path("a.jsonl"), [{"question": text, "answer": code} for text in texts])
    assert [row.question for row in rows_of("a.jsonl", reader=RowReader(grader=CodeGrader(True)))] == texts
    pq.write_table(pa.table({"question": ["\frac{1}{2}?", "q"], "answer": ["1", "2"]}), "a.parquet")
    assert [row.flaw for row in rows_of("a.parquet")] == ["a LaTeX command that has lost its backslash", ""]


def test_a_slip_in_a_well_escaped_question_is_kept_with_a_remark():
    (row,) = rows_of(saved("a.jsonl", r'{"question": "$\\pi \times 2$?", "answer": "1"}'))
    assert row.gold == "1" and "lost its backslash" in row.remark


def test_error_cells_and_totals_are_skipped_with_their_cause(capsys):
    rows = ["1,a,#N/A", "2,b,NaN", "3,#REF!,1", "4,Total of 1 and 2?,3", ",Total,4", "Grand total:,5,4"]
    data = loaded(train_files=saved("a.csv", "\n".join(["id,question,answer", *rows])))
    assert [problem.gold for (problem,) in epoch(data)] == ["3"]
    output = capsys.readouterr().out
    assert "error value or NaN for its answer): a.csv, line 2; a.csv, line 3" in output
    assert "Total in place of a question: a.csv, line 6; a.csv, line 7" in output


def test_a_stray_quote_cannot_swallow_rows_of_a_tsv():
    with pytest.raises(CRTError, match="line 2: a cell begins with a quote that closes only on a later line"):
        rows_of(saved("a.tsv", 'question\tanswer\n"Half of 2\t1\nHalf of 4\t2\nHalf of 6"\t3\n'))
    assert golds_of(saved("a.tsv", 'question\tanswer\n"def f():\n\treturn 1"\t1\nA 5" nail\t2\n')) == ["1", "2"]


def test_the_first_reading_gives_what_stored_runs_hold(capsys):
    chat = [{"role": "system", "content": "so"}, {"role": "user", "content": "1"}]
    rows = [
        *({"prompt": [chat[0] | {"content": text}, chat[1]], "answer": "1"} for text in ("2", "3")),
        *[{"question": "2", "options": ["1", "3"], "answer": 1}] * 2,
        {"question": "3", "solution": "2 x", "final_answer": "2x"},
        {"question": "Total", "answer": "#N/A"},
        {"question": "1 1", "answer": "proof"},
        {"question": "1 2", "answer": json.dumps(["4"])},
        {"question": "1 3", "answer": "[]"},
        {"question": "2 1", "solution": r"$\boxed{1}$ and $\boxed{2}$"},
        {"question": "2 2", "solution": "#### Work\n\\boxed{1}\n#### Check\nSo."},
    ]
    files = {"train_files": str(toys.write_rows(Path("a.jsonl"), rows)), "val_size": 9, "val_fraction": 0.3}
    # As release 0.1.0 computes it.
    stored = {
        "train": "5c05c615def2d95123500b756690347f",
        "held_out": ["16796c5ee8c11c5d", "2c17ed75e9b9b678", "2c17ed75e9b9b678"],
    }
    assert loaded(reading_version=1, **files).state_dict() == stored
    assert "but reading_version 2 would read it differently" in capsys.readouterr().out
    with pytest.raises(CRTError, match=r"data\.reading_version must be 1, 2, 3 or null"):
        loaded(reading_version=4, **files)
