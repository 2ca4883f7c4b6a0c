"""A model's own conventions, through training, `check`, `evaluate` and `grade`."""

import json

import pytest
import templates
import torch
import yaml
from templates import CHANNEL_TAGS
from transformers import AutoTokenizer

import toys
from crt_lightning import evaluate, export, select
from crt_lightning.grading import BySource, MathGrader
from crt_lightning.sampling import Completion, Sampler
from crt_lightning.settings.production import DEFAULT_SYSTEM_PROMPT, Production

OPENING, CLOSING = CHANNEL_TAGS
SUMS = [{"question": f"q{n}", "answer": "7"} for n in range(4)]
CALL = {"id": "c", "type": "function", "function": {"name": "stock", "arguments": '{"of": "nuts"}'}}
TURNS = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c", "content": "12"}]
LOGS = [{"messages": [{"role": "user", "content": f"q{n}"}, *TURNS], "answer": "7"} for n in range(4)]


class Scripted(Sampler):
    """Gives its responses in turn, and the right answer after reasoning that was closed for it."""

    def __init__(self, responses: list[str], closing: str = CLOSING):
        self.responses, self.closing = responses, closing

    def start(self, model, dtype, device):
        self.words, self.end = model.tokenizer, model.end_tokens[-1]

    def sample(self, requests, settings, progress=None):
        def drawn(request, place):
            is_closed = self.words.decode(request.prompt_ids).endswith(self.closing)
            text = "\\boxed{7}" if is_closed else self.responses[place % len(self.responses)]
            whole, prompt = [*self.words.encode(text), self.end], list(request.prompt_ids)
            so_far = max(count for count in range(len(whole)) if prompt[len(prompt) - count :] == whole[:count])
            ids = torch.tensor(whole[so_far:])
            return Completion(
                ids[: settings.max_tokens], torch.zeros(len(ids))[: settings.max_tokens], len(ids) > settings.max_tokens
            )

        return [[drawn(request, place) for place in range(request.count)] for request in requests]

    def fingerprint(self):
        return repr(self.responses)

    check = load_weights = sleep = close = lambda *_: None


RESPONSES = [
    f"{OPENING}Maybe \\boxed{{7}}",
    f"{OPENING}\\boxed{{7}}{CLOSING}Unsure",
    f"{OPENING}So{CLOSING}\\boxed{{7}}",
]
VERDICTS = ["no_answer", "no_answer", "correct"]


@pytest.fixture
def config(tmp_path, run):
    def config(template, rows=SUMS, **model):
        settings = {
            "model": {"name": str(templates.save(tmp_path / "model", template)), "group_size": 3}
            | {"compute_dtype": "float32", "sampling": {"max_tokens": 48}}
            | model,
            "data": {"train_files": str(toys.write_rows(tmp_path / "q.jsonl", rows)), "val_size": 0, "batch_size": 2},
            "trainer": {"accelerator": "cpu", "max_steps": 1, "default_root_dir": str(run)},
        }
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(settings))
        return f"--config={tmp_path / 'c.yaml'}"

    return config


@pytest.fixture
def evaluated(tmp_path):
    def evaluated(template, rows=SUMS, **settings):
        model, file = templates.save(tmp_path / "model", template), toys.write_rows(tmp_path / "q.jsonl", rows)
        evaluate(model, tmp_path / "out", **{"benchmarks": file, "samples": 3, "max_tokens": 48} | settings)
        return (toys.read_rows(tmp_path / f"out/q/{name}.jsonl") for name in ("questions", "responses"))

    return evaluated


@pytest.mark.slow
def test_training_and_check_do_not_grade_a_thought(config, command, run):
    sampler = {"class_path": f"{__name__}.Scripted", "init_args": {"responses": RESPONSES}}
    flags = [config(templates.CHANNELS, sampler=sampler), "--trainer.callbacks+=toys.Spy"]
    assert "accuracy     33.3%" in command("check", *flags)
    assert f"reasons between {OPENING}" in command("fit", *flags)
    assert [each.verdict for each in toys.Spy.batches[0].responses[0]] == VERDICTS
    recorded = yaml.safe_load((run / "config.yaml").read_text())["data"]["system_prompt"]
    assert "<think>" not in recorded and recorded in toys.Spy.batches[0].problems[0].prompt


def test_evaluate_and_grade_do_not_grade_a_thought(evaluated, command, tmp_path):
    _, rows = evaluated(templates.CHANNELS, sampler=Scripted(RESPONSES))
    assert [(row["verdict"], row["reasoning_tokens"]) for row in rows[:3]] == [*zip(VERDICTS, [15, 9, 2], strict=True)]
    assert "4 of 12 correct" in command("grade", tmp_path / "out/q/responses.jsonl", "--model", tmp_path / "model")


def test_a_budget_closes_the_reasoning_in_the_models_own_way(evaluated):
    _, rows = evaluated(templates.CHANNELS, sampler=Scripted([f"{OPENING}{'abc' * 20}"]), thinking_budget=4)
    assert rows[0]["response"] == f"{OPENING}abca{CLOSING}\\boxed{{7}}" and rows[0]["correct"]


def test_a_budget_follows_the_tags_of_each_sources_grader(evaluated):
    grader = BySource({"a": MathGrader(reasoning_tags=("[T]", "[/T]")), "b": MathGrader()})
    rows, sampler = (
        [row | {"source": source} for row, source in zip(SUMS, "ab", strict=False)],
        Scripted(["[T]abcdef"], "[/T]"),
    )
    _, found = evaluated(templates.PLAIN, rows, grader=grader, sampler=sampler, thinking_budget=2, samples=1)
    assert [row["response"] for row in found] == ["[T]ab[/T]\\boxed{7}", "[T]abcdef"]


def test_the_free_baseline_uses_the_models_own_switch(evaluated, tmp_path):
    template = templates.PLAIN + "{{ '</think>' if thinking is false }}"
    sampler, rows = (
        Scripted(["<think>abcdefgh</think>\\boxed{7}"], "</think>"),
        [SUMS[0] | {"question": f"q{n}"} for n in range(8)],
    )
    for _ in range(2):  # the second finds the first's results
        evaluated(template, rows, sampler=sampler, free_baselines=True, thinking_budget=[2])
    assert toys.read_rows(tmp_path / "out/free-baselines/no-thinking/q/questions.jsonl")[0]["prompt"].endswith(
        "</think>"
    )
    assert "send chat_template_kwargs with thinking false" in [
        each.setting for each in select(tmp_path / "out").candidates
    ]


def test_the_default_system_prompt_does_not_trip_a_switch(evaluated):
    questions, _ = evaluated(templates.SLASH_SWITCH, chat_template_kwargs={"enable_thinking": False}, max_tokens=2)
    assert questions[0]["prompt"].endswith("<think></think>") and "<>" not in questions[0]["prompt"]


@pytest.mark.parametrize("rows", [SUMS, LOGS])
def test_results_from_before_prompts_were_adapted_keep_theirs(rows, evaluated, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("crt_lightning.evaluation.origin.Production", lambda: Production(adapt_prompts=False))
        evaluated(templates.SLASH_SWITCH, rows, max_tokens=2)
    capsys.readouterr()
    evaluated(templates.SLASH_SWITCH, rows, max_tokens=2)
    printed = capsys.readouterr()
    assert "4 questions reused" in printed.out and "alters </think>" in printed.err


def test_results_with_adapted_tool_calls_are_added_to(evaluated, capsys):
    for _ in range(2):
        questions, _ = evaluated(templates.PLAIN, LOGS, max_tokens=2)
    said = capsys.readouterr().out
    assert '"nuts"' in questions[0]["prompt"] and "4 questions reused" in said and "tool turns written as text" in said


@pytest.mark.slow
@pytest.mark.parametrize("is_older", [False, True])
def test_a_run_keeps_its_prompts_when_it_is_resumed_and_evaluated(is_older, config, command, run, tmp_path):
    files = [str(tmp_path / "q.jsonl"), str(toys.write_rows(tmp_path / "logs.jsonl", LOGS))]
    template = templates.SLASH_SWITCH + "{% for m in messages %}{{ m.content if m.role != 'system' }}{% endfor %}"
    flags = [
        config(template),
        f"--data.train_files={json.dumps(files)}",
        "--trainer.callbacks+=toys.Spy",
        "--data.batch_size=8",
        "--data.guard_fraction=0",
    ]
    command("fit", *flags, *["--data.adapt_prompts=false"] * is_older)
    trained = sorted(each.prompt for each in toys.Spy.batches[0].problems)
    assert ('"nuts"' in "".join(trained)) != is_older and ("<>" in "".join(trained)) == is_older
    if is_older:
        metadata, settings = (
            torch.load(file := run / "checkpoints/step-1/meta.pt"),
            yaml.safe_load((run / "config.yaml").read_text()),
        )
        del metadata["config"]["data"]["adapt_prompts"], settings["data"]["adapt_prompts"]
        assert settings["data"]["system_prompt"] == DEFAULT_SYSTEM_PROMPT
        torch.save(metadata, file)
        (run / "config.yaml").write_text(yaml.safe_dump(settings))
    evaluate(run, tmp_path / "out", benchmarks=files, samples=1, max_tokens=2)
    stored = (row for file in tmp_path.glob("out/base/*/questions.jsonl") for row in toys.read_rows(file))
    assert sorted(row["prompt"] for row in stored) == trained
    for steps, given in enumerate([flags, [f"--config={run}/config.yaml"]], 2):
        command("fit", *given, "--ckpt_path=last", f"--trainer.max_steps={steps}")
        assert sorted(each.prompt for each in toys.Spy.batches[0].problems) == trained


@pytest.mark.slow
@pytest.mark.parametrize(("marker", "expected"), [({}, "Effort: low"), ({"marker": " {level}!"}, "Q low!")])
def test_levels_go_through_the_models_own_effort_unless_a_marker_is_given(
    marker, expected, config, command, run, tmp_path
):
    method = toys.callbacks(toys.entry("EffortLevels", cold_start_steps=0, **marker), toys.entry("toys.Spy"))
    flags = [config(templates.CHANNELS), method]
    experts = {
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    }
    toys.model(model_type="gpt_oss", vocab_size=288, max_position_embeddings=1024, **experts).save_pretrained(
        tmp_path / "model"
    )
    assert ("vLLM builds this model's prompts" in command("fit", *flags)) == bool(marker)
    words = AutoTokenizer.from_pretrained(export(run, tmp_path / "shipped").path)
    sent = words.apply_chat_template([{"role": "user", "content": "Q"}], tokenize=False, reasoning_effort="minimal")
    assert expected in sent and (marker or sent.endswith("Q<|end|>"))
    for problem in toys.Spy.batches[0].problems:
        arguments = {"add_generation_prompt": True, "tokenize": False, "reasoning_effort": problem.condition.effort}
        assert words.apply_chat_template(problem.messages, **arguments) == problem.prompt
    assert json.loads((tmp_path / "shipped/generation_config.json").read_text())["eos_token_id"][
        -1
    ] == words.convert_tokens_to_ids("<|return|>")
