"""Grading with no gold answers: the original model answers first, and what it says stands in for the gold.

Its responses for that purpose are drawn apart from those that the guard compares the policy with. So neither model is
ever graded against itself, and the two are held to exactly the same pseudo-label.
"""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from crt_lightning.base.errors import require
from crt_lightning.core.measure import Measure
from crt_lightning.grading.code.grader import CodeGrader
from crt_lightning.grading.interface import THINK_TAGS, Attempt, GoldStatus, Grader, Verdict
from crt_lightning.grading.math.grader import MathGrader

# The column in which a row from a log has the reply that was given at the time.
LOGGED_REPLY = "logged_reply"


@dataclass(frozen=True)
class PseudoLabel:
    """What stands in for one problem's gold answer. One that `has_no_majority` is not trained on."""

    answer: str
    has_no_majority: bool


class Comparing(Grader):
    """`grade` finds the pseudo-label in each attempt's `gold`.

    It is made of `panel_size` responses, which are drawn at `temperature`, or as served if that is None.
    """

    gold_form = "any"
    measure: Measure
    panel_size = 1
    temperature: float | None = None
    use_logged_reply = False

    @abstractmethod
    def pseudo_labels(self, panels: Sequence[Sequence[Attempt]]) -> list[PseudoLabel]:
        """Each panel has the original model's responses to one problem. One that was cut off is empty."""

    def check(self) -> None:
        """Raise before any work is done if training could exploit this grader."""

    def take_counts(self) -> dict[str, int]:
        """Of any calls that are paid for, since this was last asked."""
        return {}

    def logged_replies(self, columns: Mapping[str, Any]) -> list[str]:
        reply = columns.get(LOGGED_REPLY) if self.use_logged_reply else None
        return [reply] if isinstance(reply, str) and reply.strip() else []


class ReferenceVote(Comparing):
    """Accepts a response that agrees with the original model's majority answer. See docs/grading.md.

    Args:
        grader: Finds each answer and says which are the same. null is MathGrader.
        votes: The original model's responses to each problem that vote.
        temperature: At which they are drawn. null is that of the responses that they judge.
        use_logged_reply: A log's own reply is one of the votes. Set it only if the log came from this model.
    """

    measure = Measure("agreement")

    def __init__(
        self,
        grader: Grader | None = None,
        votes: int = 5,
        temperature: float | None = 0.6,
        use_logged_reply: bool = False,
    ) -> None:
        self.grader = inner = MathGrader() if grader is None else grader
        require(isinstance(votes, int) and votes >= 1, "ReferenceVote: votes must be at least 1")
        require(
            temperature is None or 0 < temperature < math.inf, "ReferenceVote: temperature must be above 0, or null"
        )
        require(
            reads_short_answers(inner),
            f"ReferenceVote needs a grader that extracts an answer and compares two, which {type(inner).__name__} "
            "does not. Take MathGrader, ChoiceGrader, ExactGrader or JsonGrader, or for free text use PairwiseJudge",
        )
        self._remember(grader=inner)
        self.panel_size, self.temperature, self.use_logged_reply = votes, temperature, use_logged_reply
        self.failures, self.max_error_share = inner.failures, inner.max_error_share
        self.reasoning_tags = getattr(inner, "reasoning_tags", THINK_TAGS)

    def pseudo_labels(self, panels: Sequence[Sequence[Attempt]]) -> list[PseudoLabel]:
        """The answer that most votes agree with, or the first such. A majority is over half of all votes."""
        found = [list(dict.fromkeys(filter(None, map(self.extract, panel)))) for panel in panels]
        distinct = list({answer for answers in found for answer in answers})
        is_usable = dict(zip(distinct, self.grader.check_golds(distinct), strict=True))
        found = [[each for each in answers if is_usable[each] is not GoldStatus.UNUSABLE] for answers in found]
        ballots = [
            (place, replace(vote, gold=answer))
            for place, panel in enumerate(panels)
            for answer, vote in product(found[place], panel)
        ]
        support: list[Counter[str]] = [Counter() for _ in panels]
        for (place, vote), verdict in zip(ballots, self.grader.grade([vote for _, vote in ballots]), strict=True):
            support[place][vote.gold] += verdict is Verdict.CORRECT
        winners = (max((+counts).items(), key=lambda each: each[1], default=("", 0)) for counts in support)
        return [
            PseudoLabel(answer, 2 * count <= len(panel)) for (answer, count), panel in zip(winners, panels, strict=True)
        ]

    def extract(self, attempt: Attempt) -> str | None:
        return self.grader.extract(attempt)

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        verdicts = iter(self.grader.grade([attempt for attempt in attempts if attempt.gold]))
        return [next(verdicts) if each.gold else without_pseudo_label(self.extract(each)) for each in attempts]

    def close(self) -> None:
        self.grader.close()


def reads_short_answers(grader: Grader) -> bool:
    """Whether it finds one in a response by itself, and judges nothing else."""
    can_extract = getattr(type(grader), "extract", Grader.extract) is not Grader.extract
    return can_extract and not isinstance(grader, CodeGrader | Comparing) and not hasattr(grader, "graders")


def without_pseudo_label(answer: str | None) -> Verdict:
    """Where the original gave no answer, no model's can pass."""
    return Verdict.WRONG if answer else Verdict.NO_ANSWER
