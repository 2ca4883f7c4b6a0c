"""Ends a run of `crt_steady` once nothing more is being gained."""

import math
from statistics import fmean, variance
from typing import Any

from lightning import Callback, LightningModule, Trainer

from crt_lightning.base.console import say
from crt_lightning.base.errors import require
from crt_lightning.callbacks.crt_steady import AccuracyGuard, TokenPrice
from crt_lightning.callbacks.reward import needed_by
from crt_lightning.callbacks.steering import HIGHEST_PRICE, LOWEST_PRICE
from crt_lightning.rollouts import Rollouts

_LEAST_GAIN = 0.02  # of the length, from one half of the window to the other
_NEAR_A_BOUND = 1.25  # as a ratio of prices


class Plateau(Callback):
    """Ends the run when the price has stayed at a bound and responses have stopped getting shorter.

    Between its bounds the guard is still trading length against accuracy, and needs the falling rate to settle.

    Args:
        window: The steps over which that must hold.
    """

    def __init__(self, window: int = 50) -> None:
        require(window >= 4, "Plateau: window must be at least 4")
        self.window = window
        self._prices: list[float] = []
        self._ratios: list[float] = []  # of the policy's cost to the reference's

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        needed_by(self, trainer, AccuracyGuard)
        self._reward = needed_by(self, trainer, TokenPrice)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The run may have been killed between its last checkpoint and its end."""
        self._end_if_due(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Rollouts, *__: Any
    ) -> None:
        if batch.updates:  # a phase before GRPO
            return
        self._prices = [*self._prices, batch.metrics["steady/price"]][-self.window :]
        self._ratios = [*self._ratios, self._reward.cost_ratio(batch.unseen)][-self.window :]
        self._end_if_due(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"prices": self._prices, "ratios": self._ratios}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._prices, self._ratios = list(state_dict["prices"]), list(state_dict["ratios"])

    def _end_if_due(self, trainer: Trainer) -> None:
        if len(self._prices) == self.window and (reason := why_finished(self._prices, self._ratios)):
            say(f"Ending early, since in the last {self.window} steps {reason}.")
            trainer.should_stop = True


def why_finished(prices: list[float], ratios: list[float]) -> str | None:
    """A fall in length that the noise could hide counts as a gain."""
    earlier, later = ratios[: len(ratios) // 2], ratios[len(ratios) // 2 :]
    error = math.sqrt(variance(earlier) / len(earlier) + variance(later) / len(later))
    if fmean(earlier) - fmean(later) + error >= _LEAST_GAIN * fmean(earlier):
        return None
    if fmean(prices) >= HIGHEST_PRICE / _NEAR_A_BOUND:
        return "even the highest price made responses no shorter"
    if fmean(prices) <= LOWEST_PRICE * _NEAR_A_BOUND and fmean(later) >= 1:
        return "the guard could spare no tokens"
    return None
