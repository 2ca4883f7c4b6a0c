import math
from collections.abc import Callable
from fractions import Fraction
from statistics import fmean
from typing import Any

from lightning import LightningModule, Trainer
from torch import Tensor

from crt_lightning._errors import require
from crt_lightning.callbacks._reward import RewardCallback
from crt_lightning.callbacks._rules import accuracy_gap, exact, length_gap, normalised_lengths, rounded
from crt_lightning.rollouts import Rollouts

DEFAULT_WINDOW = 20

# Takes a step's batch and gives the normalised lengths of the policy and of the reference.
Normaliser = Callable[[Rollouts], tuple[Tensor, Tensor]]


def _by_own_statistics(batch: Rollouts) -> tuple[Tensor, Tensor]:
    return normalised_lengths(batch.lengths), normalised_lengths(batch.reference.lengths)


def _shorter_is_better(batch: Rollouts, normalised_lengths: Tensor) -> Tensor:
    return -normalised_lengths


class RectificationController(RewardCallback):
    """Picks the accuracy or the length reward at each step.

    Stage I rewards brevity unless accuracy is under the reference's. Stage II rewards accuracy unless length is
    over the reference's.

    Args:
        epsilon: The accuracy that Stage I may give up, as a fraction.
        delta: The normalised length that Stage II may add.
        tau: A margin on both constraints. A negative one rectifies early.
    """

    def __init__(self, epsilon: float = 0.0, delta: float = 0.0, tau: float = 0.0) -> None:
        require(0 <= epsilon <= 1, "RectificationController: epsilon is a fraction, from 0 to 1")
        require(0 <= delta <= 1, "RectificationController: delta is a normalised length, from 0 to 1")
        require(math.isfinite(tau), "RectificationController: tau must be a finite number")
        self.epsilon, self.delta, self.tau = epsilon, delta, tau
        self.stage = 1
        self.violations: list[bool] = []  # one for each step of this stage
        self._rate_window = DEFAULT_WINDOW
        # Other callbacks put their own in these places.
        self._normaliser: Normaliser = _by_own_statistics
        self._length_reward: Callable[[Rollouts, Tensor], Tensor] = _shorter_is_better
        self._shortfall: Callable[[Rollouts], float] | None = None
        self._further_reward: Callable[[Rollouts, bool], Tensor | None] | None = None

    def rewards(self, batch: Rollouts) -> Tensor:
        lengths, reference_lengths = self._normaliser(batch)
        under_floor = self._accuracy_gap(batch)
        gap = under_floor if self.stage == 1 else length_gap(lengths, reference_lengths, self.delta)
        needs_accuracy, violated = under_floor > exact(self.tau), gap > exact(self.tau)
        further = self._further_reward(batch, not needs_accuracy) if self._further_reward else None
        reward_length = not needs_accuracy and further is None and (self.stage == 1 or violated)
        self.violations.append(violated)
        batch.metrics |= {
            "crt/stage": self.stage,
            "crt/gap": float(gap),
            "crt/violated": int(violated),
            "crt/violation_rate": fmean(self.violations[-self._rate_window :]),
            "crt/length_reward": int(reward_length),
        }
        if further is not None:
            return further
        return self._length_reward(batch, lengths) if reward_length else batch.correct.double()

    def _accuracy_gap(self, batch: Rollouts) -> Fraction:
        if self._shortfall:
            return rounded(self._shortfall(batch)) - exact(self.epsilon)
        if self.stage == 1:
            return accuracy_gap(batch.correct, batch.reference.correct, self.epsilon)
        return exact(self.tau)  # never a violation: the paper's Stage II has no floor

    def on_stage_switch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stage, self.violations = 2, []

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self.stage, "violations": self.violations}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.stage, self.violations = state_dict["stage"], list(state_dict["violations"])
