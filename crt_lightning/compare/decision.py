"""Turns the candidates' standings into a decision, and says it in words."""

from dataclasses import dataclass

import numpy as np

from crt_lightning.compare.gate import CANNOT_TELL_YET, DO_NOT_SHIP, SHIP, Bound, Rule, in_points
from crt_lightning.compare.slices import TOO_SMALL, Slice, how_to_guard, worse_slices
from crt_lightning.core.measure import Measure
from crt_lightning.results.loading import Evaluated
from crt_lightning.results.statistics import mean_of

PASSES, BLOCKED, LESS_ACCURATE, GIVES_UP = "passes", "a slice is worse", "less accurate", "gives up"
NO_SHORTER, NO_CHEAPER, UNDECIDED, NOT_REACHED = "no shorter", "no cheaper", "cannot tell", "not reached"
# A smaller saving is not worth training for, where a free setting passes, nor worth more questions.
NEGLIGIBLE_SAVING = 0.05
_MOST_SLICES_NAMED = 8
_USE_IT = "do not train; use this setting"


@dataclass(frozen=True)
class Standing:
    """A candidate on the questions of the test. Its `slices` are judged on every question.

    `saving` is of output tokens as measured, and `bill_saving` of the whole cost on the worst reading.
    `more_questions` would settle an undecided one. It is None if no practical number would, or if it takes the
    remedies in `doubts`.
    """

    model: Evaluated
    length: float
    saving: float
    bill_saving: float
    bound: Bound
    is_within_margin: bool
    slices: list[Slice]
    status: str
    more_questions: int | None
    giving_up: str
    doubts: list[str]

    @property
    def has_episodes(self) -> bool:
        return any(np.isfinite(each.turns).any() for each in self.model.outcomes.values())

    @property
    def gain(self) -> str:
        """In an episode the input and the calls may cost more than the output."""
        return f"{self.bill_saving:.0%} cheaper" if self.has_episodes else f"{self.saving:.0%} shorter"

    @property
    def status_in_words(self) -> str:
        return self.model.measure.worse if self.status == LESS_ACCURATE else self.status


def decide(
    in_order: list[Standing], by_cost: list[Standing], rule: Rule, measure: Measure
) -> tuple[str, Standing, list[str]]:
    """The decision, the candidate that it is about, and the sentences that follow it."""
    margin = in_points(rule.margin)
    # Prefer one that looks worse on no slice. One that does may have escaped being blocked only by luck.
    if passing := [each for each in by_cost if each.status == PASSES]:
        chosen = min(passing, key=_looks_worse)
        claim = f"within {margin} of the base's {measure} at {rule.confidence * 100:g}% confidence"
        sentences = [f"{_named(chosen)} is {chosen.gain}, and {claim}.", _on_the_bill(chosen, rule)]
        sentences += [
            *_on_shipping(chosen, by_cost),
            *_on_harmed_slices(chosen, measure),
            *_on_small_slices(chosen, rule),
        ]
        return SHIP, chosen, sentences
    if subject := next((each for each in in_order if each.status in (UNDECIDED, NOT_REACHED)), None):
        measured = f"measures {subject.gain} and {subject.bound.change * 100:+z.1f} points in {measure}"
        doubt = f"these questions cannot show whether it is cheaper and within {margin} of the base's"
        if subject.status == NOT_REACHED:
            doubt = "the test ended at another candidate before its turn"
        remedies = subject.doubts or [_on_settling(subject)]
        return (
            CANNOT_TELL_YET,
            subject,
            [f"{_named(subject)} {measured}, but {doubt}.", *remedies, *_on_harmed_slices(subject, measure)],
        )
    subject = min(
        in_order, key=lambda each: (BLOCKED, GIVES_UP, LESS_ACCURATE, NO_CHEAPER, NO_SHORTER).index(each.status)
    )
    reason = {
        BLOCKED: f"loses more than {rule.slice_margin * 100:g} points on {_listed(worse_slices(subject.slices))}",
        LESS_ACCURATE: f"is {'shorter, but ' * (subject.saving > 0)}{measure.worse} by more than {margin}",
        GIVES_UP: f"gives up more often than the base: {subject.giving_up}",
        NO_CHEAPER: f"is {subject.saving:.0%} shorter, but no cheaper than the base",
        NO_SHORTER: "is no shorter than the base",
    }[subject.status]
    sentences = [f"{_named(subject)} {reason}."]
    if subject.status == NO_CHEAPER:
        sentences.append(_on_the_bill(subject, rule))
    if subject.status == BLOCKED:
        sentences.append(how_to_guard(worse_slices(subject.slices)[0].column))
    if len(in_order) > 1:
        sentences.append(f"None of the {len(in_order)} candidates is both cheaper and {measure.good_enough}.")
    if all(each.model.is_free for each in in_order):
        sentences.append("No free setting that was tried will do, so a saving would have to come from training.")
    return DO_NOT_SHIP, subject, sentences


def _named(standing: Standing) -> str:
    return standing.model.label + "," * bool(standing.model.condition)


def _looks_worse(standing: Standing) -> bool:
    return any(part.looks_worse for part in standing.slices)


def _on_the_bill(standing: Standing, rule: Rule) -> str:
    basis = (
        "at your prices" if rule.price_out else f"if an input token costs {rule.cost.input_token:g} of an output token"
    )
    change = f"{abs(standing.bill_saving):.0%} {'less' if standing.bill_saving >= 0 else 'more'}"
    if standing.has_episodes:
        return f"With its input and its calls, an episode costs {change}, {basis}."
    return f"With its input, a request costs {change}, {basis}."


def _on_harmed_slices(standing: Standing, measure: Measure) -> list[str]:
    harmed = sorted((each for each in standing.slices if each.has_lost), key=_change_in)
    return [f"It has clearly lost {measure} on {_listed(harmed)}.", how_to_guard(harmed[0].column)] if harmed else []


def _change_in(part: Slice) -> float:
    return mean_of([part.after], "accuracy") - mean_of([part.before], "accuracy")


def _on_shipping(chosen: Standing, by_cost: list[Standing]) -> list[str]:
    cheaper = by_cost[: next(place for place, each in enumerate(by_cost) if each is chosen)]
    hopefuls = [each for each in cheaper if each.status in (UNDECIDED, NOT_REACHED)]
    trained, sentences = [each for each in by_cost if not each.model.is_free], []
    if passed_over := [each for each in cheaper if each.is_within_margin and _looks_worse(each)]:
        hurt = [part for part in passed_over[0].slices if part.looks_worse]
        sentences.append(f"{_named(passed_over[0])} is {passed_over[0].gain}, but loses on {_listed(hurt)}.")
    if chosen.model.condition:
        if not chosen.model.is_free:
            lead = "It was measured with this setting"
        elif not trained:
            lead = f"No trained model was compared. If that saving is enough, {_USE_IT}"
        elif any(not each.model.is_free for each in cheaper if each.status not in (LESS_ACCURATE, BLOCKED, GIVES_UP)):
            lead = "It needs no training, only this setting"
        else:
            lead = f"No trained model passes and is {NEGLIGIBLE_SAVING:.0%} cheaper still, so {_USE_IT}"
        sentences.append(f"{lead}: {chosen.model.condition.how_to_use}.")
    if hopefuls and (other := max(hopefuls, key=lambda each: each.bound.change)).saving > chosen.saving + 0.01:
        sentences.append(f"{_named(other)} measures {other.gain}, but is not shown to be within the margin.")
    return sentences


def _on_small_slices(standing: Standing, rule: Rule) -> list[str]:
    """Those that look worst come first."""
    small = sorted((each for each in standing.slices if each.status == TOO_SMALL and each.is_named), key=_change_in)
    doubt = f"Too small to tell whether they lose over {rule.slice_margin * 100:g} points"
    return [f"{doubt}: {_listed(small)}."] if small else []


def _listed(slices: list[Slice]) -> str:
    more = len(slices) - _MOST_SLICES_NAMED
    return ", ".join(map(str, slices[:_MOST_SLICES_NAMED])) + (f", and {more} more" if more > 0 else "")


def _on_settling(standing: Standing) -> str:
    if standing.more_questions is None:
        return "It lies so near the margin that no practical number of questions would settle it."
    if standing.status == NOT_REACHED:
        return f"Evaluating it alone on about {standing.more_questions:,} new questions should settle it."
    return f"About {standing.more_questions:,} more questions should settle it, if that change holds."
