"""The commands of docs/shipping.md, and what else needs a real chat endpoint. One server serves them all."""

import contextlib
import json
import shlex
from statistics import fmean

import pytest
import urllib3

import toys
from crt_lightning import evaluate, export
from crt_lightning.cli import main

URL = "http://127.0.0.1:8000"
TAUGHT = str(toys.TESTS.parent / ".pytest_cache" / "testbed")  # so that the race is taught only once in a checkout
RACE = {"benchmarks": "race", "limit": 48, "system_prompt": None, "user_prompt": "{question}", "max_tokens": 48}


@pytest.fixture(scope="module")
def walked(serve, tmp_path_factory):
    """The folder in which the page's commands ran, and the server's address."""
    folder, url = tmp_path_factory.mktemp("shipping"), URL
    (folder / "job.yaml").write_text(toys.blocks_of("docs/shipping.md", "yaml")[0])
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(folder):
        patch.setenv("XDG_CACHE_HOME", TAUGHT)
        for line in "".join(toys.blocks_of("docs/shipping.md", "sh")).replace("\\\n", "").splitlines():
            program, *args = shlex.split(line.replace(URL, url))
            if program == "vllm":
                _, model, *flags = args[: args.index("--port")]
                url = serve(model, "float32", *flags, "--enable-lora")
            else:
                assert main(args) == 0
    return folder, url


@pytest.fixture(autouse=True)
def in_that_folder(walked, own_cache, monkeypatch):
    monkeypatch.chdir(walked[0])
    monkeypatch.setenv("XDG_CACHE_HOME", TAUGHT)


def rows(folder):
    return toys.read_rows(folder / "race/responses.jsonl")


def test_training_beats_what_is_free_and_the_server_gives_what_was_measured(walked):
    folder = walked[0]
    trained = json.loads((folder / "report.verdict.json").read_text())
    assert trained["decision"] == "ship this" and "thinking budget" in (folder / "report.md").read_text()
    assert trained["paragraphs"][0] in (folder / "shipped/README.md").read_text()
    assert "a month" in (folder / "report.md").read_text() and "Median latency" in (folder / "served.md").read_text()
    local, served = rows(folder / f"results/step-{trained['subject'].split()[-1]}"), rows(folder / "served")
    for name, tolerance in {"correct": 0.025, "length": 1, "reasoning_tokens": 1, "prompt_tokens": 0}.items():
        assert fmean(row[name] for row in served) == pytest.approx(fmean(row[name] for row in local), abs=tolerance)


@pytest.mark.parametrize(
    "settings",
    [{}, {"thinking_budget": 5}, {"repetition_penalty": 3, "presence_penalty": 2, "frequency_penalty": 2}],
    ids=["plain", "budget", "penalties"],
)
def test_greedy_responses_and_their_counts_are_the_servers(walked, settings, tmp_path):
    def responses(name, **where):
        found = rows(evaluate("shipped", tmp_path / name, temperature=0, **RACE, **settings, **where).path)
        return [(row["response"], row["length"], row["reasoning_tokens"]) for row in found]

    ours, theirs = responses("local", dtype="float32"), responses("served", url=f"{walked[1]}/v1")
    assert sum(map(tuple.__eq__, ours, theirs)) >= 44  # a near tie may fall either way


def test_the_server_loads_an_exported_adapter(walked, command, tmp_path):
    flags = ["--model.name=shipped", "--model.lora.rank=4", "--model.optimizer.lr=2e-2", "--trainer.max_steps=3"]
    command(
        "fit",
        "--config=tiny",
        "--config=race",
        "--config=methods/length_only",
        *flags,
        "--data.val_size=0",
        f"--trainer.default_root_dir={tmp_path}/run",
    )
    adapter = export(tmp_path / "run", tmp_path / "adapter", adapter=True, dtype="float32").path
    body = {"lora_name": "short", "lora_path": str(adapter)}
    assert urllib3.request("POST", f"{walked[1]}/v1/load_lora_adapter", json=body, timeout=300).status == 200

    def lengths(model, name, **where):
        return [row["length"] for row in rows(evaluate(model, tmp_path / name, temperature=0, **RACE, **where).path)]

    served = lengths("short", "served", url=f"{walked[1]}/v1")
    merged = lengths(tmp_path / "run/exports/step-3", "merged", dtype="float32")
    base = lengths("shipped", "plain", dtype="float32")
    assert sum(map(int.__eq__, served, merged)) >= 40 > sum(map(int.__eq__, served, base))
