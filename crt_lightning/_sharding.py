"""Prepares a model for training under FSDP, and reads whole weights back out of it."""

from collections.abc import Iterator
from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

DtypeName = Literal["bfloat16", "float32"]


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def disable_dropout(model: nn.Module) -> None:
    """The update must see the distribution that was sampled from, although it runs in train mode."""
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        for name, value in vars(layer).items():
            if "dropout" in name and isinstance(value, float):
                setattr(layer, name, 0.0)


def shard(model: PreTrainedModel, mesh: DeviceMesh, compute_dtype: torch.dtype) -> None:
    """Shard each block, then the rest as one unit, which keeps a tied embedding and output head together."""
    # Casting the blocks' inputs would round rotary tables that some models keep in float32.
    precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    blocks = [layer for layer in model.modules() if type(layer).__name__ in (model._no_split_modules or ())]
    for unit in (*reversed(blocks), model):
        fully_shard(unit, mesh=mesh, mp_policy=precision)


def whole_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Gather the weights one at a time. A tied weight comes once. They may share memory with the model."""
    state = model.state_dict()
    every_name = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    repeats = every_name - {name for name, _ in model.named_parameters()}
    for name, weight in state.items():
        if name not in repeats:
            yield name, cast(DTensor, weight.to(dtype)).full_tensor() if isinstance(weight, DTensor) else weight
