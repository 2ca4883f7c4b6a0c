"""A model under FSDP, and the ways in which whole weights get into and out of it."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from crt_lightning.base.ranks import rank
from crt_lightning.models.architecture import blocks, disable_noise, fingerprint, tied_weights
from crt_lightning.models.attention import use_packed_attention
from crt_lightning.models.files import Weights
from crt_lightning.models.lean_layers import use_lean_layers
from crt_lightning.models.lora import Adapter, LoraSettings, choose_trained_weights, for_export, merged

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
        disable_noise(model)
        use_lean_layers(model)
        use_packed_attention(model)
        choose_trained_weights(model, lora)
        self._trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
        # Casting the blocks' inputs would round rotary tables that some models keep in float32.
        precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # What is left after the blocks is one unit, which keeps a tied embedding and output head together.
        for unit in (*reversed(blocks(model)), model):
            fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=None if mesh.size() > 1 else False)

    def weights(self, snapshot: Snapshot | None = None) -> Iterator[tuple[str, Tensor]]:
        """Gather the weights, as they are or as they were, one at a time. They may share memory with the model."""
        buffers = dict(self.model.named_buffers())  # FSDP computes with them as they are
        return merged(self._state() | (snapshot or {}), self._lora, self._compute_dtype, whole, unrounded=buffers)

    def adapter(self, snapshot: Snapshot | None = None) -> Adapter:
        """Gather only the adapters, as they are or as they were."""
        state = self._state() | (snapshot or {})
        return Adapter({name: whole(state[name]).cpu() for name in state if ".lora_" in name}, self._lora)

    def weights_for_export(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        return for_export(self._state(), self._lora, dtype, whole)

    def load(self, weights: Weights) -> None:
        state = self.model.state_dict()
        for name, weight in weights:
            state[name].copy_(_shard_like(state[name], weight))

    def snapshot(self, with_frozen: bool = False) -> Snapshot:
        """`with_frozen` is for a model whose frozen weights and buffers are about to be replaced."""
        # Adapters are rounded only after merging.
        dtype, state = torch.float32 if self._lora.rank else self._compute_dtype, self._state()
        trainable = {name: state[name].to("cpu", dtype, copy=True) for name in self._trainable}
        others = [name for name in state if name not in trainable] if with_frozen else []
        buffers = dict(self.model.named_buffers())
        kinds = {name: state[name].dtype if name in buffers else self._compute_dtype for name in others}
        return trainable | {name: state[name].to("cpu", kind, copy=True) for name, kind in kinds.items()}

    def snapshot_from(self, weights: Mapping[str, Tensor]) -> Snapshot:
        """The snapshot that these whole weights were gathered from, for today's number of ranks."""
        state = self.model.state_dict()
        return {name: _shard_like(state[name], weights[name]).to("cpu", copy=True) for name in self._trainable}

    def _state(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.state_dict().items() if name not in self._repeats}


def whole(weight: Tensor) -> Tensor:
    return weight.to(weight.device_mesh.device_type).full_tensor() if isinstance(weight, DTensor) else weight  # type: ignore[attr-defined]


def kept_by_first_rank(weights: Weights) -> dict[str, Tensor]:
    """Every rank takes part in the gathering; the others keep nothing."""
    return {name: weight.cpu() for name, weight in weights if rank() == 0}


def _shard_like(target: Tensor, weight: Tensor) -> Tensor:
    if not isinstance(target, DTensor):
        return weight
    return distribute_tensor(weight, target.device_mesh, target.placements, src_data_rank=None)
