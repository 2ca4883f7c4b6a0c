"""A norm and a gated MLP that keep fewer activations for the backward pass than the stock ones.

They keep only their inputs, and work the rest out again, which takes no matmul.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu
from transformers import PreTrainedModel

from crt_lightning.models.attention import agrees_with_plain_model, is_tested_architecture


@torch.no_grad()
def use_lean_layers(model: PreTrainedModel) -> None:
    """For the tested architectures only. Every module and weight keeps its name."""
    if not is_tested_architecture(model):
        return
    forwards = {layer: _normalised for layer in model.modules() if type(layer).__name__.endswith("RMSNorm")}
    if model.config.hidden_act == "silu":
        forwards |= {layer.mlp: _gated for layer in model.get_decoder().layers}
    ids = torch.arange(4, device=model.device)[None] % model.config.vocab_size

    def lean_logits() -> Tensor:
        for layer, forward in forwards.items():
            layer.forward = partial(forward, layer)
        return model(input_ids=ids, use_cache=False).logits

    if not agrees_with_plain_model("Saving activations", lean_logits, model(input_ids=ids, use_cache=False).logits):
        for layer in forwards:
            del layer.forward


def _normalised(layer: Any, states: Tensor) -> Tensor:
    return _Norm.apply(states, layer.weight, layer.variance_epsilon)


def _gated(layer: Any, states: Tensor) -> Tensor:
    return layer.down_proj(_Gate.apply(layer.gate_proj(states), layer.up_proj(states)))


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
