"""Puts a run's batches together: which model answers which problems, and when.

Responses may be drawn early, while other work goes on. Their seeds come from their purpose, so for the reference that
changes nothing but the time. For the policy it means the weights from before the last update.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice
from typing import Any

from crt_lightning.base.errors import require
from crt_lightning.base.ranks import require_every_rank
from crt_lightning.base.seeds import derive_seed, digest
from crt_lightning.collect.drawing import Collector, Groups, Submitted, decoded
from crt_lightning.collect.pseudo_labels import with_pseudo_labels
from crt_lightning.collect.reference import FrozenReference, load_into
from crt_lightning.core.problem import Problem
from crt_lightning.grading import Verdict
from crt_lightning.grading.by_source import comparing_graders
from crt_lightning.grading.comparing import Comparing
from crt_lightning.models.weights import PolicyWeights
from crt_lightning.rollouts import Rollouts
from crt_lightning.sampling.interface import BaseRequest, Completion, Request, SamplingSettings


@dataclass(frozen=True)
class Variants:
    """The forms in which the policy meets every problem. The reference meets only the plain one.

    `render` gives problems in the form of that name. A cold start draws one response to each form, which earns no
    reward, and has a multiple of the learning rate.
    """

    names: Sequence[str]
    default: str
    render: Callable[[Sequence[Problem], str], list[Problem]]
    cold_start_steps: int = 0
    cold_start_rate: float = 1.0

    def require_room(self, steps: float) -> None:
        needed = self.cold_start_steps
        require(needed <= steps, f"the cold start takes {needed} steps, and the whole run has only {steps}")

    def of(self, problems: Sequence[Problem]) -> list[Problem]:
        """A problem's forms are neighbours, so that they meet in one mini-batch."""
        return [
            each for forms in zip(*(self.render(problems, name) for name in self.names), strict=True) for each in forms
        ]


PLAIN = Variants([""], "", lambda problems, _: list(problems))


@dataclass(frozen=True)
class StepPlan:
    """What one step samples. `served` is the decoding that a guard may ask for besides."""

    step: int
    problems: Sequence[Problem]
    variants: Variants
    samples: int
    reference_samples: int
    settings: SamplingSettings
    served: SamplingSettings


@dataclass(frozen=True)
class _Early:
    """Responses that were drawn before they were asked for: the `part` of `submitted` whose requests have this `key`.

    `reference_step` tells which reference was frozen then.
    """

    submitted: Submitted
    key: str
    reference_step: int
    part: slice

    def result(self) -> Groups | None:
        groups = self.submitted.result()
        return groups and groups[self.part]


Load = Callable[[], None]
_Purpose = tuple[str, int]  # a role and a step
_Parts = Mapping[_Purpose, Sequence[Request]]  # of one batch, in its order


class RunCollector:
    """Collects from a run's two models: the policy as it now is, and the frozen reference.

    `plans_around` gives the steps whose reference responses may be drawn in one batch with those of a given step.
    """

    def __init__(
        self,
        collector: Collector,
        policy: PolicyWeights,
        reference: FrozenReference,
        plans_around: Callable[[StepPlan], Sequence[StepPlan]],
    ) -> None:
        self._of_policy, self._policy, self._reference, self._plans_around = collector, policy, reference, plans_around
        self._of_reference = replace(collector, sampler=reference.sampler)
        self.held_out_standards: dict[str, str] = {}  # by the problem's id
        self._settled: tuple[StepPlan, dict[str, float]] | None = None
        self._early: dict[_Purpose, _Early] = {}
        self._under_way: Submitted | None = None
        self.reference_was_read_in = -1  # only a method that read it last time is likely to again

    def training_batch(self, plan: StepPlan) -> Rollouts:
        """The policy's rollouts. The others are drawn when a callback first reads `reference` or `served`."""
        plan, metrics = self._settle(plan)
        forms, names = plan.variants.of(plan.problems), plan.variants.names

        def draw(role: str, count: int, decoding: SamplingSettings) -> Rollouts:
            if role.endswith("policy"):
                return self._draw(role, forms, plan, count, decoding, metrics)
            groups = self._draw(role, plan.problems, plan, count, decoding, metrics).responses
            return Rollouts(forms, [group for group in groups for _ in names])

        def draw_on_reading(attribute: str, role: str, decoding: SamplingSettings) -> Rollouts:
            require_every_rank(f"read batch.{attribute}")
            return draw(role, plan.reference_samples, decoding)

        def draw_served() -> Rollouts:
            served = draw_on_reading("served", "served_policy", plan.served)
            reference = partial(draw_on_reading, "served.reference", "served_reference", plan.served)
            return replace(served, _draw_reference=reference)

        for purpose in [(role, step) for role, step in self._early if step < plan.step]:
            self._early.pop(purpose).result()  # one that was never read may still be using its sampler
        self._submit_reference(plan)
        return replace(
            draw("policy", plan.samples, plan.settings),
            metrics=metrics,
            policy_step=plan.step - 1 - int(metrics.get("policy/staleness", 0)),
            _draw_reference=partial(draw_on_reading, "reference", "reference", plan.settings),
            _draw_served=draw_served if plan.served != plan.settings else None,
        )

    @contextmanager
    def drawing_ahead(self, plan: StepPlan) -> Iterator[None]:
        """Sample the next step during the block. At its end nothing is under way, so what follows needs no care."""
        plan, _ = self._settle(plan)
        self._submit_reference(plan)
        requests = requests_for(plan.variants.of(plan.problems), plan.samples, "policy", plan.step)
        parts = {("policy", plan.step): requests, **self._of_the_base(plan)}
        title = f"step {plan.step}: sampling policy"
        ahead = self._of_policy.submit(_joined(parts), plan.settings, title, self._load_policy)
        self._under_way, reference_step = ahead, self._reference.step
        try:
            yield
            ahead.result()
        finally:
            ahead.cancel()
            self._under_way = None
        if self._reference.step != reference_step:  # a callback has frozen another during the update
            parts = {("policy", plan.step): requests}
        self._keep(ahead, parts, plan.settings)
        self._wait_for_reference()

    def drawn_ahead(self, step: int) -> dict[str, Any] | None:
        """For a checkpoint, since the weights that drew them are gone."""
        if not ((ahead := self._early.get(("policy", step))) and (groups := ahead.result())):
            return None
        rows = [[(each.token_ids.int(), each.log_probs, each.truncated) for each in group] for group in groups]
        return {"step": step, "key": ahead.key, "groups": rows}

    def restore_drawn_ahead(self, saved: dict[str, Any]) -> None:
        groups = [[Completion(ids.long(), scores, cut) for ids, scores, cut in group] for group in saved["groups"]]
        self._early["policy", saved["step"]] = _Early(Submitted.finished(groups), saved["key"], 0, slice(None))

    def cancel(self) -> None:
        for early in self._early.values():
            early.submitted.cancel()

    def held_out_batch(
        self, problems: Sequence[Problem], samples: int, settings: SamplingSettings, load: Load | None = None
    ) -> Rollouts:
        """The policy's rollouts, or those of the weights that `load` puts in, from the same random numbers."""
        self._wait_for_policy()
        requests = requests_for(problems, samples, "held-out", 0)
        groups, _ = self._of_policy.draw(requests, settings, "sampling held-out", load or self._load_policy)
        return self._of_policy.graded(problems, groups)

    def _settle(self, plan: StepPlan) -> tuple[StepPlan, dict[str, float]]:
        """With the standards of its problems, and without those that are split. The metrics are the step's."""
        if not (self._settled and self._settled[0].step == plan.step):
            metrics: dict[str, float] = {}
            problems = self._with_pseudo_labels(plan.problems, plan.step, plan.served, metrics)
            # A batch cannot be empty. With no standard nothing passes, so the guards see no evidence in what is left.
            problems = [each for each in problems if not each.has_no_majority] or [replace(problems[0], gold="")]
            self._settled = replace(plan, problems=problems), metrics
        return self._settled

    @property
    def _reference_has_servers(self) -> bool:
        return self._reference.sampler.is_remote and self._reference.sampler is not self._of_policy.sampler

    @property
    def _reference_is_under_adapter(self) -> bool:
        sampler = self._of_policy.sampler
        serves_both = sampler.holds_adapters and not sampler.shares_base
        return serves_both and sampler is self._reference.sampler and not self._reference.step

    def _is_beside(self, role: str) -> bool:
        """Whether its responses can be drawn while the policy's are."""
        return role == "reference" and (self._reference_has_servers or self._reference_is_under_adapter)

    def _submit_reference(self, plan: StepPlan) -> None:
        """A server of its own can work while the policy samples."""
        if not (self._reference_has_servers and self.reference_was_read_in == plan.step - 1):
            return
        purpose, requests = ("reference", plan.step), _reference_requests(plan)
        if not self._drawn_early(purpose, requests, plan.settings):
            self._wait_for_reference()
            title, source = f"step {plan.step}: sampling reference", (self._reference.load, self._reference.cache)
            submitted = self._of_reference.submit(requests, plan.settings, title, *source)
            self._keep(submitted, {purpose: requests}, plan.settings)

    def _of_the_base(self, plan: StepPlan) -> _Parts:
        """The reference's requests, if it lies under the policy's adapter and so can answer in the same pass.

        They skip the cache, since leaving them out of a batch would change the rounding of the policy's responses.
        """
        if not (self._reference_is_under_adapter and self.reference_was_read_in == plan.step - 1):
            return {}
        return {("reference", plan.step): [BaseRequest(**vars(each)) for each in _reference_requests(plan)]}

    def _reference_parts(self, role: str, plan: StepPlan) -> _Parts:
        """A batch of a few responses takes nearly as long as a full one, so several steps share it.

        They do not if later steps will be drawn beside the policy, or if their problems wait on standards.
        """
        is_alone = self._is_beside(role) or comparing_graders(self._of_reference.grader)
        plans = [plan] if is_alone else self._plans_around(plan)
        return {(role, each.step): _reference_requests(each, role) for each in plans}

    def _keep(self, submitted: Submitted, parts: _Parts, settings: SamplingSettings) -> None:
        ends = accumulate(map(len, parts.values()))
        for (purpose, requests), end in zip(parts.items(), ends, strict=True):
            part = slice(end - len(requests), end)
            self._early[purpose] = _Early(submitted, _key_of(requests, settings), self._reference.step, part)

    def _wait_for_policy(self) -> None:
        """A callback that samples during the update may need the very sampler that is drawing ahead."""
        if self._under_way:
            self._under_way.result()

    def _wait_for_reference(self) -> None:
        for (role, _), early in self._early.items():
            if role == "reference":
                early.result()

    def _drawn_early(self, purpose: _Purpose, requests: Sequence[Request], settings: SamplingSettings) -> _Early | None:
        early = self._early.get(purpose)
        is_current = early and (purpose[0] == "policy" or early.reference_step == self._reference.step)
        return early if early and is_current and early.key == _key_of(requests, settings) else None

    def with_held_out_standards(
        self, problems: Sequence[Problem], plain: Sequence[Problem], settings: SamplingSettings
    ) -> list[Problem]:
        """They are drawn once, for the `plain` form of the problems, and serve before and after training."""
        known = self.held_out_standards
        if missing := {each.id: each for each in (*problems, *plain) if each.id not in known}:
            known |= {each.id: each.gold for each in self._with_pseudo_labels([*missing.values()], 0, settings, {})}
        return [replace(each, gold=known[each.id]) for each in problems]

    def _with_pseudo_labels(
        self, problems: Sequence[Problem], step: int, served: SamplingSettings, metrics: dict[str, float]
    ) -> list[Problem]:
        def draw(grader: Comparing, some: list[Problem], counts: list[int]) -> list[list[str]]:
            seeded = zip(requests_for(some, 1, "standard", step), counts, strict=True)
            requests = [replace(request, count=count) for request, count in seeded]
            settings = replace(served, temperature=grader.temperature or served.temperature)
            title = f"{f'step {step}' if step else 'held out'}: sampling the original's answers"
            source = self._reference.load_original, self._reference.original_cache
            groups, _ = self._of_reference.draw(requests, settings, title, *source)
            drawn = [each for group in groups for each in group]
            texts = zip(drawn, decoded(self._of_reference.tokenizer, drawn), strict=True)
            for name, count in {"responses": len(drawn), "tokens": sum(len(each.token_ids) for each in drawn)}.items():
                metrics[f"standard/{name}"] = metrics.get(f"standard/{name}", 0) + count
            return [["" if each.truncated else text for each, text in islice(texts, count)] for count in counts]

        if not comparing_graders(self._of_reference.grader):
            return list(problems)
        self._wait_for_policy()
        self._wait_for_reference()
        with timed(metrics, "time/standard"):
            settled = with_pseudo_labels(problems, self._of_reference.grader, draw)
        metrics["standard/split"] = sum(each.has_no_majority for each in settled) / len(settled)
        return settled

    def _load_policy(self) -> None:
        require_every_rank()  # a rank that has failed can be heard here, and not in FSDP's all-gather
        load_into(self._of_policy.sampler, self._policy)

    def _draw(
        self,
        role: str,
        problems: Sequence[Problem],
        plan: StepPlan,
        samples: int,
        settings: SamplingSettings,
        metrics: dict[str, float],
    ) -> Rollouts:
        requests = requests_for(problems, samples, role, plan.step)
        early = self._drawn_early((role, plan.step), requests, settings)
        title = f"step {plan.step}: sampling {role.replace('_', ' ')}"
        with timed(metrics, f"time/{role}"):
            self._wait_for_policy()
            groups = early.result() if early else None
            if role.endswith("reference"):
                self._wait_for_reference()
                groups = groups or self._draw_reference(role, plan, settings, title)
                metrics[f"{role}/cached"] = int(self._early[role, plan.step].submitted.was_cached)
            elif groups:
                metrics["policy/staleness"] = 1
            else:
                base = self._of_the_base(plan) if role == "policy" else {}
                both, _ = self._of_policy.draw([*requests, *_joined(base)], settings, title, self._load_policy)
                groups = both[: len(requests)]
                self._keep(Submitted.finished(both[len(requests) :]), base, settings)
            rollouts = self._of_policy.graded(problems, groups)
        if early and (role == "policy" or self._is_beside(role)):
            metrics[f"time/{role}_early"] = early.submitted.seconds
        if role == "reference":
            self.reference_was_read_in = plan.step
        metrics |= describe(rollouts, role)
        is_floor = role.endswith("reference") and comparing_graders(self._of_policy.grader)
        return rollouts.with_errors_accepted() if is_floor else rollouts

    def _draw_reference(self, role: str, plan: StepPlan, settings: SamplingSettings, title: str) -> Groups:
        parts, source = self._reference_parts(role, plan), (self._reference.load, self._reference.cache)
        groups, was_cached = self._of_reference.draw(_joined(parts), settings, title, *source)
        self._keep(Submitted.finished(groups, was_cached), parts, settings)
        return groups[self._early[role, plan.step].part]


def requests_for(problems: Sequence[Problem], count: int, *purpose: int | str) -> list[Request]:
    """`purpose` keeps the draws of steps and roles independent, and the place those of a repeated problem."""
    return [Request(problem.prompt_ids, count, derive_seed(*purpose, place)) for place, problem in enumerate(problems)]


def _reference_requests(plan: StepPlan, role: str = "reference") -> list[Request]:
    return requests_for(plan.problems, plan.reference_samples, role, plan.step)


def _joined(parts: _Parts) -> list[Request]:
    return [request for requests in parts.values() for request in requests]


def _key_of(requests: Sequence[Request], settings: SamplingSettings) -> str:
    """It is the same whether or not they were asked of the base under an adapter."""
    return digest(repr(settings), *(repr(Request(**vars(each))) for each in requests))


def describe(rollouts: Rollouts, role: str) -> dict[str, float]:
    """The metrics that are logged for each role."""
    responses = [response for group in rollouts.responses for response in group]
    verdicts = [response.verdict for response in responses]
    tokens = sum(len(response.token_ids) for response in responses)
    values = {
        "accuracy": verdicts.count(Verdict.CORRECT) / len(responses),
        "length": tokens / len(responses),
        "responses": len(responses),
        "tokens": tokens,
        "truncated": sum(response.truncated for response in responses) / len(responses),
        "no_answer": verdicts.count(Verdict.NO_ANSWER) / len(responses),
        "grader_timeouts": verdicts.count(Verdict.TIMEOUT),
        "grader_errors": verdicts.count(Verdict.ERROR),
        "entropy": -sum(response.log_probs.sum().item() for response in responses) / tokens,
    }
    return {f"{role}/{name}": value for name, value in values.items()}


@contextmanager
def timed(metrics: dict[str, float], name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    metrics[name] = time.perf_counter() - began
