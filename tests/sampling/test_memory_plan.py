"""The plan on a CPU. tests/gpu/test_gpu_path.py has the plan on a GPU."""

import pytest
import torch
from transformers import AutoConfig

from crt_lightning import CRTError
from crt_lightning.base import memory
from crt_lightning.base.memory import Memory, memory_of
from crt_lightning.sampling import ModelSource, TorchSampler, memory_budget
from crt_lightning.sampling.memory_budget import GIB, Training, plan_memory
from crt_lightning.settings.update import LoraSettings, UpdateSettings

CPU = torch.device("cpu")
LORA = Training(UpdateSettings(), LoraSettings(8))


@pytest.mark.parametrize(
    ("own", "folder", "limit_file", "stat", "unlimited"),
    [
        ("0::/job/step", "", "memory.max", "anon 300\nfile 5000\nshmem 20", "max"),
        ("4:memory:/job/step\n3:cpu:/", "memory", "memory.limit_in_bytes", "total_rss 320\ntotal_cache 5000", 2**63),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limit_of_any_enclosing_control_group_counts(
    own, folder, limit_file, stat, unlimited, tmp_path, monkeypatch
):
    (tmp_path / "own").write_text(own)
    for group, limit in {"job": 1000, "job/step": unlimited}.items():
        (tmp_path / folder / group).mkdir(parents=True)
        (tmp_path / folder / group / limit_file).write_text(f"{limit}\n")
        (tmp_path / folder / group / "memory.stat").write_text(stat)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory_of(CPU) == Memory(free=680, whole=1000)


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """For a model with the shape of SmolLM3-3B and no weights at all."""
    AutoConfig.for_model("smollm3", dtype="bfloat16").save_pretrained(tmp_path)

    def plan(gib, training, longest=1024, dtype=torch.float32):
        monkeypatch.setattr(memory_budget, "memory_of", lambda _: Memory(gib * GIB, gib * GIB))
        update = plan_memory(ModelSource(str(tmp_path)), dtype, CPU, [sampler := TorchSampler()], longest, training)
        return update, sampler._cache_bytes(CPU) / GIB

    return plan


def test_full_fine_tuning_that_cannot_fit_is_refused_and_lora_is_named(planned):
    with pytest.raises(CRTError, match=r"has 23.0 GiB free, and needs up to \d\d.* would fit with LoRA \(model.lora"):
        planned(23, Training(UpdateSettings()))


def test_the_passes_and_the_cache_are_sized_to_fit(planned, capsys):
    assert planned(128, LORA)[0] == UpdateSettings()
    assert planned(23, LORA, dtype=torch.bfloat16) == (UpdateSettings(token_budget=2048), 23 / 4)
    update, cache = planned(10, LORA)
    assert update.activation_checkpointing and cache == 2.5
    assert capsys.readouterr().err == ""


def test_evaluation_counts_the_weights_as_they_are_stored(planned):
    assert planned(8, None)[1] == 1
    with pytest.raises(CRTError, match="needs more memory or a smaller model"):
        planned(5, None)
    with pytest.raises(CRTError, match="max_tokens lower by"):
        planned(8, None, longest=32768)


@pytest.mark.slow
def test_evaluate_is_refused_before_the_weights_load(command, toy_config, tmp_path, monkeypatch):
    monkeypatch.setattr(memory_budget, "memory_of", lambda _: Memory(1000, 1000))
    monkeypatch.setattr(ModelSource, "load", lambda *_: pytest.fail("the model was loaded"))
    given = toy_config.with_name("model"), "--benchmarks", toy_config.with_name("val.jsonl"), "--max_tokens=4"
    assert "this machine has 0.0 GiB free" in command("evaluate", *given, f"--out={tmp_path}/out", status=1)
