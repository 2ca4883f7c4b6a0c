"""The grader for multiple-choice questions."""

import re
from collections.abc import Sequence

from crt_lightning.grading.answers import last_box, unboxed_answer
from crt_lightning.grading.interface import THINK_TAGS, AfterReasoning, Attempt, GoldStatus, Verdict
from crt_lightning.grading.math.boxes import hedged_values

_STYLING = re.compile(r"\\(?:text\w*|math\w+|mbox|bf|rm|left|right)(?![a-zA-Z])|[{}$*]")
_SPACING = re.compile(r"\\[ ,;!]|\\q?quad|~")
_CHOICE = re.compile(r"(?i)(?:(?:option|choice|answer):?\s+)?[(\[]?(?P<letter>[a-z])(?:[.):\]]+(?P<wording>.*))?", re.S)
_SECOND_CHOICE = re.compile(r"^\s*(?:,|/|or|and)\s*\(?[A-J]\b|(?:,|\bor|\band)\s*\(?[A-J]\)|\s\(?[A-H]\)\s*\(?[A-H]\)")
# A further option in the wording, with X for any that the question offers, and x for the same in lower case.
_FURTHER_CHOICE = (
    r"(?<![\w^_\\])[(\[]X[)\]]|(?<!\S)X(?:[)\]:]|\.\s+\S)|^[^(\[]*[,;]X[)\]]|^\s*[(\[]?x[)\]]"  # its mark
    r"|\b(?i:or|maybe|perhaps|possibly|also)\W+(?:(?i:option|choice)\W+)?X\b(?! [a-z])"  # as an alternative
    r"|^[^\w+]*X(?:\W+(?:and\W+)?X)*[^\w+#]*$|^XX+$"  # nothing but letters
)


class ChoiceGrader(AfterReasoning):
    """Marks a response correct when its last box holds the gold letter, alone or before the option's wording.

    Args:
        allow_unclosed_reasoning: Look for an answer in reasoning that was opened and never closed.
        reasoning_tags: What opens and what closes the reasoning. At the default, the model's own tags count too.
    """

    def __init__(self, allow_unclosed_reasoning: bool = False, reasoning_tags: tuple[str, str] = THINK_TAGS) -> None:
        super().__init__(allow_unclosed_reasoning, reasoning_tags)

    def extract(self, attempt: Attempt) -> str | None:
        text = self._final_part(attempt)
        letters = dict.fromkeys(filter(None, map(_letter, hedged_values(text))))
        return unboxed_answer(attempt, text) or (" or ".join(letters) if len(letters) > 1 else last_box(text))

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return [self._verdict(attempt) for attempt in attempts]

    def check_golds(self, golds: Sequence[str]) -> list[GoldStatus]:
        return [GoldStatus.PARSED if _letter(gold) else GoldStatus.UNUSABLE for gold in golds]

    def _verdict(self, attempt: Attempt) -> Verdict:
        box = self.extract(attempt)
        if box is None:
            return Verdict.NO_ANSWER
        gold = _letter(attempt.gold)
        is_right = gold and (
            (_letter(box) == gold and not names_further_options(attempt, box, gold))
            or names_listed_option(attempt, box, gold)
        )
        return Verdict.CORRECT if is_right else Verdict.WRONG


def names_listed_option(attempt: Attempt, answer: str, letter: str) -> bool:
    """Whether the answer is this letter, with the wording that the problem lists for it on a line of its own."""
    if not re.fullmatch("[A-Z]", letter) or (_choice(answer)[0] or "").upper() != letter:
        return False
    lines = re.findall(rf"(?m)^\(?{letter}[.)] .*", f"{attempt.question}\n{attempt.prompt}")
    return _bare(answer) in map(_bare, lines)


def _bare(text: str) -> str:
    return re.sub(r"\W", "", _SPACING.sub("", _STYLING.sub("", text))).lower()


def _choice(text: str) -> tuple[str | None, str]:
    """The letter that it begins with, as written, and the wording after that."""
    found = _CHOICE.fullmatch(_SPACING.sub(" ", _STYLING.sub("", text)).strip())
    return (found["letter"], found["wording"] or "") if found else (None, "")


def _letter(text: str) -> str | None:
    letter, wording = _choice(text)
    return letter.upper() if letter and not _SECOND_CHOICE.search(wording) else None


def names_further_options(attempt: Attempt, answer: str, letter: str) -> bool:
    """A response is read more strictly than a gold answer, since it gains by naming several options."""
    listed = re.findall(r"(?<!\S)\(?([A-J])[.):]\s", f"{attempt.question}\n{attempt.prompt}")
    others = "".join(sorted({*"ABCDE", *listed} - {letter}))
    pattern = re.sub(
        r"(?<![a-z])[Xx]", lambda mark: f"[{others if mark[0] == 'X' else others.lower()}]", _FURTHER_CHOICE
    )
    return bool(re.search(pattern, _choice(answer)[1]))
