"""The grader for problems whose answer is a number, an expression or a few words."""

import os
from collections.abc import Callable, Sequence
from typing import Literal, NoReturn

from crt_lightning.base.errors import require
from crt_lightning.grading.answers import gold_answer, last_number, unboxed_answer
from crt_lightning.grading.choice import names_further_options, names_listed_option
from crt_lightning.grading.interface import THINK_TAGS, AfterReasoning, Attempt, GoldStatus, Verdict
from crt_lightning.grading.math.boxes import boxed_answer
from crt_lightning.grading.math.compare import is_correct, is_understood
from crt_lightning.grading.workers.pool import Failure, WorkerPool, require_limits

_Outcomes = dict[tuple[str, ...], bool | Failure]

_SYMBOLIC = f"{__package__}.symbolic"
_ANSWER_FORMATS = ("boxed", "last_number")
_VERDICTS = {
    True: Verdict.CORRECT,
    False: Verdict.WRONG,
    Failure.TIMEOUT: Verdict.TIMEOUT,
    Failure.ERROR: Verdict.ERROR,
}


class MathGrader(AfterReasoning):
    """Marks a response correct when its final answer has exactly the value of the gold answer.

    Args:
        answer_format: Where the answer is. "boxed" takes the last box after the reasoning, or the answer line of a
            prompt that asks for one in place of a box. "last_number" falls back on the last number there, for models
            too small to box.
        allow_unclosed_reasoning: Look for an answer in reasoning that was opened and never closed.
        timeout: Seconds that one symbolic comparison may take.
        workers: Most processes to use for symbolic comparisons. By default one per core, up to four.
        reasoning_tags: What opens and what closes the reasoning. At the default, the model's own tags count too.
    """

    failures = (Verdict.ERROR,)  # a timeout is the fault of the answer, such as a tower of powers

    def __init__(
        self,
        answer_format: Literal["boxed", "last_number"] = "boxed",
        allow_unclosed_reasoning: bool = False,
        timeout: float = 5.0,
        workers: int | None = None,
        reasoning_tags: tuple[str, str] = THINK_TAGS,
    ) -> None:
        require(answer_format in _ANSWER_FORMATS, f"answer_format must be boxed or last_number, not {answer_format!r}")
        require_limits(timeout, workers)
        self.answer_format = answer_format
        super().__init__(allow_unclosed_reasoning, reasoning_tags)
        self._pool = WorkerPool(_SYMBOLIC, workers or min(4, os.cpu_count() or 1), timeout)

    def extract(self, attempt: Attempt) -> str | None:
        """The answer that `grade` judges, or None if the response gives none."""
        text, gold = self._final_part(attempt), gold_answer(attempt.gold)
        boxed = boxed_answer(text, gold)
        if self.answer_format == "last_number":
            answer = boxed or last_number(text)
        else:
            answer = unboxed_answer(attempt, text) or boxed
        # An option's wording is prose, whose commas and conjunctions would read as a list of values.
        return gold if answer and names_listed_option(attempt, answer, gold) else answer

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        pairs = [(gold_answer(attempt.gold), self.extract(attempt)) for attempt in attempts]
        outcomes = self._decide(is_correct, [(gold, answer) for gold, answer in pairs if answer is not None])

        def verdict(attempt: Attempt, gold: str, answer: str | None) -> Verdict:
            if answer is None:
                return Verdict.NO_ANSWER
            is_hedge = len(gold) == 1 and gold.isupper() and names_further_options(attempt, answer, gold)
            return Verdict.WRONG if is_hedge else _VERDICTS[outcomes[gold, answer]]

        return [verdict(attempt, *pair) for attempt, pair in zip(attempts, pairs, strict=True)]

    def check_golds(self, golds: Sequence[str]) -> list[GoldStatus]:
        answers = [gold_answer(gold) for gold in golds]
        outcomes = self._decide(is_understood, [(answer,) for answer in answers])
        statuses = {
            case[0]: GoldStatus.PARSED if found is True else GoldStatus.TEXT for case, found in outcomes.items()
        }
        return [statuses[answer] if answer else GoldStatus.UNUSABLE for answer in answers]

    def close(self) -> None:
        self._pool.close()

    def _decide(self, question: Callable[..., bool], cases: Sequence[tuple[str, ...]]) -> _Outcomes:
        """Ask once about each distinct case: here where that needs no algebra, else of its namesake in a worker."""
        outcomes: _Outcomes = {}
        unsettled = []
        for case in dict.fromkeys(cases):
            try:
                outcomes[case] = question(*case, _NoAlgebra())
            except Exception:  # `_NeedsWorker`, or a fault that the worker will meet again and report
                unsettled.append(case)
        results = self._pool.map(f"{_SYMBOLIC}:{question.__name__}", unsettled)
        return outcomes | dict(zip(unsettled, results, strict=True))


class _NeedsWorker(Exception):
    pass


class _NoAlgebra:
    """Stands in for SymPy in the caller's process, where nothing could stop it."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise _NeedsWorker

    parses = equal = proportional = _refuse
