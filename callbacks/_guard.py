from dataclasses import astuple
from statistics import NormalDist
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from crt_lightning._errors import require
from crt_lightning._records.rows import short_columns
from crt_lightning.callbacks._controller import RectificationController
from crt_lightning.callbacks._evidence import Evidence
from crt_lightning.callbacks._lookup import needed_by
from crt_lightning.callbacks._rules import GAP_DECIMALS
from crt_lightning.rollouts import Problem, Rollouts

_MEASURED = "success_rate"
_MOST_SLICES_LOGGED = 16


class Guard(Callback):
    """Guards accuracy on each slice of the problems, and over many steps, in place of the controller's batch mean.

    A slice that is behind the reference gets the accuracy reward, while the rest of the step goes on as usual.

    Args:
        by: What to slice by: source, a data column, or success_rate for difficulty as the policy meets it.
            null is one slice.
        memory: The weight that a slice's evidence keeps from one step to the next. 0 judges each batch alone.
        confidence: How sure the guard must be that a slice is not behind. 0.5 goes by the estimate alone.
    """

    def __init__(self, by: str | None = _MEASURED, memory: float = 0.8, confidence: float = 0.5) -> None:
        require(0 <= memory <= 1, "Guard: memory must be from 0 to 1")
        require(0 < confidence < 1, "Guard: confidence must be above 0 and below 1")
        self.by, self.memory, self.confidence = by, memory, confidence
        self._evidence: dict[str, Evidence] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        needed_by(self, trainer, RectificationController)._guard = self._shortfalls

    def on_stage_switch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evidence = {}  # it was about another reference

    def state_dict(self) -> dict[str, Any]:
        return {name: list(astuple(evidence)) for name, evidence in self._evidence.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._evidence = {name: Evidence(*sums) for name, sums in state_dict.items()}

    def _shortfalls(self, batch: Rollouts) -> list[float]:
        """For each problem, how far its slice's accuracy may be under the reference's."""
        names, accuracies = self._sliced(batch)
        differences = accuracies - batch.reference.correct.double().mean(1)
        caution, shortfalls = NormalDist().inv_cdf(self.confidence), {}
        for name in dict.fromkeys([*self._evidence, *names]):
            own = differences[torch.tensor([name == other for other in names])]
            evidence = self._evidence[name] = self._evidence.get(name, Evidence()).updated(own, self.memory)
            if len(own):
                shortfalls[name] = round(caution * evidence.standard_error - evidence.mean, GAP_DECIMALS)
        if len(self._evidence) <= _MOST_SLICES_LOGGED:
            batch.metrics |= {f"guard/shortfall/{name}": shortfall for name, shortfall in shortfalls.items()}
        return [shortfalls[name] for name in names]

    def _sliced(self, batch: Rollouts) -> tuple[list[str], Tensor]:
        """Each problem's slice, and the policy's accuracy on it."""
        correct = batch.correct.double()
        if self.by != _MEASURED:
            return [self._label(problem) for problem in batch.problems], correct.mean(1)
        # Problems picked for bad luck would look behind on the same samples, so the comparison has the other half.
        picking, compared = correct.tensor_split(2, dim=1)
        names = ["easy" if rate == 1 else "medium" if rate > 0.5 else "hard" for rate in picking.mean(1).tolist()]
        return names, compared.mean(1)

    def _label(self, problem: Problem) -> str:
        if self.by is None:
            return "all"
        labels = short_columns(problem.columns) | {"source": problem.source}
        require(self.by in labels, f"Guard: a problem has no column {self.by!r}. It has {', '.join(labels)}")
        return labels[self.by]
