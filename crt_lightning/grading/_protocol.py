"""What training and evaluation ask of a grader."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


@dataclass(frozen=True)
class Attempt:
    """One response to be judged. `prompt` is the rendered prompt, whose end may open the reasoning."""

    gold: str
    response: str
    prompt: str = ""


class Verdict(StrEnum):
    """Only `CORRECT` earns reward. The others are kept apart so that a failing grader shows in the logs."""

    CORRECT = "correct"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"
    TIMEOUT = "timeout"
    ERROR = "error"


class GoldStatus(StrEnum):
    """How well a grader understands a gold answer."""

    PARSED = "parsed"
    TEXT = "text"  # matches only the same text
    UNUSABLE = "unusable"  # no response could be graded correct


class Grader(ABC):
    """Judges responses against gold answers. Results come in the order of the input."""

    @abstractmethod
    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]: ...

    def check_golds(self, golds: Sequence[str]) -> list[GoldStatus]:
        return [GoldStatus.PARSED] * len(golds)

    def close(self) -> None:  # noqa: B027  (most graders hold nothing)
        """Release any worker processes. A later call starts new ones."""
