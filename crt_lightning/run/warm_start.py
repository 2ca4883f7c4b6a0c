"""The weights that a policy starts from when they are not those of the model that it is guarded against."""

from functools import cached_property
from pathlib import Path

import torch

from crt_lightning.base.errors import require
from crt_lightning.models.architecture import untied_state
from crt_lightning.models.lora import merged
from crt_lightning.models.source import ModelSource
from crt_lightning.models.weights import PolicyWeights
from crt_lightning.run.checkpoint import newest_sound, read_metadata, read_policy, settings_in, verify
from crt_lightning.run.folder import RunFolder
from crt_lightning.settings.update import NO_LORA, LoraSettings


class WarmStart:
    """`location` is a checkpoint, a run's folder for its last checkpoint, or a model's folder such as an export."""

    def __init__(self, location: str, original: ModelSource) -> None:
        self.location, self._original = Path(location).expanduser(), original
        self._origin: str | None = None  # the fingerprint of the model that a checkpoint was trained from

    @cached_property
    def path(self) -> Path:
        return newest_sound(RunFolder(self.location)) or self.location

    def check(self) -> None:
        """A resumed run must not call this: the folder may be gone by then, and is no longer needed."""
        is_known = self._is_model or (self.path / "meta.pt").is_file()
        require(is_known, f"model.warm_start: {self.location} is no checkpoint, export, or run that has a checkpoint")
        if self.path == self.location and not self._is_model:
            verify(self.path)
        self._origin = None if self._is_model else read_metadata(self.path)["fingerprint"]

    def require_same_origin(self, fingerprint: str) -> None:
        require(
            self._origin in (None, fingerprint),
            f"model.warm_start: {self.path} was not trained from these weights of {self._original.name}. Give the "
            "model that its run began with as model.name, so that it stays the reference",
        )

    def load_into(self, policy: PolicyWeights, lora: LoraSettings) -> None:
        """Adapters of the same settings go on training. Others are merged, and any new ones begin blank."""
        trusted, targets = self._original.trust_remote_code, untied_state(policy.model)
        if self._is_model:
            state, saved_lora = ModelSource(str(self.path), trusted).exact_weights(), NO_LORA
        else:
            saved_lora = settings_in(self.path).model.lora
            state = read_policy(self.path, trusted, self._original.name)[1]
        if saved_lora != lora:
            state = dict(merged(state, saved_lora, torch.float32, lambda weight: weight))
        wanted = [name for name in targets if saved_lora == lora or ".lora_" not in name]
        weights = {name: state.get(name, state.get(name.replace(".base_layer.", "."))) for name in wanted}
        for name, weight in weights.items():
            fits = weight is not None and weight.shape == targets[name].shape
            require(fits, f"model.warm_start: {self.path} has no {name} of the shape that {self._original.name} has")
        policy.copy_from((name, weight) for name, weight in weights.items() if weight is not None)

    @property
    def _is_model(self) -> bool:
        return (self.path / "config.json").is_file()
