"""The paper's three configs, on shrunken random models of the same architectures."""

import json

import pytest
from transformers import AutoModelForCausalLM

import toys
from crt_lightning.cli import main
from crt_lightning.grading import Attempt, Verdict

pytestmark = pytest.mark.slow

TURNS = "{% for message in messages %} {{ message.content }}{% endfor %}"
# R1-Distill's template writes a BOS and opens the reasoning. Qwen3's opens none, or writes an empty one.
R1 = "{{ bos_token }}" + TURNS + "{{ ' <think>\n' if add_generation_prompt }}"
QWEN3 = TURNS + "{{ ' <think>\n\n</think>\n\n' if enable_thinking is defined and enable_thinking is false }}"
MODELS = {
    "deepseek-1.5b": ("qwen2", False, R1, "<think>\n"),
    "deepseek-7b": ("qwen2", False, R1, "<think>\n"),
    "qwen3-4b": ("qwen3", True, QWEN3, "</think>\n\n"),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_config_holds_table_5(name, tmp_path):
    settings = toys.config(f"--config={name}")
    model, data, trainer = settings["model"], settings["data"], settings["trainer"]
    adamw = {"lr": 1e-6, "betas": [0.9, 0.999], "weight_decay": 0.01, "max_grad_norm": 1}
    assert model["optimizer"] == adamw | {"warmup_steps": 0, "schedule": "constant"}
    assert model["sampling"] == {"max_tokens": 4096, "temperature": 0.6, "top_p": 1}
    assert [model["serving"][name] for name in ("temperature", "top_p", "top_k")] == [0.6, 0.95, 0]
    assert (model["group_size"], model["loss"]["clip_low"], model["loss"]["clip_high"]) == (16, 0.2, 0.2)
    assert (data["datasets"], data["batch_size"], data["max_prompt_tokens"]) == (["gsm8k", "math"], 128, 2048)
    assert trainer["max_epochs"] == 1
    assert trainer["callbacks"][0]["init_args"] == {"epsilon": 0, "delta": 0, "tau": 0}


@pytest.mark.parametrize("name", MODELS)
def test_the_config_trains_through_the_switch(name, toy_config, tmp_path, run):
    kind, tied, template, prompt_end = MODELS[name]
    model = toys.model(kind, tie_word_embeddings=tied, vocab_size=288, max_position_embeddings=512)
    overrides = {
        "model": {
            "name": str(toys.save(tmp_path / "model", model, toys.byte_tokenizer(template))),
            "sampler": "TorchSampler",
            "sampling": {"max_tokens": 12},
        },
        "data": {"train_files": str(toy_config.with_name("train.jsonl")), "batch_size": 5},
        "trainer": {"accelerator": "cpu", "callbacks": [*toys.crt(at_latest=2), toys.entry("toys.Spy")]},
    }
    flags = [f"--{key}={json.dumps(value)}" for key, value in overrides.items()]
    assert main(["fit", f"--config={name}", *flags, f"--trainer.default_root_dir={run}"]) == 0
    assert [row["crt/stage"] for row in toys.metrics(run)] == [1, 1, 2]
    exported = AutoModelForCausalLM.from_pretrained(run / "exports/step-3")
    assert (exported.lm_head.weight is exported.model.embed_tokens.weight) == tied

    problem = toys.Spy.batches[0].problems[0]
    assert problem.prompt.endswith(prompt_end)
    assert problem.prompt_ids.count(toys.BOS) == (template == R1)
    boxed = f"\\boxed{{{problem.gold}}}"
    attempts = [Attempt(problem.gold, text, problem.prompt) for text in (f"so </think> {boxed}", boxed)]
    unclosed = Verdict.NO_ANSWER if template == R1 else Verdict.CORRECT
    assert toys.Spy.module.settings.grader.grade(attempts) == [Verdict.CORRECT, unclosed]


def test_a_missing_vllm_is_named_before_any_data_is_read(fit, monkeypatch):
    monkeypatch.setattr("crt_lightning.sampling.vllm.engine.find_spec", lambda name: None)
    assert fit("--model.sampler=VLLMSampler", status=1).startswith("error: VLLMSampler needs vLLM")
