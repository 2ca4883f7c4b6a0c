"""Low-rank adapters. peft adds them; exports and most samplers get them merged into plain weights."""

import shutil
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from crt_lightning.base.console import tracked
from crt_lightning.base.devices import memory_shortage
from crt_lightning.base.errors import CRTError, require
from crt_lightning.models.architecture import text_blocks, text_layers, tied_weights
from crt_lightning.settings.update import LoraSettings

ADAPTER_CONFIG = "adapter_config.json"
_MERGE_TOLERANCE = 1e-3  # of the logits' spread, in float32
# Their kernels read the weight of out_proj and never call the layer, so peft refuses to adapt it.
_MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


@dataclass(frozen=True)
class Adapter:
    """A model's adapters, whole, under the names that they have in training."""

    weights: Mapping[str, Tensor]
    settings: LoraSettings

    def by_layer(self) -> dict[str, tuple[Tensor, ...]]:
        """The matrix that projects down, and the one that projects up."""
        layers = {name.partition(".lora_")[0] for name in self.weights}
        return {name: tuple(self.weights[f"{name}.lora_{side}.default.weight"] for side in "AB") for name in layers}

    def save(self, folder: Path) -> None:
        save_adapter(folder, self.weights, self.settings, "", torch.float32)


def choose_trained_weights(model: PreTrainedModel, settings: LoraSettings) -> None:
    """Add any adapters, and freeze whatever text does not pass through, its adapters included."""
    if settings.rank:
        _add_adapters(model, settings)
    reached = {weight for layer in text_layers(model) for weight in layer.parameters(recurse=False)}
    for weight in set(model.parameters()) - reached:
        weight.requires_grad_(False)
    trains = any(weight.requires_grad for weight in reached)
    require(trains or not settings.rank, "model.lora.target_modules: the text model has none of these layers")


def _add_adapters(model: PreTrainedModel, settings: LoraSettings) -> None:
    peft, head = _peft("model.lora"), model.get_output_embeddings()
    parts = text_blocks(model)[-settings.top_blocks :] if settings.top_blocks else [model]
    allowed = {layer for part in parts for layer in part.modules()} - {head}
    layers = {
        name: name.rpartition(".")[2]
        for name, layer in model.named_modules()
        # Some routers derive from it, and return more than its product.
        if isinstance(layer, nn.Linear) and layer in allowed and "Router" not in type(layer).__name__
    }
    kinds = sorted(set(layers.values()) - ({"out_proj"} if model.config.model_type in _MAMBA_TYPES else set()))
    require(kinds, "model.lora: this model has no nn.Linear layer to adapt")
    wanted = settings.target_modules or kinds
    require(set(wanted) <= set(kinds), f"model.lora.target_modules: choose from {', '.join(kinds)}")
    targets = [name for name, kind in layers.items() if kind in wanted]
    config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=targets)
    peft.inject_adapter_in_model(config, model)


def frozen_under_adapters(model: nn.Module) -> set[str]:
    """The names of the weights that are still the base model's."""
    return {name for name, _ in model.named_parameters(remove_duplicate=False) if ".lora_" not in name}


def merged(
    state: Mapping[str, Tensor],
    settings: LoraSettings,
    dtype: torch.dtype,
    read: Callable[[Tensor], Tensor],
    unrounded: Container[str] = (),
    title: str = "gathering the weights",
) -> Iterator[tuple[str, Tensor]]:
    """The weights of the plain model that `state` amounts to, one at a time. `read` makes a tensor whole."""
    for name, weight in tracked([*state.items()], title, lambda entry: entry[1].numel()):
        layer = name.removesuffix(".base_layer.weight")
        if settings.rank and layer != name:
            down, up = (read(state[f"{layer}.lora_{side}.default.weight"]) for side in "AB")
            whole = torch.addmm(read(weight).to(up.dtype), up, down, alpha=settings.scale)
            yield f"{layer}.weight", whole.to(dtype)
        elif not (settings.rank and ".lora_" in name):
            is_rounded = weight.is_floating_point() and name not in unrounded
            yield name.replace(".base_layer.", "."), read(weight.to(dtype) if is_rounded else weight)


def for_export(
    state: Mapping[str, Tensor], settings: LoraSettings, dtype: torch.dtype, read: Callable[[Tensor], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Vectors are not rounded until they are saved, since some models store them more exactly than the rest."""
    vectors = {name for name, weight in state.items() if weight.ndim < 2}
    return merged(state, settings, dtype, read, vectors, "exporting")


def save_adapter(
    folder: Path, state: Mapping[str, Tensor], settings: LoraSettings, base: str, dtype: torch.dtype
) -> None:
    """As PEFT would save it. `base` is the folder or the Hub id of the model that it adapts."""
    weights = {name.replace(".default.", "."): weight.to(dtype) for name, weight in state.items() if ".lora_" in name}
    # Given only `up_proj`, PEFT would look for adapters of a mixture's routed experts too.
    layers = sorted({name.partition(".lora_")[0] for name in weights})
    shape = {"r": settings.rank, "lora_alpha": settings.alpha, "target_modules": layers}
    _peft("--adapter").LoraConfig(**shape, base_model_name_or_path=base, task_type="CAUSAL_LM").save_pretrained(folder)
    file = folder / "adapter_model.safetensors"
    save_file({f"base_model.model.{name}": weight for name, weight in weights.items()}, file, {"format": "pt"})
    shutil.copymode(folder / ADAPTER_CONFIG, file)  # it is written for its owner alone, and a server may be another


def names_multimodal_layers(adapter: str) -> bool:
    """Whether the adapter was trained on a whole multimodal model, and not on its text model alone."""
    return any(
        "language_model." in name for name in _peft(f"the adapter {adapter}").load_peft_weights(adapter, device="cpu")
    )


@torch.no_grad()
def merge_adapter(base: PreTrainedModel, adapter: str) -> PreTrainedModel:
    """`adapter` is the folder or the Hub id of one that PEFT saved."""
    peft, tied = _peft(f"the adapter {adapter}"), tied_weights(base)
    problem = f"model.name: the adapter {adapter} cannot be merged here. Merge it first, and name the result"
    try:
        adapted = peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu", strict_adapter_check="error")
        ids = torch.arange(8)[None] % base.config.get_text_config().vocab_size
        expected = adapted.eval()(input_ids=ids, use_cache=False).logits
        model = adapted.merge_and_unload()
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:  # the last is a kind that has no merging
        if memory_shortage(error):
            raise
        raise CRTError(f"{problem}. {' '.join(str(error).split()):.300}") from error
    require(tied_weights(model) == tied, f"{problem}. It separates weights that the base ties together")
    gap = (model(input_ids=ids, use_cache=False).logits - expected).abs().mean()
    require(gap <= _MERGE_TOLERANCE * expected.std(), f"{problem}. Merging changes its output, as with a tied head")
    return model


def _peft(needed_by: str) -> Any:
    try:
        import peft
    except ModuleNotFoundError as error:
        raise CRTError(f"{needed_by} needs peft: install this package with its `lora` extra") from error
    return peft
