"""What a GPU would meet, as far as a CPU can show it."""

import sys
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning import Callback

import toys
import trial
from crt_lightning import CRTError
from crt_lightning.base import devices
from crt_lightning.base.devices import memory_shortage
from crt_lightning.base.memory import Memory
from crt_lightning.grpo.examples import Example
from crt_lightning.grpo.log_probs import response_log_probs
from crt_lightning.grpo.packing import collate
from crt_lightning.models import attention
from crt_lightning.models.attention import use_own_attention
from crt_lightning.models.lean_layers import use_sliced_head
from crt_lightning.sampling import ModelSource, TorchSampler, VLLMSampler, memory_budget
from crt_lightning.sampling.memory_budget import GIB, ModelSize, Training, plan_memory
from crt_lightning.settings.update import UpdateSettings
from crt_lightning.training.configured import parse

pytestmark = pytest.mark.slow

CUDA = torch.device("cuda")
LONGEST = 2048 + 4096


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    trial.backbone_config().save_pretrained(folder := tmp_path_factory.mktemp("backbone"))
    return ModelSource(str(folder))


@pytest.fixture
def planned(backbone, monkeypatch):
    """The engine's arguments for a shipped config, on a card with so much memory."""

    def plan(card_gib, config, *flags):
        monkeypatch.setattr(
            memory_budget, "memory_of", lambda _: Memory(int((card_gib - 0.5) * GIB), int(card_gib * GIB))
        )
        module = parse(["--model.lora.rank=null", f"--config={config}", *flags])[0].model
        plan_memory(backbone, torch.bfloat16, CUDA, [module.sampler], LONGEST, Training(module.update, module.lora))
        return module.sampler._default_arguments(backbone, torch.bfloat16, CUDA)

    return plan


def test_the_trial_passes_at_its_toy_size(tmp_path):
    status, output = toys.finish(toys.start_script(trial.__file__, "--size=toy", f"--folder={tmp_path}"))
    assert status == 0 and "Switching to Stage II" in output and "Resuming after step 2" in output, output
    assert "\nPassed" in output and not any(tmp_path.iterdir())


def test_the_trial_fails_when_the_sampler_misses_the_updates(command, tmp_path, monkeypatch):
    def in_this_process(self, name, *args):
        with chdir(self.folder):
            command(*args)

    monkeypatch.setattr(trial.Trial, "_command", in_this_process)
    monkeypatch.setattr(TorchSampler, "load_weights", lambda self, weights: None)
    monkeypatch.setattr(TorchSampler, "sleep", lambda self: None)
    monkeypatch.setattr(trial, "chosen_accelerator", lambda _: "cpu")
    monkeypatch.setattr(sys, "argv", ["trial.py", f"--folder={tmp_path}"])
    with pytest.raises(SystemExit, match="FAILED: in step 2 the sampler's log-probabilities"):
        trial.main()


def test_the_trials_model_has_the_backbones_size(backbone):
    assert ModelSize.of(backbone, torch.bfloat16).weights == 1_777_088_000


def test_the_lora_config_fits_the_smallest_card_of_24_gb(planned, capsys):
    arguments = planned(22, "deepseek-1.5b-lora")
    assert capsys.readouterr().err == "" and arguments["kv_cache_memory_bytes"] == 8 * GIB


def test_the_cache_gets_its_usual_share_or_what_is_left_and_sets_the_number_of_sequences(planned):
    large, small = planned(79, "deepseek-1.5b"), planned(39.5, "deepseek-1.5b")
    assert large["kv_cache_memory_bytes"] == int(0.4 * 79 * GIB) and small["kv_cache_memory_bytes"] == 12.5 * GIB
    assert small["max_num_seqs"] == 12.5 * GIB // (4096 * 28 * 2 * 2 * 128 * 2)
    assert planned(180, "deepseek-1.5b")["max_num_seqs"] == 512


def test_what_cannot_fit_is_refused_with_what_would(planned):
    with pytest.raises(CRTError, match=r"would fit with LoRA \(model.lora.rank 32\); or with 2 GPUs"):
        planned(23.5, "deepseek-1.5b")
    with pytest.raises(CRTError, match="would fit with the sampler's cache_gib null"):
        planned(79, "deepseek-1.5b", "--model.sampler.cache_gib=60")
    with pytest.raises(CRTError, match="needs a larger GPU"):
        planned(4, "deepseek-1.5b-lora")


def test_too_many_activations_make_the_passes_smaller_and_then_recomputed(planned, capsys):
    planned(79, "deepseek-1.5b", "--model.update.activation_checkpointing=false")
    assert "takes up to 8,192 tokens\n" in capsys.readouterr().out
    planned(47, "deepseek-1.5b", "--model.update.activation_checkpointing=false")
    assert "takes up to 16,384 tokens, and recomputes its activations" in capsys.readouterr().out


def test_what_only_the_estimates_exceed_gives_a_warning(planned, capsys):
    planned(32, "deepseek-1.5b")
    assert "memory may run out" in capsys.readouterr().err


def test_a_sampler_that_stays_awake_counts_in_the_update(backbone, monkeypatch):
    needs, samplers = [], [TorchSampler(), TorchSampler()]
    monkeypatch.setattr(memory_budget, "memory_of", lambda _: Memory(80 * GIB, 80 * GIB))
    monkeypatch.setattr(memory_budget, "_announce", lambda budget, asked: needs.append(budget.in_update))
    for awake in (None, samplers[0]):
        plan_memory(
            backbone, torch.bfloat16, CUDA, samplers, LONGEST, Training(UpdateSettings(1, LONGEST, True)), awake=awake
        )
    assert needs[1] - needs[0] == 2 * 1_777_088_000


def test_a_run_is_refused_before_its_weights_are_loaded(fit, run, monkeypatch):
    monkeypatch.setattr(memory_budget, "memory_of", lambda _: Memory(1000, 1000))
    monkeypatch.setattr(ModelSource, "load", lambda *_: pytest.fail("the model was loaded"))
    assert "this machine has 0.0 GiB free" in fit(status=1) and not run.exists()


def test_the_estimate_of_activations_is_near_what_autograd_keeps(tmp_path):
    shape = {"hidden_size": 192, "intermediate_size": 1120, "num_attention_heads": 12, "num_key_value_heads": 2}
    source = ModelSource(str(toys.save(tmp_path, toys.model("qwen2", **shape))))
    model, kept, tokens = source.load(torch.bfloat16), {}, 200
    use_own_attention(model)
    use_sliced_head(model)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    row = Example.sampled(np.zeros(1, np.int64), toys.rollouts([[tokens]], [[1]]).responses[0][0], 1.0)

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        response_log_probs(model, collate([row], True, model.device), 1.0)
    measured = sum(tensor.untyped_storage().nbytes() for place, tensor in kept.items() if place not in weights)
    size = ModelSize.of(source, torch.bfloat16)
    assert tokens * size.blocks * size.block_activations_a_token == pytest.approx(measured, rel=0.15)


class Unused(Callback):
    """Takes one weight's gradient away, as happens to an expert that no token chose."""

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        pl_module.policy.model.norm.weight.grad = None


def test_adams_state_exists_before_a_weights_first_gradient_so_the_run_resumes(fit):
    unused = f"--trainer.callbacks+={__name__}.Unused"
    fit(unused, "--trainer.max_steps=1")
    assert "step 2/2" in fit(unused, "--trainer.max_steps=2", "--ckpt_path=last")


def test_vllms_lack_of_memory_is_recognised():
    assert memory_shortage(RuntimeError("CUDA Error: out of memory at /workspace/csrc/cumem_allocator.cpp:139"))
    assert not memory_shortage(RuntimeError("CUDA error: an illegal memory access was encountered"))


def test_an_engine_is_woken_before_it_is_dropped():
    sampler, calls = VLLMSampler(), []
    sampler._llm = SimpleNamespace(sleep=lambda level: calls.append("sleep"), wake_up=lambda: calls.append("wake"))
    sampler._is_asleep = False
    sampler.sleep()
    sampler.close()
    sampler.close()
    assert calls == ["sleep", "wake"]


@pytest.mark.parametrize("rank", [0, 1])
def test_one_ranks_failure_is_printed_and_waits_for_no_other(rank, toy_config, run):
    settings = ["--model.sampler=toys.NeverCloses", "--trainer.callbacks+=toys.Fault", "--trainer.devices=2"]
    fault = {"FAULT": "memory", "FAULTY_RANK": str(rank)}
    process = toys.start("fit", "--config", toy_config, f"--trainer.default_root_dir={run}", *settings, env=fault)
    status, output = toys.finish(process, deadline=300)
    assert status != 0 and "error: the host is out of memory" in output


def test_cudnns_attention_is_turned_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    devices.prepare_device(CUDA)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("visible", "warns"), [("0", True), ("", False)])
def test_a_card_that_torch_cannot_use_is_named(visible, warns, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(Path, "glob", lambda self, pattern: iter([Path("/dev/nvidia0")]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.chosen_accelerator("auto") == "cpu"
    assert ("GPU that torch cannot use" in capsys.readouterr().err) == warns


def test_float32_on_a_gpu_repeats_the_keys_and_gives_the_same_attention(monkeypatch):
    query, key, value = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)
    expected, attend, shared = (
        attention.causal_attention(query, key, value, 0.3, None),
        attention.scaled_dot_product_attention,
        [],
    )
    monkeypatch.setattr(attention, "_on_gpu", lambda _: True)
    monkeypatch.setattr(
        attention,
        "scaled_dot_product_attention",
        lambda *args, **how: shared.append(how["enable_gqa"]) or attend(*args, **how),
    )
    torch.testing.assert_close(attention.causal_attention(query, key, value, 0.3, None), expected)
    attention.causal_attention(query.bfloat16(), key.bfloat16(), value.bfloat16(), 0.3, None)
    assert shared == [False, True]
