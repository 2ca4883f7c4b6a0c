"""The one place that samples and grades, for training, validation and evaluation.

Each rank samples and grades its share of a batch, and then every rank gets the whole.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice

from torch import Tensor
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from crt_lightning.base.console import status
from crt_lightning.base.errors import require
from crt_lightning.base.ranks import in_shares, on_first_rank, require_every_rank, world_size
from crt_lightning.base.seeds import derive_seed
from crt_lightning.grading import Attempt, Grader, Verdict
from crt_lightning.grading.by_source import comparing_graders
from crt_lightning.grading.comparing import Comparing
from crt_lightning.grading.outages import CheckedGrading, Patience
from crt_lightning.models.files import Weights
from crt_lightning.models.sharding import ShardedModel
from crt_lightning.rollouts import Problem, Response, Rollouts
from crt_lightning.sampling.cache import SampleCache
from crt_lightning.sampling.interface import Completion, Progress, Request, Sampler, SamplingSettings
from crt_lightning.sampling.reference import FrozenReference
from crt_lightning.standards import with_standards

_DECODED_AT_ONCE = 256


@dataclass(frozen=True)
class Collector:
    """Draws a group of responses to each problem from one sampler, and grades them."""

    sampler: Sampler
    tokenizer: PreTrainedTokenizerBase
    grader: Grader
    patience: Patience = field(default_factory=Patience)

    def collect(
        self,
        problems: Sequence[Problem],
        requests: Sequence[Request],
        settings: SamplingSettings,
        title: str,
        load_weights: Callable[[], None] = lambda: None,
        cache: SampleCache | None = None,
    ) -> tuple[Rollouts, bool]:
        """The rollouts, and whether they came from the cache. If they do, `load_weights` is not called."""
        groups, was_cached = self.draw(requests, settings, title, load_weights, cache)
        return self.graded(problems, groups), was_cached

    def draw(
        self,
        requests: Sequence[Request],
        settings: SamplingSettings,
        title: str,
        load_weights: Callable[[], None] = lambda: None,
        cache: SampleCache | None = None,
    ) -> tuple[list[list[Completion]], bool]:
        if cache and (cached := on_first_rank(lambda: cache.read(requests, settings))):
            return cached, True
        load_weights()
        progress = _status_line(requests, title)
        groups = in_shares(lambda share: self.sampler.sample(share, settings, progress), requests)
        if cache:
            on_first_rank(lambda: cache.write(requests, settings, groups))
        return groups, False

    def verdicts(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        """It waits out an outage of the grader, or raises. It never gives the verdicts of a batch that failed."""
        return self.patience.run(lambda: self._grading.verdicts(attempts))

    @cached_property
    def _grading(self) -> CheckedGrading:
        return CheckedGrading(self.grader)

    def graded(self, problems: Sequence[Problem], groups: list[list[Completion]]) -> Rollouts:
        def grade(share: Sequence[tuple[Problem, Completion]]) -> list[tuple[str, Verdict]]:
            texts = _decode(self.tokenizer, [drawn for _, drawn in share])
            attempts = [attempt_at(problem, next(texts), drawn.token_ids) for problem, drawn in share]
            return list(zip((attempt.response for attempt in attempts), self.verdicts(attempts), strict=True))

        pairs = [(problem, completion) for problem, group in zip(problems, groups, strict=True) for completion in group]
        responses = (
            Response(completion.token_ids, completion.log_probs, text, completion.truncated, verdict)
            for (_, completion), (text, verdict) in zip(pairs, in_shares(grade, pairs), strict=True)
        )
        return Rollouts(list(problems), [list(islice(responses, len(group))) for group in groups])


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


class RunCollector:
    """Collects from a run's two models: the policy as it now is, and the frozen reference."""

    def __init__(self, collector: Collector, policy: ShardedModel, reference: FrozenReference) -> None:
        self._of_policy, self._policy, self._reference = collector, policy, reference
        self._of_reference = replace(collector, sampler=reference.sampler)
        self._held_out: dict[str, Problem] = {}  # by id, with their standards

    def training_batch(
        self,
        problems: Sequence[Problem],
        step: int,
        samples: int,
        reference_samples: int,
        settings: SamplingSettings,
        served_settings: SamplingSettings,
        variants: Variants,
    ) -> Rollouts:
        """The policy's rollouts. The others are drawn when a callback first reads `reference` or `served`."""
        metrics: dict[str, float] = {}
        problems = self._with_standards(problems, step, served_settings, metrics)
        # A batch cannot be empty. With no standard nothing passes, so the guards see no evidence in what is left.
        problems = [each for each in problems if not each.is_split] or [replace(problems[0], gold="")]
        forms = variants.of(problems)

        def draw(role: str, count: int, decoding: SamplingSettings) -> Rollouts:
            if role.endswith("policy"):
                return self._draw(role, forms, step, count, decoding, metrics)
            groups = self._draw(role, problems, step, count, decoding, metrics).responses
            return Rollouts(forms, [group for group in groups for _ in variants.names])

        def draw_on_reading(attribute: str, role: str, decoding: SamplingSettings) -> Rollouts:
            require_every_rank(f"read batch.{attribute}")
            return draw(role, reference_samples, decoding)

        def draw_served() -> Rollouts:
            served = draw_on_reading("served", "served_policy", served_settings)
            reference = partial(draw_on_reading, "served.reference", "served_reference", served_settings)
            return replace(served, _draw_reference=reference)

        return replace(
            draw("policy", samples, settings),
            metrics=metrics,
            _draw_reference=partial(draw_on_reading, "reference", "reference", settings),
            _draw_served=draw_served if served_settings != settings else None,
        )

    def held_out_batch(
        self, problems: Sequence[Problem], samples: int, settings: SamplingSettings, weights: Weights | None = None
    ) -> Rollouts:
        """The policy's rollouts, or those of other `weights` from the same random numbers."""
        requests = requests_for(problems, samples, "held-out", 0)
        load = self._load_policy if weights is None else partial(self._of_policy.sampler.load_weights, weights)
        return self._of_policy.collect(problems, requests, settings, "sampling held-out", load)[0]

    def with_held_out_standards(
        self, problems: Sequence[Problem], plain: Sequence[Problem], settings: SamplingSettings
    ) -> list[Problem]:
        """They are drawn once, for the `plain` form of the problems, and serve before and after training."""
        if missing := {each.id: each for each in (*problems, *plain) if each.id not in self._held_out}:
            self._held_out |= {each.id: each for each in self._with_standards([*missing.values()], 0, settings, {})}
        pairs = ((each, self._held_out[each.id]) for each in problems)
        return [replace(each, gold=known.gold, is_split=known.is_split) for each, known in pairs]

    def _with_standards(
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
            texts = zip(drawn, _decode(self._of_reference.tokenizer, drawn), strict=True)
            for name, count in {"responses": len(drawn), "tokens": sum(len(each.token_ids) for each in drawn)}.items():
                metrics[f"standard/{name}"] = metrics.get(f"standard/{name}", 0) + count
            return [["" if each.truncated else text for each, text in islice(texts, count)] for count in counts]

        if not comparing_graders(self._of_reference.grader):
            return list(problems)
        with timed(metrics, "time/standard"):
            settled = with_standards(problems, self._of_reference.grader, draw)
        metrics["standard/split"] = sum(each.is_split for each in settled) / len(settled)
        return settled

    def _load_policy(self) -> None:
        require_every_rank()  # a rank that has failed can be heard here, and not in FSDP's all-gather
        self._of_policy.sampler.load_weights(self._policy.weights())

    def _draw(
        self,
        role: str,
        problems: Sequence[Problem],
        step: int,
        samples: int,
        settings: SamplingSettings,
        metrics: dict[str, float],
    ) -> Rollouts:
        requests, title = requests_for(problems, samples, role, step), f"step {step}: sampling {role.replace('_', ' ')}"
        with timed(metrics, f"time/{role}"):
            if role.endswith("reference"):
                rollouts, was_cached = self._of_reference.collect(
                    problems, requests, settings, title, self._reference.load, self._reference.cache
                )
                metrics[f"{role}/cached"] = int(was_cached)
            else:
                rollouts, _ = self._of_policy.collect(problems, requests, settings, title, self._load_policy)
        metrics |= describe(rollouts, role)
        return rollouts


def requests_for(problems: Sequence[Problem], count: int, *purpose: int | str) -> list[Request]:
    """`purpose` keeps the draws of steps and roles independent, and the place those of a repeated problem."""
    return [Request(problem.prompt_ids, count, derive_seed(*purpose, place)) for place, problem in enumerate(problems)]


def attempt_at(problem: Problem, response: str, token_ids: Tensor | None = None) -> Attempt:
    """An endpoint gives no token ids."""
    ids = () if token_ids is None else token_ids.numpy()
    texts = problem.gold, response, problem.prompt, problem.question, problem.source
    return Attempt(*texts, problem.columns, ids, problem.messages)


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


def _status_line(requests: Sequence[Request], title: str) -> Progress:
    """It counts the first rank's share."""
    began, total = time.perf_counter(), sum(request.count for request in requests[:: world_size()])
    title += " on rank 0" if world_size() > 1 else ""

    def show(finished: int, tokens: int) -> None:
        rate = tokens / (time.perf_counter() - began)
        status(f"{title}: {finished}/{total} responses, {tokens:,} tokens, {rate:,.0f} a second")

    return show


def _decode(tokenizer: PreTrainedTokenizerBase, completions: Sequence[Completion]) -> Iterator[str]:
    """Only the end token goes: some models mark `</think>` as special, and the grader must see it."""
    for start in range(0, len(completions), _DECODED_AT_ONCE):
        chunk = completions[start : start + _DECODED_AT_ONCE]
        ids = [(each.token_ids if each.truncated else each.token_ids[:-1]).tolist() for each in chunk]
        # Its own batches are a loop on one core. The backend's serve unless its class decodes in a way of its own.
        if getattr(type(tokenizer), "_decode", None) is getattr(PreTrainedTokenizerFast, "_decode", NotImplemented):
            yield from tokenizer.backend_tokenizer.decode_batch(ids, skip_special_tokens=False)
        else:
            yield from tokenizer.batch_decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
