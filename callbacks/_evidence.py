"""What the steps so far say about the policy's accuracy against the reference's."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Evidence:
    """Weighted sums over problems of the paired difference: the policy's accuracy less the reference's."""

    weight: float = 0.0
    squared_weight: float = 0.0
    total: float = 0.0
    squared_total: float = 0.0

    def updated(self, differences: Tensor, decay: float) -> "Evidence":
        """With all that came before weighted by `decay`."""
        return Evidence(
            decay * self.weight + len(differences),
            decay**2 * self.squared_weight + len(differences),
            decay * self.total + differences.sum().item(),
            decay * self.squared_total + differences.square().sum().item(),
        )

    @property
    def mean(self) -> float:
        return self.total / self.weight

    @property
    def standard_error(self) -> float:
        """Zero while there is one problem to go by."""
        effective_count = self.weight**2 / self.squared_weight
        variance = max(self.squared_total / self.weight - self.mean**2, 0.0)
        return math.sqrt(variance / (effective_count - 1)) if effective_count > 1 + 1e-9 else 0.0
