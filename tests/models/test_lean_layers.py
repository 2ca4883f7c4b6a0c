import pytest
import torch

import toys
from crt_lightning.models.lean_layers import use_lean_layers


def gradients_and_bytes_kept(kind, dtype, lean):
    model, kept = toys.model(kind), {}
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)  # norms begin as ones
    model.to(dtype)
    if lean:
        use_lean_layers(model)

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    ids = torch.randint(8, (8, 32), generator=generator)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model(ids, labels=ids).loss
    loss.backward()
    return [weight.grad.float() for weight in model.parameters()], sum(kept.values())


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral"])
def test_the_gradient_is_the_stock_one_from_fewer_activations(kind):
    stock, lean = (gradients_and_bytes_kept(kind, torch.float32, lean) for lean in (False, True))
    torch.testing.assert_close(lean[0], stock[0], rtol=1e-4, atol=1e-5)
    assert lean[1] < 0.9 * stock[1]


def test_in_bfloat16_it_is_as_near_the_exact_gradient_as_the_stock_layers():
    exact, _ = gradients_and_bytes_kept("qwen3", torch.float32, False)

    def error(lean):
        rounded, _ = gradients_and_bytes_kept("qwen3", torch.bfloat16, lean)
        return sum((first - second).square().sum() for first, second in zip(rounded, exact, strict=True)).sqrt()

    assert error(lean=True) < 1.5 * error(lean=False)
