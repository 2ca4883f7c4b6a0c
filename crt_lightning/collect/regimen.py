"""The phases that a run goes through, and the conditions under which it asks each problem."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from crt_lightning.base.errors import CRTError
from crt_lightning.core.condition import Condition
from crt_lightning.core.effort import LEVELS_FILE
from crt_lightning.core.problem import Problem
from crt_lightning.grpo.optimizer import learning_rate
from crt_lightning.models.source import Additions
from crt_lightning.settings.run import ModelSettings

ProblemsOf = Callable[[int], Sequence[Problem]]  # by step


@dataclass(frozen=True)
class Dealt:
    """`own` are a step's training problems. The others give those of any step of the run, and its share of any rows
    that are kept for the guard."""

    own: Sequence[Problem]
    of_training: ProblemsOf
    of_guard: ProblemsOf | None


@dataclass(frozen=True)
class Phase:
    """A stretch of steps that draw and learn in one way. This one is GRPO, and lasts until the run ends.

    Its methods count steps from its own first. One that `is_as_served` draws at production's decoding.
    """

    steps: float = math.inf
    title: ClassVar[str] = "GRPO"
    is_rewarded: ClassVar[bool] = True
    is_as_served: ClassVar[bool] = False

    def problems(self, step: int, dealt: Dealt) -> Sequence[Problem]:
        """Those that the policy answers."""
        return dealt.own

    def group_sizes(self, settings: ModelSettings) -> tuple[int, int]:
        """Of the policy and of the reference."""
        return settings.group_size, settings.reference_group_size

    def is_typical(self, step: int) -> bool:
        """Whether the step's time is a guide to that of later ones."""
        return True

    def learning_rate(self, settings: ModelSettings, step: int, last_step: float) -> float:
        return learning_rate(settings.optimizer, step, last_step)


@dataclass(frozen=True)
class Regimen:
    """This one asks as production does, and is GRPO throughout. A method's `regimen` may give a subclass.

    The policy meets every problem under each of `conditions`, and the reference only as production asks it.
    Validation uses `default`. `additions` are what a saved model needs in order to be asked in those ways.
    `opening` has the phases that come before GRPO.
    """

    opening: Sequence[Phase] = ()

    @property
    def conditions(self) -> Sequence[Condition]:
        return [Condition()]

    @property
    def default(self) -> Condition:
        return Condition()

    @property
    def additions(self) -> Additions:
        """If the base is an earlier run's export, that run's levels do not hold of this one."""
        return Additions(files={LEVELS_FILE: None})

    def under(self, condition: Condition, problems: Sequence[Problem]) -> list[Problem]:
        return list(problems)

    def in_every_form(self, problems: Sequence[Problem]) -> list[Problem]:
        """A problem's forms are neighbours, so that they meet in one mini-batch."""
        forms = (self.under(condition, problems) for condition in self.conditions)
        return [each for neighbours in zip(*forms, strict=True) for each in neighbours]

    def added_tokens(self, problem: Problem) -> int:
        """The most that a condition adds to its prompt."""
        return 0

    def phase_at(self, step: int) -> tuple[Phase, int]:
        """With the step's number within it."""
        for phase in self.opening:
            if step <= phase.steps:
                return phase, step
            step -= int(phase.steps)
        return Phase(), step

    def learning_rate(self, settings: ModelSettings, step: int, last_step: float) -> float:
        phase, within = self.phase_at(step)
        return phase.learning_rate(settings, within, min(phase.steps, last_step - (step - within)))

    def restarts_optimizer(self, step: int) -> bool:
        """Another loss has gradients of another size, and their memory could stall this one's for hundreds of steps."""
        return step > 1 and self.phase_at(step)[1] == 1

    def steps_of_grpo(self, steps: float) -> float:
        """In a run of this length."""
        return steps - sum(phase.steps for phase in self.opening)

    def is_as_served(self, steps: int | None) -> bool:
        """Whether every step of such a run draws at production's decoding. None is for one with no end."""
        return self.steps_of_grpo(steps or math.inf) <= 0 and all(phase.is_as_served for phase in self.opening)

    def require_room(self, steps: float) -> None:
        if (lacking := -self.steps_of_grpo(steps)) > 0:
            titles, verb = " and ".join(each.title for each in self.opening), "take" + "s" * (len(self.opening) == 1)
            raise CRTError(f"{titles} {verb} {steps + lacking:.0f} steps, and the whole run has only {steps}")

    def for_trial(self) -> "Regimen":
        """What `check` follows, in a few steps of a model that has learnt nothing."""
        return replace(self, opening=())
