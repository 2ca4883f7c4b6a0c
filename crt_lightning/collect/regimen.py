"""The conditions under which a run asks each problem, and the rate at which it learns."""

from collections.abc import Sequence

from crt_lightning.core.condition import Condition
from crt_lightning.core.effort import LEVELS_FILE
from crt_lightning.core.problem import Problem
from crt_lightning.grpo.optimizer import learning_rate
from crt_lightning.models.source import Additions
from crt_lightning.settings.run import ModelSettings
from crt_lightning.settings.update import OptimizerSettings


class Regimen:
    """This one asks as production does, and rewards every step. A method's `regimen` may give a subclass.

    The policy meets every problem under each of `conditions`, and the reference only as production asks it.
    Validation uses `default`. `additions` are what a saved model needs in order to be asked in those ways.
    """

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

    def group_sizes(self, step: int, settings: ModelSettings) -> tuple[int, int]:
        """Of the policy and of the reference."""
        return settings.group_size, settings.reference_group_size

    def is_rewarded(self, step: int) -> bool:
        return True

    def learning_rate(self, settings: OptimizerSettings, step: int, last_step: float) -> float:
        return learning_rate(settings, step, last_step)

    def restarts_optimizer(self, step: int) -> bool:
        return False

    def require_room(self, steps: float) -> None:
        """Refuse a run that is too short for it."""

    def for_trial(self) -> "Regimen":
        """What `check` follows, in a few steps of a model that has learnt nothing."""
        return self
