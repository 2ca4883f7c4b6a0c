"""The arithmetic of Constraint-Rectified Training: Algorithm 1 and Eq. 5 and 6 of the paper."""

from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

# Equal means can differ by rounding. No real gap is this small.
_GAP_DECIMALS = 12


def length_statistics(lengths: Tensor) -> Tensor:
    """Each problem's mean and population deviation: [problems, samples] to [problems, 2]."""
    return torch.stack([lengths.double().mean(1), lengths.double().std(1, correction=0)], 1)


def normalised_lengths(lengths: Tensor, statistics: Tensor | None = None) -> Tensor:
    """Eq. 6: the sigmoid of each length's standard score, by its own group's `statistics` unless others are given."""
    mean, deviation = (length_statistics(lengths) if statistics is None else statistics).split(1, dim=1)
    return torch.sigmoid((lengths.double() - mean) / deviation.where(deviation > 0, 1.0))


def floored(statistics: Tensor, min_deviation: float) -> Tensor:
    """Raise each deviation to at least this share of its mean."""
    mean, deviation = statistics.unbind(1)
    return torch.stack([mean, torch.maximum(deviation, min_deviation * mean)], 1)


def exact(number: float) -> Fraction:
    """The decimal that the user wrote: 0.1 is one tenth, not the nearest float."""
    return Fraction(str(number))


def rounded(gap: float) -> Fraction:
    return exact(round(gap, _GAP_DECIMALS))


def accuracy_gap(correct: Tensor, reference_correct: Tensor, epsilon: float) -> Fraction:
    """How far the policy is under the accuracy floor. It is exact, so a tie is never a violation."""
    policy, reference = (Fraction(int(table.sum()), table.numel()) for table in (correct, reference_correct))
    return reference - exact(epsilon) - policy


def length_gap(normalised: Tensor, reference_normalised: Tensor, delta: float) -> Fraction:
    """How far the policy is over the length budget."""
    return score_gap(-normalised, -reference_normalised, delta)


def score_gap(scores: Tensor, reference_scores: Tensor, margin: float) -> Fraction:
    """How far the policy's mean score is under the reference's, beyond the margin."""
    return rounded((reference_scores.mean() - scores.mean()).item()) - exact(margin)


def window_counts(violations: Sequence[bool], window: int) -> tuple[int, int]:
    """Violations in the window before last, and in the last."""
    return sum(violations[-2 * window : -window]), sum(violations[-window:])


def rate_is_stable(violations: Sequence[bool], window: int) -> bool:
    """Eq. 5, in whole numbers."""
    earlier, latest = window_counts(violations, window)
    return len(violations) >= 2 * window and 0 < latest < window and abs(latest - earlier) <= 1
