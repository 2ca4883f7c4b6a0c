"""Holds each part of the questions, such as one customer's, to a margin of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from crt_lightning.base.errors import require
from crt_lightning.base.text import in_natural_order
from crt_lightning.data.readers.columns import NO_VALUE
from crt_lightning.evaluation.gate import Rule, is_clearly_under, lower_bound
from crt_lightning.evaluation.results import Evaluated, Results, Subset
from crt_lightning.evaluation.statistics import Scores

HELD, WORSE, TOO_SMALL = "held", "clearly worse", "too small to tell"
_MOST_VALUES = 100

# For each column and value, its questions.
Slicing = dict[tuple[str, str], Subset]


@dataclass(frozen=True)
class Slice:
    """Its questions weigh the same, whichever benchmark they are from.

    One that `looks_worse` has clearly lost something, and measures more than its margin.
    """

    column: str
    value: str
    before: Scores
    after: Scores
    status: str
    looks_worse: bool

    def __str__(self) -> str:
        before, after, count = (
            fmean(self.before["accuracy"]),
            fmean(self.after["accuracy"]),
            len(self.after["accuracy"]),
        )
        return f"{self.column} {self.value} ({before:.0%} to {after:.0%} on {count:,} question{'s' * (count > 1)})"


def slicing(results: Results, columns: Sequence[str]) -> Slicing:
    rows = {name: [row["columns"] for row in each.folder.questions] for name, each in results.base.outcomes.items()}
    known = sorted({column for own in rows.values() for row in own for column in row})
    # A gain on one benchmark must not hide the collapse of another.
    everything = results.every_question
    found: Slicing = {("benchmark", name): {name: everything[name]} for name in everything if len(everything) > 1}
    for column in columns:
        require(column in known, f"--by: the questions have no column {column!r}. They have {', '.join(known)}")
        values = {name: np.array([str(row.get(column, NO_VALUE)) for row in own]) for name, own in rows.items()}
        distinct = sorted({str(value) for own in values.values() for value in own}, key=in_natural_order)
        require(
            len(distinct) <= _MOST_VALUES, f"--by: {column} has {len(distinct):,} values; the most is {_MOST_VALUES}"
        )
        found |= {(column, value): {name: own == value for name, own in values.items()} for value in distinct}
    return found


def judged_slices(base: Evaluated, model: Evaluated, parts: Slicing, among: Subset, rule: Rule) -> list[Slice]:
    """Any one slice can block, so for that they share the error rate."""
    slices = []
    for (column, value), members in parts.items():
        own = {name: members[name] & among[name] for name in members if (members[name] & among[name]).any()}
        if not own:
            continue
        before, after = _pooled(base, own), _pooled(model, own)
        changes = [np.subtract(after["accuracy"], before["accuracy"])]
        status = HELD if lower_bound(changes, rule.error_rate).worst >= -rule.slice_margin else TOO_SMALL
        is_worse = is_clearly_under(-rule.slice_margin, changes, rule.error_rate / len(parts))
        has_lost = is_clearly_under(0, changes, rule.error_rate / len(parts))
        looks_worse = has_lost and changes[0].mean() < -rule.slice_margin
        slices.append(Slice(column, value, before, after, WORSE if is_worse else status, looks_worse))
    return slices


def worse_slices(slices: list[Slice]) -> list[Slice]:
    return [each for each in slices if each.status == WORSE]


def _pooled(model: Evaluated, subset: Subset) -> Scores:
    first, *others = model.scores(subset)
    for other in others:
        for name in ("accuracy", "length", "truncated"):
            first[name] += other[name]
    return first
