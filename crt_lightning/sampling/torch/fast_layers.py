"""Linear layers for decoding: the fastest product for a few rows, and an adapter beside it.

An adapter is not merged, since that would take a second copy of the weights, and 16 bits would round much of it away.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from crt_lightning.models.lora import Adapter
from crt_lightning.models.products import product


def use_decoding_products(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.forward = _Product(layer)  # type: ignore[assignment, method-assign]


def can_adapt(model: nn.Module, adapter: Adapter) -> bool:
    return all(isinstance(model.get_submodule(name).forward, _Product) for name in adapter.by_layer())


def adapt(model: nn.Module, adapter: Adapter | None) -> None:
    """Put a copy of it on the model, in place of any other."""
    pairs = adapter.by_layer() if adapter else {}
    for name, layer in model.named_modules():
        if isinstance(layer.forward, _Product):
            layer.forward.adapt(pairs.get(name, ()), adapter.settings.scale if adapter else 0.0)


@dataclass
class _Product:
    layer: nn.Linear
    adapter: list[Tensor] | None = None
    scale: float = 0.0

    def adapt(self, halves: Sequence[Tensor], scale: float) -> None:
        weight = self.layer.weight
        self.adapter, self.scale = [half.to(weight.device, weight.dtype, copy=True) for half in halves], scale

    def __call__(self, states: Tensor) -> Tensor:
        rows, bias = states.reshape(-1, states.shape[-1]), self.layer.bias
        outputs = product(rows, self.layer.weight)
        if self.adapter:
            down, up = self.adapter
            outputs.addmm_(product(rows, down), up.T, alpha=self.scale)
        return (outputs if bias is None else outputs.add_(bias)).view(*states.shape[:-1], -1)
