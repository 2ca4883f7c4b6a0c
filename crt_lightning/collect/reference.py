"""The frozen reference: weights that wait in host memory, the sampler that they are loaded into, and its cache."""

from crt_lightning.models.weights import PolicyWeights, Snapshot
from crt_lightning.sampling.cache import SampleCache
from crt_lightning.sampling.interface import Sampler


class FrozenReference:
    """`step` is the training step whose result it is: 0 for the original model.

    `takes_turns` means that the sampler serves the policy too, so the weights must be loaded before each use.
    With `keeps_original`, the original model can still answer once it has been replaced.
    """

    def __init__(
        self,
        policy: PolicyWeights,
        original: Snapshot,
        sampler: Sampler,
        takes_turns: bool,
        cache: SampleCache | None,
        keeps_original: bool = False,
    ) -> None:
        self._policy, self.sampler, self._takes_turns, self.original_cache = policy, sampler, takes_turns, cache
        self._original = original if keeps_original else None
        self.replace(original, step=0)

    @property
    def cache(self) -> SampleCache | None:
        """Only the original model's responses are cached, since no other run will have a later reference."""
        return None if self.step else self.original_cache

    def replace(self, snapshot: Snapshot, step: int) -> None:
        self.snapshot, self.step = snapshot, step
        self._loaded: Snapshot | None = None

    def load(self) -> None:
        self._load(self.snapshot)

    def load_original(self) -> None:
        assert self._original is not None
        self._load(self._original)

    def _load(self, snapshot: Snapshot) -> None:
        if not self._takes_turns and self._loaded is snapshot and not self.sampler.wants_weights_again():
            return
        if self.sampler.holds_adapters and (not self.step or snapshot is self._original):
            self.sampler.load_adapter(None)
        else:
            load_into(self.sampler, self._policy, snapshot)
        self._loaded = snapshot


def load_into(sampler: Sampler, model: PolicyWeights, snapshot: Snapshot | None = None) -> None:
    """The model as it is, or as it was. Only its adapter, if the sampler holds the rest."""
    if sampler.holds_adapters:
        sampler.load_adapter(model.adapter(snapshot))
    else:
        sampler.load_weights(model.merged(snapshot))
