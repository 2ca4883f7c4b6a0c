"""How a guard steers a price: the comparison that it makes in each step, and the controller that acts on it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any, ClassVar

import torch
from torch import Tensor

from crt_lightning.callbacks.crt_plus import Evidence
from crt_lightning.callbacks.reward import Guard
from crt_lightning.data import ProblemDataModule
from crt_lightning.rollouts import Rollouts
from crt_lightning.run.job import Job

# At the highest price a right answer of the original's mean length just pays for itself, so giving up never pays.
LOWEST_PRICE, HIGHEST_PRICE = 0.01, 1.0
# The gains act on the log of the price, for each standard error of one step's measurement. So they have no units.
_PROPORTIONAL_GAIN, _INTEGRAL_GAIN = 0.5, 0.035
_LARGEST_SURPRISE = 3.0  # in those standard errors
# Where a run ends is decided by the luck of about this many steps, since the rate is soon too low to correct it.
_DECIDING_STEPS = 25
# On guard rows the price moves faster, and fewer steps decide: those that hold this many problems.
_DECIDING_GUARD_PROBLEMS, _FEWEST_DECIDING_STEPS = 280, 8
_RISING_SHARE, _USUAL_STEPS = 0.4, 300  # the margin is whole after this share of a run, or of so many steps
_CONFIDENCE = NormalDist().inv_cdf(0.95)
# The weight that each running mean keeps from one step to the next.
_SURPLUS_DECAY, _NOISE_DECAY, _RECENT_LENGTH_DECAY, _USUAL_LENGTH_DECAY = 0.8, 0.98, 0.7, 0.98


class SteeringGuard(Guard):
    """Marks a guard that steers a price by `batch.unseen`."""

    uses_guard_rows = True
    # The falling rate lets the run settle.
    usual_settings: ClassVar[dict[str, Any]] = {
        "model": {"reference_samples": 1, "reference_steps": 8, "optimizer": {"schedule": "cosine"}}
    }


class Pairing:
    """Compares the policy with the reference on each problem.

    The guard's own rows come round again and again. All the reference's responses to one are then pooled, so that its
    luck drops out of the comparison.
    """

    def __init__(self) -> None:
        self._pooled: dict[str, list[float]] = {}  # by the problem's id, the total accuracy and the visits
        self._caution, self._rising_steps, self._is_regraded = 0.0, 1.0, False

    def set_up(self, job: Job, data: ProblemDataModule) -> None:
        batch_size = job.settings.data.batch_size
        steps = job.settings.trainer.step_limit(data.steps_an_epoch(batch_size)) or math.inf
        self._caution, self._is_regraded = caution_for(batch_size, data.guard_rows.independent), job.regrade
        self._rising_steps = _RISING_SHARE * min(steps, _USUAL_STEPS)

    def caution(self, batch: Rollouts) -> float:
        """It rises from 0. A policy that first lengthened to earn it would stop trying shorter responses for good."""
        return self._caution * min((batch.policy_step or 0) / self._rising_steps, 1)

    def gains(self, batch: Rollouts) -> Tensor:
        """For each problem of `batch.unseen`, the policy's accuracy less the reference's."""
        policy = batch.unseen
        floors = policy.reference.correct.double().mean(1)
        if batch.has_guard_rows:
            ids = [problem.id for problem in policy.problems]
            for key, latest in dict(zip(ids, floors.tolist(), strict=True)).items():
                total, visits = self._pooled.get(key, (0.0, 0))
                self._pooled[key] = [total + latest, visits + 1]
            floors = torch.tensor([self._pooled[key][0] / self._pooled[key][1] for key in ids], dtype=torch.float64)
        return policy.correct.double().mean(1) - floors

    def state_dict(self) -> dict[str, Any]:
        return {"pooled": self._pooled}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Another grader's verdicts are no floor for this one's."""
        self._pooled = {} if self._is_regraded else dict(state.get("pooled", {}))


@dataclass(frozen=True)
class Steering:
    """A PI controller on the log of one price. It measures accuracy in its own noise, and length as a ratio."""

    log_price: float  # the integral term
    recent_ratio: float  # of the policy's length to the reference's
    usual_ratio: float
    surplus: float = 0.0  # a running mean, in standard errors of one step
    noise: Evidence = field(default_factory=Evidence)
    steps: float = 0.0  # weighted as the problems in `noise` are
    bounds: tuple[float, float] = (LOWEST_PRICE, HIGHEST_PRICE)

    @classmethod
    def starting(cls, price: float, length_ratio: float, bounds: tuple[float, float] = bounds) -> "Steering":
        return cls(_bounded(math.log(price), bounds), length_ratio, length_ratio, bounds=bounds)

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> "Steering":
        return replace(cls(**saved), noise=Evidence(**saved["noise"]))

    def updated(self, surpluses: Tensor, length_ratio: float, caution: float, direction: int = 1) -> "Steering":
        """`surpluses` has each problem's accuracy above its floor. With a `direction` of -1 it has tokens to spare."""
        noise, steps = self.noise.updated(surpluses, _NOISE_DECAY), _NOISE_DECAY * self.steps + 1
        # A sum, so that a step with few of the slice's problems counts for little.
        surplus = surpluses.sum().item() / (deviation(noise) * math.sqrt(noise.weight / steps))
        surplus = direction * min(max(surplus - caution, -_LARGEST_SURPRISE), _LARGEST_SURPRISE)
        return Steering(
            _bounded(self.log_price + _INTEGRAL_GAIN * surplus, self.bounds),
            _running_mean(self.recent_ratio, length_ratio, _RECENT_LENGTH_DECAY),
            _running_mean(self.usual_ratio, length_ratio, _USUAL_LENGTH_DECAY),
            _running_mean(self.surplus, surplus, _SURPLUS_DECAY),
            noise,
            steps,
            self.bounds,
        )

    def price(self, damping: float) -> float:
        """A change in length shows long before the change in accuracy that it brings, so the price leans against it."""
        drift = math.log(self.recent_ratio / self.usual_ratio)
        return math.exp(_bounded(self.log_price + _PROPORTIONAL_GAIN * self.surplus + damping * drift, self.bounds))


def caution_for(batch_size: int, guard_questions: float) -> float:
    """How far above the floor to aim, in standard errors of one step. With no guard rows, give 0 questions.

    It covers the luck of the last steps, or one standard error of the guard's rows if that is more. The two are not
    added, since on few rows the last steps meet all of them, and their luck is the same luck.
    """
    if not guard_questions:
        return _CONFIDENCE / math.sqrt(_DECIDING_STEPS)
    steps = min(max(_DECIDING_GUARD_PROBLEMS / batch_size, _FEWEST_DECIDING_STEPS), _DECIDING_STEPS)
    return max(_CONFIDENCE / math.sqrt(steps), math.sqrt(min(batch_size / guard_questions, 1)))


def deviation(evidence: Evidence) -> float:
    """Of one problem's difference in accuracy. One imagined difference of 1 keeps it above 0 while all have tied."""
    return math.sqrt((max(evidence.squared_total - evidence.total * evidence.mean, 0.0) + 1) / (evidence.weight + 1))


def _running_mean(earlier: float, latest: float, decay: float) -> float:
    return decay * earlier + (1 - decay) * latest


def _bounded(log_price: float, bounds: tuple[float, float]) -> float:
    return min(max(log_price, math.log(bounds[0])), math.log(bounds[1]))
