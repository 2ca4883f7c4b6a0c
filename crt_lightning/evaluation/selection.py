"""Decides what to ship: the shortest checkpoint or free setting that is shown to keep the base's accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from crt_lightning.base.errors import require
from crt_lightning.evaluation import gate
from crt_lightning.evaluation.cautions import cautions, on_missing_gold, on_uneven_benchmarks, why_unchecked, why_void
from crt_lightning.evaluation.decision import (
    BLOCKED,
    LESS_ACCURATE,
    NEGLIGIBLE_SAVING,
    NO_SHORTER,
    NOT_REACHED,
    PASSES,
    UNDECIDED,
    Standing,
    decide,
)
from crt_lightning.evaluation.gate import CANNOT_TELL_YET, SHIP, Rule
from crt_lightning.evaluation.results import Evaluated, Folders, Results, Subset, load_results
from crt_lightning.evaluation.slices import Slicing, judged_slices, slicing, worse_slices
from crt_lightning.evaluation.statistics import mean_of
from crt_lightning.grading.measure import Measure

_LEAST_SAVING = 0.01
_MOST_QUESTIONS_ADVISED = 10**6


@dataclass(frozen=True)
class Selection:
    """`standings` follow `Results.others`. `subject` is the chosen one, or else the one that came nearest.

    `tested` has the questions of the test. They had no part in the choice if it `is_split`.
    """

    decision: str
    subject: Standing
    explanation: str
    standings: list[Standing]
    tested: Subset
    is_split: bool


@dataclass(frozen=True)
class Candidate:
    """A checkpoint or a setting against the base. Changes in accuracy are fractions; `worst_change` is their bound.

    `setting` says how to use any shortcut that it was evaluated with, and `status` why it may or may not be shipped.
    """

    label: str
    step: int | None
    location: str
    length: float
    accuracy_change: float
    worst_change: float
    is_within_margin: bool
    status: str
    setting: str | None


@dataclass(frozen=True)
class Choice:
    """`decision` is "ship this", "do not ship" or "cannot tell yet", and only the first has a `chosen` candidate.

    `explanation` says why, and `more_questions` is about how many would settle what cannot be told. With no gold
    answers, `measure` says what the candidates' changes are of, in place of accuracy.
    """

    chosen: Candidate | None
    explanation: str
    candidates: list[Candidate] = field(repr=False)
    base: str
    benchmarks: list[str]
    notes: list[str]
    decoding: str
    decision: str
    more_questions: int | None
    measure: str = "accuracy"


def select(
    results: Folders,
    *,
    benchmarks: str | Sequence[str] | None = None,
    margin: float = Rule.margin,
    confidence: float = Rule.confidence,
    reserve: float = Rule.reserve,
    by: str | Sequence[str] = (),
    slice_margin: float = Rule.slice_margin,
    allow_different_settings: bool = False,
) -> Choice:
    """Name the shortest checkpoint or free setting whose accuracy is within a margin of the base's.

    Args:
        results: One folder that `evaluate` wrote, or several. The first holds the base.
        benchmarks: Use only these.
        margin: The accuracy that may be lost, as a fraction: 0.02 is two points.
        confidence: The least chance of choosing nothing that is outside the margin.
        reserve: The share of questions kept for the test. The others set the order in which candidates take it.
        by: Data columns. A candidate is blocked if it is clearly worse on the questions with any one value.
        slice_margin: The accuracy that such a slice may lose.
        allow_different_settings: Compare results whose caps, prompts or graders differ.
    """
    rule = Rule(margin, confidence, reserve, slice_margin)
    loaded = load_results(results, benchmarks, allow_different_settings)
    selection = select_among(loaded, rule, by)
    subject = selection.subject
    return Choice(
        candidate(subject) if selection.decision == SHIP else None,
        selection.explanation,
        [candidate(each) for each in selection.standings],
        loaded.base.label,
        loaded.benchmarks,
        loaded.notes,
        loaded.decoding,
        selection.decision,
        subject.more_questions if selection.decision == CANNOT_TELL_YET else None,
        str(loaded.measure),
    )


def candidate(standing: Standing) -> Candidate:
    model, bound = standing.model, standing.bound
    figures = standing.length, bound.change, max(bound.worst, -1.0), standing.is_within_margin
    setting = model.shortcut.how_to_use if model.shortcut else None
    status = Measure.of_all(each.measure for each in model.outcomes.values()).worded(standing.status)
    return Candidate(model.label, model.step, model.folder.description["location"], *figures, status, setting)


def select_among(results: Results, rule: Rule, by: str | Sequence[str] = ()) -> Selection:
    require(results.others, "there is only the base model: give a run's results, or further folders")
    base, models, everything = results.base, results.others, results.every_question
    parts = slicing(results, [by] if isinstance(by, str) else by)
    # With one candidate there is no order to find, so the test gets every question.
    reserved = results.hashed_share("reserve", rule.reserve) if len(models) > 1 else None
    tested, seen = reserved or everything, {name: ~members for name, members in (reserved or {}).items()} or everything

    lengths = [_length(model, seen) for model in models]
    costs = [length * (1 - NEGLIGIBLE_SAVING * model.is_free) for model, length in zip(models, lengths, strict=True)]
    is_hopeless = [
        length >= _length(base, seen) or bool(worse_slices(judged_slices(base, model, parts, seen, rule)))
        for model, length in zip(models, lengths, strict=True)
    ]
    order = gate.safest_first(
        [gate.mean_change(_changes(base, model, seen)) for model in models], costs, is_hopeless, rule
    )
    changes = [_changes(base, model, tested) for model in models]
    bounds, passes = gate.bounds_and_passes(changes, rule, order if reserved else None)
    test = _Test(results, rule, parts, tested, is_split=reserved is not None)
    standings = [test.standing(*each) for each in zip(models, bounds, passes, strict=True)]
    in_order, by_cost = ([standings[at] for at in places] for places in (order, np.argsort(costs, kind="stable")))
    decision, subject, sentences = decide(in_order, by_cost, rule)
    unchecked = why_unchecked(results, subject.model, rule.margin) if decision == SHIP else None
    if flaw := why_void(results, subject.model, rule.margin) or unchecked:
        decision, subject, sentences = CANNOT_TELL_YET, replace(subject, more_questions=None), [flaw]
    elif decision == CANNOT_TELL_YET:
        sentences += on_uneven_benchmarks(results)
    sentences = [f"{decision.capitalize()}:", *sentences, *cautions(results, subject.model)]
    explanation = " ".join([*map(results.measure.worded, sentences), *on_missing_gold(results, subject.model)])
    return Selection(decision, subject, explanation, standings, tested, test.is_split)


def _length(model: Evaluated, subset: Subset) -> float:
    return mean_of(model.scores(subset), "length")


def _changes(base: Evaluated, model: Evaluated, subset: Subset, name: str = "accuracy") -> list[np.ndarray]:
    pairs: Any = zip(base.scores(subset), model.scores(subset), strict=True)
    return [np.subtract(after[name], before[name]) for before, after in pairs]


@dataclass(frozen=True)
class _Test:
    results: Results
    rule: Rule
    parts: Slicing
    tested: Subset
    is_split: bool

    def standing(self, model: Evaluated, bound: gate.Bound, has_passed: bool) -> Standing:
        """Only a pass must rest on the test's questions alone. Any question may speak against a candidate."""
        base, rule, everything = self.results.base, self.rule, self.results.every_question
        on_all, slices = _changes(base, model, everything), judged_slices(base, model, self.parts, everything, rule)
        length, extra_tokens = _length(model, self.tested), _changes(base, model, self.tested, "length")
        saving, shared_rate = 1 - length / _length(base, self.tested), rule.error_rate / len(self.results.others)
        is_shorter = saving >= _LEAST_SAVING and gate.is_clearly_under(0, extra_tokens, shared_rate)
        is_accurate = bound.worst >= -rule.margin
        if not has_passed and gate.is_clearly_under(-rule.margin, on_all, rule.error_rate):
            status = LESS_ACCURATE
        elif worse_slices(slices):
            status = BLOCKED
        elif saving < NEGLIGIBLE_SAVING and not is_shorter:
            status = NO_SHORTER
        elif is_shorter and is_accurate:
            status = PASSES if has_passed else NOT_REACHED
        else:
            status = UNDECIDED
        growth = 1.0 if is_shorter else gate.growth_to_settle(extra_tokens, 0, shared_rate)
        if not is_accurate:
            rate = rule.error_rate if self.is_split else shared_rate
            growth = max(growth, gate.growth_to_settle(_changes(base, model, self.tested), rule.margin, rate))
        # One that was not reached needs a test of its own, on as many new questions.
        more = sum(map(len, on_all)) * (1 if status == NOT_REACHED else growth - 1)
        advised = gate.round_up(max(more, 1)) if more <= _MOST_QUESTIONS_ADVISED else None
        return Standing(model, length, saving, bound, has_passed, slices, status, advised)
