from types import SimpleNamespace

from crt_lightning.base import console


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
