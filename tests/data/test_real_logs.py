"""What proxies, tracers and file formats do to a log."""

import csv
import json
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import toys
from crt_lightning import CRTError, evaluate
from crt_lightning.data.readers import json_text
from crt_lightning.data.readers.rows import RowReader
from crt_lightning.data.sources import own_rows
from crt_lightning.evaluation.benchmarks import limited
from crt_lightning.grading import ExactGrader, ReferenceVote

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls or [] %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}]"
    "{% endfor %}"
)
CUT = "Add 1, 2 ... (litellm_truncated skipped 4100 chars) ... and 9"


def said(role, content, **more):
    return {"role": role, "content": content} | more


def body(text="q"):
    return {"model": "m", "messages": [said("user", text)]}


def completion(text="7", finish_reason="stop", **more):
    return {"choices": [{"message": said("assistant", text, **more), "finish_reason": finish_reason}]}


def call(name, arguments):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


def loop(*calls, **more):
    return [said("user", "q"), said("assistant", None, tool_calls=list(calls), **more), said("tool", "5")]


def vote():
    return ReferenceVote(ExactGrader(), votes=1, use_logged_reply=True)


def prompts(source, template=TEMPLATE, grader=None, **settings):
    data = toys.loaded(toys.tokenizer(template), grader or vote(), train_files=source, **settings)
    return [problem.prompt for problem in data.train_dataloader().sample()]


def rows_of(path, **settings):
    return list(own_rows(str(path), "train", RowReader(**{"grader": vote()} | settings)))


@pytest.fixture
def read(tmp_path):
    return lambda *records, **settings: rows_of(toys.write_rows(tmp_path / "log.jsonl", records), **settings)


@pytest.mark.parametrize(
    "row",
    [
        {"request": "POST /v1/chat/completions HTTP/1.1", "request_body": json.dumps(body())},
        {"request": "chat", "body": body()},
        {"request": {"method": "POST", "uri": "/v1/chat/completions"}, "request_body": body()},
        {"messages": 1, "request": body()},
        {"messages": "{}", "request": json.dumps(json.dumps(body()))},
        {"query": "api-version=1", "request": body()},
    ],
)
def test_the_request_is_found_beside_what_only_has_its_name(read, row):
    assert [each.messages for each in read(row)] == [body()["messages"]]


@pytest.mark.parametrize(
    "event",
    [
        {"request": "GET /health HTTP/1.1"},
        {"request": "/v1/models"},
        {"request": "\x16\x03\x01", "request_body": "-"},
        {"request": "GET /metrics?all=1 HTTP/2.0", "query": "all=1"},
        {"request": "POST /login HTTP/1.1", "request_body": "user=a"},
        {"request": "POST /v1/embeddings HTTP/1.1", "request_body": {"model": "bge", "input": "text"}},
        {"request": {"model": "bge", "input": "text"}, "response": {"data": []}},
        {"request": {"model": "m", "input": "Hello", "voice": "alto"}},
    ],
)
def test_other_events_are_no_questions_and_no_loss(read, event, capsys):
    assert [row.question for row in read(*[event] * 30, {"request": body()})] == ["q"]
    assert "30 of 31 rows cannot be used" in capsys.readouterr().out
    with pytest.raises(CRTError, match="question_column names the column"):
        read(event)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("gold", [{}, {"answer": "1"}])
@pytest.mark.parametrize(
    "given", [body(), body()["messages"], said("user", "q"), {"input": "q"}, {"body": {"model": "m", "input": "q"}}]
)
def test_a_named_column_holds_a_request_as_an_object_or_as_text(read, given, gold, as_text):
    others = [{"city": "Oakby"}, {"kwargs": body("wrapped")}]
    cells = [json.dumps(each) if as_text else each for each in (given, *others)] + [json.dumps(body())[:-5]]
    (row,) = read(*({"input": cell} | gold for cell in cells), question="input", grader=None if gold else vote())
    assert row.messages == body()["messages"]


def test_a_question_that_is_json_stays_a_question(read):
    texts = ['{"input": [1, 2], "rule": "sum"}', '[{"role": "admin"}]', "[1] Why?"]
    assert [row.question for row in read(*({"question": text, "answer": 1} for text in texts))] == texts


def test_a_query_is_a_question_where_the_request_is_only_a_label(read):
    assert [row.question for row in read({"request": "r-12", "query": "Why?"})] == ["Why?"]


@pytest.mark.parametrize(
    "response",
    [
        json.dumps(completion())[:40],
        json.dumps({"status_code": 200, "body": json.dumps(completion())[:40]}),
        str(completion()),
        "ChatCompletion(id='a', choices=[])",
        "<html>Bad gateway</html>",
        ': ping\n\ndata: {"choices": []}',
        json.dumps([{"choices": [{"delta": {"content": "7"}}]}]),
        json.dumps({"candidates": [{"content": {"parts": [{"text": "7"}]}}]}),
        json.dumps(completion("\ud83d")),
        "The sum is... [truncated]",
        completion(CUT),
        completion("redacted-by-litellm"),
        completion(finish_reason="abort"),
        completion("Let me see.", function_call={"name": "f"}),
        said("assistant", [{"type": "text", "text": "7"}], stop_reason="max_tokens"),
        {"output": [said("assistant", "Let me see."), {"type": "custom_tool_call", "name": "f", "input": "x"}]},
    ],
    ids=str,
)
def test_an_unusable_reply_is_dropped_and_its_question_kept(read, response):
    assert [row.columns["logged_reply"] for row in read({"request": body(), "response": response})] == [""]


@pytest.mark.parametrize(
    ("response", "reply"),
    [
        ('{"city": "Oakby"}', '{"city": "Oakby"}'),
        ("[1] says 7", "[1] says 7"),
        (json.dumps([said("assistant", "7")]), "7"),
        ({"message": said("assistant", "7"), "done_reason": "stop"}, "7"),
        ({"output": [{"type": "web_search_call"}, said("assistant", "7")]}, "7"),
        (completion([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "7"}]), "7"),
    ],
)
def test_a_whole_reply_is_used(read, response, reply):
    assert read({"request": body(), "response": response})[0].columns["logged_reply"] == reply


def test_the_rest_of_a_reply_that_the_request_began_is_no_reply(read):
    (row,) = read({"messages": [said("user", "q"), said("assistant", "It is")], "response": " 7"})
    assert row.columns["logged_reply"] == "" and "beginning of a reply" in row.remark


@pytest.mark.parametrize(
    "row",
    [
        {"request": body(CUT)},
        {"prompt": CUT},
        {"request": body("redacted-by-litellm")},
        {"request": "<truncated due to size exceeding limit>"},
        {"request": body("[REDACTED]")},
        {"request": body("Add 1, 2...[truncated]")},
        {"request": body("Add 1, 2 (412 more characters)")},
        {"messages": [*loop(call("f", "{}"))[:2], said("tool", CUT)]},
        {"request": body() | {"tools": [{"type": "function", "function": {"name": "f", "description": CUT}}]}},
    ],
)
def test_a_prompt_that_the_logger_shortened_is_skipped(read, row, capsys):
    assert [each.question for each in read({"request": body("whole")}, row)] == ["whole"]
    assert "1 skipped, with a text that the logger shortened or hid" in capsys.readouterr().out


def test_a_row_to_be_graded_keeps_its_gold_whatever_its_question(read):
    rows = read({"request": body(CUT), "answer": 1}, {"question": CUT, "answer": 2}, grader=None, needs_question=False)
    assert [row.gold for row in rows] == ["1", "2"]


def test_what_the_application_shortened_is_kept(read):
    chats = [[*loop(call("f", "{}"))[:2], said("tool", "a b [truncated]")], [said("user", "a [truncated] b. Why?")]]
    rows = read(*({"messages": chat} for chat in [*chats, [said("user", "Why is 1.5 truncated")]]))
    assert [bool(row.remark) for row in rows] == [False, True, False]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("", "[system a][user q][system b]"),
        ("{{ raise_exception('one') if messages[1:] | selectattr('role', '==', 'system') | list }}", None),
        ("{% set messages = messages[:1] + messages[1:] | rejectattr('role', '==', 'system') | list %}", None),
    ],
)
def test_system_messages_are_merged_where_a_server_would_or_the_template_needs_it(rule, expected):
    merged = "[system a\n\nb][user q]"
    rows = [{"request": {"messages": [said("system", "a"), said("user", "q"), said("system", "b")]}}]
    rows += [{"request": {"instructions": "a", "input": [said("developer", "b"), said("user", "q")]}}]
    assert prompts(rows, rule + TEMPLATE) == [expected or merged, merged]


def test_the_items_of_one_turn_are_one_message(read):
    items = [
        said("user", "q"),
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        said("assistant", [{"type": "output_text", "text": "Wait."}], type="message"),
        {"type": "function_call", "call_id": "f", "name": "f", "arguments": '{"x": 1}'},
        {"type": "custom_tool_call", "call_id": "g", "name": "g", "input": "ls"},
        {"type": "function_call_output", "call_id": "f", "output": "5"},
        {"type": "custom_tool_call_output", "call_id": "g", "output": "6"},
    ]
    calls = [call("f", {"x": 1}), call("g", {"input": "ls"})]
    assert read({"request": {"input": items}})[0].messages[1:] == [
        said("assistant", "Wait.", reasoning_content="Hm.", tool_calls=calls),
        said("tool", "5", tool_call_id="f"),
        said("tool", "6", tool_call_id="g"),
    ]
    apart = [said("user", "q"), *(said("assistant", None, tool_calls=[each]) for each in calls), said("tool", "5")]
    assert read({"messages": apart})[0].messages[1] == said("assistant", "", tool_calls=calls)
    two = [said("assistant", "a"), said("assistant", "b"), said("user", "q")]
    assert read({"messages": two})[0].messages == two


@pytest.mark.parametrize("shown", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("logged", ["reasoning_content", "reasoning"])
def test_reasoning_reaches_the_template_in_its_own_field(logged, shown):
    template = TEMPLATE.replace("{{ m.content }}", f"{{{{ m.{shown} }}}}{{{{ m.content }}}}")
    rows = [{"messages": loop(call("f", "{}"), **{logged: "Hm."})}]
    assert prompts(rows, template) == ["[user q][assistant Hm.(f {})][tool 5]"]


def test_a_template_that_refuses_reasoning_beside_text_gets_the_text():
    rule = "{{ raise_exception('both') if m.thinking and m.content }}{{ m.thinking }}{{ m.content }}"
    chat = loop(call("f", "{}"), reasoning="Hm.")
    rows = [{"messages": chat}, {"messages": [chat[0], chat[1] | {"content": "Wait."}, chat[2]]}]
    found = prompts(rows, TEMPLATE.replace("{{ m.content }}", rule))
    assert found == [f"[user q][assistant {text}(f {{}})][tool 5]" for text in ("Hm.", "Wait.")]


@pytest.mark.parametrize("column", ["messages", "prompt"])
@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_arrows_padding_is_never_shown(tmp_path, column, ending):
    arguments = [{"town": "Oakby", "stops": [{"at": 1}]}, {"item": "tea", "stops": [{"on": 2}]}]
    table = pa.Table.from_pylist([{column: loop(call("f", each)), "answer": "1"} for each in arguments])
    path = tmp_path / f"log.{ending}"
    pq.write_table(table, path) if ending == "parquet" else toys.write_rows(path, table.to_pylist())
    assert [row.messages[1]["tool_calls"] for row in rows_of(path, grader=None)] == [[call("f", x)] for x in arguments]


def test_a_null_that_was_sent_stays(read, tmp_path):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"default": None}}}}}]
    pq.write_table(pa.Table.from_pylist([{"messages": loop(call("f", '{"x": null}'))}]), tmp_path / "log.parquet")
    rows = [*read({"messages": loop(call("f", {"x": None})), "tools": tools}), *rows_of(tmp_path / "log.parquet")]
    assert [row.messages[1]["tool_calls"] for row in rows] == [[call("f", {"x": None})]] * 2 and rows[0].tools == tools


@pytest.mark.parametrize("gold", [{}, {"answer": "1"}])
def test_custom_tools_and_null_content_are_ordinary(read, gold):
    custom = {"id": "sh", "type": "custom", "custom": {"name": "sh", "input": "ls"}}
    tools = [{"type": "custom", "custom": {"name": "sh", "format": {"type": "text"}}}]
    empty = [said("system", None), said("user", "a"), said("assistant", None), said("user", "b")]
    records = [{"prompt": loop(custom), "tools": tools}, {"prompt": empty}]
    first, second = read(*(record | gold for record in records), grader=None if gold else vote())
    assert first.messages[1] == said("assistant", "", tool_calls=[call("sh", {"input": "ls"})])
    assert first.tools[0]["function"]["parameters"]["required"] == ["input"]
    assert [turn["content"] for turn in second.messages] == ["", "a", "", "b"]


def line(text="q"):
    return json.dumps({"request": body(text)}, ensure_ascii=False).encode() + b"\n"


IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 5_000_000}}]
DAMAGE = {
    "torn": (line()[:-9], "a line that is not a whole JSON object"),
    "torn in a character": (line("é")[:-7], "bytes that are not UTF-8"),
    "plain text": (b"Starting the server", "a line that is not a whole JSON object"),
    "image": (line(IMAGE).strip(), "over 4,000,000 characters"),
    "half an emoji": (json.dumps({"request": body("\ud83d")}).encode(), "half of an escaped"),
    "half an emoji in text": (json.dumps({"request": json.dumps(body("\ud83d"))}).encode(), "half of an escaped"),
}


@pytest.mark.parametrize("name", ["log.jsonl", "log.json"])
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("kind", DAMAGE)
def test_one_unusable_line_is_skipped_and_counted(tmp_path, kind, place, name, capsys):
    (damage, cause), lines = DAMAGE[kind], [line("a"), line("b")]
    lines.insert(place, damage + b"\n" * (place < 2))
    (tmp_path / name).write_bytes(b"".join(lines))
    assert [row.question for row in rows_of(tmp_path / name)] == ["a", "b"]
    output = capsys.readouterr().out
    assert f"1 skipped, with {cause}" in output and f"line {place + 1}\n" in output


@pytest.mark.parametrize("ending", ["csv", "json", "parquet"])
def test_other_formats_skip_a_row_too(tmp_path, ending, capsys):
    rows = [{"n": 1, "request": json.dumps(body(text))} for text in ("a", IMAGE, "b", "torn")]
    path = tmp_path / f"log.{ending}"
    if ending == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        path.write_bytes(path.read_bytes()[:-12])
    else:
        rows[-1]["request"] = rows[-1]["request"][:-9]
        pq.write_table(pa.Table.from_pylist(rows), path) if ending == "parquet" else path.write_text(json.dumps(rows))
    assert [row.question for row in rows_of(path)] == ["a", "b"]
    assert "2 of 4 rows cannot be used" in capsys.readouterr().out


def test_a_json_list_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(json_text, "MAX_ROW_CHARACTERS", 70)
    rows = [{"question": f"], {{{'q' * (number % 9)}", "answer": number} for number in range(50)]
    (path := tmp_path / "a.json").write_text(text := json.dumps(rows, indent=1))
    assert [row.columns for row in rows_of(path, grader=None)] == rows
    path.write_text(text.replace('"answer": 40', '"answer" 40'))
    with pytest.raises(CRTError, match="line 164: Expecting ':'"):
        rows_of(path, grader=None)


@pytest.mark.parametrize(("lost", "whole", "is_refused"), [(5, 1, False), (6, 20, True), (9, 90, False), (1, 0, True)])
def test_many_unusable_rows_refuse_the_file_with_the_cause(read, lost, whole, is_refused):
    records = [{"request": body(CUT)}] * lost + [{"request": body()}] * whole
    if is_refused:
        with pytest.raises(CRTError, match=rf"{lost} of {lost + whole} rows .*\n.*the logger shortened"):
            read(*records)
    else:
        assert len(read(*records)) == whole


def test_a_template_that_refuses_many_chats_refuses_the_file():
    rows = [{"request": body(f"{word} {number}")} for word in ("yes", "no") for number in range(6)]
    with pytest.raises(CRTError, match=r"line 7: .*not that\nIt refuses 6 of 12"):
        prompts(rows, "{{ raise_exception('not that') if 'no' in messages[0].content }}" + TEMPLATE)


def test_a_torn_line_does_not_move_the_split(tmp_path):
    def state(ending):
        (tmp_path / "log.jsonl").write_bytes(b"".join(line(f"q{number}") for number in range(20)) + ending)
        return toys.loaded(grader=vote(), train_files=tmp_path / "log.jsonl", val_size=9).state_dict()

    assert state(b"") == state(line()[:9])


@pytest.mark.parametrize(
    "row",
    [
        {"request": {"headers": {"X-Own": "HIDDEN", "X-Session-Id": "s"}, "body": body()}},
        {"request": json.dumps({"headers": [["X-Own", "HIDDEN"]], "body": body()}), "session_id": "s"},
        {"request": body() | {"api_key": "HIDDEN", "extra_headers": {"session_id": ["s"]}}},
        {"request": body(), "http_authorization": "HIDDEN", "request.headers.x-session-id": "s"},
        {"request": body(), "url": "/v1/chat?key=HIDDEN", "client": "Bearer HIDDEN00", "session_id": "s"},
        {"prompt": "q", "metadata": json.dumps({"userApiKey": "HIDDEN"}), "session_id": "s"},
    ],
)
def test_the_columns_keep_a_conversations_id_and_no_header_or_key(read, row):
    (found,) = read(row | {"team": "a", "total_tokens": 9})
    assert "HIDDEN" not in str(found.columns)
    assert found.columns.items() >= {"session_id": "s", "team": "a", "total_tokens": 9}.items()


def test_a_tables_own_columns_are_no_credentials(read):
    record = {"question": "q", "answer": "1", "headers": ["year"], "token": "the"}
    assert read(record | {"api_key": "HIDDEN"}, grader=None)[0].columns == record


def test_a_limit_chooses_the_rows_that_stored_results_hold():
    places = list(range(300))
    random.Random(0).shuffle(places)
    assert limited(iter(range_of_rows(300)), 7) == [range_of_rows(300)[place] for place in sorted(places[:7])]


def range_of_rows(count):
    return list(RowReader().rows(((f"row {n}", {"question": f"q{n}", "answer": n}) for n in range(count)), "s"))


def test_a_limit_holds_few_rows_and_counts_only_usable_ones(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_bytes(b"".join(line(f"{n} " + "word " * 4000) + b'{"request": "GET / HTTP/1.1"}\n' for n in range(1000)))
    usage = {"usage": {"prompt_tokens": 9, "completion_tokens": 1}}
    with toys.http_server(lambda request: (200, completion() | usage)) as url:
        tracemalloc.start()
        try:
            evaluate("m", tmp_path / "out", url=url, benchmarks=path, limit=5, samples=1, grader=vote())
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert len(toys.read_rows(tmp_path / "out/log/questions.jsonl")) == 5 and peak < path.stat().st_size / 2
