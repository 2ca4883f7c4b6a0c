"""Attention that lets one row hold many sequences, which share their common beginnings.

It serves the architectures that we have tested it on. Others keep their own, on the plain path.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen3"}
_PACKED = "crt_packed_sdpa"


@dataclass(frozen=True)
class Layout:
    """How packed tokens make up whole sequences: as blocks of rows of like length, padded on the right."""

    blocks: list[tuple[int, int]]  # the rows and the width of each
    tokens: Tensor  # [cells]; which packed token stands in each cell of the blocks
    cells: Tensor  # [packed tokens]; the cell that gives each its output


def is_tested_architecture(model: PreTrainedModel) -> bool:
    """A model that brings its own code may keep a known type's name and compute something else."""
    return model.config.model_type in _MODEL_TYPES and type(model).__module__.startswith("transformers.models.")


def use_packed_attention(model: PreTrainedModel) -> None:
    """If the model can be packed, a call to it may from now on give a `layout`."""
    config = model.config
    # These rotary tables depend on the longest position in the pass.
    rope_varies = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope")
    if is_tested_architecture(model) and not getattr(config, "sliding_window", None) and not rope_varies:
        AttentionInterface.register(_PACKED, _attend_packed)
        AttentionMaskInterface.register(_PACKED, _mask_for_padding)
        model.set_attn_implementation(_PACKED)


def is_packed(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == _PACKED


def _mask_for_padding(attention_mask: Tensor | None = None, **arguments: Any) -> Tensor | None:
    return None if attention_mask is None else sdpa_mask(attention_mask=attention_mask, **arguments)


def _attend_packed(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    layout: Layout | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    if layout is None:  # a callback is calling the model
        return sdpa_attention_forward(layer, query, key, value, mask, **arguments)

    def in_blocks(states: Tensor) -> list[Tensor]:  # [1, heads, tokens, size] to [rows, heads, width, size] each
        cells = states[0].transpose(0, 1).index_select(0, layout.tokens)
        parts = cells.split([rows * width for rows, width in layout.blocks])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, layout.blocks, strict=True)]

    outputs = [
        scaled_dot_product_attention(*block, is_causal=True, scale=arguments["scaling"], enable_gqa=True)
        for block in zip(in_blocks(query), in_blocks(key), in_blocks(value), strict=True)
    ]
    cells = torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs])
    return cells.index_select(0, layout.cells)[None], None
