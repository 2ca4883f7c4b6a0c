"""A norm, a gated MLP and an output head that keep fewer activations for the backward pass than the stock ones.

The first two keep only their inputs, and work the rest out again, which takes no matmul. A layer is replaced only if
it is seen to compute the same, whatever it is called.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu
from transformers import PreTrainedModel

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_SLICED = "crt_sliced_head"


@torch.no_grad()
def use_lean_layers(model: PreTrainedModel, for_training: bool = True) -> None:
    """Every module and weight keeps its name. With no backward pass to come, a norm is torch's own, of one call."""
    for layer in model.modules():
        if len(inspect.signature(layer.forward).parameters) != 1:
            continue
        if _is_rms_norm(layer):
            layer.forward = partial(_normalised if for_training else _normalised_at_once, layer, _epsilon(layer))
        elif _is_gated(layer):
            layer.forward = partial(_gated if for_training else _gated_in_place, layer)


def use_sliced_head(model: PreTrainedModel) -> None:
    """If the logits are one product and no more, the loss need never hold them all at once."""
    vars(model)[_SLICED] = has_plain_head(model)


def has_sliced_head(model: PreTrainedModel) -> bool:
    return vars(model).get(_SLICED, False)


@torch.no_grad()
def has_plain_head(model: PreTrainedModel, **inputs: Tensor) -> bool:
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    marker = torch.ones(1, 1, 2, device=model.device)
    head.forward = lambda _: marker
    try:
        logits = model(input_ids=marker.new_zeros(1, 1, dtype=torch.long), use_cache=False, **inputs).logits
    finally:
        del head.forward
    return logits is marker and not marker._version


def _epsilon(layer: Any) -> Any:
    return getattr(layer, "variance_epsilon", getattr(layer, "eps", None))


def _is_rms_norm(layer: Any) -> bool:
    shapes = {name: weight.shape for name, weight in layer.named_parameters()}
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or not isinstance(_epsilon(layer), float):
        return False
    trial = copy.copy(layer)
    trial._parameters = {"weight": _noise(*shapes["weight"])}
    # The rows' sizes run from where epsilon decides to where it is lost.
    states = _noise(1, 4, *shapes["weight"]) * torch.logspace(-4, 2, 4)[:, None]
    return _computes(trial, partial(_normalised, trial, _epsilon(layer)), states)


def _is_gated(layer: Any) -> bool:
    if not all(name in layer._modules for name in _PROJECTIONS):
        return False
    trial, stand_ins = copy.copy(layer), (lambda states: states, lambda states: states.flip(-1), torch.asinh)
    trial._modules = layer._modules | dict(zip(_PROJECTIONS, stand_ins, strict=True))
    return _computes(trial, partial(_gated, trial), _noise(1, 4, 16) * torch.logspace(-1, 3, 4)[:, None])


def _computes(layer: nn.Module, lean: Callable[[Tensor], Tensor], states: Tensor) -> bool:
    try:
        return torch.allclose(layer.forward(states.clone()), lean(states), rtol=1e-4, atol=1e-6)
    except (RuntimeError, TypeError, AttributeError, ValueError):  # it has parts of other shapes
        return False


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _normalised(layer: Any, epsilon: float, states: Tensor) -> Tensor:
    return _Norm.apply(states, layer.weight, epsilon)


def _normalised_at_once(layer: Any, epsilon: float, states: Tensor) -> Tensor:
    return rms_norm(states, layer.weight.shape, layer.weight.to(states.dtype), epsilon)


def _gated(layer: Any, states: Tensor) -> Tensor:
    return layer.down_proj(_Gate.apply(layer.gate_proj(states), layer.up_proj(states)))


def _gated_in_place(layer: Any, states: Tensor) -> Tensor:
    return layer.down_proj(silu(layer.gate_proj(states), inplace=True).mul_(layer.up_proj(states)))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32).square_()
        scale = squares.div_(states.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        return (states * scale).to(states.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (states, weight, scale) = gradients, ctx.saved_tensors
        unit = states * scale  # in float32, as is all that follows
        products = unit * gradient
        of_weight = products.flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        along = (products @ weight.float())[..., None] / states.shape[-1]
        of_states = unit.mul_(-along).addcmul_(gradient, weight).mul_(scale)
        return of_states.to(states.dtype), of_weight, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (gradient,), (gate, up) = gradients, ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradient * up, gate), silu(gate).mul_(gradient)
