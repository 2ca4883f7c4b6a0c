"""A LoRA run holds one copy of the frozen weights, as they were published, and computes what float32 would."""

import weakref

import pytest
import torch
from lightning import Callback
from safetensors.torch import load_file

import families
import toys
from crt_lightning import CRTError
from crt_lightning.models import products
from crt_lightning.models.architecture import fingerprint, untied_state
from crt_lightning.models.products import Widened, as_stored, product
from crt_lightning.sampling import ModelSource

CPU = torch.device("cpu")
LORA = ["--model.lora.rank=2", "--model.optimizer.lr=1e-2", "--trainer.max_steps=4"]


@pytest.mark.parametrize("rows", [1, 20, 300])
@pytest.mark.parametrize("has_onednn", [True, False])
def test_a_product_is_the_plain_one(rows, has_onednn, monkeypatch):
    if not has_onednn:
        monkeypatch.setattr(torch.ops, "mkldnn", None)
        monkeypatch.setattr(products, "_onednn_serves", products._onednn_serves.__wrapped__)
    states, weight = torch.randn(rows, 256), torch.randn(300, 256)
    torch.testing.assert_close(product(states, weight), states @ weight.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_widened_weight_computes_in_float32_and_autograd_keeps_no_wide_copy(dtype, monkeypatch):
    monkeypatch.setitem(products._WIDENED_AT_ONCE, "few rows", 3 * 16)
    stored, bias, kept = torch.randn(10, 16).to(dtype), torch.randn(10), []
    states = torch.randn(2, 3, 16, requires_grad=True)

    def outputs_and_gradient(weight):
        outputs = [torch.nn.functional.linear(states, weight, bias), states @ weight[2:7].T, weight.exp()]
        outputs.append(torch.nn.functional.embedding(torch.tensor([3, 1]), weight))
        return outputs, torch.autograd.grad(sum(each.square().sum() for each in outputs), states)

    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        found = outputs_and_gradient(Widened(stored))
    torch.testing.assert_close(found, outputs_and_gradient(stored.float()), rtol=1e-5, atol=1e-4)
    assert {as_stored(each).dtype for each in kept if each.shape == (16, 10)} == {dtype}
    with pytest.raises(RuntimeError, match="cannot be written to"):
        Widened(stored).zero_()


@pytest.mark.parametrize("kind", ["qwen3", "deepseek_v3"])
def test_compact_loading_rounds_nothing_and_lets_go_of_the_files(kind, tmp_path):
    def published(tensors):  # with a few exceptions in float32, as many makers have
        return {
            name: each + 1e-4 if "norm" in name or "bias" in name else each.bfloat16() for name, each in tensors.items()
        }

    families.rewrite_tensors(folder := families.save(kind, tmp_path), published)
    source = ModelSource(str(folder))
    expected = [fingerprint(source.load(dtype)) for dtype in (torch.float32, torch.bfloat16)]
    models = [source.load_compact(dtype) for dtype in (torch.float32, torch.bfloat16)]
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert [fingerprint(model) for model in models] == expected
    assert {as_stored(each).dtype for each in models[0].parameters() if each.ndim > 1} == {torch.bfloat16}


def test_an_export_is_written_a_tensor_at_a_time(tmp_path):
    source, alive, most = ModelSource(str(toys.save(tmp_path / "model", toys.model(num_hidden_layers=8)))), [], 0
    state = untied_state(source.load(torch.float32))

    def weights():
        nonlocal most
        for name, weight in state.items():
            alive.append(weakref.ref(doubled := 2 * weight))
            most = max(most, sum(each() is not None for each in alive))
            yield name, doubled

    (out := tmp_path / "out").mkdir()
    source.save(out, weights(), torch.float32)
    torch.testing.assert_close(load_file(out / "model.safetensors"), {name: 2 * each for name, each in state.items()})
    assert most < len(state) / 3  # a block's are converted together
    with pytest.raises(CRTError, match=r"the model has no model\.norm\.weight"):
        source.save(out, list(state.items())[:-1], torch.float32)


class Storage(Callback):
    """Notes the memory behind the frozen matrices of every model that the run holds."""

    def on_train_batch_end(self, trainer, module, *_):
        models = module.policy, module.models.sampler._model, module.models.kl_weights.model
        frozen = [
            [as_stored(w) for n, w in each.named_parameters() if w.ndim > 1 and "lora" not in n] for each in models
        ]
        Storage.places = [{each.data_ptr() for each in matrices} for matrices in frozen]
        Storage.dtypes = {each.dtype for matrices in frozen for each in matrices}
        Storage.trained = {each.dtype for each in trainer.optimizers[0].param_groups[0]["params"]}


@pytest.mark.slow
@pytest.mark.parametrize("compute", ["float32", "bfloat16"])
def test_trainer_sampler_and_reference_share_the_published_weights(compute, fit, run, tmp_path):
    folder = toys.save(tmp_path / "model", toys.model().bfloat16())
    flags = [f"--model.name={folder}", f"--model.compute_dtype={compute}", "--model.loss.kl_weight=0.1", *LORA]
    fit(*flags, f"--trainer.callbacks+={__name__}.Storage")
    policy, sampler, reference = Storage.places
    assert policy == sampler == reference and len(policy) == 15
    assert (Storage.dtypes, Storage.trained) == ({torch.bfloat16}, {torch.float32})
    rows = toys.metrics(run)
    assert max(row["train/sampler_gap"] for row in rows) < (1e-5 if compute == "float32" else 0.03)
    # The switch comes after step 3, and makes the policy the reference again.
    assert [row["train/kl"] > 0 for row in rows] == [False, True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [LORA, [*LORA, "--trainer.devices=2"], ["--trainer.max_steps=4"]])
def test_a_model_in_bfloat16_trains_as_its_float32_copy_does(flags, toy_config, tmp_path):
    for name, model in {"narrow": toys.model().bfloat16(), "wide": toys.model().bfloat16().float()}.items():
        folders = (
            f"--model.name={toys.save(tmp_path / f'{name}-model', model)}",
            f"--trainer.default_root_dir={tmp_path / name}",
        )
        status, output = toys.finish(toys.start("fit", "--config", toy_config, *folders, *flags))
        assert status == 0, output
    narrow, wide = (toys.weights(tmp_path / name, 4) for name in ("narrow", "wide"))
    torch.testing.assert_close(narrow, wide, rtol=0, atol=1e-4)
    assert (
        max((wide[name] - each).abs().max() for name, each in families.tensors(tmp_path / "wide-model").items()) > 1e-3
    )


@pytest.mark.slow
def test_an_adapter_of_a_mixture_with_shared_experts_loads_again(fit, run, command, tmp_path):
    few = ["--data.val_size=0", "--model.sampling.max_tokens=4", toys.callbacks(toys.entry("toys.Distinct"))]
    fit(f"--model.name={families.save('deepseek_v3', tmp_path / 'model')}", *LORA, *few, "--trainer.max_steps=1")
    command("export", run, f"--out={tmp_path / 'adapter'}", "--adapter", "--dtype=float32")
    found, expected = (
        ModelSource(str(each)).exact_weights() for each in (tmp_path / "adapter", run / "exports/step-1")
    )
    torch.testing.assert_close(found, expected)
