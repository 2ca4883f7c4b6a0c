"""Results, reports, cards and exports hold no key, header or local path."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import saved
import served
import toys
from crt_lightning import CRTError, evaluate, export, report, select
from crt_lightning.base.redaction import redacted, redacted_text
from crt_lightning.grading import ExactGrader, Verifier

KEY = "madeupsecret"


def holding(words, *places):
    files = [file for place in places for file in (place.rglob("*") if place.is_dir() else [place]) if file.is_file()]
    assert files
    return [(file.name, word) for file in files for word in words if word.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    "value",
    [
        {"api_key": KEY},
        {"extra_headers": {"X-Tenant": KEY}},
        {"metadata": {"hfToken": [KEY]}},
        {"note": f"Bearer {KEY}1"},
        {"note": f"sk-{KEY}{KEY}"},
        {"judge": f"https://me:{KEY}@host/v1?sig={KEY}"},
        {"judge": f"https://host/{KEY}0123456789/v1"},
        {"rubric": f"/home/{KEY} files/rubric.txt"},
        {"criteria": f"As in ~/{KEY}/rubric.txt, be strict"},
        {"socket": f"unix:///run/{KEY}/vllm.sock"},
        {"error": f'400: {{"input": {{"api_key": "{KEY}", "headers": {{"a": "{KEY}"}}}}}}'},
    ],
)
def test_a_secret_is_hidden_and_a_change_to_it_still_shows(value):
    hidden = redacted(value)
    assert KEY not in json.dumps(hidden) and redacted(hidden) == hidden
    assert redacted(json.loads(json.dumps(value).replace(KEY, f"{KEY}x"))) != hidden


def test_ordinary_settings_stay_as_they_are():
    settings = {
        "reasoning_effort": "low",
        "max_completion_tokens": 9,
        "eos_token": "</s>",
        "reasoning_tags": ["<think>", "</think>", "[/THINK]"],
        "system": "/no_think",
        "criteria": "Basic arithmetic, such as 1/2/3, and/or km/h/s",
        "model": "Qwen/Qwen3-4B",
        "url": "http://127.0.0.1:8000/v1",
        "chat_template": "{{ a }}</think>\n/no_think {{ b }}",
    }
    assert redacted(settings) == settings


@given(st.lists(st.sampled_from(["/", "a", "~", " ", "http://", "?", '"key": "', '"', "...", "\n"])).map("".join))
def test_redacting_twice_changes_nothing_more(text):
    assert redacted(redacted(text)) == redacted(text)


def test_an_errors_text_keeps_its_cause():
    text = "http://h:1/v1/chat/completions answered 400: no file /srv/me/models/m.json"
    assert redacted_text(text) == "http://h:1/v1/chat/completions answered 400: no file .../m.json"


class WithAKey(ExactGrader):
    def __init__(self, api_key, rubric):
        super().__init__()


@pytest.mark.parametrize("kind", ["verifier", "class"])
def test_an_endpoints_results_and_their_report(kind, command, tmp_path):
    def answer(request):
        is_refused = "judge" in request.body["model"] or served.number(request) == 3
        return (400, {"input": request.body | {"messages": f"{tmp_path}/log"}}) if is_refused else served.right(request)

    (tmp_path / "check.py").write_text("def score(response, answer):\n    return answer in response\n")
    with served.endpoint(answer) as flags:
        flags |= {"benchmarks": served.questions(tmp_path / "q.jsonl"), "url": f"{flags['url']}/{KEY}0123456789"}
        for name in ("a", "a", "b"):
            grader = Verifier(f"{tmp_path}/check.py:score") if kind == "verifier" else WithAKey(KEY, f"{tmp_path}/r")
            body = {"api_key": KEY + name, "extra_headers": {"X-Tenant": KEY}}
            evaluate(f"{tmp_path}/{name}", tmp_path / name, grader=grader, extra_body=body, **flags)
        command("judge", tmp_path / "a", "--url", flags["url"], f"--model={tmp_path}/judge", status=1)
    folders = [tmp_path / "a", tmp_path / "b"]
    written = report(folders, tmp_path / "pages/r.html")
    assert "differ in request" in written.text
    assert not holding([KEY, tmp_path.name], *folders, tmp_path / "pages")
    assert select(folders).candidates[0].location == flags["url"]


def test_a_report_hides_what_earlier_results_hold(tmp_path):
    folders = [tmp_path / KEY / "a/results", tmp_path / "b/results"]
    for folder in folders:
        saved.save(folder, {"gsm8k": saved.steady(5, 1, 9)})
        settings = json.loads((file := folder / "gsm8k/settings.json").read_text())
        file.write_text(json.dumps(settings | {"request": {"api_key": KEY + folder.parent.name}}))
    assert "a/results" in report(folders, tmp_path / "pages/r.html").text
    assert not holding([KEY], tmp_path / "pages")


@pytest.mark.parametrize("ending", [f"?key={KEY}", f"#{KEY}"])
def test_an_address_with_a_query_is_refused_without_being_quoted(ending, tmp_path):
    with served.endpoint() as flags, pytest.raises(CRTError, match="--key_env") as refusal:
        evaluate(
            "m", tmp_path, benchmarks=served.questions(tmp_path / "q.jsonl"), **flags | {"url": flags["url"] + ending}
        )
    assert KEY not in str(refusal.value)


@pytest.mark.slow
def test_a_runs_results_exports_and_card(fit, tmp_path, monkeypatch):
    home = tmp_path / "alice"
    base, run = toys.save(home / "base"), home / "run"
    for name, more in {
        "config.json": {"_name_or_path": str(base)},
        "tokenizer_config.json": {"name_or_path": str(base), "vocab_file": f"{base}/v", "token": f"hf_{KEY}{KEY}"},
    }.items():
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | more))
    (base / "args.json").write_text(json.dumps({"output_dir": str(home / "out")}))
    (base / "README.md").write_text(f"---\nbase_model: {home}/first\n---\nTuned from {home}/first.")
    (home / "scores.py").write_text("def has_tags(response):\n    return True\n")
    method = toys.callbacks(*toys.crt(), toys.entry("Constraints", scores={"format": f"{home}/scores.py:has_tags"}))
    fit(f"--model.name={base}", method, "--trainer.max_steps=1", "--model.lora.rank=2", into=run)
    far, near = (evaluate(run, out, samples=1, max_tokens=2).path for out in (tmp_path / "results", home / "results"))
    report(far, page := tmp_path / "pages/r.html")
    merged = export(run / "checkpoints/step-1", tmp_path / "merged", report=page).path
    adapter = export(run, tmp_path / "adapter", adapter=True).path
    assert not holding([KEY, "alice", tmp_path.name], far, near, page.parent, run / "exports", merged, adapter)
    assert "scores.py:has_tags" in (merged / "README.md").read_text()
    assert AutoTokenizer.from_pretrained(merged).get_vocab() == toys.tokenizer().get_vocab()

    assert select(far).candidates[0].location == str(run / "exports/step-1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert select(far).candidates[0].location == "run/exports/step-1"
    copy = shutil.copytree(home, tmp_path / "copy")
    assert select(copy / "results").candidates[0].location == str(copy / "run/exports/step-1")
