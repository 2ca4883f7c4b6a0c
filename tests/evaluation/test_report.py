import csv
import gzip
import html
import os
import shutil
import subprocess

import numpy as np
import pytest

import saved
import toys

STEPS = {0: (0.8, 100), 10: (0.8, 70), 20: (0.8, 50), 30: (0.5, 20)}


def records(page):
    with page.with_suffix(".csv").open(newline="") as file:
        return {(row["model"], row["scope"]): row for row in csv.DictReader(file)}


def test_the_figures_of_each_benchmark_and_of_their_average(command, tmp_path):
    lengths = [[10, 10]] * 4
    before = {"gsm8k": ([[1, 1], [1, 0], [1, 0], [0, 0]], lengths), "math500": saved.steady(20, 0.5, 90, 2)}
    after = {
        "gsm8k": ([[1, 0], [1, 0], [1, 1], [1, 1]], [[5, 5]] * 3 + [[9, 13]]),
        "math500": saved.steady(20, 0.5, 45, 2),
    }
    folders = saved.save(tmp_path / "a", before, "old"), saved.save(tmp_path / "b", after, "new")
    output = command("report", *folders, "--out", tmp_path / "r.html", "--by", "level")
    found = records(tmp_path / "r.html")
    expected = {
        "accuracy": 0.75,
        "length": 6.5,
        "aes1": 0.35 + 1.5,
        "shorter": 3,
        "ad": 1 / 3,
        "ap": 1 / 3,
        "ai": 1 / 3,
    }
    expected["gzip_ratio_wrong"] = len(gzip.compress(b"So it is.")) / 9
    assert {name: float(found["new", "gsm8k"][name]) for name in expected} == pytest.approx(expected)
    average = found["new", "in-domain"]
    assert [float(average[name]) for name in ("accuracy", "length", "aes2")] == pytest.approx([0.625, 25.75, 1.235])
    assert "62.50 / 26" in output and "By level" in output
    assert "| new | 75.00 | 6.5 |" in (tmp_path / "r.md").read_text()


def test_several_runs_share_one_base_and_keep_their_names_apart(command, tmp_path):
    runs = [saved.save_run(tmp_path / folder / "run", {0: (0.8, 100), 5: (0.8, 50)}) for folder in "ab"]
    command("report", *runs, "--out", tmp_path / "r.html")
    assert [model for model, _ in records(tmp_path / "r.html")] == ["start", "a/run step 5", "b/run step 5"]


def test_results_that_differ_are_not_compared_in_silence(command, tmp_path):
    def report(name, *flags, questions=5, status=1, **settings):
        other = saved.save(tmp_path / name, {"gsm8k": saved.steady(questions, 1, 5)}, name, **settings)
        return command("report", base, other, "--out", tmp_path / "r.html", *flags, status=status)

    base = saved.save(tmp_path / "base", {"gsm8k": saved.steady(5, 1, 9), "amc23": saved.steady(5, 1, 9)})
    assert "max_tokens: 100 against 50" in report("capped", max_tokens=50)
    assert "differ in max_tokens" in report("allowed", "--allow_different_settings", max_tokens=50, status=0)
    assert "different questions" in report("more", "--allow_different_settings", questions=6)
    assert "amc23 is left out" in report("same", status=0)
    responses = base / "gsm8k" / "responses.jsonl"
    responses.write_bytes(responses.read_bytes()[:-20])
    assert "holds 49 of its 50 responses" in report("torn")


def test_a_base_that_is_never_right_has_no_aes(command, tmp_path):
    run = saved.save_run(tmp_path / "run", {0: (0, 100), 1: (0.1, 50)}, questions=1)
    assert "n/a" in command("report", run, "--out", tmp_path / "r.html")
    assert records(tmp_path / "r.html")["run step 1", "gsm8k"]["aes1"] == ""


@pytest.fixture
def hostile(command, tmp_path):
    text = "</pre><script>document.title='ran'</script><img src=x> | *a* $\\frac{$"
    run = saved.save_run(tmp_path / "run", STEPS, text=text, name=f"=1+1 {text}")
    steps = [
        {"step": n, "policy/accuracy": 0.5, "policy/length": 9, "crt/gap": 0.1, "crt/stage": 1 + n // 3}
        for n in range(1, 5)
    ]
    toys.write_rows(run / "timeline.jsonl", steps)
    command("report", run, "--out", tmp_path / "r.html")
    return tmp_path / "r.html", text


def test_a_models_text_stays_text(hostile):
    page, text = hostile
    assert "<script" not in page.read_text() and text in html.unescape(page.read_text())
    assert (f"'=1+1 {text} step 10", "gsm8k") in records(page)
    assert r"\<script\>" in page.with_suffix(".md").read_text() and r"\| \*a\*" in page.with_suffix(".md").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_draws_in_a_browser_and_needs_nothing_else(hostile, tmp_path):
    from matplotlib.image import imread

    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0) + ["--window-size=1280,4000", f"--screenshot={tmp_path / 'r.png'}"]
    page = subprocess.check_output(["chromium", *flags, "--dump-dom", hostile[0].as_uri()], text=True, timeout=300)
    assert "<title>Compared with start</title>" in page
    assert page.count("<img") == page.count('<img src="data:image/png') == 3
    assert np.ptp(imread(tmp_path / "r.png")[..., :3], axis=2).mean() > 0.01  # the heat-map's colours


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "r.csv"], "must name an .html file"),
        (["--by", "colour"], "They have level"),
        (["--question", "gsm8k:40"], "from 0 to 39"),
        (["--margin", "2"], "0.02 is two points"),
        (["--slice_margin", "5"], "0.02 is two points"),
        (["--price_out", "2"], "--price_out needs --price_in"),
        (["--price_in", "nan", "--price_out", "2"], "a number from 0 up"),
        (["--benchmarks", "mmlu"], "not every model has mmlu"),
    ],
)
def test_bad_flags(command, tmp_path, flags, message, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in command("report", saved.save_run(tmp_path / "run", STEPS), *flags, status=1)


def test_a_regression_shows_a_wrong_response_however_rare(command, tmp_path):
    results = saved.save_run(tmp_path / "run", {0: (1.0, 50), 1: (0.9, 30)})
    command("report", results, "--out", tmp_path / "report.html")
    assert "30 tokens, wrong (9 of 10 correct)" in (tmp_path / "report.html").read_text()
