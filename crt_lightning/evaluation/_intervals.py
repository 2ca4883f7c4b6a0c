"""95% intervals over problems. Responses to one problem are alike, so they do not count as independent."""

from statistics import NormalDist

import numpy as np

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 4000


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


def resampled_means(*columns: np.ndarray) -> np.ndarray:
    """Bootstrap means, [columns, resamples]. All columns get the same problems, which pairs them."""
    table, generator = np.stack(columns), np.random.default_rng(0)
    problems = table.shape[1]
    return np.stack([table[:, generator.integers(problems, size=problems)].mean(1) for _ in range(_RESAMPLES)], 1)


def percentile_interval(resampled: np.ndarray) -> Interval:
    low, high = np.quantile(resampled, [0.025, 0.975])
    return float(low), float(high)
