"""Decoding multiplies a few rows by each weight. On a CPU most of that time goes on rearranging the weight."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

_FEWEST_WEIGHTS = 2**16  # under this the call costs more than it saves


def prepack_linear_layers(model: nn.Module) -> None:
    """Rearrange each weight into a copy when it is first used. Calling this again drops the copies."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= _FEWEST_WEIGHTS and _is_native(layer.weight):
            packed = cache(partial(torch.ops.mkldnn._reorder_linear_weight, layer.weight))
            layer.forward = partial(_product, packed, layer.bias)  # type: ignore[method-assign]


def _is_native(weight: Tensor) -> bool:
    return weight.is_cpu and (weight.dtype == torch.float32 or torch.cpu._is_avx512_bf16_supported())


def _product(packed: Callable[[], Tensor], bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, packed(), bias, "none", [], "")
