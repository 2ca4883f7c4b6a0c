"""What training and evaluation ask of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from crt_lightning.base.arguments import Remembered
from crt_lightning.base.errors import require
from crt_lightning.core.problem import Problem
from crt_lightning.core.transcript import Transcript
from crt_lightning.models.architecture import untied_state
from crt_lightning.models.files import Weights
from crt_lightning.models.lora import Adapter
from crt_lightning.models.source import ModelSource
from crt_lightning.rollouts import Played
from crt_lightning.settings.decoding import Decoding

CPU_CACHE_BYTES = 2 * 2**30

# Called with the number of responses finished and the number of tokens drawn so far.
Progress = Callable[[int, int], None]


@dataclass(frozen=True, repr=False)
class Request:
    """`count` independent responses to one prompt. Their randomness comes from `seed` and nothing else.

    `decoding` is for a row that has its own. The caller sorts such requests into batches, so a sampler ignores it.
    It ignores `problem` too, which an environment needs.
    """

    prompt_ids: Sequence[int]
    count: int
    seed: int
    decoding: Decoding | None = None
    problem: Problem | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        """The sample cache and checkpoints store hashes of this text, so its form must not change."""
        own = f", {self.decoding.key}" if self.decoding else ""
        return f"Request(prompt_ids={self.prompt_ids!r}, count={self.count!r}, seed={self.seed!r}{own})"


class BaseRequest(Request):
    """Asks the model that lies under the adapter, of a sampler that `holds_adapters`."""


@dataclass(frozen=True)
class Completion:
    """Tokens, with the end token if one came, and their log-probabilities after temperature.

    Of an `episode` they are the model's own in all its turns.
    """

    token_ids: Tensor
    log_probs: Tensor
    truncated: bool
    episode: Played | None = None

    @property
    def transcript(self) -> Transcript | None:
        return self.episode.transcript if self.episode else None

    def followed_by(self, more: "Completion") -> "Completion":
        ids, log_probs = torch.cat([self.token_ids, more.token_ids]), torch.cat([self.log_probs, more.log_probs])
        return Completion(ids, log_probs, more.truncated)

    def cut_at(self, cap: int) -> "Completion":
        if len(self.token_ids) <= cap:
            return self
        return Completion(self.token_ids[:cap].clone(), self.log_probs[:cap].clone(), truncated=True)


@dataclass(frozen=True)
class NextTurn:
    """An episode's request for one response, of at most `room` tokens. It begins with the episode's earlier turns."""

    episode: int
    request: Request
    room: int


class Turns(ABC):
    """Episodes, which ask for one turn after another. None of these `count` grows beyond `longest` tokens."""

    count: int
    longest: int

    @property
    @abstractmethod
    def is_over(self) -> bool: ...

    @abstractmethod
    def take(self, most: int, under_way: int) -> list[NextTurn]:
        """Those that are ready. If the sampler has none `under_way`, this waits for one, or for the end."""

    @abstractmethod
    def give(self, turn: NextTurn, completion: Completion) -> bool:
        """Whether the episode may ask again. A completion that was given less than its room is asked to go on."""


class Sampler(Remembered, ABC):
    """Holds the model unsharded, so that sampling needs no other rank.

    One that `follows_decoding` obeys all of a `Decoding`, and any other is given only a cap, a temperature and top-p.
    One that `is_remote` samples elsewhere, so `sample` may be called in a thread while other work goes on.

    If `start` sets `holds_adapters`, the sampler gets `load_adapter` in place of merged weights, and may be asked for
    both models in one batch. One that `shares_base` computes with the trainer's frozen weights, and is asked for one
    model at a time.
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

    def require_decoding(self, decoding: Decoding) -> None:
        problem = f"{type(self).__name__} knows only temperature and top-p, and cannot sample at {decoding}"
        advice = "model.serving, or the flags of evaluate, can turn the rest off"
        require(self.follows_decoding or decoding.is_plain, f"{problem}. {advice}")

    def offer(self, adapter: Adapter | None, base: Mapping[str, Tensor] | None = None) -> None:
        """Before `start`. A LoRA run shows the shape of its adapter, and its frozen weights."""
        self.offered_adapter, self.offered_base = adapter, base if self.shares_base else None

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
    def sample(self, requests: Sequence[Request], decoding: Decoding, progress: Progress) -> list[list[Completion]]: ...

    def take_turns(self, turns: Turns, decoding: Decoding, progress: Progress) -> None:
        """This one samples in rounds, each of the turns that are ready by then. `progress` counts turns."""
        finished = tokens = 0
        while ready := turns.take(turns.count, under_way=0):
            shared = replace(decoding, max_tokens=min(each.room for each in ready))
            before = partial(_progress_after, finished, tokens, progress)
            for turn, (drawn,) in zip(
                ready, self.sample([each.request for each in ready], shared, before), strict=True
            ):
                turns.give(turn, drawn)
                finished, tokens = finished + 1, tokens + len(drawn.token_ids)

    @abstractmethod
    def sleep(self) -> None:
        """Free memory for the update. Weights or an adapter are loaded before the next `sample`."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Whatever else, besides weights, settings and requests, could change the responses. It keys the cache."""

    @abstractmethod
    def close(self) -> None: ...


def _progress_after(finished: int, tokens: int, progress: Progress, more_finished: int, more_tokens: int) -> None:
    progress(finished + more_finished, tokens + more_tokens)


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
