"""The manual: its commands and Python examples run, its links resolve, and its settings page is up to date."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest

import toys

ROOT = toys.TESTS.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FIRST_PATH = "docs/shipping.md"
# tests/vllm_engine/test_shipping.py runs the first path as it is written. Here it takes the task whose model
# tests/testbed has taught already. A free baseline solves that task, which would leave nothing to export.
SMALLER = {
    "race": "digit_sums",
    "max_tokens: 48": "max_tokens: 128",
    "max_steps: 100": "max_steps: 16",
    "batch_size: 32": "batch_size: 16",
    "reference_samples: 4": "reference_samples: 1",
    "val_size: 512": "val_size: 16",
    "2000": "200",
    "--free_baselines": "",
}


def blocks(page, language, changes):
    found = toys.blocks_of(page, language)
    for old, new in changes.items():
        found = [block.replace(old, new) for block in found]
    return found


def commands(page, changes):
    lines = "".join(blocks(page, "sh", changes)).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(ROOT / ".pytest_cache" / "testbed"))
    (job := tmp_path / "job.yaml").write_text(blocks(FIRST_PATH, "yaml", SMALLER)[0])
    return job


@pytest.mark.slow
def test_the_commands_of_the_readme(command, tmp_path, monkeypatch):
    """tests/shortening takes a model that can be shortened through the same command."""
    monkeypatch.chdir(tmp_path)
    toys.save(tmp_path / "MODEL")
    Path("data.csv").write_text("question,answer\n" + "".join(f"{n} + 1,{n % 3 + 1}\n" for n in range(600)))
    monkeypatch.setattr("crt_lightning.shortening.findings._FEWEST_TOKENS_TO_CUT", 0)
    monkeypatch.setattr("crt_lightning.shortening.findings._AS_GOOD_AS_TRAINING", 2)
    smaller = ["--data.batch_size=4", "--trainer.max_steps=2", "--model.serving.max_tokens=8"]
    outputs = {}
    for program, first, *rest in commands("README.md", {}):
        if program == "crt-lightning":
            outputs[first] = command(first, *rest, *smaller, status=3)
        elif program == "make":
            assert f"\n{first}:" in (ROOT / "Makefile").read_text()
        else:
            assert program == "pip"  # tests/wheel installs the package
    assert list(outputs) == ["shorten"] and "step 2/2" in outputs["shorten"]
    assert "Verdict" in Path("job/report.html").read_text() and not Path("job/model").exists()
    assert not toys.blocks_of("README.md", "python"), "no test runs the README's Python"


@pytest.mark.slow
def test_the_commands_of_the_first_path(job, command):
    def answer(request):
        if request.path == "/v1/models":
            return 200, {"data": [{"id": "shipped", "owned_by": "vllm"}]}
        sent.append(request.body)
        choice = {"message": {"content": "\\boxed{1}"}, "finish_reason": "stop"}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 4}}

    sent = []
    with toys.http_server(answer) as url:
        for program, *args in commands(FIRST_PATH, SMALLER | {"http://127.0.0.1:8000": url}):
            if program != "vllm":
                command(*args)
    verdict = json.loads(Path("report.verdict.json").read_text())
    assert verdict["decision"] == "ship this" and verdict["paragraphs"][0] in Path("shipped/README.md").read_text()
    assert "a month" in Path("report.md").read_text() and "Median latency" in Path("served.md").read_text()
    assert [sent[-1][name] for name in ("temperature", "top_p", "max_tokens")] == [1, 1, 128]
    questions = {row["question"] for row in toys.read_rows(Path("results/base/digit_sums/questions.jsonl"))}
    assert {message["content"] for body in sent for message in body["messages"]} == questions


@pytest.mark.slow
def test_the_python_of_the_first_path(job):
    job.write_text(job.read_text().replace(SMALLER["max_steps: 100"], "max_steps: 2"))
    exec("\n".join(blocks(FIRST_PATH, "python", SMALLER | {"2000": "16"})), {})
    assert ["steady/price" in row for row in toys.metrics(Path("second"))] == [True, True]
    assert "Verdict" in Path("second.html").read_text()


@pytest.mark.slow
def test_the_examples_of_the_python_page(tmp_path, monkeypatch):
    """They are run as a script, whose functions the workers cannot import."""
    monkeypatch.chdir(tmp_path)
    # The examples keep the default of 4,096 tokens, so the model is as small as can be.
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8, "intermediate_size": 8}
    toys.save(tmp_path / "my-model", toys.model(max_position_embeddings=4200, eos_token_id=[1, 2, 3, 8], **small))
    Path("problems.csv").write_text("question,answer\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(140)))
    Path("script.py").write_text("\n".join(blocks("docs/python.md", "python", {"max_steps=20": "max_steps=2"})))
    status, output = toys.finish(toys.start_script("script.py"))
    assert status == 0, output
    assert ["steady/price" in row for row in toys.metrics(Path("run"))] == [True, True]
    assert "Verdict" in Path("report.html").read_text()
    assert toys.metrics(Path("own"))[0]["policy/accuracy"] > 0
    assert sorted(path.suffix for path in Path("own/from_python").iterdir()) == [".jsonl", ".pkl"]
    assert Path("shipped/model.safetensors").is_file()


def test_the_python_pages_cost_changes_the_rewards(fit, run, tmp_path, monkeypatch):
    (code,) = (block for block in toys.blocks_of("docs/python.md", "python") if "SquaredLength" in block)
    (tmp_path / "squared_length.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    price = toys.entry("TokenPrice")
    fit(toys.callbacks(price), "--trainer.max_steps=1", into=tmp_path / "plain")
    fit(toys.callbacks(price, toys.entry("squared_length.SquaredLength")), "--trainer.max_steps=1")
    plain, squared = (toys.read_rows(folder / "samples/step-1.jsonl") for folder in (tmp_path / "plain", run))
    assert [row["response"] for row in plain] == [row["response"] for row in squared]
    assert [row["reward"] for row in plain] != [row["reward"] for row in squared]


def test_the_flags_and_the_python_of_the_page_on_shorten(command, tmp_path, monkeypatch):
    """Too few rows stop each at once, after all that it was given has been read."""
    monkeypatch.chdir(tmp_path)
    toys.save(tmp_path / "MODEL"), toys.save(tmp_path / "my-model")
    Path("data.csv").write_text("question,answer\n1 + 1,2\n1 + 2,3\n")
    toys.write_rows(Path("logs.jsonl"), [{"messages": [{"role": "user", "content": "so"}]}])
    for _, *args in commands("docs/shorten.md", {}):
        assert "too few questions" in command(*args, status=3)
    exec("\n".join(blocks("docs/shorten.md", "python", {})), names := {})
    assert names["outcome"].decision == "declined"


def test_the_settings_page_is_up_to_date():
    writer = runpy.run_path(str(ROOT / "docs/write_settings.py"))
    assert writer["PAGE"].read_text(encoding="utf-8") == writer["page"](), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


def test_the_pages_that_the_source_names_exist():
    folders = ("crt_lightning", "callbacks", "configs", "benchmarks")
    files = [file for folder in folders for kind in ("py", "yaml") for file in (ROOT / folder).rglob(f"*.{kind}")]
    named = {(file.name, page) for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and not [(file, page) for file, page in named if not (ROOT / page).is_file()]
