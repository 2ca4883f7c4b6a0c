"""Readings 1 and 2 give what they gave when they were released, mistakes and all. Never update these digests."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import toys
from crt_lightning import CRTError
from crt_lightning.base.seeds import digest
from crt_lightning.data.readers.versions import reader_class
from crt_lightning.data.sources import own_rows
from crt_lightning.grading import ExactGrader, MathGrader, ReferenceVote

ASK, REPLY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "7"}
CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"x": null}'}
RESULT = {"type": "function_call_output", "call_id": "c", "output": "5"}


def loop(arguments):
    calls = [{"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}]
    turn = {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": calls}
    return [ASK, turn, {"role": "tool", "content": "5"}]


LOG = [
    {"request": "POST /v1/chat/completions HTTP/1.1", "request_body": json.dumps({"messages": [ASK]})},
    {"request": {"headers": {"authorization": "a"}, "body": {"messages": [ASK]}}, "response": '{"choices": [{"mes'},
    {"request": {"messages": [ASK | {"content": "a (litellm_truncated skipped 9 chars) b"}]}},
    {"request": {"instructions": "a", "input": [{"role": "developer", "content": "b"}, ASK]}},
    {"request": {"input": [ASK, {"type": "reasoning"}, CALL, CALL, RESULT, RESULT]}},
    {"messages": loop("{}"), "tools": [{"name": "f", "parameters": {"default": None}}]},
    {"messages": [ASK], "tools": [{"type": "custom", "custom": {"name": "f"}}]},
    {"messages": [ASK, REPLY], "response": "8"},
    {"messages": [ASK | {"content": [{"type": "image_url"}]}]},
    {"question": json.dumps({"messages": [ASK]})},
    {"event": "start"},
]
TABLE = [
    {"question": " q ", "answer": 1.5, "source": "own", "api_key": "a"},
    {"prompt": [ASK], "reward_model": {"ground_truth": "2"}, "tools": [{"name": "f"}]},
    {"prompt": [ASK, REPLY, ASK], "answer": "So it is.\n#### 3"},
    {"problem": "p", "solution": r"It is $\boxed{4}$.", "final_answer": "5"},
    {"problem": "r", "solution": "Add 2 and 3 to get 5."},
    {"question": "Which?", "options": ["tin", "gold"], "answer": 1},
    {"body": "Al has 2.", "question": "How many?", "answer": 2},
    {"question": "Total", "answer": "#N/A"},
    {"question": "s", "answer": "proof"},
]
# As release 80a561a computes them.
STORED = {
    (1, "log.jsonl"): "07530793bd6baac9",
    (1, "log.parquet"): "c385f2dc9bda8f84",
    (1, "table.jsonl"): "e46895128969f63c",
    (2, "log.jsonl"): "07530793bd6baac9",
    (2, "log.parquet"): "c385f2dc9bda8f84",
    (2, "table.jsonl"): "6d212f76679fb1cb",
}


def digest_of(version, path):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([{"messages": loop({name: 1})} for name in "xy"]), path)
    else:
        toys.write_rows(path, LOG if path.stem == "log" else TABLE)
    grader = ReferenceVote(ExactGrader(), use_logged_reply=True) if path.stem == "log" else MathGrader(workers=1)
    rows = own_rows(str(path), "train", reader_class(version)(grader=grader))
    parts = [(row.source, row.asked, row.question, row.gold, row.messages, row.tools, row.columns) for row in rows]
    return digest(json.dumps(parts))


@pytest.mark.parametrize(("version", "name"), STORED)
def test_a_released_reading_gives_the_rows_that_it_gave(version, name, tmp_path):
    assert digest_of(version, tmp_path / name) == STORED[version, name] != digest_of(3, tmp_path / name)


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_reading_adapts_no_turn_and_skips_no_line(version, tmp_path):
    path = toys.write_rows(tmp_path / "log.jsonl", [LOG[3], LOG[5]])
    template = "{{ messages[0].content }}{{ messages[1].reasoning_content }}"
    settings = {"grader": ReferenceVote(ExactGrader()), "train_files": path, "reading_version": version}
    data = toys.loaded(toys.tokenizer(template), **settings)
    assert [problem.prompt for problem in data.train_dataloader().sample()] == ["a", "q"]
    path.write_text(path.read_text()[:-9])
    with pytest.raises(CRTError, match="line 2"):
        toys.loaded(**settings)
