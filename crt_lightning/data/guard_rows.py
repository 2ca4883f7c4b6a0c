"""The rows that are kept from training, so that the guard never measures on what the policy has learnt by heart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from crt_lightning.base.errors import require
from crt_lightning.data.units import Outline, Units


@dataclass(frozen=True)
class GuardRows:
    """`places` are among the training problems. `independent` is how many questions they are worth as evidence."""

    places: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=int))
    independent: float = 0.0

    @classmethod
    def among(cls, outlines: Sequence[Outline], share: float) -> "GuardRows":
        """A conversation or a set of near-duplicates stays whole. The run's seed has no say."""
        units = Units.of(outlines).units
        distinct = np.random.default_rng(0).permutation(np.unique(units))
        require(
            len(distinct) > 1,
            "data.guard_fraction: the training rows are all one question or conversation, so none can be kept for the "
            "guard. Give more rows, or set it to 0",
        )
        places = np.flatnonzero(np.isin(units, distinct[: min(math.ceil(share * len(distinct)), len(distinct) - 1)]))
        sizes = np.unique(units[places], return_counts=True)[1]
        # Kish's effective sample size, as if the turns of a conversation were all right or all wrong together.
        return cls(places, float(sizes.sum() ** 2 / np.square(sizes).sum()))

    def __len__(self) -> int:
        return len(self.places)
