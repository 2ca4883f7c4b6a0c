"""Low-rank adapters. peft adds them; samplers and exports get them merged into plain weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from crt_lightning._errors import CRTError, require


@dataclass(frozen=True)
class LoraSettings:
    """Train adapters in place of the whole model. They want about ten times the learning rate.

    Args:
        rank: The adapters' rank. null trains the whole model.
        alpha: An adapter's output is scaled by alpha / rank.
        target_modules: Names of the linear layers to adapt. null is all but the output head.
    """

    rank: int | None = None
    alpha: int = 32
    target_modules: list[str] | None = None

    def __post_init__(self) -> None:
        require(self.rank is None or self.rank >= 1, "model.lora.rank must be at least 1, or null")
        require(self.alpha > 0, "model.lora.alpha must be above 0")
        require(self.rank or not self.target_modules, "model.lora.target_modules has no effect without a rank")


def add_adapters(model: PreTrainedModel, settings: LoraSettings) -> None:
    if not settings.rank:
        return
    try:
        import peft
    except ModuleNotFoundError as error:
        raise CRTError("model.lora needs peft: install this package with its `lora` extra") from error
    layers = {
        name: name.rpartition(".")[2]
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer is not model.get_output_embeddings()
    }
    kinds = sorted(set(layers.values()))
    require(kinds, "model.lora: this model has no nn.Linear layer to adapt")
    wanted = settings.target_modules or kinds
    require(set(wanted) <= set(kinds), f"model.lora.target_modules: choose from {', '.join(kinds)}")
    targets = [name for name, kind in layers.items() if kind in wanted]
    config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=targets)
    peft.inject_adapter_in_model(config, model)


def merged(
    state: Mapping[str, Tensor], settings: LoraSettings, dtype: torch.dtype, read: Callable[[Tensor], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """The weights of the plain model that `state` amounts to, one at a time. `read` makes a tensor whole."""
    for name, weight in state.items():
        layer = name.removesuffix(".base_layer.weight")
        if settings.rank and layer != name:
            down, up = (read(state[f"{layer}.lora_{side}.default.weight"]) for side in "AB")
            yield f"{layer}.weight", torch.addmm(read(weight), up, down, alpha=settings.alpha / settings.rank).to(dtype)
        elif not (settings.rank and ".lora_" in name):
            yield name.replace(".base_layer.", "."), read(weight.to(dtype) if weight.is_floating_point() else weight)
