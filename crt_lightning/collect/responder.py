"""The one place that samples and grades, for training, validation and evaluation.

Each rank samples and grades its share of a batch, and then every rank gets the whole.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, cast

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from crt_lightning.base.console import status, time_left, warn
from crt_lightning.base.errors import require
from crt_lightning.base.ranks import (
    in_shares,
    interleaved,
    on_every_rank,
    on_first_rank,
    rank,
    world_size,
)
from crt_lightning.core.problem import Problem
from crt_lightning.episodes.environment import Environment, OneTurn
from crt_lightning.grading import Attempt, Grader, Verdict
from crt_lightning.grading.interface import attempt_at
from crt_lightning.grading.outages import Grading, Patience
from crt_lightning.rollouts import Response, Rollouts
from crt_lightning.sampling.cache import SampleCache
from crt_lightning.sampling.interface import Completion, Progress, Request, Sampler
from crt_lightning.settings.decoding import Decoding

_DECODED_AT_ONCE = 256
_SECONDS_TO_STOP = 5.0
_SECONDS_IN_A_RATE = 20

Groups = list[list[Completion]]


@dataclass(frozen=True)
class Responder:
    """Draws a group of responses to each problem from one sampler, and grades them."""

    sampler: Sampler
    tokenizer: PreTrainedTokenizerBase
    grader: Grader
    patience: Patience = field(default_factory=Patience)
    environment: Environment = field(default_factory=OneTurn)

    def draw(
        self,
        requests: Sequence[Request],
        decoding: Decoding,
        title: str,
        load_weights: Callable[[], None] = lambda: None,
        cache: SampleCache | None = None,
    ) -> tuple[Groups, bool]:
        """The responses, and whether they came from the cache. If they do, `load_weights` is not called."""
        if cached := read_from(cache := self._usable(cache), requests, decoding):
            return cached, True
        load_weights()
        progress = _status_line(requests, decoding, title)
        groups = in_shares(lambda share: self._played(share, decoding, progress), requests)
        _write(cache, requests, decoding, groups)
        return groups, False

    def submit(
        self,
        requests: Sequence[Request],
        decoding: Decoding,
        title: str,
        load_weights: Callable[[], None],
        cache: SampleCache | None = None,
    ) -> "Submitted":
        """As `draw`, but this rank's share is sampled in a thread. The sampler must be left alone until it is done."""
        if cached := read_from(cache := self._usable(cache), requests, decoding):
            return Submitted.finished(cached, was_cached=True)
        load_weights()
        submitted = Submitted(requests, decoding, cache)
        submitted.start(self._played, _status_line(requests, decoding, title))
        return submitted

    def verdicts(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        """It waits out an outage of the grader, or raises. It never gives the verdicts of a batch that failed."""
        return self._grading.verdicts(attempts)

    @cached_property
    def _grading(self) -> Grading:
        return Grading(self.grader, self.patience)

    def graded(self, problems: Sequence[Problem], groups: Groups) -> Rollouts:
        def grade(share: Sequence[tuple[Problem, Completion]]) -> list[tuple[str, Verdict]]:
            texts = decoded(self.tokenizer, [drawn for _, drawn in share])
            attempts = [
                attempt_at(problem, next(texts), drawn.token_ids.numpy(), drawn.transcript) for problem, drawn in share
            ]
            return list(zip((attempt.response for attempt in attempts), self.verdicts(attempts), strict=True))

        pairs = [(problem, completion) for problem, group in zip(problems, groups, strict=True) for completion in group]
        responses = (
            Response(
                completion.token_ids, completion.log_probs, text, completion.truncated, verdict, completion.episode
            )
            for (_, completion), (text, verdict) in zip(pairs, in_shares(grade, pairs), strict=True)
        )
        return Rollouts(list(problems), [list(islice(responses, len(group))) for group in groups])

    def _usable(self, cache: SampleCache | None) -> SampleCache | None:
        return cache if self.environment.is_repeatable else None

    def _played(self, requests: Sequence[Request], decoding: Decoding, progress: Progress) -> Groups:
        """One batch for each decoding. Caps are too varied for that, so a batch has its highest, and is then cut."""
        play = partial(self.environment.play, self.sampler)
        if not any(request.decoding for request in requests):
            return play(requests, decoding, progress)
        own = [request.decoding or decoding for request in requests]
        caps = [min(each.max_tokens, decoding.max_tokens) for each in own]
        batches: dict[Decoding, list[int]] = {}
        for place, each in enumerate(own):
            batches.setdefault(replace(each, max_tokens=1), []).append(place)
        groups: dict[int, list[Completion]] = {}
        for shared, places in batches.items():
            self.sampler.require_decoding(shared := replace(shared, max_tokens=max(caps[place] for place in places)))
            for place, group in zip(places, play([requests[at] for at in places], shared, progress), strict=True):
                groups[place] = [each.cut_at(caps[place]) for each in group]
        return [groups[place] for place in range(len(requests))]


class Submitted:
    """Responses that are being drawn. Its thread runs no collective, so it can go on beside an update."""

    def __init__(
        self,
        requests: Sequence[Request],
        decoding: Decoding,
        cache: SampleCache | None,
        groups: Groups | None = None,
        was_cached: bool = False,
    ) -> None:
        self._requests, self._decoding, self._cache = requests, decoding, cache
        self.was_cached, self.seconds, self._is_cancelled = was_cached, 0.0, False
        self._thread: threading.Thread | None = None
        self._share: Groups | str = "it was stopped"
        self._groups = groups

    @classmethod
    def finished(cls, groups: Groups, was_cached: bool = False) -> "Submitted":
        return cls([], Decoding(), None, groups, was_cached)

    def start(self, play: Callable[[Sequence[Request], Decoding, Progress], Groups], show: Progress) -> None:
        def progress(finished: int, tokens: int) -> None:
            require(not self._is_cancelled, "it was stopped")
            show(finished, tokens)

        def work() -> None:
            began = time.perf_counter()
            try:
                self._share = play(self._requests[rank() :: world_size()], self._decoding, progress)
            except Exception as error:
                self._share = str(error) or type(error).__name__
            self.seconds = time.perf_counter() - began

        self._thread = threading.Thread(target=work, name="sampler", daemon=True)
        self._thread.start()

    def result(self) -> Groups | None:
        """Every rank must call it. None if any failed, and the caller then draws again and meets the error itself."""
        if self._thread:
            shares = on_every_rank(self._finished_share)
            if failure := next((share for share in shares if isinstance(share, str)), None):
                warn(f"sampling in the background failed, and will be done again: {failure}")
                return None
            self._groups = interleaved(cast(Any, shares), len(self._requests))
            _write(self._cache, self._requests, self._decoding, self._groups)
        return self._groups

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._thread:
            self._thread.join(_SECONDS_TO_STOP)

    def _finished_share(self) -> Groups | str:
        assert self._thread
        self._thread.join()
        self._thread = None
        return self._share


def request_for(problem: Problem, count: int, seed: int, decoding: Decoding) -> Request:
    """With the row's own decoding, where that departs from the batch's."""
    own = decoding.for_request(problem.request) if problem.request else decoding
    return Request(problem.prompt_ids, count, seed, None if own == decoding else own, problem)


def read_from(cache: SampleCache | None, requests: Sequence[Request], decoding: Decoding) -> Groups | None:
    return on_first_rank(lambda: cache.read(requests, decoding)) if cache else None


def _write(cache: SampleCache | None, requests: Sequence[Request], decoding: Decoding, groups: Groups) -> None:
    if cache:
        on_first_rank(lambda: cache.write(requests, decoding, groups))


def _status_line(requests: Sequence[Request], decoding: Decoding, title: str) -> Progress:
    """It counts the first rank's share. The rate is a recent one, since it falls as the batch empties.

    It is timed from the first tokens, since reading the prompts can take minutes and says nothing of it.
    """
    total = sum(request.count for request in requests[:: world_size()])
    title += " on rank 0" if world_size() > 1 else ""
    marks = deque[tuple[float, int]](maxlen=_SECONDS_IN_A_RATE)

    def show(finished: int, tokens: int) -> None:
        now, pace = time.perf_counter(), ""
        if marks and tokens > marks[0][1]:
            rate = (tokens - marks[0][1]) / (now - marks[0][0])
            left = tokens_left(total, finished, tokens, decoding.max_tokens) / rate
            pace = f", {rate:,.0f} a second, {time_left(left)}"
        if tokens and (not marks or now - marks[-1][0] >= 1):
            marks.append((now, tokens))
        status(f"{title}: {finished}/{total} responses, {tokens:,} tokens{pace}")

    return show


def tokens_left(total: int, finished: int, tokens: int, cap: int) -> float:
    """A guess that errs on the long side: until some response has finished, all are expected to reach the cap."""
    typical = min(tokens / finished, cap) if finished else cap
    return max(min((total - finished) * typical, total * cap - tokens), 0)


def decoded(tokenizer: PreTrainedTokenizerBase, completions: Sequence[Completion]) -> Iterator[str]:
    """Only the end token goes: some models mark `</think>` as special, and the grader must see it."""
    if transcripts := [each.transcript for each in completions if each.transcript]:
        yield from (each.answer for each in transcripts)
        return
    for start in range(0, len(completions), _DECODED_AT_ONCE):
        chunk = completions[start : start + _DECODED_AT_ONCE]
        ids = [(each.token_ids if each.truncated else each.token_ids[:-1]).tolist() for each in chunk]
        # Its own batches are a loop on one core. The backend's serve unless its class decodes in a way of its own.
        if getattr(type(tokenizer), "_decode", None) is getattr(PreTrainedTokenizerFast, "_decode", NotImplemented):
            yield from tokenizer.backend_tokenizer.decode_batch(ids, skip_special_tokens=False)
        else:
            yield from tokenizer.batch_decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
