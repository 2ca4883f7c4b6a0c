"""The paper's measures: the Accuracy-Efficiency Score (Luo et al., 2025), redundancy and stability."""

import gzip
from typing import Any

from crt_lightning.base.errors import require

GAMMAS = {"aes1": 5, "aes2": 10}
# Over this share of responses, the cap distorts both accuracy and length.
MOST_CUT_OFF = 0.1
_BETA = 3
# Accuracies that are equal as fractions can differ by rounding when the two sample counts differ.
_SAME_ACCURACY = 1e-6


def aes(base_accuracy: float, base_length: float, accuracy: float, length: float, gamma: float = 5) -> float:
    """The share of length saved, plus 3 times the relative gain in accuracy or minus `gamma` times its loss.

    `gamma` is 5 for the paper's AES₁ and 10 for its AES₂. Accuracies may be fractions or percentages.
    """
    require(base_accuracy > 0 and base_length > 0, "AES is relative, so the base's accuracy and length must be above 0")
    return float(aes_of_each(base_accuracy, base_length, accuracy, length, gamma))


def aes_of_each(base_accuracy: Any, base_length: Any, accuracy: Any, length: Any, gamma: float) -> Any:
    """The same on arrays or tensors. Where the base's accuracy is 0 the result is not finite."""
    gain = accuracy / base_accuracy - 1
    return 1 - length / base_length + gain * (_BETA * (gain >= 0) + gamma * (gain < 0))


def gzip_ratio(text: str) -> float | None:
    """Compressed bytes over plain bytes; higher is less repetitive. An empty text has none."""
    plain = text.encode(errors="replace")
    return len(gzip.compress(plain)) / len(plain) if plain else None


def stability_counts(base_accuracy: Any, base_length: Any, accuracy: Any, length: Any) -> dict[str, int]:
    """Among questions that got shorter, those whose accuracy decreased, was preserved and improved (Table 6)."""
    change = (accuracy - base_accuracy)[length < base_length]
    kinds = {"ad": change < -_SAME_ACCURACY, "ap": abs(change) <= _SAME_ACCURACY, "ai": change > _SAME_ACCURACY}
    return {name: int(members.sum()) for name, members in kinds.items()}
