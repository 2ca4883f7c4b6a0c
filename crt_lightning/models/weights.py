"""The one interface to a policy's weights: it loads them, takes snapshots, and gives them to samplers and to exports.

`FullWeights` owns a float32 copy of every weight. `LoraWeights` owns only adapters. Its base stays as it was published,
and the trainer, the sampler and the reference all compute with that one copy.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from crt_lightning.base.console import tracked
from crt_lightning.base.errors import require
from crt_lightning.models.architecture import assign, disable_noise, fingerprint, move, tied_weights, untied_state
from crt_lightning.models.attention import use_own_attention
from crt_lightning.models.files import Weights
from crt_lightning.models.lean_layers import use_lean_layers, use_sliced_head
from crt_lightning.models.lora import Adapter, choose_trained_weights, for_export, merged
from crt_lightning.models.products import Widened, as_stored
from crt_lightning.models.sharding import shard, shard_like, whole
from crt_lightning.models.source import ModelSource
from crt_lightning.settings.update import NO_LORA, LoraSettings

# This rank's shard of each trainable weight, in host memory.
Snapshot = dict[str, Tensor]


@dataclass(frozen=True)
class Placement:
    """Where a model computes, and in what. With `shares_base`, a sampler on each device can use a frozen base there."""

    mesh: DeviceMesh
    device: torch.device
    dtype: torch.dtype
    shares_base: bool = False


def keeps_base_whole(published: torch.dtype, compute: torch.dtype, ranks: int, is_shared: bool) -> bool:
    """Otherwise FSDP shards the base, and casts it for each pass. A sampler would need a whole copy besides."""
    return compute in (published, torch.float32) and (is_shared or ranks == 1)


class PolicyWeights(ABC):
    """`model` is under FSDP. `fingerprint` is a hash of the original model's weights in float32.

    Every rank must call a method that gives whole weights, and read them to the end.
    """

    adapters_only: bool  # whether the other weights are the original model's, and so are left out of checkpoints
    whole_base: dict[str, Tensor] | None = None  # frozen weights that a sampler on this device may compute with

    def __init__(self, model: PreTrainedModel, source: ModelSource, place: Placement, lora: LoraSettings) -> None:
        self.model, self._source, self._place, self._lora = model, source, place, lora
        self._repeats = set(tied_weights(model))
        disable_noise(model)
        use_lean_layers(model)
        use_own_attention(model)
        use_sliced_head(model)

    @staticmethod
    def load(
        source: ModelSource, place: Placement, lora: LoraSettings, replaces_base: bool
    ) -> tuple["PolicyWeights", str]:
        """With the original model's fingerprint.

        `replaces_base` is for a warm start, after which the weights under any adapters are the run's own.
        """
        require(
            not getattr(source.config, "quantization_config", None),
            f"model.name: {source.name} is quantised, and cannot be trained. Name its bfloat16 release",
        )
        model = source.load_compact(torch.float32)
        original = fingerprint(model)
        return (LoraWeights if lora.rank and not replaces_base else FullWeights)(model, source, place, lora), original

    @abstractmethod
    def frozen_copy(self) -> "PolicyWeights":
        """The original model, for scoring. `copy_into` makes it a later one."""

    @abstractmethod
    def copy_into(self, frozen: "PolicyWeights", snapshot: Snapshot) -> None: ...

    def merged(self, snapshot: Snapshot | None = None) -> Weights:
        """Gather the weights, as they are or as they were, one at a time. They may share memory with the model."""
        buffers = dict(self.model.named_buffers())  # FSDP computes with them as they are
        return merged(self._state() | (snapshot or {}), self._lora, self._place.dtype, whole, unrounded=buffers)

    def adapter(self, snapshot: Snapshot | None = None) -> Adapter:
        """Gather only the adapters, as they are or as they were."""
        state = self._state() | (snapshot or {})
        return Adapter({name: whole(state[name]).cpu() for name in state if ".lora_" in name}, self._lora)

    def for_export(self, dtype: torch.dtype) -> Weights:
        return for_export(self._state(), self._lora, dtype, whole)

    def copy_from(self, weights: Weights) -> None:
        state = self.model.state_dict()
        for name, weight in weights:
            state[name].copy_(shard_like(state[name], weight))

    def snapshot(self, with_frozen: bool = False) -> Snapshot:
        """`with_frozen` is for a model whose frozen weights and buffers are about to be replaced."""
        # Adapters are rounded only after merging.
        dtype, state = torch.float32 if self._lora.rank else self._place.dtype, self._state()
        trainable = {name: state[name].to("cpu", dtype, copy=True) for name in self._trainable}
        others = [name for name in state if name not in trainable] if with_frozen else []
        buffers = dict(self.model.named_buffers())
        kinds = {name: state[name].dtype if name in buffers else self._place.dtype for name in others}
        return trainable | {name: state[name].to("cpu", kind, copy=True) for name, kind in kinds.items()}

    def snapshot_from(self, weights: Mapping[str, Tensor]) -> Snapshot:
        """The snapshot that these whole weights were gathered from, for today's number of ranks."""
        state = self.model.state_dict()
        return {name: shard_like(state[name], weights[name]).to("cpu", copy=True) for name in self._trainable}

    def _shard(self, kept_whole: set[nn.Parameter]) -> None:
        self._trainable = [name for name, weight in self.model.named_parameters() if weight.requires_grad]
        shard(self.model, self._place.mesh, self._place.dtype, kept_whole)

    def _state(self) -> dict[str, Tensor]:
        state = self.model.state_dict()
        return {name: as_stored(weight) for name, weight in state.items() if name not in self._repeats}


class FullWeights(PolicyWeights):
    """Full fine-tuning, or adapters over a warm start's weights."""

    adapters_only = False

    def __init__(
        self, model: PreTrainedModel, source: ModelSource, place: Placement, lora: LoraSettings, trains: bool = True
    ) -> None:
        narrow = [name for name, weight in model.named_parameters() if isinstance(weight, Widened)]
        widening = tracked(narrow, "widening the weights")
        assign(model, ((name, as_stored(model.get_parameter(name)).float()) for name in widening))
        super().__init__(model.requires_grad_(trains), source, place, lora)
        choose_trained_weights(model, lora)
        self._shard(set())

    def frozen_copy(self) -> PolicyWeights:
        model = self._source.load_compact(self._place.dtype)
        return FullWeights(model, self._source, self._place, NO_LORA, trains=False)

    def copy_into(self, frozen: PolicyWeights, snapshot: Snapshot) -> None:
        frozen.copy_from(self.merged(snapshot))


class LoraWeights(PolicyWeights):
    """Float32 adapters over the original model, which comes from `load_compact` and is never written to."""

    adapters_only = True

    def __init__(
        self, model: PreTrainedModel, source: ModelSource, place: Placement, lora: LoraSettings, trains: bool = True
    ) -> None:
        published = as_stored(max(model.parameters(), key=Tensor.numel)).dtype
        if is_whole := keeps_base_whole(published, place.dtype, place.mesh.size(), place.shares_base):
            move(model, place.device)
            self.whole_base = {name: as_stored(weight) for name, weight in untied_state(model).items()}
        super().__init__(model, source, place, lora)
        choose_trained_weights(model, lora)  # the model says that it is float32, so the adapters are
        if not (is_whole and place.dtype == torch.float32):
            assign(model, [(name, each.stored) for name, each in model.named_parameters() if isinstance(each, Widened)])
        base = {each for each in model.parameters() if not each.requires_grad and each.dtype == place.dtype}
        if not trains:
            model.requires_grad_(False)
        self._shard(base if is_whole else set())

    def frozen_copy(self) -> PolicyWeights:
        source, base = self._source, self.whole_base
        model = source.with_weights(base, torch.float32, compact=True) if base else source.load_compact(torch.float32)
        return LoraWeights(model, source, self._place, self._lora, trains=False)

    def copy_into(self, frozen: PolicyWeights, snapshot: Snapshot) -> None:
        frozen.copy_from(self.adapter(snapshot).weights.items())
