"""Starting from trained weights while the original model stays the reference."""

import json
import shutil

import pytest
import torch

import toys
from crt_lightning.results.store import ModelFolder

pytestmark = pytest.mark.slow

FROZEN = ["--model.optimizer.lr=0", "--trainer.max_steps=1"]
LORA = ["--model.lora.rank=2", "--model.optimizer.lr=0.03"]


def reference_metrics(run):
    return {name: value for name, value in toys.metrics(run)[0].items() if name.startswith("reference/")}


def before(run):
    return json.loads((run / "summary.json").read_text())["before"]


@pytest.mark.parametrize(
    ("start", "flags"), [("", []), ("exports/step-6", []), ("checkpoints/step-6", ["--model.lora.rank=2"])]
)
def test_the_policy_is_the_trained_one_and_the_reference_the_original(start, flags, fit, run, unbroken):
    fit(f"--model.warm_start={unbroken / start}", "--model.reference_cache=false", *flags, *FROZEN)
    torch.testing.assert_close(toys.weights(run, 1), toys.weights(unbroken), rtol=0, atol=0)
    assert reference_metrics(run) == reference_metrics(unbroken)
    assert toys.metrics(run)[0]["policy/entropy"] != toys.metrics(unbroken)[0]["policy/entropy"]
    assert before(run) == before(unbroken)


def test_adapters_are_kept_or_merged(fit, tmp_path):
    fit(*LORA, "--trainer.max_steps=2", into=(first := tmp_path / "first"))
    for name, flags in {"same": LORA, "other": ["--model.lora.rank=3"], "whole": []}.items():
        fit(f"--model.warm_start={first}", "--model.reference_cache=false", *flags, *FROZEN, into=tmp_path / name)
        torch.testing.assert_close(toys.weights(tmp_path / name, 1), toys.weights(first, 2), rtol=0, atol=0)
        assert reference_metrics(tmp_path / name) == reference_metrics(first)


def test_it_resumes_in_either_stage_once_its_start_is_gone(fit, command, run, unbroken, toy_config, tmp_path):
    start = shutil.copytree(unbroken / "checkpoints/step-6", tmp_path / "start")
    flags = [f"--model.warm_start={start}", "--model.reference_cache=false", "--model.group_size=3", *LORA]
    fit(*flags, into=tmp_path / "whole")
    fit(*flags, "--trainer.max_steps=1")
    shutil.rmtree(start)
    fit(*flags, "--trainer.max_steps=4", "--ckpt_path=last")
    fit(*flags, "--ckpt_path=last")
    toys.assert_same_run(run, tmp_path / "whole")
    command("evaluate", run, f"--out={tmp_path / 'out'}", "--samples=1", "--max_tokens=2")
    assert ModelFolder(tmp_path / "out/base").description.location == str(toy_config.with_name("model"))


def test_a_start_that_does_not_belong_to_the_model_is_refused(fit, run, unbroken, tmp_path):
    assert "is no checkpoint, export, or run" in fit(f"--model.warm_start={tmp_path}", status=1)
    trained = f"--model.name={unbroken / 'exports/step-6'}"
    assert "was not trained from these weights" in fit(trained, f"--model.warm_start={unbroken}", status=1)
    wider = toys.save(tmp_path / "wider", toys.model(intermediate_size=64))
    assert "of the shape that" in fit(f"--model.warm_start={wider}", status=1)
    assert not run.exists()


def test_naming_an_export_as_the_model_is_warned_about(fit, unbroken):
    assert "give the export as model.warm_start" in fit(f"--model.name={unbroken / 'exports/step-6'}", *FROZEN)
