import json

import pytest
import torch
from transformers import AutoTokenizer

import toys
from crt_lightning import CRTError, evaluate, export, report
from crt_lightning.callbacks import EffortLevels
from crt_lightning.compare.promise import judge_level
from crt_lightning.core import effort
from crt_lightning.sampling import ModelSource
from toys import Spy

LEVELS = [
    {"name": "low", "max_loss": 0.05, "marker": " 1"},
    {"name": "medium", "max_loss": 0, "marker": " 2"},
    {"name": "high", "mean_tokens": 3, "marker": " 3"},
]
METHOD = [toys.entry("EffortLevels", levels=LEVELS, cold_start_steps=2), toys.entry("Rehearsal")]
FLAGS = [toys.callbacks(*METHOD), "--model.reference_samples=2", "--model.optimizer.schedule=cosine"]
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abc", strict=False)]
OWN = " {% for m in messages %}[{{ m.content }}]{% endfor %}"
OWN += "{{ enable_thinking is defined }} {{ tone }}{{ reasoning_effort }}"


def named(*names):
    return effort.levels_from([{"name": name, "max_loss": 0} for name in names], "<{level}>")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("low medium high", "low low low medium high high high"),
        ("low high", "low low low high high high high"),
        ("none medium max", "none none medium medium medium max max"),
        ("quick deep", "quick quick quick deep deep deep deep"),
        ("a b c d e", "a a b c d e e"),
    ],
)
def test_every_name_of_the_api_finds_the_nearest_level(names, expected):
    nearest = effort.nearest_levels(named(*names.split()))
    assert [nearest[name].name for name in effort.API_NAMES] == expected.split()


def test_the_template_adds_the_level_and_keeps_the_rest_as_training_had_it():
    def rendered(trained_with, chat=CHAT, **sent):
        template = effort.chat_template(OWN, named("low", "medium", "high"), trained_with)
        return toys.tokenizer(template).apply_chat_template(chat, tokenize=False, **sent)

    assert rendered({}) == rendered({}, reasoning_effort=None) == " [a][b][c<medium>]False "
    assert rendered({}, reasoning_effort="max", enable_thinking=True) == " [a][b][c<high>]False "
    assert rendered({"enable_thinking": False, "tone": "it's \"{{\n"}, CHAT[:2]) == " [a<medium>][b]True it's \"{{\n"
    assert "{'type': 'text', 'text': '<medium>'}]" in rendered({}, [{"role": "user", "content": [{"type": "image"}]}])
    assert "'text': 'c<medium>'}]" in rendered({}, [{"role": "user", "content": [{"type": "text", "text": "c"}]}])
    with pytest.raises(Exception, match="must be one of none, minimal"):
        rendered({}, reasoning_effort="lots")


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        (LEVELS[:1], "at least two"),
        (LEVELS[::-1], "from the least effort"),
        ([LEVELS[0], {"name": "high"}], "exactly one of"),
        ([LEVELS[0], {"name": "high", "max_loss": 5}], "a fraction"),
        ([LEVELS[0], {"name": "high", "tokens": 5}], "tokens"),
        ([LEVELS[0], {"name": "../x", "max_loss": 0}], "one word"),
        ([LEVELS[0], LEVELS[1] | {"marker": " 1"}], "a marker of its own"),
    ],
)
def test_bad_levels(levels, message):
    with pytest.raises(CRTError, match=message):
        EffortLevels(levels)


@pytest.mark.parametrize(
    ("limit", "verdict"),
    [({"length_ratio": 1}, "kept"), ({"length_ratio": 0.8}, "broken"), ({"mean_tokens": 89}, "cannot tell")],
)
def test_a_promise_on_length(limit, verdict):
    before, after = ([{"length": [each - 5, each + 5] * 100}] for each in (100, 90))
    assert judge_level(effort.Level("high", "H", **limit), before, after)["verdict"] == verdict


@pytest.fixture(scope="module")
def whole(toy_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("effort") / "run"
    flags = [*FLAGS, f"--trainer.default_root_dir={folder}", "--model.reference_cache=false"]
    assert toys.main(["fit", f"--config={toy_config}", *flags]) == 0
    return folder


@pytest.mark.slow
def test_a_run_imitates_by_length_then_steers_each_level_and_its_export_renders_what_was_trained(fit, run):
    output = fit(*FLAGS, "--trainer.callbacks+=toys.Spy", "--model.lora.rank=2")
    first, last, rows = Spy.batches[0], Spy.batches[-1], toys.metrics(run)
    assert [each.condition.effort for each in last.problems] == ["low", "medium", "high"] * 5
    assert [(row["policy/responses"], row["reference/responses"]) for row in rows] == [(15, 20)] * 2 + [(60, 10)] * 4
    taught = first.rehearsed.lengths.view(5, 3)
    assert (taught.diff(dim=1) >= 0).all() and (taught.diff(dim=1) > 0).any() and not first.advantages.any()
    assert [row["train/lr"] for row in rows[:3]] == pytest.approx([5e-3, 5e-3, 1e-3])
    assert int(next(iter(Spy.optimizer.state.values()))["step"]) == 4
    torch.testing.assert_close(last.advantages.sum(1), torch.zeros(15), atol=1e-5, rtol=0)
    assert rows[-1]["effort/high/price"] > 0.1  # it began at 0.08, and is far over its 3 tokens
    assert "high, to use at most 3 tokens on average: broken" in output
    assert json.loads((run / "summary.json").read_text())["promise"]["verdict"] == "broken"
    export(run, run / "adapter", adapter=True)
    words = AutoTokenizer.from_pretrained(run / "exports/step-6")
    assert ModelSource(str(run / "adapter")).tokenizer.chat_template == words.chat_template
    for problem in last.problems:
        sent = words.apply_chat_template(
            problem.messages, add_generation_prompt=True, reasoning_effort=problem.condition.effort
        )
        assert sent["input_ids"] == problem.prompt_ids
    assert len({tuple(problem.prompt_ids) for problem in last.problems}) == 15


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2, 4])
def test_it_resumes_exactly_inside_the_cold_start_at_its_end_and_after(step, whole, fit, run, tmp_path):
    fit(*FLAGS, "--model.reference_cache=false", f"--ckpt_path={whole}/checkpoints/step-{step}")
    assert toys.metrics(run) == toys.metrics(whole)[step:]
    torch.testing.assert_close(toys.weights(run), toys.weights(whole), rtol=0, atol=0)


@pytest.mark.slow
def test_two_ranks_give_the_run_of_one(whole, toy_config, run):
    flags = [*FLAGS, f"--trainer.default_root_dir={run}", "--trainer.devices=2"]
    status, output = toys.run_forked("fit", f"--config={toy_config}", *flags, ranks=2)
    assert status == 0, output
    torch.testing.assert_close(toys.weights(run), toys.weights(whole), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_check_validate_evaluate_report_and_the_card(whole, command, toy_config, tmp_path):
    assert "6 steps of 5 problems" in command("check", f"--config={toy_config}", *FLAGS)
    assert "cold start takes 2" in command("check", f"--config={toy_config}", *FLAGS, "--trainer.max_steps=1", status=1)
    alike = toys.callbacks(toys.entry("EffortLevels", cold_start_steps=0))
    assert "the same tokens" in command("check", f"--config={toy_config}", alike, status=1)
    summary = json.loads((whole / "summary.json").read_text())
    validated = command("validate", f"--config={whole}/config.yaml", "--ckpt_path=last")
    assert f'"val/length": {summary["levels"]["medium"]["after"]["length"]:g}' in validated
    results = evaluate(whole, tmp_path / "out", effort="all", as_trained=True, samples=2)
    assert [each.shortcut for each in results.scores] == [None, "effort low", "effort medium", "effort high"]
    evaluate(whole, tmp_path / "out", effort="all", as_trained=True, samples=2, regrade=True)
    prompts = toys.read_rows(results.path / "effort-levels/step-6-high/held_out/questions.jsonl")
    assert all(row["prompt"].endswith(f"{row['question']} 3 so") for row in prompts)
    text = report(results, tmp_path / "r.html").text
    assert "lose at most 5 points" in text and "Mean tokens by how often the base is correct" in text
    export(whole / "exports/step-6", tmp_path / "model", report=tmp_path / "r.html")
    card = (tmp_path / "model/README.md").read_text()
    assert "| low | lose at most 5 points | none, minimal, low |" in card and "### Promises" in card
    flags = ["--benchmarks", toy_config.with_name("val.jsonl"), "--effort=low", f"--out={tmp_path}/plain"]
    alone = evaluate(tmp_path / "model", tmp_path / "alone", benchmarks=flags[1], effort=["high", "low"], max_tokens=4)
    assert report(alone, tmp_path / "r.html").text.count("needs the original") == 2
    assert "never reads reasoning_effort" in command("evaluate", toy_config.with_name("model"), *flags, status=1)
