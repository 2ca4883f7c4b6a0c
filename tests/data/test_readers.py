import csv
import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crt_lightning import CRTError
from crt_lightning.data.readers.rows import RowReader
from crt_lightning.data.sources import own_rows
from crt_lightning.grading import ExactGrader

ANSWERS = ["007", "1/2", "1,000", "None", "NA", "1.50", "null", 'say "x"; y']
PAIRS = [(f"Line one,\nand {place}?", answer) for place, answer in enumerate(ANSWERS)]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(name, contents, **columns):
        if name.endswith(".parquet") and isinstance(contents, list):
            pq.write_table(pa.Table.from_pylist(contents), folder / name)
        else:
            (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return list(own_rows(str(folder / name), "train", RowReader(**columns)))

    return read


def pairs_of(rows):
    return [(row.question, row.gold) for row in rows]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def in_every_format(pairs):
    records = [{"Problem": question, "ANSWER": answer} for question, answer in pairs]
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    rows = [list(records[0]), *pairs]
    return {
        "a.jsonl": lines,
        "lines.json": lines,
        "a.json": json.dumps(records, indent=2),
        "a.csv": table(rows),
        "semicolons.CSV": "\N{BYTE ORDER MARK}Our questions, and more\r\n;\r\n"
        + table([*rows, ["", ""], []], delimiter=";"),
        "quoted.csv": table(rows, quoting=csv.QUOTE_ALL),
        "a.tsv": table(rows, delimiter="\t"),
        "a.parquet": records,
    }


@pytest.mark.parametrize("name", in_every_format(PAIRS))
def test_answers_keep_their_text(read, name):
    grader = ExactGrader() if "semicolons" in name else None  # as maths, 1,000 may have a decimal comma there
    assert pairs_of(read(name, in_every_format(PAIRS)[name], grader=grader)) == PAIRS


cells = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters="\n\t") | st.sampled_from(',;"|'))
cells = cells.map(str.strip).filter(bool)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4))
def test_any_text_survives_every_format(read, pairs):
    for name, contents in in_every_format(pairs).items():
        assert pairs_of(read(name, contents, grader=ExactGrader())) == pairs, name


@given(
    st.sampled_from(sorted(in_every_format(PAIRS).keys() - {"a.parquet"})), st.integers(0, 300), st.binary(max_size=4)
)
def test_damage_is_read_or_refused_by_name_and_never_crashes(read, name, place, damage):
    whole = in_every_format(PAIRS)[name].encode()
    try:
        rows = read(name, whole[:place] + damage + whole[place + 2 :])
    except CRTError as error:
        assert name in str(error)
    else:
        assert len(set(pairs_of(rows)) & set(PAIRS)) >= len(PAIRS) - 2


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "question,answer\n\nq,1,000\n", "line 3: this row has more cells"),
        ("a.csv", 'question,answer\n"q\nr",1\nTotal\n', "line 4: the header has 2 columns"),
        ("a.csv", 'question,answer\n"q,1\nr,2\n', "line 2: unexpected end of data"),
        ("a.csv", "question,answer,answer\nq,1,2\n", "line 1: two columns are named 'answer'"),
        ("a.csv", "question,answer,Answer\nq,1,2\n", "could each be meant"),
        ("a.csv", "task,result\nq,1\n", "question_column"),
        ("a.csv", "question,result\nq,1\n", "no answer column"),
        ("a.csv", "prompt,answer\n\"[{'role': 'user'}]\",1\n", "chat messages as text"),
        ("a.csv", "question,answer\ncafé,1\n".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", '{"question": "q", "answer": 1, "answer": 2}', "line 1: the key 'answer' comes twice"),
        ("a.jsonl", r'{"question": "\ud83d", "answer": 1}', "half of an escaped character"),
        ("a.jsonl", r'{"question": "q", "answer": "\frac{1}{2}"}', "one backslash"),
        ("a.jsonl", '{"question": "q", "answer": ["1", "2"]}', "must be text or a number"),
        ("a.jsonl", '{"prompt": [{"role": "user"}], "answer": 1}', "role and text"),
        ("a.json", json.dumps({"prompt": [*CHAT, {"role": "assistant", "content": "2"}], "answer": 2}), "assistant"),
        ("a.json", '[{"question": "q", "answer": 1},\n]', "line"),
        ("a.parquet", "PAR1", "cannot read"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.xls", "", "save it as one of"),
        ("a.xlsx", "", "cannot read"),
        ("a.jsonl.gz", "{}", "cannot read"),
        ("a.parquet.gz", "", "unpack it first"),
        pytest.param("a.csv", "question,answer\n" + "q" * 4_000_001, "line 2: a row may have", id="long row"),
        pytest.param("a.csv", "question,answer\nq," + "1" * 100_001, "line 2: an answer may have", id="long answer"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_place(read, name, contents, message):
    with pytest.raises(CRTError, match=message) as refusal:
        read(name, contents)
    assert name in str(refusal.value)


def test_columns_can_be_named_and_keep_their_types(read):
    record = '{"Task": "q", "question": "other", "meta": {"gold": 1.50, "level": 3}}'
    (row,) = read("a.jsonl", record, question="task", answer="meta.gold")
    assert (row.question, row.gold, row.columns["meta"]) == ("q", "1.50", {"gold": 1.5, "level": 3})


def test_verl_files_are_read_as_they_are(read):
    record = {"data_source": "openai/gsm8k", "prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "2"}}
    (row,) = read("a.parquet", [record | {"answer": "a worked solution", "question": "without its instructions"}])
    assert (row.source, row.question, row.gold, row.messages) == ("openai/gsm8k", "1+1?", "2", CHAT)


def test_a_hub_id_can_name_its_config_and_split(monkeypatch):
    def load(name, config, split):
        return datasets.Dataset.from_list([{"prompt": f"{name} {config} {split}", "solution": 4}])

    monkeypatch.setattr(datasets, "load_dataset", load)
    rows = [row for entry in ("me/sums", "me/sums:hard@dev") for row in own_rows(entry, "train", RowReader())]
    assert pairs_of(rows) == [("me/sums None train", "4"), ("me/sums hard dev", "4")]
