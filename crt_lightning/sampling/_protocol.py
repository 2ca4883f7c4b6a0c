"""What training and evaluation ask of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from crt_lightning._errors import require
from crt_lightning._models import ModelSource, Weights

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
class Request:
    """`count` independent responses to one prompt. Their randomness comes from `seed` and nothing else."""

    prompt_ids: Sequence[int]
    count: int
    seed: int


@dataclass(frozen=True)
class Completion:
    """Tokens, with the end token if one came, and their log-probabilities after temperature."""

    token_ids: Tensor
    log_probs: Tensor
    truncated: bool


class Sampler(ABC):
    """Owns an unsharded copy of the model, so that sampling needs no other rank."""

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

    @abstractmethod
    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, progress: Progress
    ) -> list[list[Completion]]: ...

    @abstractmethod
    def sleep(self) -> None:
        """Free memory for the update. `load_weights` comes before the next `sample`."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Whatever else, besides weights, settings and requests, could change the responses. It keys the cache."""

    @abstractmethod
    def close(self) -> None: ...
