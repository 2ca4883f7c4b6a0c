"""Thinking budgets and the other free baselines."""

import json

import pytest
import torch

import toys
from crt_lightning import evaluate
from crt_lightning.core.condition import Condition
from crt_lightning.core.problem import Problem
from crt_lightning.evaluation.thinking import Reasoning, draw_steered
from crt_lightning.grading import MathGrader
from crt_lightning.sampling import Completion, Decoding, Request, TorchSampler
from crt_lightning.testbed.model import build_tokenizer

WORDS = build_tokenizer()
THINK, SPELT = ("<think>", "</think>"), ("[T]", "[/T]")


def steered(response, shortcut, tags=THINK, prompt="Q", cap=99):
    """A model that means to give `response`, and that says "forced!" where something else has been put in its mouth."""
    reasoning, asked = Reasoning(WORDS, tags), WORDS.encode(prompt)
    meant = [*WORDS.encode(response), WORDS.eos_token_id]

    def go_on(request, settings):
        so_far = list(request.prompt_ids[len(asked) :])
        assert len(so_far) + settings.max_tokens <= cap
        rest = meant[len(so_far) :] if so_far == meant[: len(so_far)] else WORDS.encode("forced!<|end|>")
        ids = torch.tensor(rest[: settings.max_tokens])
        return [Completion(ids, torch.zeros(len(ids)), len(ids) < len(rest))]

    def draw(requests, settings):
        return [go_on(request, settings) for request in requests]

    problem = Problem("", "", "", "", prompt, asked)
    ((found,),) = draw_steered(draw, [problem], [Request(asked, 1, 0)], Decoding(cap), shortcut, {"": reasoning})
    text = WORDS.decode(found.completion.token_ids).removesuffix("<|end|>")
    return text, reasoning.length(prompt, found.completion), found.forced, found.discarded


@pytest.mark.parametrize(
    ("response", "budget", "expected"),
    [
        ("<think>123456</think>7", 4, ("<think>1234</think>forced!", 4, 1, 0)),
        ("<think>123456</think>7", 0, ("<think></think>forced!", 0, 1, 0)),
        ("<think>12</think>345678901234567890", 4, ("<think>12</think>345678901234567890", 2, 0, 0)),
        ("1234567890123456<think>123456</think>7", 2, ("1234567890123456<think>12</think>forced!", 2, 1, 0)),
        ("12345678901234567890", 2, ("12345678901234567890", 0, 0, 0)),
        ("<think>12", 4, ("<think>12", 2, 0, 0)),
    ],
)
def test_a_budget_ends_only_the_reasoning(response, budget, expected):
    assert steered(response, Condition(thinking_budget=budget)) == expected


def test_tags_of_several_tokens_an_open_prompt_a_handover_and_the_cap():
    budget, long = Condition(thinking_budget=3), "<think>123456</think>7"
    assert steered("[T]123456[/T]7", budget, SPELT) == ("[T]123[/T]forced!", 3, 4, 0)
    assert steered("[T]12[/T]7", budget, SPELT) == ("[T]12[/T]7", 2, 0, 0)
    assert steered("123456</think>7", budget, prompt="Q<think>\n") == ("123</think>forced!", 3, 1, 0)
    handover = Condition(thinking_budget=3, thinking_end="So</think>")
    assert steered(long, handover) == ("<think>123So</think>forced!", 5, 3, 0)
    assert steered(long, budget, cap=7)[0] == "<think>123</think>fo"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("<think>12 wait 3 wait</think>4", ("<think>12</think>forced!", 2, 1, 1)),
        ("<think>1.\nBut Wait, 3</think>4", ("<think>1.</think>forced!", 2, 1, 9)),
        ("<think>1,2await</think>4 wait", ("<think>1,2await</think>4 wait", 8, 0, 0)),
    ],
)
def test_the_first_recheck_is_discarded_and_counted(response, expected):
    assert steered(response, Condition(stops_at_recheck=True)) == expected


@pytest.fixture
def thinker(tmp_path):
    """A random model whose prompt opens the reasoning, unless thinking is switched off. Its word for 3 is "wait"."""
    words = toys.tokenizer(toys.TEMPLATE + "{{ ' <think> </think>' if enable_thinking is false else ' <think>' }}")
    folder = toys.save(tmp_path / "model", words=words)
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace('"3"', '"wait"'))
    rows = [{"question": "1 " * n, "answer": "1"} for n in range(1, 9)]
    rows.append({"prompt": [{"role": "user", "content": "2"}], "answer": "1"})
    flags = {"benchmarks": toys.write_rows(tmp_path / "q.jsonl", rows), "samples": 4, "max_tokens": 24}
    return {"model": folder, "grader": MathGrader(answer_format="last_number", workers=1), "dtype": "float32"} | flags


@pytest.mark.slow
def test_the_sweep_of_free_baselines(thinker, tmp_path, command):
    def stored(name, file="responses"):
        return toys.read_rows(out / "free-baselines" / name / f"q/{file}.jsonl")

    out = tmp_path / "out"
    scores = evaluate(**thinker, out=out, free_baselines=True, concise_prompt="so so").scores
    names, budgets = [each.shortcut for each in scores], json.loads((out / "free-baselines/budgets.json").read_text())
    sweep = [f"thinking budget {size}" for size in budgets["budgets"]]
    assert names == [None, "concise instruction", "no thinking", *sweep, "stop at first re-check"] and len(sweep) > 2
    assert all(row["prompt"].endswith("so so so <think>") for row in stored("concise-instruction", "questions"))
    assert all(row["prompt"].endswith("</think>") for row in stored("no-thinking", "questions"))
    size, plain = budgets["budgets"][0], toys.read_rows(out / "q/responses.jsonl")
    for row, whole in zip(stored(f"thinking-budget-{size}"), plain, strict=True):
        assert row["response"].split()[:size] == whole["response"].split()[:size]
        assert "forced_tokens" not in row or row["response"].split()[size] == "</think>"
    stopped = [row for row in stored("stop-at-first-re-check") if "forced_tokens" in row]
    assert stopped and all(
        row["length"] == len(row["response"].split()) + 1 + (not row["truncated"]) for row in stopped
    )
    assert evaluate(**thinker, out=out, free_baselines=True, concise_prompt="so so").scores == scores
    assert evaluate(**thinker, out=tmp_path / "alone", thinking_budget=size).scores == [scores[3]]
    assert f"alone, thinking budget {size}" in command("report", out, tmp_path / "alone", f"--out={tmp_path}/r.html")


@pytest.mark.slow
def test_a_thought_is_cut_short_from_the_cache_and_not_drawn_again(thinker, tmp_path, monkeypatch):
    def cut_short(name, cache):
        evaluate(**thinker, out=tmp_path / f"whole-{name}", cache=cache)
        with monkeypatch.context() as patch:
            asked, sample = [], TorchSampler.sample
            patch.setattr(TorchSampler, "sample", lambda *given: asked.extend(given[1]) or sample(*given))
            evaluate(**thinker, out=tmp_path / name, cache=cache, thinking_budget=3)
        return toys.read_rows(tmp_path / name / "q/responses.jsonl"), sum(each.count == 4 for each in asked)

    (anew, begun_anew), (cut, begun_again) = cut_short("anew", False), cut_short("cut", str(tmp_path / "cache"))
    assert cut == anew and any("forced_tokens" in row for row in cut)
    assert (begun_anew, begun_again) == (9, 0)


@pytest.mark.slow
def test_two_devices_give_the_sweep_of_one(thinker, tmp_path, command):
    flags = ["evaluate", thinker["model"], "--benchmarks", thinker["benchmarks"], "--samples=2", "--max_tokens=12"]
    flags += ["--free_baselines", "--thinking_budget=2", "--top_k=6", "--presence_penalty=0.5", "--dtype=float32"]
    command(*flags, f"--out={tmp_path / 'one'}", "--cache=false")
    status, output = toys.run_forked(*flags, "--devices=2", "--accelerator=cpu", f"--out={tmp_path / 'two'}")
    assert status == 0 and "top-p 1, top-k 6 and presence penalty 0.5" in output, output
    one, two = (
        [file.read_text() for file in sorted((tmp_path / each).rglob("responses.jsonl"))] for each in ("one", "two")
    )
    assert one == two and len(one) == 5
