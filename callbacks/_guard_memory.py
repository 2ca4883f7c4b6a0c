from dataclasses import asdict
from statistics import NormalDist
from typing import Any

from lightning import Callback, LightningModule, Trainer

from crt_lightning._errors import require
from crt_lightning.callbacks._controller import RectificationController
from crt_lightning.callbacks._evidence import Evidence
from crt_lightning.callbacks._lookup import needed_by
from crt_lightning.rollouts import Rollouts


class GuardMemory(Callback):
    """Makes the controller judge accuracy over recent steps, not on one batch, and in Stage II as well.

    A deficit then keeps the accuracy reward on until it has been repaid.

    Args:
        decay: The weight that the evidence keeps from one step to the next. 0 judges each batch alone.
        confidence: How sure the guard must be that accuracy holds, by its standard error. 0.5 goes by the estimate.
    """

    def __init__(self, decay: float = 0.8, confidence: float = 0.5) -> None:
        require(0 <= decay <= 1, "GuardMemory: decay must be from 0 to 1")
        require(0 < confidence < 1, "GuardMemory: confidence must be above 0 and below 1")
        self.decay, self.confidence = decay, confidence
        self._evidence = Evidence()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        needed_by(self, trainer, RectificationController)._shortfall = self._shortfall

    def on_stage_switch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evidence = Evidence()  # it was about another reference

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._evidence)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._evidence = Evidence(**state_dict)

    def _shortfall(self, batch: Rollouts) -> float:
        differences = batch.correct.double().mean(1) - batch.reference.correct.double().mean(1)
        evidence = self._evidence = self._evidence.updated(differences, self.decay)
        batch.metrics |= {"guard/difference": evidence.mean, "guard/standard_error": evidence.standard_error}
        return NormalDist().inv_cdf(self.confidence) * evidence.standard_error - evidence.mean
