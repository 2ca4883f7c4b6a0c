"""What training and evaluation ask of a grader, and the base of those that look for an answer after the reasoning."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from crt_lightning.base.arguments import Remembered
from crt_lightning.base.errors import require
from crt_lightning.core.calls import ResponseTemplate
from crt_lightning.core.problem import Problem
from crt_lightning.core.transcript import Transcript

THINK_TAGS = ("<think>", "</think>")
# A grader's share of failures is taken over at least this many responses.
_FEWEST_CALLS_JUDGED = 64


@dataclass(frozen=True)
class Attempt:
    """One response to be judged. `prompt` is the rendered prompt, whose end may open the reasoning.

    `columns` is the problem's data row, and `messages` are the chat that the response continues.
    `reasoning_tags` are the model's own, where its chat template shows them, and its `response_template` reads its
    calls to `tools`. In an episode, `response` is the last turn of the `transcript`.
    """

    gold: str
    response: str
    prompt: str = ""
    question: str = ""
    source: str = ""
    columns: dict[str, Any] = field(default_factory=dict)
    token_ids: Iterable[int] = ()
    messages: Sequence[dict[str, Any]] = ()
    reasoning_tags: tuple[str, str] | None = None
    tools: Sequence[dict[str, Any]] = ()
    response_template: ResponseTemplate | None = None
    transcript: Transcript | None = None


def attempt_at(
    problem: Problem, response: str, token_ids: Iterable[int] = (), transcript: Transcript | None = None
) -> Attempt:
    """An endpoint gives no token ids."""
    texts = problem.gold, response, problem.prompt, problem.question, problem.source
    of_tools = problem.tools, problem.response_template, transcript
    return Attempt(*texts, problem.columns, token_ids, problem.messages, problem.reasoning_tags, *of_tools)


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


class Grader(Remembered, ABC):
    """Judges responses against gold answers. Results come in the order of the input.

    `gold_form` says what it wants of a row's answer column: the final_answer of what may be a worked solution, the
    text as it stands, a json value, or any value or none.

    A batch is not used if `grade` raises, or if over `max_error_share` of its verdicts are among `failures`.
    """

    gold_form: Literal["final_answer", "text", "json", "any"] = "final_answer"
    failures: tuple[Verdict, ...] = (Verdict.TIMEOUT, Verdict.ERROR)
    max_error_share: float = 0.25

    @abstractmethod
    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]: ...

    def check_golds(self, golds: Sequence[str]) -> list[GoldStatus]:
        return [GoldStatus.PARSED] * len(golds)

    def extract(self, attempt: Attempt) -> str | None:
        """The part of the response that is judged, for `grade` to show."""
        return None

    def for_source(self, source: str) -> "Grader":
        """The grader that judges this source's problems."""
        return self

    def close(self) -> None:
        """Release any worker processes. A later call starts new ones."""


class AfterReasoning(Grader):
    """The base of the graders that look for an answer only after the reasoning."""

    def __init__(self, allow_unclosed_reasoning: bool, reasoning_tags: tuple[str, str]) -> None:
        require(
            len(set(reasoning_tags) - {""}) == 2, "reasoning_tags must be two different tags, the opening one first"
        )
        self.allow_unclosed_reasoning, self.reasoning_tags = allow_unclosed_reasoning, reasoning_tags

    def _final_part(self, attempt: Attempt) -> str:
        """What follows the last closing tag, or the whole of a response that has none."""
        chosen, text = chosen_tags(self), attempt.response
        # A model with tags of its own still writes <think> when a prompt asks for it.
        for opening, closing in (
            [chosen] if chosen else dict.fromkeys([attempt.reasoning_tags or THINK_TAGS, THINK_TAGS])
        ):
            _, closed, text = text.rpartition(closing)
            # Only the prompt's end counts, since a system prompt may mention the tags.
            is_open = opening in text or (attempt.prompt.rstrip().endswith(opening) and not closed)
            if is_open and not self.allow_unclosed_reasoning:
                return ""
            text = _without_header(text, closing)
        return text


def chosen_tags(grader: Grader) -> tuple[str, str] | None:
    """Its reasoning_tags if the user has changed them. They then take the place of the model's own."""
    opening, closing = getattr(grader, "reasoning_tags", THINK_TAGS)
    return None if (opening, closing) == THINK_TAGS else (opening, closing)


def _without_header(text: str, closing: str) -> str:
    """A closing of several tags ends with the answer's header, which a response with no reasoning has too."""
    endings = (closing[place:] for place in range(1, len(closing)) if closing[place] == "<")
    return text.removeprefix(next(filter(text.startswith, endings), ""))


def recent_failures(earlier: list[bool], failed: list[bool]) -> list[bool]:
    """This batch's, and as many of the earlier ones as a share must be taken over."""
    return [*earlier, *failed][-max(len(failed), _FEWEST_CALLS_JUDGED) :]


def exceeds_share(failures: int, calls: int, share: float) -> bool:
    return failures > share * max(calls, _FEWEST_CALLS_JUDGED)
