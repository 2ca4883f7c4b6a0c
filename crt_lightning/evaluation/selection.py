"""Picks the shortest checkpoint that is shown to keep the base's accuracy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import stdtrit

from crt_lightning.base.errors import require
from crt_lightning.base.seeds import digest
from crt_lightning.evaluation.results import Evaluated, Folders, Results, load_results
from crt_lightning.evaluation.statistics import mean_of

# For each benchmark, which of its questions take part.
Subset = dict[str, np.ndarray]


@dataclass(frozen=True)
class Rule:
    """How a checkpoint is chosen.

    Args:
        margin: The accuracy that may be lost, as a fraction: 0.02 is two points.
        confidence: The least chance that the chosen checkpoint is truly within the margin.
        reserve: The share of questions kept out of the choice, on which the report then measures it.
    """

    margin: float = 0.02
    confidence: float = 0.95
    reserve: float = 0.3

    def __post_init__(self) -> None:
        require(0 <= self.margin < 1, "--margin is a fraction from 0 to under 1: 0.02 is two points")
        require(0.5 <= self.confidence < 1, "--confidence is a fraction from 0.5 to under 1, such as 0.95")
        require(0 <= self.reserve < 1, "--reserve is a fraction from 0 to under 1")


@dataclass(frozen=True)
class Bound:
    """A mean change in accuracy, and how far under it the truth may lie."""

    change: float
    allowance: float

    @property
    def worst(self) -> float:
        return self.change - self.allowance


@dataclass(frozen=True)
class Selection:
    """`bounds` and `lengths` follow `Results.others`. `reserved` is None if the choice saw every question."""

    chosen: Evaluated | None
    explanation: str
    bounds: list[Bound]
    lengths: list[float]
    reserved: Subset | None


@dataclass(frozen=True)
class Candidate:
    """A checkpoint against the base. Changes in accuracy are fractions; `worst_change` is their lower bound."""

    label: str
    step: int | None
    location: str
    length: float
    accuracy_change: float
    worst_change: float
    is_within_margin: bool


@dataclass(frozen=True)
class Choice:
    """`chosen` is None if no candidate is shown to be both shorter and within the margin. `explanation` says why."""

    chosen: Candidate | None
    explanation: str
    candidates: list[Candidate]
    base: str
    benchmarks: list[str]
    notes: list[str]
    decoding: str


def select(
    results: Folders,
    *,
    benchmarks: str | Sequence[str] | None = None,
    margin: float = Rule.margin,
    confidence: float = Rule.confidence,
    reserve: float = Rule.reserve,
    allow_different_settings: bool = False,
) -> Choice:
    """Name the shortest checkpoint whose accuracy is within a margin of the base's.

    Args:
        results: One folder that `evaluate` wrote, or several. The first holds the base.
        benchmarks: Use only these.
        margin: The accuracy that may be lost, as a fraction: 0.02 is two points.
        confidence: The least chance that the chosen checkpoint is truly within the margin.
        reserve: The share of questions kept out of the choice, on which the report then measures it.
        allow_different_settings: Compare results whose caps, prompts or graders differ.
    """
    rule, loaded = Rule(margin, confidence, reserve), load_results(results, benchmarks, allow_different_settings)
    selection = select_among(loaded, rule)
    candidates = [
        Candidate(
            model.label,
            model.step,
            model.folder.description["location"],
            length,
            bound.change,
            max(bound.worst, -1.0),
            bound.worst >= -margin,
        )
        for model, bound, length in zip(loaded.others, selection.bounds, selection.lengths, strict=True)
    ]
    pairs = zip(loaded.others, candidates, strict=True)
    chosen = next((candidate for model, candidate in pairs if model is selection.chosen), None)
    return Choice(
        chosen, selection.explanation, candidates, loaded.base.label, loaded.benchmarks, loaded.notes, loaded.decoding
    )


def lower_bound(changes: Sequence[np.ndarray], error_rate: float) -> Bound:
    """A one-sided bound on the equal-weight mean of several benchmarks' per-question changes in accuracy."""
    fewest, count = min(map(len, changes)), len(changes)
    mean = fmean(benchmark.mean() for benchmark in changes)
    if fewest < 2:
        return Bound(mean, math.inf)
    standard_error = math.sqrt(sum(benchmark.var(ddof=1) / len(benchmark) for benchmark in changes)) / count
    # A loss on a few questions may not show in the sample at all, and then the spread says nothing of it.
    # The second term is the most that can hide in that way: the "rule of three" at a rate of 5%.
    unseen = math.log(1 / error_rate) / (fewest * count)
    return Bound(mean, float(stdtrit(fewest - 1, 1 - error_rate)) * standard_error + unseen)


def choose(
    changes: Sequence[Sequence[np.ndarray]], lengths: Sequence[float], rule: Rule
) -> tuple[int | None, list[Bound]]:
    """The candidates share the error rate (Bonferroni), so it holds for whichever is chosen."""
    bounds = [lower_bound(candidate, (1 - rule.confidence) / len(changes)) for candidate in changes]
    qualified = [index for index, bound in enumerate(bounds) if bound.worst >= -rule.margin]
    return min(qualified, key=lambda index: lengths[index], default=None), bounds


def every_question(results: Results) -> Subset:
    return {name: np.ones(len(outcomes.correct), bool) for name, outcomes in results.base.outcomes.items()}


def accuracy_changes(base: Evaluated, model: Evaluated, subset: Subset) -> list[np.ndarray]:
    return [
        np.subtract(model.outcomes[name].scores(members)["accuracy"], base.outcomes[name].scores(members)["accuracy"])
        for name, members in subset.items()
    ]


def select_among(results: Results, rule: Rule) -> Selection:
    require(results.others, "there is only the base model: give a run's results, or further folders")
    # With one candidate nothing is chosen, so nothing need be kept back.
    reserved = hashed_share(results, "reserve", rule.reserve) if len(results.others) > 1 else None
    seen = {name: ~members for name, members in reserved.items()} if reserved else every_question(results)

    def length(model: Evaluated) -> float:
        return mean_of([model.outcomes[name].scores(questions) for name, questions in seen.items()], "length")

    changes = [accuracy_changes(results.base, model, seen) for model in results.others]
    lengths = [length(model) for model in results.others]
    index, bounds = choose(changes, lengths, rule)
    claim = f"within {rule.margin * 100:g} points of the base's accuracy at {rule.confidence * 100:g}% confidence"
    questions = sum(map(len, changes[0]))
    if not any(model.outcomes[name].correct.any() for model in results.models for name in seen):
        explanation = (
            "No model gets any question right, so equal accuracy shows nothing. Check the grader with `grade`."
        )
        return Selection(None, explanation, bounds, lengths, reserved)
    if index is None:
        return Selection(None, _why_none(bounds, rule, claim, questions), bounds, lengths, reserved)
    model, saving = results.others[index], 1 - lengths[index] / length(results.base)
    if saving <= 0:
        explanation = f"No checkpoint that is shown to be {claim} is shorter than the base."
        return Selection(None, explanation, bounds, lengths, reserved)
    among = f"the shortest of {len(bounds)} checkpoints that is " if len(bounds) > 1 else ""
    return Selection(model, f"{model.label} is {among}{claim}, on {questions:,} questions.", bounds, lengths, reserved)


def _why_none(bounds: list[Bound], rule: Rule, claim: str, questions: int) -> str:
    least = min(bound.allowance for bound in bounds)
    within = sum(bound.change >= -rule.margin for bound in bounds)
    if not within:
        return f"No checkpoint is {claim}: each measures more than that below the base."
    if least > rule.margin:
        noise = f"leave an allowance of {least * 100:.1f} points for chance" if least < 1 else "say nothing"
        return (
            f"The data is too small to show any checkpoint {claim}: {questions:,} questions {noise}. "
            "Evaluate more questions or samples, or widen --margin."
        )
    return f"No checkpoint is shown to be {claim}. {within} may be, but too narrowly to rule out chance."


def hashed_share(results: Results, purpose: str, share: float) -> Subset | None:
    """By the questions' own hashes, so that the split is the same each time, and repeats stay together.

    None if it would leave a benchmark with no question on one side.
    """
    subset = {}
    for name in results.benchmarks:
        questions = results.base.outcomes[name].folder.questions
        keys = np.array([digest(purpose, question["id"]) for question in questions])
        distinct = np.unique(keys)
        subset[name] = np.isin(keys, distinct[: round(share * len(distinct))])
    return subset if all(0 < members.sum() < len(members) for members in subset.values()) else None
