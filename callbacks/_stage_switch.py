from typing import Any, cast

from lightning import Callback, LightningModule, Trainer

from crt_lightning._console import say, warn
from crt_lightning._errors import require
from crt_lightning.callbacks._controller import DEFAULT_WINDOW, RectificationController
from crt_lightning.callbacks._freeze_length_stats import FreezeLengthStats
from crt_lightning.callbacks._lookup import attached, needed_by
from crt_lightning.callbacks._rules import rate_is_stable, window_counts
from crt_lightning.module import GRPOModule


class StageSwitch(Callback):
    """Begins Stage II once the violation rate has settled between 0 and 1 (Eq. 5).

    The policy then becomes the frozen reference, and every callback that defines
    `on_stage_switch(trainer, pl_module)` is told.

    Args:
        window: Steps over which the rate is taken. The earliest switch comes after twice as many.
        at_latest: Switch after this step even if the rate has not settled.
    """

    def __init__(self, window: int = DEFAULT_WINDOW, at_latest: int | None = None) -> None:
        require(window >= 2, "StageSwitch: window must be at least 2, or no rate lies between 0 and 1")
        require(at_latest is None or at_latest >= 1, "StageSwitch: at_latest must be at least 1, or null")
        self.window, self.at_latest = window, at_latest
        self.switched_after: int | None = None
        self.forced = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(len(attached(trainer, StageSwitch)) == 1, "trainer.callbacks: there can be only one StageSwitch")
        self._controller = needed_by(self, trainer, RectificationController)
        self._controller._rate_window = self.window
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
        stable = rate_is_stable(self._controller.violations, self.window)
        if not stable and (self.at_latest is None or trainer.global_step < self.at_latest):
            return
        self.switched_after, self.forced = trainer.global_step, not stable
        why = f"forced by at_latest. Eq. 5 had not fired: {self._state_of_rule()}" if self.forced else self._by_rule()
        say(f"Switching to Stage II after step {self.switched_after}, {why}. This policy is now the reference.")
        cast(GRPOModule, pl_module).freeze_reference()
        for callback in attached(trainer, Callback):
            if hasattr(callback, "on_stage_switch"):
                callback.on_stage_switch(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.switched_after is None:
            say(f"The run ended in Stage I. Eq. 5 had not fired: {self._state_of_rule()}.")
        elif self.switched_after == trainer.global_step:
            say("The run ended in Stage I: the switch came after its last step.")

    def state_dict(self) -> dict[str, Any]:
        return {"switched_after": self.switched_after, "forced": self.forced}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.switched_after, self.forced = state_dict["switched_after"], state_dict["forced"]

    def _by_rule(self) -> str:
        return f"by Eq. 5: the violation rate has settled, at {self._counts()}"

    def _state_of_rule(self) -> str:
        violations = self._controller.violations
        if len(violations) < 2 * self.window:
            return f"it needs {2 * self.window} steps (twice the window) and had {len(violations)}"
        latest = window_counts(violations, self.window)[1]
        if latest == 0:
            return f"accuracy held in all of the last {self.window} steps, so there may be more length to cut"
        if latest == self.window:
            return f"accuracy was under the reference's in all of the last {self.window} steps"
        return f"the violation rate was still moving, at {self._counts()}"

    def _counts(self) -> str:
        earlier, latest = window_counts(self._controller.violations, self.window)
        return f"{latest} in the last {self.window} steps and {earlier} in the {self.window} before"
