"""A run's models: the policy's weights, the frozen reference, and the samplers through which they answer."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from crt_lightning.base.console import warn
from crt_lightning.base.devices import named_dtype, prepare_device
from crt_lightning.base.errors import require
from crt_lightning.base.ranks import require_every_rank
from crt_lightning.collect.pseudo_labels import check_graders
from crt_lightning.episodes.toolset import ToolSet
from crt_lightning.grading import MathGrader
from crt_lightning.grading.by_source import comparing_graders
from crt_lightning.grading.verifier import as_grader
from crt_lightning.models.architecture import untied_state
from crt_lightning.models.sharding import kept_by_first_rank, whole
from crt_lightning.models.source import ModelSource
from crt_lightning.models.weights import Placement, PolicyWeights, Snapshot
from crt_lightning.sampling import Sampler, TorchSampler, VLLMSampler
from crt_lightning.sampling.cache import SampleCache
from crt_lightning.sampling.memory_budget import Training, plan_memory
from crt_lightning.sampling.vllm.server import ServerPool
from crt_lightning.settings.run import ModelSettings


class Model(Enum):
    """Whose responses are wanted."""

    POLICY = auto()
    REFERENCE = auto()  # the frozen one: the original model, until a callback freezes another
    ORIGINAL = auto()  # the original model, in the reference's sampler
    UNTRAINED = auto()  # the original model, in the policy's sampler, as it answered before training

    @property
    def uses_policy_sampler(self) -> bool:
        return self in (Model.POLICY, Model.UNTRAINED)


class Models:
    """`update` is the settings of the update, as far as they fit into memory."""

    def __init__(
        self,
        settings: ModelSettings,
        source: ModelSource,
        mesh: DeviceMesh,
        device: torch.device,
        longest_prompt: int,
    ) -> None:
        self.source, self.dtype = source, named_dtype(settings.compute_dtype, device)
        self.sampler: Sampler = settings.sampler
        self.reference_sampler: Sampler = settings.reference_sampler or self.sampler
        samplers, has_kl, is_warm = samplers_of(settings), settings.loss.kl_weight > 0, bool(settings.warm_start)
        prepare_device(device)
        for sampler in samplers:
            sampler.require_decoding(settings.served_decoding)
        require(
            not settings.staleness
            or self.sampler.is_remote
            or (device.type == "cpu" and isinstance(self.sampler, TorchSampler)),
            "model.staleness needs a sampler that can work during the update: make model.sampler "
            "LocalVLLMServers or VLLMServer",
        )
        check_graders(settings.grader)
        longest = longest_prompt + settings.served_decoding.max_tokens
        training = Training(settings.update, settings.lora, has_kl, is_warm)
        self.update = plan_memory(source, self.dtype, device, samplers, longest, training, settings.reference_sampler)
        place = Placement(mesh, device, self.dtype, shares_base=any(each.shares_base for each in samplers))
        self.weights, self.fingerprint = PolicyWeights.load(source, place, settings.lora, replaces_base=is_warm)
        self.weights.model.train()
        if self.update.activation_checkpointing:
            self.weights.model.gradient_checkpointing_enable({"use_reentrant": False})
            self.weights.model.disable_input_require_grads()  # or the backward pass would go through frozen blocks too
        self.kl_weights = self.weights.frozen_copy() if has_kl else None
        adapter = self.weights.adapter() if self.weights.adapters_only else None
        for sampler in samplers:
            sampler.offer(adapter, self.weights.whole_base)
            sampler.start(source, self.dtype, device)
        origin = self.fingerprint, self.dtype
        self._cache = SampleCache.for_setting(settings.reference_cache, source, origin, self.reference_sampler, device)
        # The reference's weights wait in host memory. Its step is the one whose result it is.
        self._reference, self.reference_step = self.weights.snapshot(with_frozen=is_warm), 0
        # Pseudo-labels come from the original model, even once another has become the reference.
        self._original = self._reference if comparing_graders(settings.grader) else None
        self._loaded: Snapshot | None = None  # in a sampler that the reference has to itself

    @property
    def reference_has_servers(self) -> bool:
        return self.reference_sampler.is_remote and self.reference_sampler is not self.sampler

    @property
    def reference_is_under_adapter(self) -> bool:
        """The policy's sampler can then answer for both in one batch."""
        serves_both = self.sampler.holds_adapters and not self.sampler.shares_base
        return serves_both and self.reference_sampler is self.sampler and not self.reference_step

    def freeze_reference(self, step: int) -> None:
        self._set_reference(self.weights.snapshot(), step)

    def cache_of(self, model: Model) -> SampleCache | None:
        """Only the original model's responses are cached, since no other run will have a later reference."""
        is_original = model is Model.ORIGINAL or (model is Model.REFERENCE and not self.reference_step)
        return self._cache if is_original else None

    def loader_of(self, model: Model) -> Callable[[], None]:
        """It puts that model's weights into its sampler."""
        return {
            Model.POLICY: self._load_policy,
            Model.REFERENCE: lambda: self._load_frozen(self._reference),
            Model.ORIGINAL: lambda: self._load_frozen(self._original),
            Model.UNTRAINED: self._load_untrained,
        }[model]

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it. The first reference is the original model, so its fingerprint is enough."""
        snapshot = self._reference if self.reference_step else {}
        return {
            "reference_weights": kept_by_first_rank((name, whole(part)) for name, part in snapshot.items()),
            "reference_step": self.reference_step,
            "fingerprint": self.fingerprint,
            "adapters_only": self.weights.adapters_only,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if step := state["reference_step"]:
            self._set_reference(self.weights.snapshot_from(state.pop("reference_weights")), step)

    def _set_reference(self, snapshot: Snapshot, step: int) -> None:
        self._reference, self.reference_step, self._loaded = snapshot, step, None
        if self.kl_weights:
            self.weights.copy_into(self.kl_weights, snapshot)

    def _load_policy(self) -> None:
        require_every_rank()  # a rank that has failed can be heard here, and not in FSDP's all-gather
        self._load_into(self.sampler, None)

    def _load_frozen(self, snapshot: Snapshot | None) -> None:
        assert snapshot is not None
        sampler = self.reference_sampler
        if sampler is not self.sampler and self._loaded is snapshot and not sampler.wants_weights_again():
            return
        if sampler.holds_adapters and (not self.reference_step or snapshot is self._original):
            sampler.load_adapter(None)
        else:
            self._load_into(sampler, snapshot)
        self._loaded = snapshot

    def _load_untrained(self) -> None:
        if self.sampler.holds_adapters:
            self.sampler.load_adapter(None)
        else:
            self.sampler.load_weights(untied_state(self.source.load(self.dtype)).items())

    def _load_into(self, sampler: Sampler, snapshot: Snapshot | None) -> None:
        """The policy as it is, or as it was. Only its adapter, if the sampler holds the rest."""
        if sampler.holds_adapters:
            sampler.load_adapter(self.weights.adapter(snapshot))
        else:
            sampler.load_weights(self.weights.merged(snapshot))


def samplers_of(settings: ModelSettings) -> list[Sampler]:
    return [*filter(None, [settings.reference_sampler]), settings.sampler]


def with_plugins(settings: ModelSettings) -> ModelSettings:
    """With a sampler and a grader where there is none, a grader around a function, and a name for each tool."""
    tools = ToolSet.of(settings.tools, settings.environment_factory)
    grader = tools.grader_in_place_of(MathGrader() if settings.grader is None else as_grader(settings.grader))
    settings = replace(settings, sampler=settings.sampler or TorchSampler(), grader=grader, **tools.as_settings)
    servers = [place for each in samplers_of(settings) if isinstance(each, ServerPool) for place in each.places]
    require(
        len(set(servers)) == len(servers),
        "a server or its device is named twice. For the policy and the reference to take turns, leave "
        "model.reference_sampler null",
    )
    require(
        not isinstance(settings.reference_sampler, VLLMSampler),
        "model.reference_sampler: to sample the reference with vLLM, make it model.sampler and leave this null",
    )
    if settings.reference_samples == 1 and isinstance(settings.reference_samples, float):
        warn("model.reference_samples 1.0 draws one response, not a whole group. For a whole group, give null")
    return settings
