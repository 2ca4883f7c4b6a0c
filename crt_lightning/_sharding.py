"""A model under FSDP, and the ways in which whole weights get into and out of it."""

from collections.abc import Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from crt_lightning._attention import use_packed_attention
from crt_lightning._lora import LoraSettings, add_adapters, merged
from crt_lightning._models import Weights, fingerprint, tied_weights
from crt_lightning._ranks import rank

DtypeName = Literal["bfloat16", "float32"]
# This rank's shard of each trainable weight, in host memory.
Snapshot = dict[str, Tensor]


class ShardedModel:
    """Shards `model` in place. `fingerprint` is a hash of the weights that it came with."""

    def __init__(
        self, model: PreTrainedModel, mesh: DeviceMesh, compute_dtype: torch.dtype, lora: LoraSettings = LoraSettings()
    ) -> None:
        self.model, self._compute_dtype, self._lora = model, compute_dtype, lora
        self.fingerprint = fingerprint(model)
        self._repeats = set(tied_weights(model))
        _disable_dropout(model)
        use_packed_attention(model)
        add_adapters(model, lora)
        self._trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
        # Casting the blocks' inputs would round rotary tables that some models keep in float32.
        precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        blocks = [layer for layer in model.modules() if type(layer).__name__ in (model._no_split_modules or ())]
        # What is left after the blocks is one unit, which keeps a tied embedding and output head together.
        for unit in (*reversed(blocks), model):
            fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=None if mesh.size() > 1 else False)

    def weights(
        self, dtype: torch.dtype | None = None, snapshot: Snapshot | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Gather the weights, as they are or as they were, one at a time. They may share memory with the model."""
        state = {name: weight for name, weight in self.model.state_dict().items() if name not in self._repeats}
        return merged(state | (snapshot or {}), self._lora, dtype or self._compute_dtype, whole)

    def load(self, weights: Weights) -> None:
        state = self.model.state_dict()
        for name, weight in weights:
            state[name].copy_(_shard_like(state[name], weight))

    def snapshot(self) -> Snapshot:
        # Adapters are rounded only after merging.
        dtype, state = torch.float32 if self._lora.rank else self._compute_dtype, self.model.state_dict()
        return {name: state[name].to("cpu", dtype, copy=True) for name in self._trainable}

    def snapshot_from(self, weights: Mapping[str, Tensor]) -> Snapshot:
        """The snapshot that these whole weights were gathered from, for today's number of ranks."""
        state = self.model.state_dict()
        return {name: _shard_like(state[name], weights[name]).to("cpu", copy=True) for name in self._trainable}


def whole(weight: Tensor) -> Tensor:
    return weight.to(weight.device_mesh.device_type).full_tensor() if isinstance(weight, DTensor) else weight  # type: ignore[attr-defined]


def kept_by_first_rank(weights: Weights) -> dict[str, Tensor]:
    """Every rank takes part in the gathering; the others keep nothing."""
    return {name: weight.cpu() for name, weight in weights if rank() == 0}


def named_dtype(name: str, device: torch.device) -> torch.dtype:
    return fastest_dtype(device) if name == "auto" else getattr(torch, name)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def _shard_like(target: Tensor, weight: Tensor) -> Tensor:
    if not isinstance(target, DTensor):
        return weight
    return distribute_tensor(weight, target.device_mesh, target.placements, src_data_rank=None)


def _disable_dropout(model: nn.Module) -> None:
    """The update must see the distribution that was sampled from, although it runs in train mode."""
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        for name, value in vars(layer).items():
            if "dropout" in name and isinstance(value, float):
                setattr(layer, name, 0.0)
