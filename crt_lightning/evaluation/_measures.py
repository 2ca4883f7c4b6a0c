"""The paper's measures of redundancy and of stability."""

import gzip
from typing import Any

# Accuracies that are equal as fractions can differ by rounding when the two sample counts differ.
_SAME_ACCURACY = 1e-6


def gzip_ratio(text: str) -> float | None:
    """Compressed bytes over plain bytes; higher is less repetitive. An empty text has none."""
    plain = text.encode(errors="replace")
    return len(gzip.compress(plain)) / len(plain) if plain else None


def stability_counts(base_accuracy: Any, base_length: Any, accuracy: Any, length: Any) -> dict[str, int]:
    """Among questions that got shorter, those whose accuracy decreased, was preserved and improved (Table 6)."""
    change = (accuracy - base_accuracy)[length < base_length]
    kinds = {"ad": change < -_SAME_ACCURACY, "ap": abs(change) <= _SAME_ACCURACY, "ai": change > _SAME_ACCURACY}
    return {name: int(members.sum()) for name, members in kinds.items()}
