"""What training and evaluation ask of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from crt_lightning.base.arguments import Remembered
from crt_lightning.base.errors import require
from crt_lightning.models.architecture import untied_state
from crt_lightning.models.files import Weights
from crt_lightning.models.lora import Adapter
from crt_lightning.models.source import ModelSource

CPU_CACHE_BYTES = 2 * 2**30

# Called with the number of responses finished and the number of tokens drawn so far.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class SamplingSettings:
    """How the policy and the reference are sampled. The model's own generation config has no say.

    Args:
        max_tokens: The cap on a response, its end token included.
        temperature: Divides the logits, in sampling and in the loss.
        top_p: Sample from the likeliest tokens that together have this probability.
    """

    max_tokens: int = 4096
    temperature: float = 0.6
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require(self.max_tokens >= 1, "model.sampling.max_tokens must be at least 1")
        require(self.temperature > 0, "model.sampling.temperature must be above 0, or a group is all one response")
        require(0 < self.top_p <= 1, "model.sampling.top_p must be above 0 and at most 1")


@dataclass(frozen=True)
class Decoding(SamplingSettings):
    """What production may add to sampling, with vLLM's names and meanings. A temperature of 0 is greedy.

    Only evaluation uses it: the loss could not follow these changes to the distribution.
    """

    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        require(self.temperature >= 0, "--temperature must be 0, which is greedy, or more")
        require(0 < self.top_p <= 1, "--top_p must be above 0 and at most 1")
        require(self.top_k >= 0, "--top_k must be 0, which keeps every token, or more")
        require(0 <= self.min_p <= 1, "--min_p must be from 0 to 1")
        require(self.repetition_penalty > 0, "--repetition_penalty must be above 0")
        for name in ("presence_penalty", "frequency_penalty"):
            require(-2 <= getattr(self, name) <= 2, f"--{name} must be from -2 to 2")

    @classmethod
    def of(cls, settings: SamplingSettings) -> "Decoding":
        return cls(**asdict(settings))

    def stated(self) -> dict[str, Any]:
        """The fields that training has, and of the others those that have an effect."""
        neutral = asdict(Decoding())
        return {
            name: value
            for name, value in asdict(self).items()
            if hasattr(SamplingSettings, name) or value != neutral[name]
        }

    def simplest(self) -> SamplingSettings:
        """Plain settings where they will do, since every sampler takes those and the cache knows them."""
        plain = self.temperature > 0 and all(hasattr(SamplingSettings, name) for name in self.stated())
        return SamplingSettings(**self.stated()) if plain else self

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class ServingSettings:
    """The decoding that the model will be used with. Held-out problems are scored at it, and crt_steady guards it.

    Args:
        temperature: The temperature that the model will be served at. null takes that of model.sampling.
        top_p: The top-p that it will be served at. null takes that of model.sampling.
    """

    temperature: float | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        require(self.temperature is None or self.temperature > 0, "model.serving.temperature must be above 0, or null")
        require(self.top_p is None or 0 < self.top_p <= 1, "model.serving.top_p must be above 0 and at most 1, or null")

    def applied_to(self, sampling: SamplingSettings) -> SamplingSettings:
        return replace(
            sampling, temperature=self.temperature or sampling.temperature, top_p=self.top_p or sampling.top_p
        )


@dataclass(frozen=True)
class Request:
    """`count` independent responses to one prompt. Their randomness comes from `seed` and nothing else."""

    prompt_ids: Sequence[int]
    count: int
    seed: int


class BaseRequest(Request):
    """Asks the model that lies under the adapter, of a sampler that `holds_adapters`."""


@dataclass(frozen=True)
class Completion:
    """Tokens, with the end token if one came, and their log-probabilities after temperature."""

    token_ids: Tensor
    log_probs: Tensor
    truncated: bool


class Sampler(Remembered, ABC):
    """Holds the model unsharded, so that sampling needs no other rank.

    One that sets `follows_decoding` may be given a `Decoding` as its settings. One that `is_remote` samples elsewhere,
    so `sample` may be called in a thread while other work goes on.

    A LoRA run sets `offered_adapter` before `start`, to show its shape. If `start` then sets `holds_adapters`, the
    sampler gets `load_adapter` in place of merged weights, and may be asked for both models in one batch. One that
    `shares_base` is also offered the trainer's frozen weights, and is asked for one model at a time.
    """

    follows_decoding: ClassVar[bool] = False
    is_remote: ClassVar[bool] = False
    shares_base: ClassVar[bool] = False
    offered_adapter: Adapter | None = None
    offered_base: Mapping[str, Tensor] | None = None
    holds_adapters: bool = False

    @abstractmethod
    def check(self, model: ModelSource) -> None:
        """Raise a CRTError for whatever would stop `start`. This comes before any data or weights are read."""

    @abstractmethod
    def start(self, model: ModelSource, dtype: torch.dtype, device: torch.device) -> None: ...

    @abstractmethod
    def load_weights(self, weights: Weights) -> None:
        """Copy in weights that have their Transformers names. A tied weight comes once.

        Every rank must read `weights` to the end, since reading them is what gathers them.
        """

    def load_model(self, model: ModelSource, dtype: torch.dtype) -> None:
        """Take the weights of this model, which has the architecture that `start` was given."""
        self.load_weights(untied_state(model.load(dtype)).items())

    def load_adapter(self, adapter: Adapter | None) -> None:
        """Put it on the original model, in place of any other."""
        raise NotImplementedError

    def wants_weights_again(self) -> bool:
        """Every rank asks before it skips loading the weights that it loaded last, and all must get one answer."""
        return False

    @abstractmethod
    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, progress: Progress
    ) -> list[list[Completion]]: ...

    @abstractmethod
    def sleep(self) -> None:
        """Free memory for the update. Weights or an adapter are loaded before the next `sample`."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Whatever else, besides weights, settings and requests, could change the responses. It keys the cache."""

    @abstractmethod
    def close(self) -> None: ...


class LocalSampler(Sampler):
    """One whose weights and KV cache lie on the trainer's own device, and so count in its memory budget."""

    gpu_cache_share: ClassVar[float]
    cpu_cache_share: ClassVar[float] = 0.0  # beyond CPU_CACHE_BYTES

    def __init__(self, cache_gib: float | None = None) -> None:
        require(cache_gib is None or cache_gib > 0, "the sampler's cache_gib must be above 0")
        self.cache_gib = cache_gib
        self._planned_bytes: int | None = None
        self._longest: int | None = None

    def plan(self, cache_bytes: int, longest: int) -> None:
        """Before `start`: the cache's size, and the most tokens in a prompt and its response."""
        self._planned_bytes, self._longest = cache_bytes, longest

    def _cache_bytes(self, device: torch.device) -> float:
        if self.cache_gib:
            return self.cache_gib * 2**30
        if self._planned_bytes or device.type != "cuda":
            return self._planned_bytes or CPU_CACHE_BYTES
        return self.gpu_cache_share * torch.cuda.mem_get_info(device)[1]
