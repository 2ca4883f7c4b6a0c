import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import toys
from crt_lightning.core.calls import tagged_parameters
from crt_lightning.evaluation.replies import read_reply
from crt_lightning.grading import Attempt, GoldStatus, JsonGrader, ReferenceVote, Verdict
from crt_lightning.grading.interface import THINK_TAGS
from crt_lightning.settings.run import DataSettings
from crt_lightning.shortening.graders import suited_to
from crt_lightning.shortening.rows import kind_of_answers

CORRECT, WRONG, NO_ANSWER = Verdict.CORRECT, Verdict.WRONG, Verdict.NO_ANSWER
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}}]


def call(arguments, name="f"):
    return f'<tool_call>{{"name":"{name}","arguments":{arguments}}}</tool_call>'


def verdict(gold, response, **more):
    return JsonGrader().grade([Attempt(gold, response, **more)])[0]


@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        ('{"a": 1, "b": [2]}', '{"b":[2],"a":1}', CORRECT),
        ('{"a": 1}', '<think>{"a": 2}</think>Here:\n```json\n{"a": 1}\n```', CORRECT),
        ('{"a": 1}', '<answer>{"a": 1}</answer>', CORRECT),
        ('{"a": "<answer>"}', '{"a":"<answer>"}', CORRECT),
        ('{"a": 1.0}', '{"a": 1}', CORRECT),
        ('{"a": 1}', '{"a": 1.0}', WRONG),
        ('{"a": 1}', '{"a": true}', WRONG),
        ('{"a": 1}', '{"a": "1"}', WRONG),
        ('{"a": "1.5"}', '{"a": "15"}', WRONG),
        ('{"a": -3}', '{"a": 3}', WRONG),
        ('{"a": null}', "{}", WRONG),
        ("[1, 2]", "[2, 1]", WRONG),
        ('{"a": 1}', '{"a": 1', WRONG),
        ('{"a": 1}', '<think>{"a": 1}', NO_ANSWER),
        ('{"a": 1}', "[" * 100_000, WRONG),
        (call('{"n": 1}') + call('{"n": 2}'), "I will ask.\n" + call('{"n":2}') + call('{"n":1}'), CORRECT),
        (call('{"n": 1.0}') + call('{"n": 1}'), call('{"n":1}') + call('{"n":1.0}'), CORRECT),
        (call('{"n": 1}') + call('{"n": 2}'), call('{"n":1}') * 2, WRONG),
        (call('{"n": 1}'), call('{"n":1}') * 2, WRONG),
        (call('{"n": 1}'), call('{"n":1}').removesuffix("</tool_call>"), WRONG),
        (call('{"n": 1}'), call('{"n":1}').replace("arguments", "parameters"), WRONG),
        (call('{"n": 1}'), call('{"n":1}', "g"), WRONG),
        (call('{"n": 1}'), call('{"n":"1"}'), WRONG),
        (call('{"n": 1}'), call('{"n":1}') + "<tool_call>{</tool_call>", WRONG),
        (call('{"n": 1}'), call(json.dumps('{"n":1}')), WRONG),
        (call('{"n": 1}'), "<think>" + call('{"n":1}'), NO_ANSWER),
        ('{"name": "f", "arguments": {"n": 1}}', call('{"n":1}'), CORRECT),
        (json.dumps({"tool_calls": [{"function": {"name": "f", "arguments": '{"n": 1}'}}]}), call('{"n":1}'), CORRECT),
        # It is shorter, and no server would take it for a call.
        ('{"name": "f", "arguments": {"n": 1}}', '{"name":"f","arguments":{"n":1}}', WRONG),
    ],
    ids=lambda value: str(value)[:40],
)
def test_by_value(gold, response, expected):
    assert verdict(gold, response, tools=TOOLS) is expected


def test_a_call_in_reasoning_that_the_prompt_opened_is_none():
    assert verdict(call("{}"), call("{}"), prompt="Use <tool_call>.<think>\n") is NO_ANSWER
    assert verdict(call("{}"), "</think>" + call("{}"), prompt="Use <tool_call>.<think>\n") is CORRECT


def test_arguments_that_are_written_as_text_take_their_declared_types():
    own = {"tools": TOOLS, "response_template": tagged_parameters(THINK_TAGS)}
    written = "<tool_call>\n<function=f>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>"
    assert verdict(call('{"n": 7}'), written, **own) is CORRECT
    assert verdict(call('{"n": 7}'), written + "<tool_call>f</tool_call>", **own) is WRONG


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.text(max_size=3), VALUES, max_size=3))
def test_a_call_is_the_same_whether_it_was_sampled_or_served(arguments):
    local = call(json.dumps(arguments, separators=(",", ":"), sort_keys=True))
    message = {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": json.dumps(arguments)}}]}
    served = read_reply({"choices": [{"message": message}]}, THINK_TAGS).text
    label = JsonGrader().extract(Attempt("", local))
    assert verdict(label, served) is verdict(served, local) is CORRECT


def test_a_vote_counts_values_and_no_malformed_call_wins():
    spellings = [call('{"a":1,"b":2}'), call('{"b": 2, "a": 1}'), call("{}")]
    panels = [[Attempt("", each) for each in panel] for panel in (spellings, [call("{")] * 3)]
    agreed, broken = ReferenceVote(JsonGrader()).pseudo_labels(panels)
    assert not agreed.has_no_majority and verdict(agreed.answer, spellings[1]) is CORRECT
    assert broken.has_no_majority


def test_golds_that_only_look_like_json_are_not_used():
    assert JsonGrader().check_golds(["{'a': 1}", '{"a": NaN}', '{"a": 1}']) == [
        *[GoldStatus.UNUSABLE] * 2,
        GoldStatus.PARSED,
    ]


def test_an_answer_column_may_hold_the_value_itself(command, tmp_path):
    rows = [{"answer": [{"a": 1.5}], "response": '[{"a":1.5}]'}, {"answer": [{"b": 1}], "response": '{"b":1}'}]
    assert "1 of 2 correct" in command("grade", toys.write_rows(tmp_path / "rows.jsonl", rows), "--grader=JsonGrader")
    parquet.write_table(pa.Table.from_pylist(rows), file := tmp_path / "rows.parquet")
    assert "Store it as JSON text" in command("grade", file, "--grader=JsonGrader", status=1)


@pytest.mark.parametrize(
    ("answer", "kind"), [({"a": 1}, "json"), (call("{}"), "json"), ("[1, 2]", "maths"), (["7"], "maths")]
)
def test_shorten_picks_it_from_the_answers(answer, kind, tmp_path):
    file = toys.write_rows(tmp_path / "rows.jsonl", [{"question": f"q{n}", "answer": answer} for n in range(3)])
    assert kind_of_answers(DataSettings(train_files=[str(file)])) == kind


def test_shorten_picks_it_for_the_vote_on_an_agents_log():
    assert suited_to("none", [Attempt("", call("{}")), Attempt("", "Your order has been sent.")]) == "vote on json"
