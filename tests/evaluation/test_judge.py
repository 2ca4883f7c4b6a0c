import json
import os
import signal
import threading
import time

import pytest

import saved
import toys
from crt_lightning.evaluation.judge import DIMENSIONS, read_scores

SCORES = dict.fromkeys(DIMENSIONS, 4) | {"efficiency": 2}


def chat(content):
    return 200, {"choices": [{"message": {"content": content}}]}


def number_of(request):
    return int(json.loads(request.body["messages"][1]["content"])["problem"].split()[-1][:-1])


@pytest.fixture
def folder(tmp_path):
    return saved.save(tmp_path / "model", {"gsm8k": saved.steady(8, 0.5, 20)})


@pytest.fixture
def judge(command, folder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")

    def judge(answer, *flags, status=0):
        with toys.http_server(answer) as url:
            output = command("judge", folder, f"--url={url}/v1", "--model=wise", "--retries=1", *flags, status=status)
        assert "sk-secret" not in output + "".join(file.read_text() for file in folder.rglob("*.json*"))
        return output

    return judge


def test_it_asks_concurrently_and_the_report_calls_the_scores_model_labelled(judge, command, folder, tmp_path):
    together = threading.Barrier(4, timeout=60)

    def answer(request):
        assert (request.path, request.headers["Authorization"]) == ("/v1/chat/completions", "Bearer sk-secret")
        together.wait()
        return chat(json.dumps(SCORES | {"rigour": 3 + number_of(request) % 2}))

    assert "8 responses scored, 0 unusable" in judge(answer, "--concurrency=4")
    command("report", folder, "--out", tmp_path / "r.html")
    report = (tmp_path / "r.md").read_text()
    for line in (
        "| Coherence, % | 100.0 |",
        "| Rigour, % | 50.0 |",
        "| Excellent efficiency, % | 0.0 |",
        "Model-labelled",
    ):
        assert line in report


def test_a_model_that_refuses_a_temperature_is_asked_without_one(judge):
    temperatures = []

    def answer(request):
        temperatures.append(request.body.get("temperature"))
        refusal = {"error": {"message": "Unsupported value: 'temperature' does not support 0 with this model."}}
        return (400, refusal) if "temperature" in request.body else chat(json.dumps(SCORES))

    assert "8 responses scored, 0 unusable" in judge(answer, "--concurrency=1")
    assert temperatures == [0, *[None] * 8]


def test_replies_are_capped(judge):
    caps = set()
    judge(lambda request: caps.add(request.body.get("max_tokens")) or chat(json.dumps(SCORES)), "--max_reply_tokens=99")
    assert caps == {99}


def test_it_retries_counts_unusable_replies_and_resumes(judge, folder):
    asked = []

    def flaky(request):
        asked.append(number := number_of(request))
        replies = {0: chat("Fine, sk-secret."), 1: (400, "too long for sk-secret"), 2: (200, {"error": 1})}
        return (429, "busy") if asked.count(number) == 1 else replies.get(number, chat(json.dumps(SCORES)))

    assert "5 responses scored, 3 unusable" in judge(flaky)
    with (folder / "gsm8k" / "judgements.jsonl").open("a") as file:
        file.write('{"question": 0, "sam')
    asked.clear()
    assert "8 responses scored, 0 unusable" in judge(lambda r: asked.append(number_of(r)) or chat(json.dumps(SCORES)))
    assert sorted(asked) == [0, 1, 2]
    assert '"wise" against "other"' in judge(flaky, "--model=other", status=1)


def test_a_refused_key_or_a_useless_judge_stops_it(judge):
    assert "401" in judge(lambda request: (401, "bad key sk-secret"), status=1)
    assert "no usable reply" in judge(lambda request: chat("Great!"), status=1)


def test_a_row_that_fails_for_good_fails_alone(judge):
    output = judge(lambda request: (529, "overloaded") if number_of(request) == 3 else chat(json.dumps(SCORES)))
    assert "7 responses scored, 1 unusable" in output and "529" in output


@pytest.mark.parametrize(("ending", "status"), [("Ctrl-C", 130), ("refusal", 1)])
def test_replies_that_are_on_their_way_are_kept(ending, status, judge, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    together, answered = threading.Barrier(4, timeout=60), []

    def answer(request):
        is_first = number_of(request) < 4 and together.wait() == 0
        if is_first and ending == "refusal":
            return 401, "no"
        if is_first:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(1)
        answered.append(number_of(request))
        return chat(json.dumps(SCORES))

    judge(answer, "--concurrency=4", status=status)
    kept = [row["question"] for row in toys.read_rows(folder / "gsm8k/judgements.jsonl")]
    assert len(kept) >= 3 and sorted(kept) == sorted(answered)


def test_reading_a_reply():
    assert read_scores(f'<think>{{"coherence": 1}}</think>Here:\n```json\n{json.dumps(SCORES)}\n```') == SCORES
    for bad in ({"rigour": 5}, {"rigour": True}, {"rigour": 3.5}, {"rigour": None}):
        assert read_scores(json.dumps(SCORES | bad)) is None
    assert read_scores('{"coherence": 4}') is None
