"""What training and evaluation ask of a grader."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol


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


class Grader(Protocol):
    """Judges responses against gold answers. Results come in the order of the input."""

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]: ...

    def check_golds(self, golds: Sequence[str]) -> list[GoldStatus]: ...

    def close(self) -> None:
        """Release any worker processes. A later call starts new ones."""
