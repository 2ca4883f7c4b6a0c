from types import SimpleNamespace

import pytest

from crt_lightning.base import console
from crt_lightning.collect import responder
from crt_lightning.collect.responder import tokens_left
from crt_lightning.sampling import Decoding, Request


def test_a_log_gets_a_status_line_only_after_a_silence(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(console, "time", clock)
    monkeypatch.setattr(console, "_SECONDS_BEFORE_A_LOGGED_STATUS", 10)
    now = 0
    console.say("begun")
    for now, subject in [(9, "loading"), (11, "loading"), (40, "loading"), (42, "loading"), (53, "sampling")]:
        console.status(f"{subject}: at {now}")
    assert capsys.readouterr() == ("begun\n", "loading: at 11\nloading: at 42\nsampling: at 53\n")


def test_tracked_work_shows_its_share_and_the_time_left(monkeypatch):
    now, shown = 0, []
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(console, "status", shown.append)
    for size in console.tracked([1, 1, 2], "loading", lambda size: size):
        now += 30 * size
    assert shown == ["loading", "loading: 25%, about 0:01:30 left", "loading: 50%, about 0:01:00 left"]


def test_a_download_shows_its_share_as_the_status(monkeypatch, capsys):
    monkeypatch.setattr(console, "status", (shown := []).append)
    with console.DownloadStatus(desc="model.safetensors", total=200, unit="B", mininterval=0) as bar:
        bar.update(50)
    assert shown[0].startswith("downloading model.safetensors: 25%, about 0:00:0") and capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("finished", "tokens", "left"), [(0, 40, 360), (2, 100, 100), (1, 390, 10), (4, 400, 0)])
def test_the_tokens_left_follow_finished_responses_and_never_pass_the_cap(finished, tokens, left):
    assert tokens_left(4, finished, tokens, cap=100) == left


def test_the_pace_of_sampling_leaves_out_the_reading_of_prompts(monkeypatch):
    lines, clock = [], iter([30.0, 60.0, 62.0])
    monkeypatch.setattr(responder, "status", lines.append)
    monkeypatch.setattr(responder, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    show = responder._status_line([Request([1], 4, 0)], Decoding(100), "sampling")
    for tokens in (0, 4, 24):
        show(0, tokens)
    assert lines[1:] == [
        "sampling: 0/4 responses, 4 tokens",
        "sampling: 0/4 responses, 24 tokens, 10 a second, about 0:00:38 left",
    ]
