"""Which models get the fast paths is found by running them."""

import pytest
import torch

import families
import toys
from crt_lightning.models.attention import takes_layouts, use_own_attention
from crt_lightning.models.lean_layers import has_plain_head, use_lean_layers
from crt_lightning.models.source import ModelSource


def is_standard(model):
    use_own_attention(model)
    return takes_layouts(model)


@pytest.mark.parametrize("kind", ["gemma3", "mixtral", "deepseek_v3"])
def test_a_standard_decoder_is_still_the_same_model_when_it_is_called_plainly(kind):
    model, ids = families.model(kind), torch.arange(24).view(2, 12)
    inputs = [{}, {"attention_mask": (ids % 12 > 2).long()}]
    expected = [model(ids, **each).logits for each in inputs]
    assert is_standard(model)
    torch.testing.assert_close([model(ids, **each).logits for each in inputs], expected)


@pytest.mark.parametrize("kind", ["llama4", "gemma2", "gpt_oss", "phi3", "qwen3_next"])
def test_chunks_caps_sinks_changing_tables_and_recurrence_keep_the_plain_path(kind, capsys):
    assert not is_standard(families.model(kind)) and "warning" not in capsys.readouterr().err


def test_a_leak_between_tokens_is_found_however_small():
    model = toys.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-9 * output.cumsum(1))
    assert not is_standard(model)


def test_a_model_that_ignores_the_positions_it_is_given_is_found():
    model = toys.model()
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, given, named: ((given[0], torch.arange(given[0].shape[1])[None]), {}), with_kwargs=True
    )
    assert not is_standard(model)


@pytest.mark.parametrize(("kind", "replaced"), [("qwen3", ["Qwen3MLP", "Qwen3RMSNorm"]), ("gemma2", [])])
def test_only_layers_that_compute_the_same_are_made_lean(kind, replaced):
    use_lean_layers(model := families.model(kind))  # Gemma's norm adds 1 to its weight, and its gate is a GELU
    assert sorted({type(layer).__name__ for layer in model.modules() if "forward" in vars(layer)}) == replaced
    assert has_plain_head(model) == bool(replaced)  # and it caps its logits


@pytest.mark.parametrize("load", ["load", "load_compact"])
def test_no_kernel_from_the_hub_takes_the_place_of_a_layer(load, tmp_path):
    """Transformers 5.25 applies them in `train` unless it is told not to. tests/wheel runs this with the newest."""
    model = getattr(ModelSource(str(toys.save(tmp_path / "model"))), load)(torch.float32)
    use_lean_layers(model)
    lean = {name: layer.forward for name, layer in model.named_modules() if "forward" in vars(layer)}
    model.eval().train()
    assert lean and not model.use_kernels
    assert {name: vars(model.get_submodule(name)).get("forward") for name in lean} == lean
