"""Holds each part of the questions, such as one customer's, to a margin of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from crt_lightning.base.errors import require
from crt_lightning.base.text import in_natural_order
from crt_lightning.compare.contrast import Contrast, Pair
from crt_lightning.compare.gate import Changes, Sample, is_clearly_under, lower_bound
from crt_lightning.data.labels import MOST_VALUES, shareable, small_columns
from crt_lightning.data.readers.columns import NO_VALUE
from crt_lightning.results.loading import Evaluated, Results, Subset
from crt_lightning.results.statistics import Scores

HELD, WORSE, TOO_SMALL = "held", "clearly worse", "too small to tell"
BENCHMARK = "benchmark"
# A column that --by does not name is sliced only if it has at most this many values.
# Each further slice takes a share of the error rate.
_MOST_VALUES_UNASKED = 20

# For each column and value, its questions.
Parts = dict[tuple[str, str], Subset]


@dataclass(frozen=True)
class Slicing:
    """Each kind shares an error rate of its own, so that the slices which were `found` do not blunt those `named`."""

    named: Parts
    found: Parts


@dataclass(frozen=True)
class Slice:
    """Its questions weigh the same, whichever benchmark they are from.

    One that `has_lost` has clearly lost something, and `looks_worse` if it also measures more than its margin.
    """

    column: str
    value: str
    before: Scores
    after: Scores
    status: str
    has_lost: bool
    looks_worse: bool
    is_named: bool

    def __str__(self) -> str:
        before, after = self.before["accuracy"], self.after["accuracy"]
        return slice_in_words(self.column, self.value, len(after), fmean(before), fmean(after))


def slice_in_words(column: str, value: str, problems: int, before: float, after: float) -> str:
    return f"{column} {value} ({before:.0%} to {after:.0%} on {problems:,} question{'s' * (problems > 1)})"


def how_to_guard(column: str) -> str:
    setting = f"--trainer.callbacks.AccuracyGuard.guard_by {'source' if column == BENCHMARK else column}"
    return f"To guard it, train with methods/crt_steady and {setting}."


def unasked_slices(labels: Sequence[Mapping[str, str]]) -> dict[tuple[str, str], np.ndarray]:
    """For each value of each small column, which problems have it."""
    columns = small_columns(shareable(labels), _MOST_VALUES_UNASKED)
    return {key: members for column, values in columns.items() for key, members in _by_value(column, values).items()}


def _by_value(column: str, values: Sequence[str]) -> dict[tuple[str, str], np.ndarray]:
    own = np.array(values, dtype=object)
    return {(column, value): own == value for value in sorted(set(values), key=in_natural_order)}


def slicing(results: Results, columns: Sequence[str]) -> Slicing:
    rows = {name: each.folder.questions for name, each in results.base.outcomes.items()}
    labels = [row.columns for own in rows.values() for row in own]
    known, ends = sorted({column for own in labels for column in own}), np.cumsum([*map(len, rows.values())])[:-1]

    def by_benchmark(parts: dict[tuple[str, str], np.ndarray]) -> Parts:
        return {key: dict(zip(rows, np.split(members, ends), strict=True)) for key, members in parts.items()}

    # A gain on one benchmark must not hide the collapse of another.
    everything = results.every_question
    named: Parts = {(BENCHMARK, name): {name: everything[name]} for name in everything if len(everything) > 1}
    for column in columns:
        require(
            column in known,
            f"--by: the results have no column {column!r}. They have {', '.join(known)}. To store another, run the "
            "evaluate command again with --columns",
        )
        count = len(set(values := [str(own.get(column, NO_VALUE)) for own in labels]))
        require(count <= MOST_VALUES, f"--by: {column} has {count:,} values; the most is {MOST_VALUES}")
        named |= by_benchmark(_by_value(column, values))
    found = by_benchmark({key: members for key, members in unasked_slices(labels).items() if key not in named})
    return Slicing(named, {key: subset for key, subset in found.items() if not _is_one_benchmark(subset)})


def _is_one_benchmark(subset: Subset) -> bool:
    """Whether it is all of one benchmark, and so repeats that benchmark's own slice."""
    touched = [members for members in subset.values() if members.any()]
    return len(touched) == 1 and bool(touched[0].all())


def judged_slices(
    contrast: Contrast, parts: Slicing, among: Subset, read: Callable[[Pair], np.ndarray] = lambda pair: pair.at_best
) -> list[Slice]:
    """Any one slice can block, so for that they share the error rate."""
    slices, rule = [], contrast.rule
    for family in (parts.named, parts.found):
        for (column, value), members in family.items():
            own = {name: members[name] & among[name] for name in members if (members[name] & among[name]).any()}
            if not own:
                continue
            before, after = _pooled(contrast.base, own), _pooled(contrast.model, own)
            changes, at_worst = (_as_one(contrast.on(own, each), before) for each in (read, lambda pair: pair.at_worst))
            status = HELD if lower_bound(at_worst, rule.error_rate).worst >= -rule.slice_margin else TOO_SMALL
            if is_clearly_under(-rule.slice_margin, changes, rule.error_rate / len(family)):
                status = WORSE
            has_lost = is_clearly_under(0, changes, rule.error_rate / len(family))
            looks_worse = has_lost and bool(changes[0].values.mean() < -rule.slice_margin)
            slices.append(Slice(column, value, before, after, status, has_lost, looks_worse, family is parts.named))
    return slices


def worse_slices(slices: list[Slice]) -> list[Slice]:
    return [each for each in slices if each.status == WORSE]


def _as_one(changes: Changes, pooled: Scores) -> Changes:
    return [Sample(np.concatenate([each.values for each in changes]), pooled["units"])]


def _pooled(model: Evaluated, subset: Subset) -> Scores:
    first, *others = model.scores(subset)
    for other in others:
        unused = max(first["units"]) + 1
        first["units"] += [unused + unit for unit in other["units"]]
        for name in ("accuracy", "length", "truncated"):
            first[name] += other[name]
    return first
