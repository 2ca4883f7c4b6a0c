"""Decides when responses are drawn: on demand, ahead of time, or in one batch with others.

Seeds come from a draw's purpose, so for the reference an early draw changes nothing but the time. For the policy it
means the weights from before the last update.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, starmap
from typing import Any

from crt_lightning.base.seeds import derive_seed, digest
from crt_lightning.collect.models import Model, Models
from crt_lightning.collect.responder import Groups, Responder, Submitted, request_for
from crt_lightning.core.problem import Problem
from crt_lightning.rollouts import Played
from crt_lightning.sampling.interface import BaseRequest, Completion, Request
from crt_lightning.settings.decoding import Decoding


@dataclass(frozen=True)
class Draw:
    """One model's responses to some problems, each under the condition that it was rendered with.

    `purpose` and `step` set the seeds, and so keep draws independent. `samples` is for all problems, or for each. A
    row's own decoding counts in a draw that `is_as_served`, and only its cap in any other.
    """

    model: Model
    purpose: str
    step: int
    problems: Sequence[Problem]
    samples: int | Sequence[int]
    decoding: Decoding
    title: str
    is_as_served: bool = False

    @cached_property
    def requests(self) -> list[Request]:
        counts = [self.samples] * len(self.problems) if isinstance(self.samples, int) else self.samples
        problems = self.problems if self.is_as_served else map(_with_only_its_cap, self.problems)
        return [
            request_for(problem, count, derive_seed(self.purpose, self.step, place), self.decoding)
            for place, (problem, count) in enumerate(zip(problems, counts, strict=True))
        ]

    @property
    def key(self) -> str:
        return digest(self.decoding.key, *map(repr, self.requests))


@dataclass(frozen=True)
class Drawn:
    """`seconds_early` is how long they took, if they were drawn before they were asked for."""

    groups: Groups
    was_cached: bool
    seconds_early: float | None = None


@dataclass(frozen=True)
class _Prefetched:
    """The `part` of a batch that answers the draw with this `key`, while the reference was that of `reference_step`."""

    model: Model
    submitted: Submitted
    key: str
    reference_step: int
    part: slice

    def result(self) -> Groups | None:
        groups = self.submitted.result()
        return groups and groups[self.part]


class Scheduler:
    """Every rank must make the same calls. Draws that share a batch must have one decoding."""

    def __init__(self, models: Models, responder: Responder) -> None:
        self._models, self._of_policy = models, responder
        self._of_reference = replace(responder, sampler=models.reference_sampler)
        self._prefetched: dict[tuple[str, int], _Prefetched] = {}  # by purpose and step
        self._under_way: Submitted | None = None

    def result(self, draw: Draw, batch: Callable[[], Sequence[Draw]] | None = None) -> Drawn:
        """If it has not been prefetched, it is drawn now. `batch` gives it among others, which are kept for later."""
        self._wait_for_policy()
        if not draw.model.uses_policy_sampler:
            self._wait_for_reference()
        if (early := self._find(draw)) and (groups := early.result()):
            return Drawn(groups, early.submitted.was_cached, early.submitted.seconds)
        draws = batch() if batch else [draw]
        groups, was_cached = self._responder_of(draw).draw(*self._arguments(draw, draws))
        self._keep(Submitted.finished(groups, was_cached), draws)
        return Drawn(self._prefetched.pop((draw.purpose, draw.step)).result() or [], was_cached)

    def submit(self, draw: Draw) -> None:
        """Begin a draw of the reference in the background, on servers of its own."""
        if not self._find(draw):
            self._wait_for_reference()
            self._keep(self._of_reference.submit(*self._arguments(draw, [draw])), [draw])

    @contextmanager
    def drawing_ahead(self, draw: Draw, beside: Sequence[Draw]) -> Iterator[None]:
        """Sample the policy during the block. At its end nothing is under way, so what follows needs no care."""
        ahead = self._of_policy.submit(*self._arguments(draw, [draw, *beside]))
        self._under_way, reference_step = ahead, self._models.reference_step
        try:
            yield
            ahead.result()
        finally:
            ahead.cancel()
            self._under_way = None
        # A callback may have frozen another reference during the update.
        self._keep(ahead, [draw, *beside] if self._models.reference_step == reference_step else [draw])
        self._wait_for_reference()

    def forget_before(self, step: int) -> None:
        for name in [name for name in self._prefetched if name[1] < step]:
            self._prefetched.pop(name).result()  # one that was never read may still be using its sampler

    def cancel(self) -> None:
        for early in self._prefetched.values():
            early.submitted.cancel()

    def saved(self, purpose: str, step: int) -> dict[str, Any] | None:
        """The policy's prefetched responses, for a checkpoint, since the weights that drew them are gone."""
        if not ((ahead := self._prefetched.get((purpose, step))) and (groups := ahead.result())):
            return None
        rows = [[(each.token_ids.int(), each.log_probs, each.truncated) for each in group] for group in groups]
        episodes = [each.episode.to_stored() for group in groups for each in group if each.episode]
        return {"step": step, "key": ahead.key, "groups": rows, "episodes": episodes}

    def restore(self, purpose: str, saved: dict[str, Any]) -> None:
        episodes = starmap(Played.from_stored, saved.get("episodes", []))
        groups = [
            [Completion(ids.long(), scores, cut, next(episodes, None)) for ids, scores, cut in group]
            for group in saved["groups"]
        ]
        self._prefetched[purpose, saved["step"]] = _Prefetched(
            Model.POLICY, Submitted.finished(groups), saved["key"], 0, slice(None)
        )

    def _responder_of(self, draw: Draw) -> Responder:
        return self._of_policy if draw.model.uses_policy_sampler else self._of_reference

    def _arguments(self, lead: Draw, draws: Sequence[Draw]) -> tuple[Any, ...]:
        """A draw of the reference in the policy's batch is asked of the base under the adapter, and is not cached.

        Leaving it out of the batch on a cache hit would change the rounding of the policy's responses.
        """
        requests = [
            request if draw.model is lead.model else BaseRequest(**vars(request))
            for draw in draws
            for request in draw.requests
        ]
        return (
            requests,
            lead.decoding,
            lead.title,
            self._models.loader_of(lead.model),
            self._models.cache_of(lead.model),
        )

    def _keep(self, submitted: Submitted, draws: Sequence[Draw]) -> None:
        for draw, end in zip(draws, accumulate(len(each.problems) for each in draws), strict=True):
            part = slice(end - len(draw.problems), end)
            kept = _Prefetched(draw.model, submitted, draw.key, self._models.reference_step, part)
            self._prefetched[draw.purpose, draw.step] = kept

    def _find(self, draw: Draw) -> _Prefetched | None:
        early = self._prefetched.get((draw.purpose, draw.step))
        is_current = early and (draw.model is Model.POLICY or early.reference_step == self._models.reference_step)
        return early if early and is_current and early.key == draw.key else None

    def _wait_for_policy(self) -> None:
        """A callback that samples during the update may need the very sampler that is drawing ahead."""
        if self._under_way:
            self._under_way.result()

    def _wait_for_reference(self) -> None:
        for early in self._prefetched.values():
            if early.model is Model.REFERENCE:
                early.result()


def _with_only_its_cap(problem: Problem) -> Problem:
    if not problem.request:
        return problem
    return replace(problem, request={name: each for name, each in problem.request.items() if name == "max_tokens"})
