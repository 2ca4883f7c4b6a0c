"""95% intervals over problems. Responses to one problem are alike, so they do not count as independent."""

from statistics import NormalDist

import numpy as np
from scipy.special import ndtr, stdtrit

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 4000
_DRAWS_AT_ONCE = 2**20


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


def percentile_interval(resampled: np.ndarray, problems: int) -> Interval | None:
    """Plain percentiles are too narrow on few problems, so they are widened to match Student's t."""
    if problems < 2 or not np.isfinite(resampled).all():
        return None
    tail = ndtr(stdtrit(problems - 1, 0.025) * (problems / (problems - 1)) ** 0.5)
    low, high = np.quantile(resampled, [tail, 1 - tail])
    return float(low), float(high)
