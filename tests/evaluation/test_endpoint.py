"""`evaluate --url` against a mock. tests/vllm_engine/test_shipping.py has the real server."""

import json
import threading
import time
from types import SimpleNamespace

import pytest

import toys
from crt_lightning.evaluation.replies import read_reply

TAGS = ("<think>", "</think>")


def completion(content="\\boxed{1}", reasoning="So.", finish="stop", tokens=10, thought=6, **usage):
    usage |= {
        "prompt_tokens": 7,
        "completion_tokens": tokens,
        "completion_tokens_details": {"reasoning_tokens": thought},
    }
    return {
        "choices": [{"message": {"content": content, "reasoning": reasoning}, "finish_reason": finish}],
        "usage": usage,
    }


@pytest.fixture
def server():
    def answer(request):
        if request.path == "/v1/models":
            return 200, {"data": [{"id": "the-only-one", "owned_by": state.owner}]}
        state.requests.append(request.body)
        state.key = request.headers.get("Authorization")
        return state.answer(request.body)

    state = SimpleNamespace(owner="vllm", requests=[], answer=lambda body: (200, completion()))
    with toys.http_server(answer) as url:
        state.url = f"{url}/v1"
        yield state


@pytest.fixture
def evaluate(command, server, tmp_path):
    def evaluate(*flags, out="out", status=0):
        own = ["--url", server.url, "--benchmarks", file, "--samples=2", "--user_prompt={question}", "--retries=0"]
        return command(
            "evaluate", "prod", *own, "--system_prompt=null", f"--out={tmp_path / out}", *flags, status=status
        )

    file = toys.write_rows(tmp_path / "q.jsonl", [{"question": f"q{n}", "answer": str(n % 2)} for n in range(10)])
    return evaluate


def rows(tmp_path, folder="out"):
    return toys.read_rows(tmp_path / folder / "q/responses.jsonl")


def test_what_is_sent_and_what_is_kept(evaluate, server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    evaluate("--top_k=0", "--min_p=0.1", '--extra_body={"top_p": null, "reasoning_effort": "low"}')
    _, *sent = server.requests
    assert len({body.pop("seed") for body in sent}) == 20 and server.key == "Bearer secret"
    expected = {"model": "prod", "top_k": 0, "min_p": 0.1, "reasoning_effort": "low"}
    assert expected | {"messages": [{"role": "user", "content": "q3"}]} in sent
    found = rows(tmp_path)
    assert [row["correct"] for row in found] == [False, False, True, True] * 5
    assert {(row["length"], row["reasoning_tokens"], row["prompt_tokens"]) for row in found} == {(10, 6, 7)}
    assert not any("secret" in file.read_text() for file in (tmp_path / "out").rglob("*.json*"))
    assert "the server's top-p" in evaluate(
        "--top_k=0", "--min_p=0.1", '--extra_body={"top_p": null, "reasoning_effort": "low"}'
    )
    assert len(server.requests) == 21


def test_requests_run_at_once_and_a_report_has_their_latency(evaluate, server, command, tmp_path):
    evaluate(out="quick")
    barrier = threading.Barrier(5)

    def slow(body):
        if "max_tokens" not in body:  # the trial comes alone
            barrier.wait(60)
        time.sleep(0.3)
        return 200, completion(tokens=30)

    server.answer = slow
    evaluate("--concurrency=5", "--served_name=old")
    assert min(row["seconds"] for row in rows(tmp_path)) > 0.3
    output = command("report", tmp_path / "out", tmp_path / "quick", f"--out={tmp_path}/r.html")
    assert "prod measures 67% shorter" in output and "Median latency goes from" in output
    assert "old was timed with 5 requests at once" in (tmp_path / "r.html").read_text()


def test_an_outage_loses_no_reply_and_a_retry_is_not_timed(evaluate, server, tmp_path):
    server.answer = lambda body: (200, completion()) if len(server.requests) < 9 else (503, "down")
    assert "goes on from the replies so far" in evaluate("--concurrency=1", status=1)
    assert len(server.requests) == 9 + 3  # the controls
    server.answer = lambda body: (429, "", ("Retry-After", "0")) if len(server.requests) == 13 else (200, completion())
    evaluate("--retries=1", "--concurrency=1")
    assert len(server.requests) == 12 + 1 + 13 and not (tmp_path / "out/q/unsaved.jsonl").exists()
    assert [row["seconds"] is None for row in rows(tmp_path)] == [place == 7 for place in range(20)]


def test_refused_questions_count_as_wrong_and_a_refused_field_writes_nothing(evaluate, server, command, tmp_path):
    server.answer = lambda body: (400, "too long") if body["messages"][0]["content"] > "q5" else (200, completion())
    assert "refused 8 of those requests" in evaluate()
    assert "0 verdicts changed" in evaluate("--regrade")
    server.answer = lambda body: (200, completion(tokens=5, thought=2))
    evaluate(out="new")
    assert "refused 40.0% of the base's" in command("select", tmp_path / "out", tmp_path / "new", status=3)
    server.answer = lambda body: (400, "temperature is not supported")
    assert "--extra_body" in evaluate(out="other", status=1) and not (tmp_path / "other").exists()
    server.answer = lambda body: (200, {"choices": completion()["choices"]})
    assert "counts no tokens" in evaluate(out="other", status=1)


def test_a_server_that_begins_to_refuse_everything_spoils_no_result(evaluate, server, tmp_path):
    server.answer = lambda body: (200, completion()) if len(server.requests) < 20 else (400, "out of credit")
    assert "out of credit" in evaluate("--concurrency=1", status=1)
    server.answer = lambda body: (200, completion())
    assert "accuracy 50.0%" in evaluate() and len(server.requests) == 21 + 1 + 2


def test_reasoning_that_the_template_opens_is_no_answer_when_it_is_cut_off(evaluate, server, tmp_path):
    def answer(body):
        if "max_tokens" in body or body["messages"][0]["content"].startswith("q1"):
            return 200, completion("maybe \\boxed{1} but", None, "length", thought=0)
        return 200, completion("So.</think>\\boxed{1}", None, thought=0)

    server.answer = answer
    assert "does not mark where reasoning begins" in evaluate("--free_baselines")
    assert [row["verdict"] for row in rows(tmp_path)[2:8:4]] == ["no_answer", "correct"]


def test_a_cut_off_thought_is_no_answer_where_the_other_replies_set_theirs_apart(evaluate, server, tmp_path):
    cut_off = completion("maybe \\boxed{1} but", None, "length", thought=0)
    server.answer = lambda body: (200, cut_off if body["messages"][0]["content"] == "q1" else completion())
    evaluate()
    assert [row["verdict"] for row in rows(tmp_path)[2:8:4]] == ["no_answer", "correct"]


def test_one_question_that_the_server_always_fails_on_does_not_block_the_others(evaluate, server, tmp_path):
    server.answer = lambda body: (500, "unparsed") if body["messages"][0]["content"] == "q0" else (200, completion())
    assert "2 of those requests failed each time" in evaluate()
    assert ["failure" in row for row in rows(tmp_path)] == [True] * 2 + [False] * 18


def test_the_newer_name_of_the_cap(evaluate, server):
    server.answer = lambda body: (400, "Use max_completion_tokens") if "max_tokens" in body else (200, completion())
    evaluate("--max_tokens=99", "--temperature=0")
    assert (server.requests[-1]["max_completion_tokens"], server.requests[-1]["temperature"]) == (99, 0)


def test_only_the_shortcuts_that_the_server_obeys_are_tried(evaluate, server, tmp_path):
    assert "ignores thinking_token_budget" in evaluate("--thinking_budget=3", status=1)
    server.answer = lambda body: (200, completion(thought=min(body.get("thinking_token_budget", 20), 20)))
    evaluate("--free_baselines", "--thinking_budget", "3", "9")
    tried = sorted(file.parent.name for file in (tmp_path / "out/free-baselines").glob("*/model.json"))
    assert tried == ["concise-instruction", "no-thinking", "thinking-budget-3", "thinking-budget-9"]
    assert rows(tmp_path, "out/free-baselines/thinking-budget-9")[0]["reasoning_tokens"] == 9
    assert sum("Be concise" in body["messages"][-1]["content"] for body in server.requests) == 20


@pytest.mark.slow
def test_a_run_lends_its_prompts_grader_and_held_out_problems(server, command, unbroken, tmp_path):
    server.answer = lambda body: (200, completion(content="it is 3"))
    command("evaluate", unbroken, "--url", server.url, "--as_trained", "--samples=1", f"--out={tmp_path / 'served'}")
    assert (server.requests[-1]["model"], server.requests[-1]["max_tokens"]) == ("the-only-one", 12)
    command("evaluate", unbroken, "--as_trained", "--samples=1", f"--out={tmp_path / 'local'}")
    assert "the-only-one" in command("report", tmp_path / "local", tmp_path / "served", f"--out={tmp_path}/r.html")
    assert json.loads((tmp_path / "served/run.json").read_text())["device_hours"] > 0


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (completion(None, "\\boxed{1}", "length"), {"text": "<think>\\boxed{1}", "truncated": True}),
        (completion(total_tokens=50), {"length": 43}),
        (completion([{"type": "text", "text": "1"}], None, thought=0), {"text": "1", "reasoning_tokens": 0}),
        (completion("1" * 30 + "</think>22", None, thought=0, tokens=20), {"reasoning_tokens": 15}),
        (completion("22", "1" * 17, thought=None), {"reasoning_tokens": 5, "reasoning_is_estimated": True}),
        (completion(tokens=3, thought=40), {"length": 43}),
        (completion([{"type": "thinking", "thinking": [{"text": "Hm"}]}], None), {"text": "<think>Hm"}),
        (completion("1", [{"type": "reasoning.text", "text": "Hm"}]), {"text": "<think>Hm</think>1"}),
        (completion(finish="repetition"), {"truncated": True, "looped": True}),
        (completion(finish="content_filter"), {"refusal": "finish_reason content_filter"}),
        (completion(finish="abort"), {"failure": "finish_reason abort", "text": ""}),
        ({"error": "busy"}, {"failure": "no chat completion: {'error': 'busy'}"}),
    ],
)
def test_the_ways_in_which_servers_reply(reply, expected):
    found = read_reply(reply, TAGS)
    assert {name: getattr(found, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ('--extra_body={"n": 2}', "cannot set"),
        ('--extra_body={"temperature": "hot"}', "--temperature must be a number"),
        ("--url=http://me:secret@127.0.0.1:1/v1", "through --key_env"),
        ("--devices=2", "the server's to set"),
        ("--min_p=2", "from 0 to 1"),
        ("--thinking_budget=-1", "whole numbers from 0"),
    ],
)
def test_bad_flags_send_nothing(evaluate, server, flag, message):
    assert message in evaluate(flag, status=1) and not server.requests


@pytest.mark.parametrize(
    ("owner", "flags", "warning"),
    [
        ("vllm", ["--top_k=5", "--repetition_penalty=1.1"], ""),
        ("library", [], ""),
        ("library", ["--top_k=5", '--chat_template_kwargs={"a": 1}'], "Ollama ignores top_k and chat_template_kwargs."),
        ("llamacpp", ["--top_k=5", "--repetition_penalty=1.1"], "llama.cpp ignores repetition_penalty."),
        ("llamacpp", ["--top_k=5", '--extra_body={"repeat_penalty": 1.1}'], ""),
        ("vllm", ['--chat_template_kwargs={"enable_thinking": false}'], "reasons although enable_thinking is false"),
        ("someone", ["--min_p=0.1"], "has no min_p, and a server may ignore"),
    ],
)
def test_a_field_that_the_server_ignores_is_warned_about(owner, flags, warning, evaluate, server):
    server.owner = owner
    output = evaluate(*flags)
    assert warning in output and ("warning" in output) == bool(warning)


def test_a_thought_goes_back_between_the_tags_of_its_sources_grader(evaluate, server, tmp_path):
    server.answer = lambda body: (200, completion(None, "Perhaps \\boxed{0}", "length"))
    inner = {"class_path": "MathGrader", "init_args": {"reasoning_tags": ["[T]", "[/T]"]}}
    evaluate("--grader=" + json.dumps({"class_path": "BySource", "init_args": {"graders": {"*": inner}}}))
    assert {(row["verdict"], row["response"][:3]) for row in rows(tmp_path)} == {("no_answer", "[T]")}
