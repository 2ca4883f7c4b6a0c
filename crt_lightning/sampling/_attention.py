"""Attention for decoding that reads each key and value once. The stock one copies them for every query head."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "crt_grouped_sdpa"
# The architectures that it is tested on. Others keep their own attention.
_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen3"}


def use_grouped_attention(model: PreTrainedModel) -> None:
    if model.config.model_type in _MODEL_TYPES:
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)


def _attend(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **arguments: Any
) -> tuple[Tensor, None]:
    rows, heads, positions, size = query.shape
    if positions > 1:
        return sdpa_attention_forward(layer, query, key, value, mask, **arguments)
    # The heads that share a key stand where further query positions would.
    grouped = query.reshape(rows, key.shape[1], -1, size)
    output = scaled_dot_product_attention(grouped, key, value, mask, scale=arguments["scaling"])
    return output.reshape(rows, 1, heads, size), None
