"""What training and sampling need to know about a Transformers model, whatever its family."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from crt_lightning.base.console import tracked
from crt_lightning.models.products import Widened, as_stored

_HASHED_AT_ONCE = 2**20  # values


def wraps_text_model(config: PreTrainedConfig) -> bool:
    """True of a multimodal model's config."""
    return config.get_text_config() is not config


def caps_attention(config: PreTrainedConfig) -> bool:
    """Gemma 2 caps its attention scores, which only eager attention does."""
    return getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None


def is_hybrid(config: PreTrainedConfig) -> bool:
    """Some of its layers keep a state of their own, and not the keys and values of attention."""
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    return not kinds <= {"full_attention", "sliding_attention", "chunked_attention"}


def rope_type(config: PreTrainedConfig) -> str | None:
    return _rope(config).get("rope_type")


def longrope_threshold(config: PreTrainedConfig) -> int | None:
    """Phi changes the rotary tables of a whole pass as soon as any sequence in it is longer than this."""
    return _rope(config)["original_max_position_embeddings"] if rope_type(config) == "longrope" else None


def text_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The modules that text passes through. A multimodal model's encoders are not among them."""
    if not wraps_text_model(model.config):
        return list(model.modules())
    parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    return list(dict.fromkeys(layer for part in parts for layer in part.modules()))


def blocks(model: PreTrainedModel) -> list[nn.Module]:
    """The repeated layers. A model that brings its own code may mark them only by name."""
    named = getattr(model, "_no_split_modules", None) or ()
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, GradientCheckpointingLayer) or type(layer).__name__ in named
    ]


def text_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Those that text passes through, from the bottom up."""
    reached = set(text_layers(model))
    return [block for block in blocks(model) if block in reached]


def disable_noise(model: nn.Module) -> None:
    """The update must see the distribution that was sampled from, although it runs in train mode."""
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        for name, value in vars(layer).items():
            if ("dropout" in name or "jitter" in name) and isinstance(value, float):
                setattr(layer, name, 0.0)


def tied_weights(model: nn.Module) -> dict[str, str]:
    """Each further name of a shared weight, and its first name."""
    first_names = {weight: name for name, weight in model.named_parameters()}
    every_name = model.named_parameters(remove_duplicate=False)
    return {name: first_names[weight] for name, weight in every_name if name != first_names[weight]}


def untied_state(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and stored buffers, such as a router's bias. A tied weight comes once."""
    repeats = tied_weights(model)
    return {name: weight for name, weight in model.state_dict().items() if name not in repeats}


def assign(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Put these very tensors in the model, frozen. A weight that is tied to one of them follows it."""
    followers = tied_weights(model)

    def put(name: str, weight: Tensor) -> None:
        layer, _, part = name.rpartition(".")
        setattr(model.get_submodule(layer), part, weight)

    buffers = dict(model.named_buffers())
    for name, weight in weights:
        held = weight if name in buffers else nn.Parameter(weight, requires_grad=False)
        followers.pop(name, None)
        for each in (name, *(follower for follower, first in followers.items() if first == name)):
            put(each, held)


def move(model: nn.Module, device: torch.device) -> None:
    """For a frozen model. Its widened weights stay as they are stored."""
    narrow = [name for name, weight in model.named_parameters() if isinstance(weight, Widened)]
    assign(model, ((name, Widened(as_stored(model.get_parameter(name)).to(device))) for name in narrow))
    model.to(device)


def fingerprint(model: nn.Module) -> str:
    contents = hashlib.sha256()
    for name, weight in tracked([*model.named_parameters()], "hashing the weights", lambda entry: entry[1].numel()):
        contents.update(name.encode())
        for part in weight.detach().reshape(-1).split(_HASHED_AT_ONCE):
            contents.update(part.clone().view(torch.uint8).numpy().data)  # the copy of a widened weight is float32
    return contents.hexdigest()


def _rope(config: PreTrainedConfig) -> dict:
    return getattr(config.get_text_config(), "rope_parameters", None) or {}
