"""Compares two models on the same problems."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, TypedDict

import numpy as np

from crt_lightning._aes import GAMMAS, aes_of_each
from crt_lightning.evaluation._intervals import accuracy_interval, percentile_interval, resampled_means


class Scores(TypedDict):
    """Each problem's means over its responses."""

    samples: int
    accuracy: list[float]
    length: list[float]
    truncated: list[float]


def per_problem(correct: np.ndarray, lengths: np.ndarray, truncated: np.ndarray) -> Scores:
    """The tables are [problems, samples]."""
    accuracy, length, cut = (table.mean(1, dtype=float).tolist() for table in (correct, lengths, truncated))
    return Scores(samples=correct.shape[1], accuracy=accuracy, length=length, truncated=cut)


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
    tables = [paired_table(*pair) for pair in pairs]
    measured = _changes(np.mean([table.mean(1) for table in tables], 0))
    resampled = _changes(np.mean([resampled_means(table, seed) for seed, table in enumerate(tables)], 0))
    fewest = min(table.shape[1] for table in tables)
    found: dict[str, Any] = {}
    for name, value in measured.items():
        found[name] = float(value) if math.isfinite(value) else None
        found[f"{name}_interval"] = percentile_interval(resampled[name], fewest)
    return found


def compare(before: Scores, after: Scores) -> dict[str, Any]:
    return {"before": _describe(before), "after": _describe(after), "change": changes([(before, after)])}


def _changes(means: np.ndarray) -> dict[str, Any]:
    base_accuracy, base_length, accuracy, length = means
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = {
            name: aes_of_each(base_accuracy, base_length, accuracy, length, gamma) for name, gamma in GAMMAS.items()
        }
    return {"accuracy": accuracy - base_accuracy, "length": length / base_length - 1} | scores


def _describe(scores: Scores) -> dict[str, Any]:
    lengths = np.array([scores["length"]])
    return {
        "accuracy": fmean(scores["accuracy"]),
        "accuracy_interval": accuracy_interval(np.array(scores["accuracy"]), scores["samples"]),
        "length": fmean(scores["length"]),
        "length_interval": percentile_interval(resampled_means(lengths)[0], lengths.size),
        "truncated": fmean(scores["truncated"]),
    }
