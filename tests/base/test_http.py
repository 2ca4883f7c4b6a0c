"""Failures that a real server will not produce on demand."""

import base64
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import UnixStreamServer
from tempfile import TemporaryDirectory
from urllib.parse import quote

import pytest

import toys
from crt_lightning import CRTError
from crt_lightning.base.http import _LONGEST_PAUSE, JsonClient
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling import Decoding, Request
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


@pytest.mark.parametrize(("status", "least", "most"), [(429, 61, 90), (503, 10, 20)])
def test_the_default_retries_outlast_a_quota_of_one_minute(status, least, most, monkeypatch):
    pauses = []
    monkeypatch.setattr("crt_lightning.base.http._LONGEST_PAUSE", _LONGEST_PAUSE)
    monkeypatch.setattr("urllib3.util.retry.time.sleep", pauses.append)
    with toys.http_server(lambda request: (status, "busy")) as url, pytest.raises(CRTError, match=str(status)):
        JsonClient(url, None, 30, retries=4, connections=1).get("/x")
    assert least <= sum(pauses) <= most


@pytest.fixture
def first_bytes(monkeypatch):
    """Gives the host and port that a request to a url dials, and what it sends first. Nothing leaves this process."""
    for name in ("https_proxy", "http_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)

    def first_bytes(url):
        ours, theirs = socket.socketpair()
        dialled = []
        monkeypatch.setattr(
            "urllib3.util.connection.create_connection", lambda to, *_, **__: dialled.append(to) or theirs
        )
        with ours, theirs:
            ours.shutdown(socket.SHUT_WR)
            with pytest.raises(CRTError, match="no answer"):
                JsonClient(url, "secret", 30, retries=0, connections=1).get("/x")
            return dialled[0], ours.recv(4096)

    return first_bytes


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_https_goes_through_the_proxy_which_gets_its_own_password_and_not_the_key(scheme, first_bytes, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}me:p%40ss@proxy.invalid:3128")
    dialled, sent = first_bytes("https://api.invalid/v1")
    assert dialled == ("proxy.invalid", 3128) and sent.startswith(b"CONNECT api.invalid:443 ")
    assert base64.b64encode(b"me:p@ss") in sent and b"secret" not in sent


@pytest.mark.parametrize(
    "url",
    [
        "https://localhost:1",
        "https://127.0.0.2:1",
        "https://[::1]:1",
        "https://a.own.invalid:1",
        "http://gpu.invalid:1",
    ],
)
def test_loopback_no_proxy_and_plain_http_are_reached_directly(url, first_bytes, monkeypatch):
    for name in ("HTTPS_PROXY", "HTTP_PROXY"):
        monkeypatch.setenv(name, "http://proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", "own.invalid")
    (_, port), _ = first_bytes(url)
    assert port == 1


@pytest.mark.parametrize("proxy", ["socks5://me:hidden@proxy.invalid", "http://me:hidden@proxy.invalid:port"])
def test_an_unusable_proxy_is_named_without_its_password(proxy, monkeypatch):
    monkeypatch.setenv("https_proxy", proxy)
    with pytest.raises(CRTError, match="HTTPS_PROXY must be") as failure:
        client("https://api.invalid")
    assert "hidden" not in str(failure.value)


def test_a_unix_socket_is_reached_and_its_absence_is_one_message():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(f'HTTP/1.0 200 OK\r\n\r\n"{self.path}"'.encode())

    with TemporaryDirectory() as folder:  # pytest's folders are too long for a socket's name
        url = f"unix://{folder}/a Socket"
        with pytest.raises(CRTError, match=f"no answer from {url}/x in 3 tries"):
            client(url).get("/x")
        with UnixStreamServer(f"{folder}/a Socket", Handler) as server:
            threading.Thread(target=server.handle_request, daemon=True).start()
            assert client(url).get("/x?y=1") == "/x?y=1"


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
            server.sample(Request([0], 1, 0), Decoding())
