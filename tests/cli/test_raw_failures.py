"""Input and limits that must give a message, and text that must stay text."""

import resource
from contextlib import contextmanager

import pytest

import toys

ESCAPE = "\x1b]0;owned\x07\x9b2J"


@pytest.mark.parametrize("name", ["deep.json", "deep.jsonl"])
@pytest.mark.parametrize("depth", [300, 900, 100_000])
def test_deep_nesting_is_refused(name, depth, command, tmp_path):
    (tmp_path / name).write_text(f'{{"answer": "1", "response": "1", "more": {"[" * depth}{"]" * depth}}}')
    assert "nested too deeply" in command("grade", tmp_path / name, status=1)


@contextmanager
def file_size_limit(size):
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


@pytest.mark.slow
@pytest.mark.parametrize("size", [500, 4000, 20_000])
def test_a_limit_on_file_size_is_one_message(size, fit, command, unbroken, tmp_path):
    with file_size_limit(size):
        outputs = [fit(status=1), command("evaluate", unbroken, "--samples=64", "--out", tmp_path / "out", status=1)]
    assert all("error: " in output and "Traceback" not in output for output in outputs), outputs


@pytest.mark.slow
def test_terminal_escapes_reach_neither_the_console_nor_a_report(fit, command, toy_config, tmp_path):
    rows = toys.read_rows(toy_config.with_name("train.jsonl"))
    data = toys.write_rows(tmp_path / "d.jsonl", [row | {"source": ESCAPE, f"c{ESCAPE}": ESCAPE} for row in rows])
    run, out = tmp_path / f"run{ESCAPE}", tmp_path / "out"
    texts = [
        fit(f"--data.train_files={data}", "--trainer.max_steps=1", into=run),
        fit(f"--data.train_files={data}", "--data.answer_column=absent", status=1),
        command(
            "evaluate",
            run,
            "--benchmarks",
            data,
            "--samples=1",
            "--max_tokens=4",
            "--out",
            out,
            "--columns",
            f"c{ESCAPE}",
        ),
        command("report", out, "--by", f"c{ESCAPE}", "--out", out / "r.html"),
        command("select", out, "--margin=0", status=3),
        *((out / f"r.{ending}").read_text() for ending in ("csv", "md", "html")),
    ]
    assert all("owned" in text and not set(text) & set("\x1b\x07\x9b") for text in texts)
