"""Guards scores other than accuracy, such as a format or a language, against the reference's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from crt_lightning.base.arguments import Remembered
from crt_lightning.base.errors import Outage, require
from crt_lightning.base.ranks import in_shares
from crt_lightning.callbacks.crt import RectificationController, score_gap
from crt_lightning.callbacks.reward import attached, needed_by
from crt_lightning.grading import Attempt
from crt_lightning.grading.functions import Function, UserFunction
from crt_lightning.grading.interface import attempt_at
from crt_lightning.grading.outages import Patience
from crt_lightning.rollouts import Rollouts
from crt_lightning.run.job import job_of


class Constraints(Remembered, Callback):
    """Guards further scores against the reference's, as the controller guards accuracy.

    When a score's mean is under the reference's, it is the step's reward, unless accuracy is behind too.
    Scores that are behind at the same time take turns.

    Args:
        scores: By name, functions that score a response, higher being better. They are named and called as a
            Verifier's function is, but in the trainer's own process.
        margins: By name, how far a mean may fall under the reference's. The default is 0.
        chat: Whether a TRL-style function gets messages or text. By default messages, unless the row's prompt is text.
    """

    def __init__(
        self, scores: dict[str, Function], margins: dict[str, float] | None = None, chat: bool | None = None
    ) -> None:
        self.margins = dict.fromkeys(scores, 0.0) | (margins or {})
        require(scores, "Constraints: give at least one of scores")
        require(len(self.margins) == len(scores), f"Constraints: margins can name only {', '.join(scores)}")
        self.functions = {name: UserFunction(function, chat) for name, function in scores.items()}
        self._turns = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(len(attached(trainer, Constraints)) == 1, "trainer.callbacks: put all the scores in one Constraints")
        needed_by(self, trainer, RectificationController).slots.further_reward.claim(self, self._reward)
        self._patience = Patience(job_of(trainer).settings.model.grader_patience)

    def state_dict(self) -> dict[str, Any]:
        return {"turns": self._turns}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._turns = state_dict["turns"]

    def _reward(self, batch: Rollouts, is_free: bool) -> Tensor | None:
        """A score that is behind, if accuracy has left the step free for one."""
        behind = []
        for name, function in sorted(self.functions.items()):
            policy, reference = (_scores(function, each, self._patience) for each in (batch, batch.reference))
            gap = score_gap(policy, reference, self.margins[name])
            figures = {"policy": policy.mean().item(), "reference": reference.mean().item(), "gap": float(gap)}
            batch.metrics |= {f"constraints/{name}/{kind}": value for kind, value in figures.items()}
            if gap > 0 and is_free:
                behind.append(policy)
        batch.metrics["constraints/rectifying"] = int(bool(behind))
        self._turns += bool(behind)
        return behind[self._turns % len(behind)] if behind else None


def _scores(function: UserFunction, rollouts: Rollouts, patience: Patience) -> Tensor:
    groups = zip(rollouts.problems, rollouts.responses, strict=True)
    attempts = [
        attempt_at(problem, each.text, each.token_ids.numpy(), each.transcript)
        for problem, group in groups
        for each in group
    ]

    def score(share: Sequence[Attempt]) -> list[float | None]:
        scores = function.scores(share)
        if not all(score is not None and math.isfinite(score) for score in scores):
            raise Outage(f"Constraints: {function.name} must give every response a finite score")
        return scores

    scores = in_shares(lambda share: patience.run(lambda: score(share)), attempts)
    return torch.tensor(scores, dtype=torch.float64).view_as(rollouts.lengths)
