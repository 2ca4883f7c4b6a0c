"""Ways to shorten a model's responses without training it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from crt_lightning.results.store import FORMAT_VERSION, read_json, write_json

# The budgets keep about these shares of the base model's reasoning tokens.
_SHARES_KEPT = (0.25, 0.5, 0.75, 0.9)


def typical_budgets(reasoning_lengths: Iterable[int], record: Path) -> list[int]:
    """The first choice is kept in `record`, so that a benchmark that is added later gets the same budgets."""
    if not record.exists():
        lengths = np.sort([length for length in reasoning_lengths if length])
        kept = (lengths.cumsum() + lengths * np.arange(len(lengths))[::-1]) / lengths.sum()
        # A length that the model chose itself is likelier to fall between two steps of its reasoning.
        nearest = (int(lengths[np.abs(kept - share).argmin()]) for share in _SHARES_KEPT)
        budgets = set(nearest) - {lengths[-1]} or {max(int(lengths[-1] * share), 1) for share in _SHARES_KEPT}
        write_json(record, {"format_version": FORMAT_VERSION, "budgets": sorted(budgets)})
    return read_json(record)["budgets"]
