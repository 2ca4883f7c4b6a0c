"""Adapters, and checkpoints as Hugging Face folders."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import toys
from crt_lightning import evaluate, export, report
from crt_lightning.cli import main
from crt_lightning.models.source import ModelSource
from toys import Spy

pytestmark = pytest.mark.slow

LORA = ("--model.lora.rank=2", "--model.optimizer.lr=1e-2", "--trainer.callbacks+=toys.Spy")


def test_adapters_are_all_that_trains_and_the_export_holds_them_merged(fit, run):
    fit(*LORA, "--model.lora.target_modules=[q_proj, v_proj]")
    first, exported = toys.model(), AutoModelForCausalLM.from_pretrained(run / "exports/step-6")
    changed = {name for name, weight in exported.named_parameters() if not weight.equal(first.get_parameter(name))}
    assert changed == {f"model.layers.{n}.self_attn.{kind}_proj.weight" for n in (0, 1) for kind in "qv"}
    ids = torch.tensor([[0, 4, 5, 7]])
    torch.testing.assert_close(exported(ids).logits, Spy.module.policy(ids).logits)
    assert max(row["train/sampler_gap"] for row in toys.metrics(run)) < 1e-5


@pytest.mark.parametrize("step", [2, 4])
def test_a_run_with_adapters_resumes_exactly(step, fit, run, tmp_path):
    fit(*LORA, into=tmp_path / "unbroken")
    fit(*LORA, f"--trainer.max_steps={step}")
    fit(*LORA, "--ckpt_path=last")
    toys.assert_same_run(run, tmp_path / "unbroken")


def test_a_layer_that_the_model_lacks_is_named(fit):
    assert "choose from down_proj" in fit(*LORA, "--model.lora.target_modules=[c_attn]", status=1)


def test_a_checkpoint_exports_without_the_model_that_it_came_from(fit, run, tmp_path):
    fit(f"--model.name={toys.save(tmp_path / 'base')}", "--export.every_n_steps=2")
    assert sorted(path.name for path in (run / "exports").iterdir()) == ["step-2", "step-4", "step-6"]
    shutil.rmtree(tmp_path / "base")
    toys.assert_exports_as(run / "checkpoints/step-2", toys.weights(run, 2), tmp_path / "out")
    assert main(["export", str(run), f"--out={tmp_path / 'last'}"]) == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "last")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert exported.lm_head.weight.equal(toys.weights(run)["model.embed_tokens.weight"].bfloat16())


def test_export_overwrites_nothing_and_names_what_is_no_checkpoint(unbroken, tmp_path, capsys):
    (tmp_path / "mine.txt").write_text("mine")
    assert main(["export", str(unbroken), f"--out={tmp_path}"]) == 1
    assert main(["export", str(tmp_path), f"--out={tmp_path / 'out'}"]) == 1
    errors = capsys.readouterr().err
    assert "is not empty" in errors and "is not a checkpoint" in errors
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_a_lack_of_memory_while_exporting_is_not_blamed_on_the_disk(fit, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr("crt_lightning.callbacks.upkeep.saving.ModelFiles.export", fail)
    message = fit("--trainer.max_steps=1", status=1)
    assert "CUDA out of memory" in message and "Free some space" not in message


def test_an_adapter_is_what_peft_loads_and_equals_the_merged_model(fit, run, unbroken, command, tmp_path):
    fit(*LORA, "--trainer.max_steps=2")
    export(run, tmp_path / "adapter", adapter=True, dtype="float32")
    adapted, ids = peft.PeftModel.from_pretrained(toys.model(), tmp_path / "adapter"), torch.tensor([[0, 4, 5, 7]])
    torch.testing.assert_close(adapted(ids).logits, Spy.module.policy(ids).logits)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == "model"
    merged = ModelSource(str(tmp_path / "adapter")).load(torch.float32)  # it finds the base from any folder
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits)
    assert not torch.allclose(adapted(ids).logits, toys.model()(ids).logits, atol=1e-3)
    assert "a LoRA adapter" in (tmp_path / "adapter/README.md").read_text()
    assert "trained the whole model" in command("export", unbroken, "--adapter", f"--out={tmp_path}/no", status=1)
    assert not (tmp_path / "no").exists()


def test_a_report_chooses_the_step_and_goes_into_the_card(fit, run, unbroken, command, tmp_path):
    (base := toys.save(tmp_path / "base")).joinpath("README.md").write_text("---\nlicense: mit\n---\nTheir terms.")
    fit(
        f"--model.name={base}", "--export.every_n_steps=2", "--trainer.max_steps=4", "--data.user_prompt=``` {question}"
    )
    page = report(evaluate(run, tmp_path / "results", steps=2, samples=2, max_tokens=6), tmp_path / "r.html")
    flags = [f"--report={tmp_path}/r.html", f"--out={tmp_path}/out"]
    assert "chose none of the run's steps" in command("export", run, *flags, status=1)
    assert "none of the report's candidates" in command("export", run / "exports/step-4", *flags, status=1)
    assert "none of the report's candidates" in command("export", unbroken / "checkpoints/step-2", *flags, status=1)
    verdict = page.files[0].with_suffix(".verdict.json")
    verdict.write_text(json.dumps(json.loads(verdict.read_text()) | {"decision": "ship this"}))
    shutil.rmtree(run / "checkpoints/step-2")
    assert "Exported step 2" in command("export", run, *flags, "--dtype=float32")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), toys.weights(run, 2), rtol=0, atol=0)
    card = (tmp_path / "out/README.md").read_text()
    for part in (page.verdict[:30], "| run step 2 |", "license: mit", "StageSwitch(", "``````\n``` {question}\n``````"):
        assert part in card
    assert "temperature 0.8" in card and str(tmp_path) not in card
    assert (tmp_path / "out/BASE_MODEL.md").read_text().endswith("Their terms.")
