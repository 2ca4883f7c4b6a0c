"""Where an evaluation's replies come from: a sampler in this process (local.py), or a server (endpoint.py)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from crt_lightning.base.errors import require
from crt_lightning.core.condition import Condition
from crt_lightning.core.effort import Level
from crt_lightning.data.trained import TrainedQuestions
from crt_lightning.evaluation.graded import Drawn
from crt_lightning.evaluation.tasks import Task
from crt_lightning.results.store import ModelFolder

# Grades and stores a batch. It holds either the next questions' replies, or new ones for stored requests that failed.
Save = Callable[[Sequence[Drawn]], None]


@dataclass(frozen=True)
class Subject:
    """A model to evaluate. `model` is the name by which it is loaded or served.

    `trained` recognises the questions that it was trained on. The other fields are as in `ModelDescription`.
    """

    model: str
    folder: ModelFolder
    name: str
    step: int | None = None
    is_base: bool = False
    condition: Condition = Condition()
    place: int | None = None
    level: Level | None = None
    trained: TrainedQuestions = field(default_factory=TrainedQuestions)

    @property
    def label(self) -> str:
        return self.condition.label(self.name, self.step)


@dataclass(frozen=True)
class Identity:
    """The part of a `ModelDescription` that only the source of its replies knows."""

    weights: str
    location: str
    dtype: str | None = None
    context_length: int | None = None


class ReplySource(ABC):
    """For each subject, the evaluator calls `identify`, then `prepare`, and then `draw` for each task.

    Every rank makes those three calls. `provenance` goes into each benchmark's stored settings.
    `seconds_drawing` leaves out the loading of models, and is counted only where they are sampled here.
    """

    provenance: dict[str, Any]
    seconds_drawing = 0.0

    @abstractmethod
    def obstacle_to(self, condition: Condition, task: Task) -> str | None:
        """Why this condition cannot be tried here, if it cannot."""

    def try_out(self, subject: Subject, task: Task) -> None:
        """Raise for what would stop this model, before anything is written."""
        obstacle = subject.condition.cuts_thinking and self.obstacle_to(subject.condition, task)
        require(not obstacle, f"--thinking_budget: {obstacle}")

    def task_for(self, subject: Subject, task: Task) -> Task:
        """The task with the prompts that this subject is sent."""
        return task.under(subject.condition)

    @abstractmethod
    def identify(self, subject: Subject, tasks: Sequence[Task]) -> Identity: ...

    @abstractmethod
    def prepare(self, subject: Subject, identity: Identity, is_complete: bool) -> None:
        """Get ready to draw. If it `is_complete`, every question has stored responses."""

    @abstractmethod
    def draw(self, subject: Subject, task: Task, done: int, save: Save) -> int:
        """Save the replies to all but the first `done` questions. Return how many questions needed new ones."""
