"""Layers that decode faster than the stock ones.

The fused decoder layer launches fewer operations, and launching is much of their cost. The prepacked linear layer
serves a CPU, where multiplying a few rows by a weight goes mostly on rearranging that weight.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, rms_norm, scaled_dot_product_attention
from transformers import Cache, PreTrainedModel

from crt_lightning.base.devices import fastest_dtype
from crt_lightning.models.attention import grouped_attention

_FEWEST_WEIGHTS = 2**16  # under this the call costs more than it saves


def fuse_layers(model: PreTrainedModel) -> None:
    """For the tested architectures only. Every weight keeps its name, and writing to it still takes effect."""
    layers = model.get_decoder().layers
    for index, layer in enumerate(layers):
        layers[index] = _FusedLayer(layer)


class DirectDecoder:
    """Decodes one token for each row, through fused layers. It spares the model's own forward pass, which works out
    the mask and the rotary tables anew for every token, so it serves only models whose tables and masks are plain."""

    def __init__(self, model: PreTrainedModel, positions: int) -> None:
        decoder: Any = model.get_decoder()
        self._embedding, self._layers, self._norm = decoder.embed_tokens.weight, list(decoder.layers), decoder.norm
        self._head = model.get_output_embeddings()
        tables = decoder.rotary_emb(self._embedding, torch.arange(positions, device=model.device)[None])
        self._cos, self._sin = (table[0] for table in _signed(*tables))

    def logits(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, cache: Cache) -> Tensor:
        """`tokens` and `positions` are [rows, 1], and `mask` says which cached positions are no padding."""
        states, rotation = embedding(tokens, self._embedding), (self._cos[positions], self._sin[positions])
        bias = None if mask is None else mask.to(states.dtype).log()[:, None, None]
        for layer in self._layers:
            states = layer.apply_to(states, bias, rotation, cache)
        return self._head(_normalised(states, self._norm))[:, 0]


def _signed(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """With the minus of the rotation in the sines, the halves of a head need only change places."""
    first, second = sin.chunk(2, -1)
    return cos, torch.cat([-first, second], -1)


class _FusedLayer(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.self_attn, self.mlp = attention, mlp = stock.self_attn, stock.mlp
        self.input_layernorm, self.post_attention_layernorm = stock.input_layernorm, stock.post_attention_layernorm
        self.query_key_value = _joined(attention.q_proj, attention.k_proj, attention.v_proj)
        self.gate_up = _joined(mlp.gate_proj, mlp.up_proj)
        self._heads = [attention.config.num_attention_heads, attention.config.num_key_value_heads]
        self._normalises_heads = hasattr(attention, "q_norm")

    def forward(
        self,
        states: Tensor,
        attention_mask: Tensor | None,
        position_embeddings: tuple[Tensor, Tensor],
        **arguments: Any,
    ) -> Tensor:
        (cache,) = (value for value in arguments.values() if isinstance(value, Cache))  # its name has changed
        return self.apply_to(states, attention_mask, _signed(*position_embeddings), cache)

    def apply_to(self, states: Tensor, mask: Tensor | None, rotation: tuple[Tensor, Tensor], cache: Cache) -> Tensor:
        query, key, value = self._project(_normalised(states, self.input_layernorm), *rotation)
        key, value = cache.update(key, value, self.self_attn.layer_idx)
        states = self.self_attn.o_proj(_attend(self.self_attn, query, key, value, mask)).add_(states)
        gate, up = self.gate_up(_normalised(states, self.post_attention_layernorm)).chunk(2, -1)
        return self.mlp.down_proj(self.mlp.act_fn(gate).mul_(up)).add_(states)

    def _project(self, states: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rotated queries and keys, and values, each [rows, heads, positions, head size]."""
        attention = self.self_attn
        heads = self.query_key_value(states).unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
        both, value = heads.split([sum(self._heads), self._heads[1]], 1)
        if self._normalises_heads:
            query, key = both.split(self._heads, 1)
            both = torch.cat([_normalised(query, attention.q_norm), _normalised(key, attention.k_norm)], 1)
        first, second = both.chunk(2, -1)
        query, key = (both * cos[:, None]).addcmul_(torch.cat([second, first], -1), sin[:, None]).split(self._heads, 1)
        return query, key, value


def _attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """[rows, positions, heads x head size]."""
    rows, _, positions, size = query.shape
    if positions > 1:
        return grouped_attention(query, key, value, mask, layer.scaling).transpose(1, 2).flatten(2)
    # The heads that share a key stand where further positions would, so that it is read once for all of them.
    output = scaled_dot_product_attention(query.reshape(rows, key.shape[1], -1, size), key, value, mask)
    return output.reshape(rows, 1, -1)


def _normalised(states: Tensor, norm: Any) -> Tensor:
    return rms_norm(states, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _joined(*parts: nn.Linear) -> nn.Linear:
    """One product that gives all of their outputs. Their weights become views of its own."""
    sizes = [part.out_features for part in parts]
    joined = nn.Linear(parts[0].in_features, sum(sizes), bias=parts[0].bias is not None, device="meta")
    for name, _ in list(joined.named_parameters()):
        whole = torch.cat([getattr(part, name) for part in parts])
        setattr(joined, name, nn.Parameter(whole, requires_grad=False))
        for part, view in zip(parts, whole.split(sizes), strict=True):
            getattr(part, name).data = view
    return joined


def prepack_linear_layers(model: nn.Module) -> None:
    """Rearrange each weight into a copy when it is first used."""
    if not (torch.backends.cpu.get_cpu_capability().startswith("AVX") and _operators_work()):
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= _FEWEST_WEIGHTS and _is_native(layer.weight):
            layer.forward = _PrepackedProduct(layer.weight, layer.bias)  # type: ignore[assignment, method-assign]


def drop_prepacked_copies(model: nn.Module) -> None:
    """They are made again, from the weights as they then are, when they are next used."""
    for layer in model.modules():
        if isinstance(layer.forward, _PrepackedProduct):
            layer.forward.copy = None


def _is_native(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype in (torch.float32, fastest_dtype(weight.device))


def _operators_work() -> bool:
    """They are private to torch, and some builds lack them."""
    weight, bias, inputs = torch.arange(6.0).view(2, 3), torch.ones(2), torch.ones(1, 3)
    try:
        return torch.equal(_PrepackedProduct(weight, bias)(inputs), nn.functional.linear(inputs, weight, bias))
    except (AttributeError, RuntimeError, TypeError):
        return False


@dataclass
class _PrepackedProduct:
    weight: Tensor
    bias: Tensor | None
    copy: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.copy is None:
            self.copy = torch.ops.mkldnn._reorder_linear_weight(self.weight)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.copy, self.bias, "none", [], "")
