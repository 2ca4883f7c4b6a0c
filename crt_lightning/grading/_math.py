"""The grader for problems whose answer is a number, an expression or a few words."""

import os
from collections.abc import Sequence
from typing import Literal

from crt_lightning._errors import require
from crt_lightning.grading._extract import conclusion, ends_in_reasoning, gold_answer, last_box, last_number
from crt_lightning.grading._pool import Failure, WorkerPool
from crt_lightning.grading._protocol import Attempt, GoldStatus, Verdict

_SYMBOLIC = f"{__package__}._symbolic"
_EXTRACTORS = {"boxed": last_box, "last_number": last_number}
_VERDICTS = {True: Verdict.CORRECT, False: Verdict.WRONG, Failure.TIMEOUT: Verdict.TIMEOUT, Failure.ERROR: Verdict.ERROR}


class MathGrader:
    """Marks a response correct when its final answer has exactly the value of the gold answer.

    Args:
        answer_format: Where the answer is. "boxed" takes the last box after the reasoning. "last_number" falls back on
            the last number there, for models too small to box.
        allow_unclosed_reasoning: Look for an answer in reasoning that was opened and never closed.
        timeout: Seconds that one symbolic comparison may take.
        workers: Most processes to use for symbolic comparisons. By default one per core, up to four.
    """

    def __init__(
        self,
        answer_format: Literal["boxed", "last_number"] = "boxed",
        allow_unclosed_reasoning: bool = False,
        timeout: float = 5.0,
        workers: int | None = None,
    ) -> None:
        require(answer_format in _EXTRACTORS, f"answer_format must be boxed or last_number, not {answer_format!r}")
        require(0 < timeout <= 86400, f"timeout must be above 0 and at most 86400 seconds, not {timeout}")
        require(workers is None or workers >= 1, f"workers must be at least 1, not {workers}")
        self.answer_format = answer_format
        self.allow_unclosed_reasoning = allow_unclosed_reasoning
        self._pool = WorkerPool(_SYMBOLIC, workers or min(4, os.cpu_count() or 1), timeout)

    def extract(self, attempt: Attempt) -> str | None:
        """The answer that `grade` judges, or None if the response gives none."""
        if ends_in_reasoning(attempt.prompt, attempt.response) and not self.allow_unclosed_reasoning:
            return None
        return _EXTRACTORS[self.answer_format](conclusion(attempt.response))

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        pairs = [(gold_answer(attempt.gold), self.extract(attempt)) for attempt in attempts]
        verdicts = {pair: _verdict_without_algebra(*pair) for pair in dict.fromkeys(pairs)}
        unsettled = [pair for pair, verdict in verdicts.items() if verdict is None]
        outcomes = dict(zip(unsettled, self._pool.map(f"{_SYMBOLIC}:is_correct", unsettled), strict=True))
        return [verdicts[pair] or _VERDICTS[outcomes[pair]] for pair in pairs]

    def check_golds(self, golds: Sequence[str]) -> list[GoldStatus]:
        return [GoldStatus.PARSED if gold_answer(gold) else GoldStatus.UNUSABLE for gold in golds]

    def close(self) -> None:
        self._pool.close()


def _verdict_without_algebra(gold: str, answer: str | None) -> Verdict | None:
    if answer is None:
        return Verdict.NO_ANSWER
    if gold.isdecimal() and answer.isdecimal():
        return _VERDICTS[gold.lstrip("0") == answer.lstrip("0")]
    return None
