from typing import Any

from torch import Tensor

from crt_lightning._errors import require
from crt_lightning.callbacks._reward import RewardCallback
from crt_lightning.callbacks._rules import accuracy_gap, normalised_lengths
from crt_lightning.rollouts import Rollouts


class PrimalDual(RewardCallback):
    """CRT's Stage I constraint, met by a Lagrange multiplier that blends the two rewards.

    Args:
        initial_multiplier: The weight of accuracy at the start.
        step_size: The multiplier moves by this times the accuracy gap after each batch.
        epsilon: The accuracy that may be given up, as a fraction.
    """

    def __init__(self, initial_multiplier: float = 1.0, step_size: float = 0.5, epsilon: float = 0.0) -> None:
        require(initial_multiplier >= 0 and step_size >= 0, "PrimalDual: the multiplier and its step must be 0 or more")
        require(0 <= epsilon <= 1, "PrimalDual: epsilon is a fraction, from 0 to 1")
        self.multiplier, self.step_size, self.epsilon = initial_multiplier, step_size, epsilon

    def rewards(self, batch: Rollouts) -> Tensor:
        rewards = self.multiplier * batch.correct.double() - normalised_lengths(batch.lengths)
        gap = float(accuracy_gap(batch.correct, batch.reference.correct, self.epsilon))
        batch.metrics |= {"pd/multiplier": self.multiplier, "pd/gap": gap}
        self.multiplier = max(0.0, self.multiplier + self.step_size * gap)
        return rewards

    def state_dict(self) -> dict[str, Any]:
        return {"multiplier": self.multiplier}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.multiplier = state_dict["multiplier"]
