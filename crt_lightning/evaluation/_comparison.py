"""Compares two models on the same problems."""

from typing import Any, TypedDict

import numpy as np

from crt_lightning.evaluation._intervals import accuracy_interval, percentile_interval, resampled_means
from crt_lightning.rollouts import Rollouts


class Scores(TypedDict):
    """Each problem's means over its responses."""

    samples: int
    accuracy: list[float]
    length: list[float]
    truncated: list[float]


def score(rollouts: Rollouts) -> Scores:
    return Scores(
        samples=rollouts.lengths.shape[1],
        accuracy=rollouts.correct.double().mean(1).tolist(),
        length=rollouts.lengths.double().mean(1).tolist(),
        truncated=rollouts.truncated.double().mean(1).tolist(),
    )


def compare(before: Scores, after: Scores) -> dict[str, Any]:
    """The change in accuracy is a difference; the change in length is relative to the length before."""
    columns = [np.array(column) for scores in (before, after) for column in (scores["accuracy"], scores["length"])]
    accuracy_before, length_before, accuracy_after, length_after = resampled_means(*columns)
    old, new = _describe(before, length_before), _describe(after, length_after)
    change = {
        "accuracy": new["accuracy"] - old["accuracy"],
        "accuracy_interval": percentile_interval(accuracy_after - accuracy_before),
        "length": new["length"] / old["length"] - 1,
        "length_interval": percentile_interval(length_after / length_before - 1),
    }
    return {"before": old, "after": new, "change": change}


def _describe(scores: Scores, resampled_lengths: np.ndarray) -> dict[str, Any]:
    return {
        "accuracy": float(np.mean(scores["accuracy"])),
        "accuracy_interval": accuracy_interval(np.array(scores["accuracy"]), scores["samples"]),
        "length": float(np.mean(scores["length"])),
        "length_interval": percentile_interval(resampled_lengths),
        "truncated": float(np.mean(scores["truncated"])),
    }
