"""Watches for accuracy that falls far and stays there, whatever the method and whatever the cause."""

import math
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from lightning import LightningModule, Trainer

from crt_lightning.base.console import warn
from crt_lightning.callbacks.upkeep import Upkeep
from crt_lightning.rollouts import Rollouts

_WINDOW = 5
_FAR = 0.1  # or half of the usual accuracy, if that is less
_STEPS_BETWEEN_WARNINGS = 10


@dataclass
class Record:
    """`usual` is the reference's mean accuracy over the `usual_steps` in which accuracy held.

    The past counts, since a grader that marks everything wrong brings the reference down too.
    """

    usual: float = 0.0
    usual_steps: int = 0
    recent: list[float] = field(default_factory=list)  # the policy's accuracy in the last steps
    holds: bool = True
    collapsed_at: int | None = None
    last_held: int | None = None  # the step of a checkpoint

    def is_under(self, share: float, errors: float, steps: int, problems: int, epsilon: float) -> bool:
        """Whether the last steps are under the floor by this share of a collapse, and by so many standard errors."""
        if not self.usual_steps:
            return False
        latest = self.recent[-steps:]
        pooled = (self.usual + fmean(latest)) / 2
        error = math.sqrt(pooled * (1 - pooled) * (1 / len(latest) + 1 / self.usual_steps) / problems)
        return self.usual - epsilon - fmean(latest) > max(share * min(_FAR, self.usual / 2), errors * error)

    def add(self, step: int, accuracy: float, reference: float | None, problems: int, epsilon: float) -> None:
        """A method that draws no reference is held to its own first step."""
        self.recent = [*self.recent, accuracy][-_WINDOW:]
        self.holds = not any(self.is_under(0.5, 2, steps, problems, epsilon) for steps in (1, _WINDOW))
        if self.holds:
            self.collapsed_at = None
        elif len(self.recent) == _WINDOW and self.is_under(1, 3, _WINDOW, problems, epsilon):
            self.collapsed_at = self.collapsed_at or step
        if reference is None and not self.usual_steps:
            reference = accuracy
        if reference is not None and (self.holds or reference > self.usual):
            self.usual_steps += 1
            self.usual += (reference - self.usual) / self.usual_steps


class CollapseWatch(Upkeep):
    """Warns of a collapse, and names the last checkpoint at which accuracy held, which `Checkpoints` then keeps."""

    def __init__(self) -> None:
        self.record = Record()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Rollouts, *__: Any
    ) -> None:
        # The model is still learning to read its prompts, or nothing could be graded.
        if not (batch.is_rewarded or batch.updates):
            return
        step, role = trainer.global_step, "served_" if "served_reference/accuracy" in batch.metrics else ""
        policy, default = batch.served if role else batch, self.job.regimen.default
        watched = [place for place, problem in enumerate(policy.problems) if problem.condition == default]
        accuracy = policy.correct[watched].double().mean().item()
        reference = batch.metrics.get(f"{role}reference/accuracy")
        self.record.add(step, accuracy, reference, len(watched), self.job.max_loss)
        # This step's responses came from the weights of the step before.
        if self.record.holds and self.run.checkpoint(step - 1).is_dir():
            self.record = replace(self.record, last_held=step - 1)
        if self.record.collapsed_at and (step - self.record.collapsed_at) % _STEPS_BETWEEN_WARNINGS == 0:
            self.warn()

    def warn(self) -> None:
        record = self.record
        remedy = "No checkpoint is known to be from before it"
        if record.last_held and self.run.checkpoint(record.last_held).is_dir():
            remedy = f"The last checkpoint at which it held is kept: {self.run.checkpoint(record.last_held)}"
        warn(
            f"{self.job.measure.upper()} HAS COLLAPSED. It was {fmean(record.recent):.1%} in the last {_WINDOW} "
            f"steps, where the reference's has been {record.usual:.1%}. Look at the grader, the learning rate and the "
            f"responses in samples/.\n{remedy}"
        )

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.record)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Accuracy by another grader is no measure for this one's.
        self.record = Record(last_held=state_dict["last_held"]) if self.job.regrade else Record(**state_dict)
