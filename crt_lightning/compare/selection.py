"""Decides what to ship: the cheapest checkpoint or free setting that is shown to keep the base's accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from crt_lightning.base.errors import require
from crt_lightning.compare import gate
from crt_lightning.compare.cautions import cautions, on_uneven_benchmarks, why_void
from crt_lightning.compare.contrast import Contrast, Pair
from crt_lightning.compare.decision import (
    BLOCKED,
    GIVES_UP,
    LESS_ACCURATE,
    NEGLIGIBLE_SAVING,
    NO_CHEAPER,
    NO_SHORTER,
    NOT_REACHED,
    PASSES,
    UNDECIDED,
    Standing,
    decide,
)
from crt_lightning.compare.doubts import doubts_of_accuracy, doubts_of_cost, how_it_gives_up
from crt_lightning.compare.gate import CANNOT_TELL_YET, SHIP, Rule
from crt_lightning.compare.pseudo_labels import on_missing_gold, why_unchecked
from crt_lightning.compare.rule import rule_for
from crt_lightning.compare.slices import Slicing, judged_slices, slicing, worse_slices
from crt_lightning.core.measure import ACCURACY, Measure
from crt_lightning.results.loading import Results, Subset, load_results
from crt_lightning.results.statistics import mean_of
from crt_lightning.settings.comparing import SelectSettings
from crt_lightning.settings.fields import taking

_LEAST_SAVING = 0.01
_MOST_QUESTIONS_ADVISED = 10**6


@dataclass(frozen=True)
class Selection:
    """`standings` follow `Results.others`. `subject` is the chosen one, or else the one that came nearest.

    `tested` has the questions of the test. If it `used_separate_test_set`, they had no part in setting its order.
    """

    decision: str
    subject: Standing
    explanation: str
    standings: list[Standing]
    tested: Subset
    used_separate_test_set: bool


@dataclass(frozen=True)
class Candidate:
    """A checkpoint or a setting against the base. Changes in accuracy are fractions; `worst_change` is their bound.

    `setting` says how to use any condition that it was evaluated under, and `status` why it may or may not be shipped.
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

    `explanation` says why, and `more_questions` is about how many would settle what cannot be told. `measure` says
    what the candidates' changes are of, and `margin` how much of it they were allowed to lose.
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
    margin: float
    measure: Measure = ACCURACY


@taking(SelectSettings)
def select(settings: SelectSettings) -> Choice:
    """Name the cheapest checkpoint or free setting whose accuracy is within a margin of the base's."""
    loaded = load_results(settings.results, settings.benchmarks, settings.allow_different_settings)
    rule = rule_for(settings, loaded)
    selection = select_among(loaded, rule, settings.by)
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
        rule.margin,
        loaded.measure,
    )


def candidate(standing: Standing) -> Candidate:
    model, bound = standing.model, standing.bound
    figures = standing.length, bound.change, max(bound.worst, -1.0), standing.is_within_margin
    setting = model.condition.how_to_use if model.condition else None
    return Candidate(model.label, model.step, model.description.location, *figures, standing.status_in_words, setting)


def select_among(results: Results, rule: Rule, by: str | Sequence[str] = ()) -> Selection:
    require(results.others, "there is only the base model: give a run's results, or further folders")
    contrasts = [Contrast(results.base, model, rule) for model in results.others]
    parts = slicing(results, [by] if isinstance(by, str) else by)
    # With one candidate there is no order to find, so the test gets every question.
    reserved = results.hashed_share("reserve", rule.reserve) if len(contrasts) > 1 else None
    tested, seen = (reserved, results.apart_from(reserved)) if reserved else (results.every_question,) * 2

    bills = [each.bills(seen) for each in contrasts]
    costs = [
        own * (1 - NEGLIGIBLE_SAVING * each.model.is_free) for each, (_, own) in zip(contrasts, bills, strict=True)
    ]
    is_hopeless = [
        own >= base or bool(worse_slices(judged_slices(each, parts, seen)) or how_it_gives_up(each, seen))
        for each, (base, own) in zip(contrasts, bills, strict=True)
    ]
    order = gate.safest_first([each.mean(seen, _at_worst) for each in contrasts], costs, is_hopeless, rule)
    changes = [each.on(tested, _at_worst) for each in contrasts]
    bounds, passes = gate.bounds_and_passes(changes, rule, order if reserved else None)
    test = _Test(results, rule, parts, tested, used_separate_test_set=reserved is not None)
    standings = [test.standing(*each) for each in zip(contrasts, bounds, passes, strict=True)]
    in_order, by_cost = ([standings[at] for at in places] for places in (order, np.argsort(costs, kind="stable")))
    decision, subject, sentences = decide(in_order, by_cost, rule, results.measure)
    unchecked = why_unchecked(results, subject.model, rule.margin) if decision == SHIP else None
    if flaw := why_void(results) or unchecked:
        decision, subject, sentences = CANNOT_TELL_YET, replace(subject, more_questions=None), [flaw]
    elif decision == CANNOT_TELL_YET and not subject.doubts:
        sentences += on_uneven_benchmarks(results)
    sentences += [rule.margin_origin, *cautions(results, subject.model), *on_missing_gold(results, subject.model)]
    explanation = " ".join([f"{decision.capitalize()}:", *filter(None, sentences)])
    return Selection(decision, subject, explanation, standings, tested, test.used_separate_test_set)


def _at_worst(pair: Pair) -> np.ndarray:
    return pair.at_worst


@dataclass(frozen=True)
class _Test:
    results: Results
    rule: Rule
    parts: Slicing
    tested: Subset
    used_separate_test_set: bool

    def standing(self, contrast: Contrast, bound: gate.Bound, has_passed: bool) -> Standing:
        """Only a pass must rest on the test's questions alone. Any question may speak against a candidate."""
        rule, tested, everything = self.rule, self.tested, self.results.every_question
        shared_rate = rule.error_rate / len(self.results.others)
        rate = rule.error_rate if self.used_separate_test_set else shared_rate
        at_best, slices = (
            contrast.on(everything, lambda pair: pair.at_best),
            judged_slices(contrast, self.parts, everything),
        )
        old, length = (mean_of(each.scores(tested), "length") for each in (contrast.base, contrast.model))
        extra_cost, bills = contrast.on(tested, lambda pair: pair.bills[1] - pair.bills[0]), contrast.bills(tested)
        saving, bill_saving = (1 - after / before if before else 0.0 for before, after in ((old, length), bills))
        is_cheaper = bill_saving >= _LEAST_SAVING and gate.is_clearly_under(0, extra_cost, shared_rate)
        is_accurate = bound.worst >= -rule.margin and not worse_slices(
            judged_slices(contrast, self.parts, everything, _at_worst)
        )
        # Name a doubt, such as failed requests, only if the verdict could be different without it.
        could_pass = gate.lower_bound(contrast.on(tested, lambda pair: pair.at_best), rate).worst >= -rule.margin
        is_hidden = not is_accurate and (could_pass or bound.change < -rule.margin <= gate.mean_change(at_best))
        doubts = [*doubts_of_accuracy(contrast, everything)] if is_hidden else []
        if not is_cheaper and saving >= NEGLIGIBLE_SAVING:
            doubts += doubts_of_cost(contrast, everything)
        giving_up = how_it_gives_up(contrast, everything)

        if not has_passed and gate.is_clearly_under(-rule.margin, at_best, rule.error_rate):
            status = LESS_ACCURATE
        elif worse_slices(slices):
            status = BLOCKED
        elif giving_up:
            status = GIVES_UP
        elif bill_saving < NEGLIGIBLE_SAVING and not is_cheaper and not (doubts and saving >= NEGLIGIBLE_SAVING):
            status = NO_CHEAPER if saving >= _LEAST_SAVING else NO_SHORTER
        elif is_cheaper and is_accurate:
            status = PASSES if has_passed else NOT_REACHED
        else:
            status = UNDECIDED
        growth = 1.0 if is_cheaper else gate.growth_to_settle(extra_cost, 0, shared_rate)
        if not is_accurate:
            growth = max(growth, gate.growth_to_settle(contrast.on(tested, _at_worst), rule.margin, rate))
        # One that was not reached needs a test of its own, on as many new questions.
        more = sum(len(each.values) for each in at_best) * (1 if status == NOT_REACHED else growth - 1)
        advised = gate.round_up(max(more, 1)) if more <= _MOST_QUESTIONS_ADVISED and not doubts else None
        measured = contrast.mean(tested, lambda pair: pair.measured)
        bound = gate.Bound(measured, measured - bound.worst)
        figures = length, saving, bill_saving, bound, has_passed
        return Standing(contrast.model, *figures, slices, status, advised, giving_up, doubts)
