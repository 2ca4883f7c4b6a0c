"""Grades replies and makes rows of them. New replies and stored ones both come through here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from crt_lightning.evaluation.tasks import Task
from crt_lightning.grading.interface import Verdict, attempt_at
from crt_lightning.grading.outages import Grading
from crt_lightning.results.measures import gzip_ratio
from crt_lightning.results.rows import Reply, ResponseRow


@dataclass(frozen=True)
class Drawn:
    """A reply, and its place among a task's responses. An endpoint gives no `token_ids`."""

    question: int
    sample: int
    reply: Reply
    token_ids: Iterable[int] = ()


def graded_rows(task: Task, grading: Grading | None, drawn: Sequence[Drawn]) -> list[ResponseRow]:
    """A request that was refused or that failed gets the verdict ERROR, and the grader never sees it.

    With no `grading` the others get NO_ANSWER. That is for the responses that pseudo-labels are made from.
    """
    attempts = [
        attempt_at(task.problems[each.question], each.reply.text, each.token_ids, each.reply.transcript)
        for each in drawn
        if each.reply.is_answered
    ]
    verdicts = iter(grading.verdicts(attempts) if grading else [Verdict.NO_ANSWER] * len(attempts))
    return [_row(task, each, next(verdicts) if each.reply.is_answered else Verdict.ERROR) for each in drawn]


def _row(task: Task, drawn: Drawn, verdict: Verdict) -> ResponseRow:
    problem, text = task.problems[drawn.question], drawn.reply.text
    return ResponseRow(
        question=drawn.question,
        sample=drawn.sample,
        reply=drawn.reply,
        correct=verdict is Verdict.CORRECT,
        verdict=verdict,
        only_reasons=text.rstrip().endswith(task.tags_of(drawn.question)[1]),
        gzip_ratio=gzip_ratio(drawn.reply.own_text),
        answer=problem.gold,
        extracted=task.extracted(problem, text),
    )
