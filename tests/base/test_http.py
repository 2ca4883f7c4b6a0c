"""Failures that a real server will not produce on demand."""

import json
import threading
from urllib.parse import quote

import pytest

import toys
from crt_lightning import CRTError
from crt_lightning.base.http import JsonClient
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling import Request, SamplingSettings
from crt_lightning.sampling.vllm.connection import Connection


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("crt_lightning.base.http._LONGEST_PAUSE", 0)


def client(url, timeout=30):
    return JsonClient(url, "secret", timeout, retries=2, connections=1)


def test_a_passing_failure_is_retried_with_the_key():
    replies, keys = iter([(503, "busy"), (429, "busy"), (200, {"ok": 1})]), []
    with toys.http_server(lambda request: keys.append(request.headers["Authorization"]) or next(replies)) as url:
        assert client(url).post("/x", {}) == {"ok": 1}
    assert keys == ["Bearer secret"] * 3


@pytest.mark.parametrize(("status", "tries"), [(500, 3), (400, 1), (307, 1)])
def test_retries_are_bounded_and_the_cause_is_given(status, tries):
    seen = []
    server = toys.http_server(lambda request: seen.append(1) or (status, "the cause"))
    with server as url, pytest.raises(CRTError, match=f"answered {status}: .*the cause"):
        client(url).get("/x")
    assert len(seen) == tries


def test_a_server_that_hangs_times_out():
    released = threading.Event()
    with toys.http_server(lambda request: released.wait() and (200, {})) as url:
        with pytest.raises(CRTError, match=r"in 3 tries: Read timed out"):
            client(url, timeout=0.1).get("/x")
        released.set()


def server_settings(url):
    return "--model.reference_sampler=VLLMServer", f"--model.reference_sampler.url={url}"


def test_a_server_that_is_down_or_takes_no_weights_is_named_before_any_data_is_read(fit):
    replies = {"/version": {"version": "0"}, "/v1/models": {"data": [{"id": "toy", "max_model_len": 99}]}}
    with toys.http_server(lambda request: (200 if request.path in replies else 404, replies.get(request.path))) as url:
        assert "VLLM_SERVER_DEV_MODE=1" in fit(*server_settings(url), status=1)
    assert fit(*server_settings(url), status=1).startswith(f"error: no answer from {url}/version in 5 tries")


@pytest.mark.parametrize("pause", ["1.5", "soon", "-1", "Wed, 21 Oct 2015 07:28:00 GMT"])
def test_an_overload_is_retried_whatever_it_gives_as_retry_after(pause):
    replies = iter([(529, "busy", ("Retry-After", pause)), (429, "busy", ("Retry-After", pause)), (200, 1)])
    with toys.http_server(lambda request: next(replies)) as url:
        assert client(url).get("/x") == 1


def test_the_key_is_hidden_however_it_is_escaped():
    key = 'sk/a+b"c\\d='
    once = json.dumps(key)[1:-1]
    forms = [key, once, once.replace("/", "\\/"), json.dumps(once)[1:-1], quote(key, safe="")]
    forms.append("".join(f"\\u{ord(character):04X}" for character in key))
    hide = JsonClient("http://127.0.0.1", key, 1, 0, 1).without_key
    assert {hide(f"bad {form}!") for form in forms} == {"bad [key]!"}


@pytest.mark.parametrize("ids", [None, [], [1, None], [1], [1, 10**6], [1.5, 1], "ab"])
def test_a_servers_unusable_token_ids_are_one_message(ids, tmp_path):
    choice = {"finish_reason": "stop", "token_ids": ids, "logprobs": {"token_logprobs": [-1.0, -1.0]}}
    with toys.http_server(lambda request: (200, {"choices": [choice]})) as url:
        server = Connection(url, 30, 0, 1)
        server._name, server._source = "toy", ModelSource(str(toys.save(tmp_path)))
        with pytest.raises(CRTError, match="did not reply with token ids"):
            server.sample(Request([0], 1, 0), SamplingSettings())
