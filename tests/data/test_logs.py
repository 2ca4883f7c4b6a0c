import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import toys
from crt_lightning import CRTError
from crt_lightning.grading import ChoiceGrader, ReferenceVote
from crt_lightning.models.tool_calls import with_arguments_as_text

TEMPLATE = (
    "{% for t in tools or [] %}<{{ t.function.name }}>{% endfor %}{% for m in messages %}"
    "{{ raise_exception('no') if m.content == 'refused' }}[{{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments.x }}{% endfor %}]{% endfor %}"
)
ASK, REPLY = {"role": "user", "content": "a\nb"}, {"role": "assistant", "content": "7"}
COMPLETION = {"choices": [{"message": REPLY, "finish_reason": "stop"}]}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"x": 1.5}'}}
WITH_TOOLS = {
    "messages": [
        {"role": "developer", "content": "s"},
        ASK,
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "hidden"},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
        REPLY,
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
}


def read(source, grader=None):
    grader = grader or ReferenceVote(use_logged_reply=True)
    return toys.loaded(toys.tokenizer(TEMPLATE), grader, train_files=source).train_dataloader().sample()


def parts(kind):
    return [{"type": kind, "text": text} for text in "ab"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, REPLY]},
        {"Messages": [{"role": "user", "content": parts("text")}, REPLY]},
        {"messages": [ASK], "response": "7"},
        {"prompt": [ASK, REPLY]},
        {"request": {"model": "m", "messages": [ASK]}, "response": COMPLETION},
        {"request_body": json.dumps({"messages": [ASK]}), "response_body": json.dumps(COMPLETION)},
        {"custom_id": "1", "body": {"messages": [ASK]}, "response": {"status_code": 200, "body": COMPLETION}},
        {"request": "a\nb", "response": "7"},
        {"prompt": None, "query": {}, "messages": [ASK, REPLY]},
        {"prompt": "b", "messages": [ASK, REPLY], "response": COMPLETION},
        {"prompt": json.dumps([ASK, REPLY])},
        {"body": json.dumps({"messages": [ASK]}), "response": "7", "status": 200},
        {
            "request": {"input": [{"role": "user", "content": parts("input_text")}]},
            "response": {"output": [{"type": "reasoning"}, REPLY | {"type": "message"}]},
        },
    ],
)
def test_each_form_gives_the_prompt_as_it_was_sent_and_the_reply(row):
    (problem,) = read([row])
    assert (problem.prompt, problem.question, problem.columns["logged_reply"]) == ("[user a\nb]", "a\nb", "7")


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_tools_and_earlier_calls_are_part_of_the_prompt(tmp_path, ending):
    rows, path = [WITH_TOOLS, {"messages": [ASK, REPLY], "tools": None}], tmp_path / f"log.{ending}"
    if ending == "csv":
        with path.open("w", newline="") as file:
            cells = ([json.dumps(each) if each else "" for each in row.values()] for row in rows)
            csv.writer(file).writerows([rows[0], *cells])
    else:
        pq.write_table(pa.Table.from_pylist(rows), path) if ending == "parquet" else toys.write_rows(path, rows)
    first, second = read(path)
    assert (first.prompt, second.prompt) == ("<f>[system s][user a\nb][assistant 1.5][tool 2]", "[user a\nb]")
    assert with_arguments_as_text(first.messages[2]) == {"role": "assistant", "content": "", "tool_calls": [CALL]}


def test_rows_that_cannot_be_used_are_skipped_and_counted(capsys):
    image = {"role": "user", "content": [*parts("text"), {"type": "image_url", "image_url": {"url": "x"}}]}
    requests = [[image], [image, REPLY], [REPLY], [{"role": "user", "content": "refused"}], [{"from": "human"}], None]
    rows = [{"request": each and {"messages": each}} for each in requests] + [{"request": '{"messages": [{"ro'}]
    rows += [{"request": {"messages": [ASK]}, "response": {"error": {"message": "overloaded"}}}]
    rows += [{"request": "cut", "response": {"choices": [{"message": REPLY, "finish_reason": "length"}]}}]
    assert [each.columns["logged_reply"] for each in read(rows)] == ["", ""]
    said = capsys.readouterr().out
    assert "2 skipped, with an image" in said and "2 kept, with no logged reply" in said
    for cause in ("no message from", "messages that the model's", "messages that are not", "no request", "a request"):
        assert f"1 skipped, with {cause}" in said


def test_a_table_with_a_question_keeps_it_and_a_log_with_gold_answers_has_them():
    (plain,) = read([{"problem": "p", "answer": "1", "messages": [ASK, REPLY]}], toys.MathGrader())
    (logged,) = read([{"messages": [ASK, REPLY], "answer": "1"}], toys.MathGrader())
    assert (plain.question, logged.question, logged.gold) == ("p", "a\nb", "1")
    with pytest.raises(CRTError, match=r"no answer column.*ReferenceVote or PairwiseJudge"):
        read([{"messages": [ASK, REPLY]}], toys.MathGrader())


@pytest.mark.parametrize("options", [{"choices": ["x", "y"]}, {"A": "x", "B": "y", "C": "z"}])
def test_options_are_listed_though_no_answer_is_given(options):
    (problem,) = read([{"question": "q", **options}], ReferenceVote(ChoiceGrader()))
    assert "B. y" in problem.question and "letter" in problem.question and not problem.gold


@pytest.mark.parametrize(
    "more",
    [
        {"response": "Rate limit exceeded", "status": 429},
        {"response": "Bad gateway", "status": 502.0},
        {"response": json.dumps({"object": "error", "message": "too long"})},
        {"response": 'data: {"choices": []}'},
        {"response": "cut", "finish_reason": "length"},
        {"messages": [ASK, REPLY], "finish_reason": "length"},
    ],
)
def test_what_is_no_whole_reply_never_becomes_a_standard(more):
    assert read([{"messages": [ASK], **more}])[0].columns["logged_reply"] == ""


def test_a_mixed_log_of_the_responses_api():
    call = {"type": "function_call", "call_id": "c", **CALL["function"]}
    items = [ASK, {"type": "reasoning"}, call, {"type": "function_call_output", "call_id": "c", "output": "2"}]
    requests = [{"model": "text-embedding-3", "input": "doc"}, {"input": items}, {"system": "s", "messages": [ASK]}]
    problems = read([{"event": "start"}, *({"request": each} for each in requests)])
    assert [each.prompt for each in problems] == ["[user a\nb][assistant 1.5][tool 2]", "[system s][user a\nb]"]
