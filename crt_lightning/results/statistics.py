"""Compares two models on the same problems, with 95% intervals.

The intervals are over independent units. Responses to one problem are alike, and so are the turns of a conversation.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean
from typing import Any, NotRequired, TypedDict

import numpy as np
from scipy.special import ndtr, stdtrit

from crt_lightning.results.measures import GAMMAS, aes_of_each

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 4000
_DRAWS_AT_ONCE = 2**20


class Scores(TypedDict):
    """Each problem's means over its responses. Problems with the same number in `units` are not independent."""

    samples: int
    accuracy: list[float]
    length: list[float]
    truncated: list[float]
    units: NotRequired[list[int]]


def per_problem(correct: np.ndarray, lengths: np.ndarray, truncated: np.ndarray) -> Scores:
    """The tables are [problems, samples]."""
    accuracy, length, cut = (table.mean(1, dtype=float).tolist() for table in (correct, lengths, truncated))
    return Scores(samples=correct.shape[1], accuracy=accuracy, length=length, truncated=cut)


def by_unit(values: Any, units: Any = None) -> np.ndarray:
    """One independent value for each unit, along the last axis, with the same mean as the problems' `values`.

    Problems weigh the same, so a long conversation counts for more than a short one. The spread of these values gives
    the cluster-robust standard error of that mean.
    """
    values = np.asarray(values, dtype=float)
    if units is None or len(set(units)) == len(units):
        return values
    places, mean = np.unique(units, return_inverse=True)[1], values.mean(-1, keepdims=True)
    totals = np.apply_along_axis(lambda row: np.bincount(places, row), -1, values - mean)
    return mean + totals * totals.shape[-1] / len(places)


def units_at_risk(count: int, units: Any = None) -> float:
    """How many chances a sample has to show a rare loss, which would most easily hide in the long conversations.

    A tenth of the problems are in units of at least the size that is taken.
    """
    if units is None:
        return count
    _, places, sizes = np.unique(units, return_inverse=True, return_counts=True)
    return min(count / float(np.quantile(sizes[places], 0.9, method="higher")), len(sizes))


def mean_of(benchmarks: Sequence[Any], name: str) -> float:
    """Every benchmark's `Scores` weigh the same, however many problems it has."""
    return fmean(fmean(scores[name]) for scores in benchmarks)


def paired_table(before: Scores, after: Scores) -> np.ndarray:
    """The rows are accuracy and length before, then after."""
    return np.array([before["accuracy"], before["length"], after["accuracy"], after["length"]])


def changes(pairs: Sequence[tuple[Scores, Scores]]) -> dict[str, Any]:
    """From before to after, on the average of these benchmarks. What is undefined is None.

    The change in accuracy is a difference; the change in length is relative to the length before.
    """
    tables = [by_unit(paired_table(*pair), pair[1].get("units")) for pair in pairs]
    measured = _changes(means := np.mean([table.mean(1) for table in tables], 0))
    resampled = _changes(np.mean([resampled_means(table, seed) for seed, table in enumerate(tables)], 0))
    fewest, unseen = min(table.shape[1] for table in tables), max(map(_unseen_change, tables)) / len(tables)
    least = _changes(means[:, None] + np.outer([0, 0, 1, 0], [-unseen, unseen]))
    found: dict[str, Any] = {}
    for name, value in measured.items():
        found[name] = float(value) if math.isfinite(value) else None
        found[f"{name}_interval"] = percentile_interval(resampled[name], fewest, least[name])
    if interval := found["accuracy_interval"]:
        found["accuracy_interval"] = max(interval[0], -1.0), min(interval[1], 1.0)
    return found


def _unseen_change(table: np.ndarray) -> float:
    """A bootstrap knows only the changes in accuracy that it has seen, so where all are alike it finds no doubt.

    So an interval covers at least the share of problems that could differ unseen, which fades as more do differ.
    """
    change = table[2] - table[0]
    unlike = int((~np.isclose(change, np.median(change))).sum())
    return (1 - 0.025 ** (1 / len(change))) / (1 + unlike)


def compare(before: Scores, after: Scores) -> dict[str, Any]:
    old, new = (_describe(each, after.get("units")) for each in (before, after))
    return {"before": old, "after": new, "change": changes([(before, after)])}


def _changes(means: np.ndarray) -> dict[str, Any]:
    base_accuracy, base_length, accuracy, length = means
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = {
            name: aes_of_each(base_accuracy, base_length, accuracy, length, gamma) for name, gamma in GAMMAS.items()
        }
    return {"accuracy": accuracy - base_accuracy, "length": length / base_length - 1} | scores


def _describe(scores: Scores, units: Any) -> dict[str, Any]:
    accuracies, lengths = by_unit([scores["accuracy"], scores["length"]], units)
    return {
        "accuracy": fmean(scores["accuracy"]),
        "accuracy_interval": accuracy_interval(accuracies, scores["samples"]),
        "length": fmean(scores["length"]),
        "length_interval": percentile_interval(resampled_means(lengths[None])[0], lengths.size),
        "truncated": fmean(scores["truncated"]),
    }


def accuracy_interval(accuracies: np.ndarray, samples: int) -> Interval:
    """Wilson's interval for the mean of per-problem `accuracies`, at the sample size that their spread implies."""
    mean, problems = float(accuracies.mean()), len(accuracies)
    size = float(problems)
    if problems > 1 and 0 < mean < 1:
        variance_of_mean = accuracies.var(ddof=1) / problems
        size = float(np.clip(mean * (1 - mean) / max(variance_of_mean, 1e-12), problems, problems * samples))
    centre = (mean + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    half_width = _Z * (mean * (1 - mean) / size + _Z**2 / (4 * size**2)) ** 0.5 / (1 + _Z**2 / size)
    return max(centre - half_width, 0.0), min(centre + half_width, 1.0)


def resampled_means(table: np.ndarray, seed: int = 0) -> np.ndarray:
    """Bootstrap means: [columns, problems] to [columns, resamples]. All columns get the same problems."""
    generator, problems = np.random.default_rng(seed), table.shape[1]
    blocks = np.array_split(range(_RESAMPLES), 1 + _RESAMPLES * problems // _DRAWS_AT_ONCE)
    picks = (generator.integers(problems, size=(len(block), problems)) for block in blocks)
    return np.concatenate([[column[picked].mean(1) for column in table] for picked in picks], 1)


def percentile_interval(resampled: np.ndarray, problems: int, covering: Iterable[float] = ()) -> Interval | None:
    """Plain percentiles are too narrow on few problems, so they are widened to match Student's t.

    None where it would have no width: problems that show no spread are no proof that there is none.
    """
    if problems < 2 or not np.isfinite(resampled).all():
        return None
    tail = ndtr(stdtrit(problems - 1, 0.025) * (problems / (problems - 1)) ** 0.5)
    low, *_, high = sorted([*np.quantile(resampled, [tail, 1 - tail]), *covering])
    return None if math.isclose(low, high, abs_tol=1e-12) else (float(low), float(high))


def in_brackets(interval: Sequence[float], form: str, scale: float = 1) -> str:
    """`form` ends as ".1f" does. Ends that would print alike are rounded outwards."""
    low, high = (scale * end for end in interval)
    if round(low, digits := int(form[-2])) == round(high, digits):
        low, high = math.floor(low * 10**digits) / 10**digits, math.ceil(high * 10**digits) / 10**digits
    return f"[{low:{form}}, {high:{form}}]"
