"""The grader for answers that are plain text."""

import re
import unicodedata
from collections.abc import Sequence

from crt_lightning.grading.answers import last_box
from crt_lightning.grading.interface import THINK_TAGS, AfterReasoning, Attempt, Verdict

_IN_TEXT_COMMAND = re.compile(r"\\text(?:bf|rm|tt)?\{([^{}]*)\}")


class ExactGrader(AfterReasoning):
    """Marks a response correct when its answer is the gold answer's text, but for the amount of white space.

    The answer is in the last box, or else in the last <answer> tags, or else is all that follows the reasoning.

    Args:
        ignore_case: Take capital and small letters as the same.
        allow_unclosed_reasoning: Look for an answer in reasoning that was opened and never closed.
        reasoning_tags: What opens and what closes the reasoning. At the default, the model's own tags count too.
    """

    gold_form = "text"

    def __init__(
        self,
        ignore_case: bool = False,
        allow_unclosed_reasoning: bool = False,
        reasoning_tags: tuple[str, str] = THINK_TAGS,
    ) -> None:
        super().__init__(allow_unclosed_reasoning, reasoning_tags)
        self.ignore_case = ignore_case

    def extract(self, attempt: Attempt) -> str | None:
        text = self._final_part(attempt)
        if (boxed := last_box(text)) is not None:
            return wrapped[1] if (wrapped := _IN_TEXT_COMMAND.fullmatch(boxed)) else boxed
        return text.rpartition("<answer>")[2].partition("</answer>")[0].strip() or None

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return [self._verdict(self.extract(attempt), attempt.gold) for attempt in attempts]

    def _verdict(self, answer: str | None, gold: str) -> Verdict:
        if answer is None:
            return Verdict.NO_ANSWER
        return Verdict.CORRECT if self._words(answer) == self._words(gold) else Verdict.WRONG

    def _words(self, text: str) -> list[str]:
        return unicodedata.normalize("NFC", text.casefold() if self.ignore_case else text).split()
