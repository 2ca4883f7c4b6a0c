"""Constraint-Rectified Training: the paper's three callbacks, then the arithmetic of Algorithm 1 and Eq. 5 and 6."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from statistics import fmean
from typing import Any, cast

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from crt_lightning.base.console import say, warn
from crt_lightning.base.errors import require
from crt_lightning.callbacks.reward import Guard, Page, RewardCallback, Slot, attached, has_evidence, needed_by
from crt_lightning.core.measure import Measure
from crt_lightning.module import GRPOModule
from crt_lightning.rollouts import Rollouts
from crt_lightning.run.job import job_of

DEFAULT_WINDOW = 20

# Equal means can differ by rounding. No real gap is this small.
_GAP_DECIMALS = 12


class RectificationController(Guard, RewardCallback):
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
        self.gaps: list[float] = []  # likewise
        self.slots = ControllerSlots()

    def rewards(self, batch: Rollouts) -> Tensor:
        """Algorithm 1."""
        slots, tau = self.slots, exact(self.tau)
        lengths, reference_lengths = slots.normalised_lengths.value(batch)
        if self.stage == 1:
            gap = slots.accuracy_gap.value(batch, self.epsilon)
            needs_accuracy = violated = gap > tau or not has_evidence(batch)
            rewards_length = not needs_accuracy
        else:
            gap = length_gap(lengths, reference_lengths, self.delta)
            under_floor = slots.stage_two_accuracy_gap.value(batch, self.epsilon)  # None in the paper: it has no floor
            needs_accuracy = under_floor is not None and (under_floor > tau or not has_evidence(batch))
            violated = gap > tau
            rewards_length = violated and not needs_accuracy
        further = slots.further_reward.value(batch, not needs_accuracy)  # None in the paper
        self._record(batch, gap, violated, rewards_length and further is None)
        if further is not None:
            return further
        return slots.length_reward.value(batch, lengths) if rewards_length else batch.correct.double()

    def step_words(self, metrics: Mapping[str, float], measure: Measure) -> list[str]:
        reward = (
            "score" if metrics.get("constraints/rectifying") else "length" if metrics["crt/length_reward"] else measure
        )
        return [
            f"stage {'I' * int(metrics['crt/stage']):<2}",
            f"reward {reward:<8}",
            *super().step_words(metrics, measure),
        ]

    def charts(self, measure: Measure) -> Page:
        own = {
            f"Active reward (1 length, 0 {measure})": ["crt/length_reward"],
            "Violation rate": ["crt/violation_rate"],
            "Stage": ["crt/stage"],
            "Constraint gap (over tau is a violation)": ["crt/gap"],
        }
        return super().charts(measure) | {"CRT: controller": own}

    def on_stage_switch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stage, self.violations, self.gaps = 2, [], []

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self.stage, "violations": self.violations, "gaps": self.gaps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.stage, self.violations = state_dict["stage"], list(state_dict["violations"])
        self.gaps = list(state_dict.get("gaps", []))  # the first release kept none

    def _record(self, batch: Rollouts, gap: Fraction, violated: bool, rewards_length: bool) -> None:
        self.violations.append(violated)
        self.gaps.append(float(gap))
        batch.metrics |= {
            "crt/stage": self.stage,
            "crt/gap": float(gap),
            "crt/violated": int(violated),
            "crt/violation_rate": fmean(self.violations[-self.slots.rate_window.value :]),
            "crt/length_reward": int(rewards_length),
        }


class ControllerSlots:
    """The parts of the controller that other callbacks may claim. Each begins as the paper has it."""

    def __init__(self) -> None:
        # Gives the normalised lengths of the policy and of the reference.
        self.normalised_lengths: Slot[Callable[[Rollouts], tuple[Tensor, Tensor]]] = Slot(
            "normalised_lengths", by_own_statistics
        )
        # Gives the length reward, from the policy's normalised lengths.
        self.length_reward: Slot[Callable[[Rollouts, Tensor], Tensor]] = Slot(
            "length_reward", lambda batch, lengths: -lengths
        )
        # Each says how far accuracy is under its floor, given epsilon. In Stage II, None means that there is no floor.
        self.accuracy_gap: Slot[Callable[[Rollouts, float], Fraction]] = Slot(
            "accuracy_gap", lambda batch, epsilon: accuracy_gap(batch.correct, batch.reference.correct, epsilon)
        )
        self.stage_two_accuracy_gap: Slot[Callable[[Rollouts, float], Fraction | None]] = Slot(
            "stage_two_accuracy_gap", lambda batch, epsilon: None
        )
        # Is told whether accuracy holds. What it gives, unless that is None, is the step's reward.
        self.further_reward: Slot[Callable[[Rollouts, bool], Tensor | None]] = Slot(
            "further_reward", lambda batch, accuracy_holds: None
        )
        # The number of steps in the logged violation rate.
        self.rate_window = Slot("rate_window", DEFAULT_WINDOW)


class StageSwitch(Callback):
    """Begins Stage II once the violation rate has settled between 0 and 1 (Eq. 5).

    The policy then becomes the frozen reference, and every callback that defines
    `on_stage_switch(trainer, pl_module)` is told.

    Args:
        window: Steps over which the rate is taken. The earliest switch comes after twice as many.
        at_latest: Switch after this step even if the rate has not settled.
        wait_for_accuracy: Put off Eq. 5's switch while accuracy over the window is under its floor. The paper does not.
    """

    def __init__(
        self, window: int = DEFAULT_WINDOW, at_latest: int | None = None, wait_for_accuracy: bool = False
    ) -> None:
        require(window >= 2, "StageSwitch: window must be at least 2, or no rate lies between 0 and 1")
        require(at_latest is None or at_latest >= 1, "StageSwitch: at_latest must be at least 1, or null")
        self.window, self.at_latest, self.wait_for_accuracy = window, at_latest, wait_for_accuracy
        self.switched_after: int | None = None
        self.forced = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(len(attached(trainer, StageSwitch)) == 1, "trainer.callbacks: there can be only one StageSwitch")
        self._controller, self._measure = needed_by(self, trainer, RectificationController), job_of(trainer).measure
        self._controller.slots.rate_window.claim(self, self.window)
        if not attached(trainer, FreezeLengthStats):
            warn(
                "without FreezeLengthStats, Stage II scales each group by its own statistics. "
                "Its length budget is then blind to scale: it cannot see all responses growing together"
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        earliest = min(2 * self.window, self.at_latest or 2 * self.window)
        if self.switched_after is None and 0 <= trainer.estimated_stepping_batches <= earliest:
            warn(
                f"this run of {trainer.estimated_stepping_batches} steps is too short for Stage II, which cannot "
                f"begin before step {earliest + 1}. Add steps, or lower StageSwitch's window or at_latest"
            )

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.switched_after is not None:
            return
        is_due = rate_is_stable(self._controller.violations, self.window) and not self._is_waiting()
        if not is_due and (self.at_latest is None or trainer.global_step < self.at_latest):
            return
        self.switched_after, self.forced = trainer.global_step, not is_due
        why = f"forced by at_latest. {self._why_not_yet()}" if self.forced else self._by_rule()
        say(f"Switching to Stage II after step {self.switched_after}, {why}. This policy is now the reference.")
        if self._deficit():
            advice = "A later at_latest" if self.forced else "StageSwitch's wait_for_accuracy"
            warn(
                f"the switch locks in a loss: {self._deficit_in_words()}, and Stage II no longer compares with the "
                f"original model. {advice} gives it time to recover, and methods/crt_steady keeps the original"
            )
        with (module := cast(GRPOModule, pl_module)).changing():
            module.freeze_reference()
            for callback in attached(trainer, Callback):
                if hasattr(callback, "on_stage_switch"):
                    callback.on_stage_switch(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.switched_after is None:
            say(f"The run ended in Stage I. {self._why_not_yet()}.")
        elif self.switched_after == trainer.global_step:
            say("The run ended in Stage I: the switch came after its last step.")

    def state_dict(self) -> dict[str, Any]:
        return {"switched_after": self.switched_after, "forced": self.forced}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.switched_after, self.forced = state_dict["switched_after"], state_dict["forced"]

    def _deficit(self) -> float:
        return mean_deficit(self._controller.gaps, self.window)

    def _is_waiting(self) -> bool:
        return self.wait_for_accuracy and self._deficit() > 0

    def _deficit_in_words(self) -> str:
        steps = len(self._controller.gaps[-self.window :])
        return f"{self._measure} averaged {100 * self._deficit():.2f} points under its floor in the last {steps} steps"

    def _why_not_yet(self) -> str:
        if self._is_waiting() and rate_is_stable(self._controller.violations, self.window):
            return f"The switch was waiting: {self._deficit_in_words()}"
        return f"Eq. 5 had not fired: {self._state_of_rule()}"

    def _by_rule(self) -> str:
        return f"by Eq. 5: the violation rate has settled, at {self._counts()}"

    def _state_of_rule(self) -> str:
        violations = self._controller.violations
        if len(violations) < 2 * self.window:
            return f"it needs {2 * self.window} steps (twice the window) and had {len(violations)}"
        latest = window_counts(violations, self.window)[1]
        if latest == 0:
            return f"{self._measure} held in all of the last {self.window} steps, so there may be more length to cut"
        if latest == self.window:
            return f"{self._measure} was under the reference's in all of the last {self.window} steps"
        return f"the violation rate was still moving, at {self._counts()}"

    def _counts(self) -> str:
        earlier, latest = window_counts(self._controller.violations, self.window)
        return f"{latest} in the last {self.window} steps and {earlier} in the {self.window} before"


class FreezeLengthStats(Callback):
    """In Stage II, measures all lengths against the frozen Stage I policy's mean and deviation on each prompt.

    A prompt's statistics are taken when it first comes up, and never change.

    Args:
        min_deviation: The least deviation, as a share of the mean. Under it the sigmoid saturates on tight groups,
            and their advantages vanish.
    """

    def __init__(self, min_deviation: float = 0.1) -> None:
        require(min_deviation >= 0, "FreezeLengthStats: min_deviation must be 0 or more")
        self.min_deviation = min_deviation
        self._frozen = False
        self._statistics: dict[str, list[float]] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        needed_by(self, trainer, RectificationController).slots.normalised_lengths.claim(self, self._normalise)

    def on_stage_switch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._frozen = True

    def state_dict(self) -> dict[str, Any]:
        return {"frozen": self._frozen, "statistics": self._statistics}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._frozen, self._statistics = state_dict["frozen"], dict(state_dict["statistics"])

    def _normalise(self, batch: Rollouts) -> tuple[Tensor, Tensor]:
        if not self._frozen:
            return by_own_statistics(batch)
        latest = floored(length_statistics(batch.reference.lengths), self.min_deviation).tolist()
        kept = [
            self._statistics.setdefault(problem.id, new) for problem, new in zip(batch.problems, latest, strict=True)
        ]
        statistics = torch.tensor(kept, dtype=torch.float64)
        return normalised_lengths(batch.lengths, statistics), normalised_lengths(batch.reference.lengths, statistics)


def length_statistics(lengths: Tensor) -> Tensor:
    """Each problem's mean and population deviation: [problems, samples] to [problems, 2]."""
    return torch.stack([lengths.double().mean(1), lengths.double().std(1, correction=0)], 1)


def normalised_lengths(lengths: Tensor, statistics: Tensor | None = None) -> Tensor:
    """Eq. 6: the sigmoid of each length's standard score, by its own group's `statistics` unless others are given."""
    mean, deviation = (length_statistics(lengths) if statistics is None else statistics).split(1, dim=1)
    return torch.sigmoid((lengths.double() - mean) / deviation.where(deviation > 0, 1.0))


def by_own_statistics(batch: Rollouts) -> tuple[Tensor, Tensor]:
    return normalised_lengths(batch.lengths), normalised_lengths(batch.reference.lengths)


def floored(statistics: Tensor, min_deviation: float) -> Tensor:
    """Raise each deviation to at least this share of its mean."""
    mean, deviation = statistics.unbind(1)
    return torch.stack([mean, torch.maximum(deviation, min_deviation * mean)], 1)


def exact(number: float) -> Fraction:
    """The decimal that the user wrote: 0.1 is one tenth, not the nearest float."""
    return Fraction(str(number))


def rounded(gap: float) -> Fraction:
    return exact(round(gap, _GAP_DECIMALS))


def accuracy_gap(correct: Tensor, reference_correct: Tensor, epsilon: float) -> Fraction:
    """How far the policy is under the accuracy floor. It is exact, so a tie is never a violation."""
    policy, reference = (Fraction(int(table.sum()), table.numel()) for table in (correct, reference_correct))
    return reference - exact(epsilon) - policy


def length_gap(normalised: Tensor, reference_normalised: Tensor, delta: float) -> Fraction:
    """How far the policy is over the length budget."""
    return score_gap(-normalised, -reference_normalised, delta)


def score_gap(scores: Tensor, reference_scores: Tensor, margin: float) -> Fraction:
    """How far the policy's mean score is under the reference's, beyond the margin."""
    return rounded((reference_scores.mean() - scores.mean()).item()) - exact(margin)


def window_counts(violations: Sequence[bool], window: int) -> tuple[int, int]:
    """Violations in the window before last, and in the last."""
    return sum(violations[-2 * window : -window]), sum(violations[-window:])


def rate_is_stable(violations: Sequence[bool], window: int) -> bool:
    """Eq. 5, in whole numbers."""
    earlier, latest = window_counts(violations, window)
    return len(violations) >= 2 * window and 0 < latest < window and abs(latest - earlier) <= 1


def mean_deficit(gaps: Sequence[float], window: int) -> float:
    """How far accuracy was under its floor, on the mean of the last steps. 0 if it was not."""
    return max(float(rounded(fmean(gaps[-window:] or [0.0]))), 0.0)
