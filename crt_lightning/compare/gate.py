"""The statistics of the decision to ship."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist, fmean
from typing import Any

import numpy as np
from scipy.special import stdtrit

from crt_lightning.core.usage import Cost
from crt_lightning.results.statistics import by_unit, units_at_risk
from crt_lightning.settings.comparing import SelectSettings

SHIP, DO_NOT_SHIP, CANNOT_TELL_YET = "ship this", "do not ship", "cannot tell yet"
# An estimate of the questions that are needed aims at this chance that they settle the matter.
_POWER = 0.8

# The cap of `evaluate` where none is given. A response that needs more is taken never to end.
DEFAULT_MAX_TOKENS = 32_768
DEFAULT_MARGIN = 0.02
# No finite sample can show that a loss is exactly 0, so a promise is never tested at a margin under this.
LEAST_MARGIN = 0.01


@dataclass(frozen=True)
class Sample:
    """Each question's change on one benchmark. Those with the same number in `units` are not independent."""

    values: np.ndarray
    units: Any = None

    @cached_property
    def independent(self) -> np.ndarray:
        return by_unit(self.values, self.units)

    def __neg__(self) -> "Sample":
        return Sample(-self.values, self.units)


Changes = Sequence[Sample]


@dataclass(frozen=True)
class Rule:
    """How a candidate is chosen. `margin_origin` is a sentence for the user. `SelectSettings` has the others."""

    margin: float = DEFAULT_MARGIN
    confidence: float = SelectSettings.confidence
    reserve: float = SelectSettings.reserve
    slice_margin: float = SelectSettings.slice_margin
    production_cap: int = DEFAULT_MAX_TOKENS
    price_in: float | None = None
    price_out: float | None = None
    margin_origin: str = ""
    price_call: float | None = None

    @property
    def cost(self) -> Cost:
        """Its unit is the price of an output token."""
        return Cost.in_output_tokens(self.price_in, self.price_out, self.price_call)

    @property
    def error_rate(self) -> float:
        return 1 - self.confidence


@dataclass(frozen=True)
class Bound:
    """A mean change in accuracy, and how far under it the truth may lie."""

    change: float
    allowance: float

    @property
    def worst(self) -> float:
        return self.change - self.allowance


def margin_for(max_loss: float | None) -> float:
    """The margin at which a report tests a run's promise to lose at most `max_loss`. None is no known promise."""
    return DEFAULT_MARGIN if max_loss is None else max(max_loss, LEAST_MARGIN)


def in_points(fraction: float) -> str:
    number = f"{100 * fraction:g}"
    return f"{number} point{'s' * (number != '1')}"


def mean_change(changes: Changes) -> float:
    """Benchmarks weigh the same."""
    return fmean(benchmark.values.mean() for benchmark in changes)


def lower_bound(changes: Changes, error_rate: float) -> Bound:
    """A one-sided confidence bound on the mean change."""
    if _fewest(changes) < 2:
        return Bound(mean_change(changes), math.inf)
    return Bound(mean_change(changes), _spread(changes, error_rate) + _unseen(changes, error_rate))


def is_clearly_under(limit: float, changes: Changes, error_rate: float) -> bool:
    """Whether the mean is shown to be under `limit`.

    It makes no allowance for unseen gains, which would let a small slice fall from 90% to 0 unnoticed. In its place,
    half an imagined outlier of 1 adds to the spread, so that a few questions which agree by chance show nothing.
    """
    if _fewest(changes) < 2:
        return False
    return mean_change(changes) + _spread(changes, error_rate, imagined=0.5) < limit


def _fewest(changes: Changes) -> int:
    return min(len(each.independent) for each in changes)


def _spread(changes: Changes, error_rate: float, imagined: float = 0.0) -> float:
    return float(stdtrit(_fewest(changes) - 1, 1 - error_rate)) * _standard_error(changes, imagined)


def _standard_error(changes: Changes, imagined: float = 0.0) -> float:
    samples = (each.independent for each in changes)
    variances = (((each.var(ddof=1) if len(each) > 1 else 0.0) + imagined / len(each)) / len(each) for each in samples)
    return math.sqrt(sum(variances)) / len(changes)


def _unseen(changes: Changes, error_rate: float) -> float:
    """A loss on a few questions may not show in the sample at all, and then the spread says nothing of it.

    This is the most that can hide in that way: the "rule of three" at a rate of 5%.
    """
    chances = min(units_at_risk(len(each.values), each.units) for each in changes)
    return math.log(1 / error_rate) / (chances * len(changes))


def safest_first(
    changes: Sequence[float], costs: Sequence[float], is_hopeless: Sequence[bool], rule: Rule
) -> list[int]:
    """The order in which to test candidates, from how they did on other questions.

    It walks the frontier from the most accurate to the cheapest. Those that another beats on both counts follow,
    and those with no hope come last, since a failure ends the test.
    """
    is_hopeless = [known or change < -rule.margin for known, change in zip(is_hopeless, changes, strict=True)]
    ranked = sorted(range(len(costs)), key=lambda place: (is_hopeless[place], -changes[place], costs[place]))
    frontier: list[int] = []
    for place in ranked:
        if not is_hopeless[place] and (not frontier or costs[place] < costs[frontier[-1]]):
            frontier.append(place)
    return frontier + [place for place in ranked if place not in frontier]


def bounds_and_passes(
    candidates: Sequence[Changes], rule: Rule, order: Sequence[int] | None
) -> tuple[list[Bound], list[bool]]:
    """The chance that any candidate passes whose true loss is over the margin is at most the rule's error rate.

    With an `order` that these questions had no part in, each gets the whole rate, and the first failure ends the test:
    a wrong pass then takes a wrong pass of the first bad candidate. Without one they share the rate (Bonferroni).
    """
    bounds = [lower_bound(changes, rule.error_rate / (1 if order else len(candidates))) for changes in candidates]
    passes = [bound.worst >= -rule.margin for bound in bounds]
    for earlier, later in zip(order or (), (order or ())[1:], strict=False):
        passes[later] &= passes[earlier]
    return bounds, passes


def growth_to_settle(changes: Changes, margin: float, error_rate: float) -> float:
    """How many times as many questions would put the mean on one side of the margin, if it stays where it is."""
    return growth_needed(
        mean_change(changes) + margin, _standard_error(changes), _unseen(changes, error_rate), error_rate
    )


def growth_needed(distance: float, standard_error: float, unseen: float, error_rate: float) -> float:
    """It solves spread / √growth + unseen / growth = distance. A mean that lies on the margin is never settled."""
    if abs(distance) < 1e-9:
        return math.inf
    spread = (NormalDist().inv_cdf(1 - error_rate) + NormalDist().inv_cdf(_POWER)) * standard_error
    return ((spread + math.sqrt(spread**2 + 4 * unseen * abs(distance))) / (2 * abs(distance))) ** 2


def questions_to_pass(variance: float, rule: Rule) -> float:
    """How many an unharmed candidate needs, if one question's change in accuracy has this variance."""
    return growth_needed(rule.margin, math.sqrt(variance), math.log(1 / rule.error_rate), rule.error_rate)


def least_change_to_pass(variance: float, questions: int, rule: Rule) -> float:
    """The change in accuracy that a candidate must measure, if one question's has this variance."""
    spread = NormalDist().inv_cdf(rule.confidence) * math.sqrt(variance / questions)
    return spread + math.log(1 / rule.error_rate) / questions - rule.margin


def round_up(count: float) -> int:
    """To two significant digits, which is all that such an estimate is worth."""
    unit = 10 ** max(len(str(math.ceil(count))) - 2, 0)
    return math.ceil(count / unit) * unit
