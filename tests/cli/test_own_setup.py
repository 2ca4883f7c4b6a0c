"""A user's own data, verifier and model, through the commands."""

import csv
import json
import os
import pickle
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import toys
from crt_lightning.core.measure import ACCURACY
from crt_lightning.training.check import Prospects

pytestmark = pytest.mark.slow

SPY = f"--trainer.callbacks={json.dumps([toys.entry('toys.Brevity'), toys.entry('toys.Spy')])}"


def test_the_example_of_the_manual(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, language in {"sentences.csv": "csv", "verifier.py": "python", "sentences.yaml": "yaml"}.items():
        Path(name).write_text(toys.blocks_of("docs/grading.md", language)[-1])
    commands = [shlex.split(line)[1:] for line in toys.blocks_of("docs/grading.md", "sh")[0].splitlines()]
    # `check` repeats the work of `fit`, so one layer of the model is enough for it.
    name = yaml.safe_load(Path("sentences.yaml").read_text())["model"]["name"]
    short = AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=1)
    shorter = [f"--model.name={toys.save(tmp_path / 'short', short, AutoTokenizer.from_pretrained(name))}"]
    outputs = [command(*words, *(shorter if words[0] == "check" else [])) for words in commands]
    assert "4 problems (sentences.csv 4)" in outputs[0] and "weather" in Path("report.md").read_text()
    questions = toys.read_rows(Path("results/step-2/held_out/questions.jsonl"))
    responses = toys.read_rows(Path("results/step-2/held_out/responses.jsonl"))
    asked = {row["prompt"]: row["words"] for row in csv.DictReader(Path("sentences.csv").read_text().splitlines())}
    words = [asked[questions[row["question"]]["question"]].split() for row in responses]
    expected = [all(word in row["response"].lower() for word in own) for row, own in zip(responses, words, strict=True)]
    assert [row["correct"] for row in responses] == expected and any(expected)
    assert f"{tmp_path}/verifier.py:uses_the_words" in Path("run/config.yaml").read_text()


def test_sources_mix_their_formats_prompts_and_graders(fit, command, run, tmp_path):
    chat = [{"role": "system", "content": "3"}, {"role": "user", "content": "2"}]
    quiz = toys.write_rows(tmp_path / "quiz.jsonl", [{"prompt": chat, "answer": "B"}, {"prompt": "1", "answer": "12"}])
    (tmp_path / "capitals.csv").write_text("question,answer\nso,#### 007\n")
    settings = yaml.safe_load(toys.blocks_of("docs/grading.md", "yaml")[0]) | {
        "data": {"train_files": [str(quiz), str(tmp_path / "capitals.csv")]}
    }
    (tmp_path / "graders.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    output = fit(
        "--config",
        tmp_path / "graders.yaml",
        "--data.batch_size=2",
        "--data.user_prompt=1 {question}",
        "--trainer.max_steps=1",
        SPY,
    )
    assert "1 skipped, with no usable gold answer" in output
    assert {(p.prompt, p.gold) for p in toys.Spy.batches[0].problems} == {
        ("<s> 3 2 so", "B"),
        ("<s> 1 so so", "#### 007"),
    }
    command("evaluate", run, "--benchmarks", quiz, "--samples=1", "--max_tokens=4", "--out", tmp_path / "results")
    assert [row["answer"] for row in toys.read_rows(tmp_path / "results/base/quiz/questions.jsonl")] == ["B"]


def test_a_model_without_a_chat_template_can_be_given_one(fit, tmp_path):
    model = f"--model.name={toys.save(tmp_path / 'bare', words=toys.tokenizer(None))}"
    assert "data.chat_template_kwargs" in fit(model, status=1)
    template = json.dumps({"chat_template": "3 {{ messages[-1].content }} 3"})
    fit(model, f"--data.chat_template_kwargs={template}", "--trainer.max_steps=1", SPY)
    assert all(problem.prompt == f"3 {problem.question} 3" for problem in toys.Spy.batches[0].problems)


OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_on_request(fit, command, run, tmp_path):
    folder, marker = toys.save(tmp_path / "own"), tmp_path / "it-ran"
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    assert "model.trust_remote_code" in fit(f"--model.name={folder}", status=1) and not marker.exists()
    fit(f"--model.name={folder}", "--model.trust_remote_code=true", "--trainer.max_steps=1")
    assert marker.exists()
    for args in (
        ["export", run, "--out", tmp_path / "export"],
        ["evaluate", run, "--max_tokens=4", "--out", tmp_path / "results"],
    ):
        assert "--trust_remote_code" in command(*args, status=1)
        command(*args, "--trust_remote_code")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("part", ["meta.pt", ".metadata", "an entry"])
def test_loading_a_checkpoint_runs_nothing(fit, command, unbroken, tmp_path, part):
    folder, payload = (
        shutil.copytree(unbroken / "checkpoints/step-2", tmp_path / "step-2"),
        MakesAFolder(tmp_path / "it-ran"),
    )
    if part == "meta.pt":
        torch.save(payload, folder / part)
    elif part == ".metadata":
        (folder / part).write_bytes(pickle.dumps(payload))
    else:
        torch.save(payload, folder / "more.distcp")
        index = pickle.loads((folder / ".metadata").read_bytes())
        place = next(place for key, place in index.storage_data.items() if key.fqn.endswith(".lr"))
        place.relative_path, place.offset, place.length = "more.distcp", 0, (folder / "more.distcp").stat().st_size
        (folder / ".metadata").write_bytes(pickle.dumps(index))
    assert "is damaged" in fit(f"--ckpt_path={folder}", status=1)
    assert "is damaged" in command("export", folder, "--out", tmp_path / "export", status=1)
    assert not (tmp_path / "it-ran").exists()


@pytest.mark.parametrize(
    ("fault", "status", "advice"),
    [("disk", 1, "checkpoints.keep"), ("memory", 1, "model.update.token_budget"), ("interrupt", 130, "Interrupted")],
)
def test_a_run_that_is_cut_short_says_how_to_go_on(fit, run, unbroken, monkeypatch, fault, status, advice):
    method = toys.callbacks(*toys.crt(window=2, at_latest=3), toys.entry("toys.Fault"))
    monkeypatch.setenv("FAULT", fault)
    output = fit(method, status=status)
    assert advice in output and "The last checkpoint is step-2. To go on" in output
    monkeypatch.delenv("FAULT")
    fit(method, "--ckpt_path=last")
    toys.assert_same_run(run, unbroken)


def test_check_reports_and_leaves_nothing(command, toy_config, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = command("check", "--config", toy_config)
    assert "17 problems" in output and "6 steps of 5 problems" in output and "  | <s> " in output
    assert "many responses hit the cap" in output and not any(tmp_path.iterdir())
    assert '10 held-out questions: expect "cannot tell yet" without' in output
    assert "almost nothing right" in command("check", "--config", toy_config, "--model.grader.answer_format=boxed")


def test_the_guards_noise_is_that_of_its_comparison():
    torch.manual_seed(0)
    rates = torch.rand(3000, 1)
    policy, reference = (torch.rand(3000, count) < rates for count in (8, 2))
    gaps = (policy.double().mean(1) - reference.double().mean(1)).view(-1, 5).mean(1)
    prospects = Prospects.of([toys.rollouts([[1] * 8] * 3000, policy.tolist())], batch_size=5, reference_samples=2)
    assert prospects.guard_noise == pytest.approx(gaps.std().item(), rel=0.08)
    assert any(
        "hardly differ in length" in concern for concern in prospects.concerns(ACCURACY, toys.job().settings.model)
    )
