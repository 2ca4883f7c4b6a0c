"""Keeps stored verdicts from being compared with those of a grader that has since been edited."""

from collections.abc import Iterator
from itertools import islice

from crt_lightning.base.console import say, status
from crt_lightning.base.errors import require
from crt_lightning.data.trained import TrainedQuestions
from crt_lightning.evaluation.graded import Drawn, graded_rows
from crt_lightning.evaluation.tasks import Task
from crt_lightning.grading import ChoiceGrader, CodeGrader, MathGrader
from crt_lightning.grading.fingerprint import edited
from crt_lightning.grading.outages import Grading, Patience
from crt_lightning.results.rows import Reply, ResponseRow
from crt_lightning.results.store import FINGERPRINTS, BenchmarkFolder, differences

_GRADED_AT_ONCE = 4096
_ADVICE = "Give --regrade to grade the stored responses again, or name another --out"


def require_same_grading(folder: BenchmarkFolder, task: Task, patience: Patience) -> None:
    """Results from before fingerprints were kept are checked by grading them again.

    If a built-in grader's rules have changed since, they are regraded unasked, to match the results that join them.
    """
    stored, current = folder.settings, task.settings()
    if FINGERPRINTS in stored:
        changes = edited(stored[FINGERPRINTS], current.get(FINGERPRINTS, {}))
        require(not changes, f"{folder.path} was graded before an edit to {' and '.join(changes)}. {_ADVICE}")
        return
    has_older_rules = "reading_version" not in stored and isinstance(
        task.grader, MathGrader | ChoiceGrader | CodeGrader
    )
    if FINGERPRINTS in current or has_older_rules:
        changed = sum(old.correct != new.correct for old, new in _regraded(folder, task, patience))
        problem = f"{folder.path}: the grader now gives another verdict on {changed:,} of the stored responses"
        require(not changed or has_older_rules, f"{problem}. {_ADVICE}")
        if changed:
            say(problem)
            regrade(folder, task, patience)


def regrade(folder: BenchmarkFolder, task: Task, patience: Patience) -> None:
    changed = 0

    def rows() -> Iterator[ResponseRow]:
        nonlocal changed
        for old, new in _regraded(folder, task, patience):
            changed += old.correct != new.correct
            yield new

    grading = {key: value for key, value in task.settings().items() if key in ("grader", FINGERPRINTS)}
    kept = {key: value for key, value in folder.settings.items() if key != FINGERPRINTS}
    folder.replace_grading(kept | grading, task.questions(TrainedQuestions()), rows())
    say(f"{folder.path}: regraded, and {changed:,} verdicts changed")


def has_same_questions(folder: BenchmarkFolder, task: Task) -> bool:
    return folder.exists and "questions_hash" not in differences(folder.settings, task.settings())


def _regraded(folder: BenchmarkFolder, task: Task, patience: Patience) -> Iterator[tuple[ResponseRow, ResponseRow]]:
    """Each row as it is and as it would be."""
    rows, grading = folder.responses(), Grading(task.grader, patience)
    while chunk := list(islice(rows, _GRADED_AT_ONCE)):
        status(f"grading {folder.path} again")
        drawn = [Drawn(*row.place, row.reply, _token_ids(row.reply, task)) for row in chunk]
        yield from zip(chunk, graded_rows(task, grading, drawn), strict=True)


def _token_ids(reply: Reply, task: Task) -> list[int]:
    """The sampled ones are not stored, so a grader gets those of the text."""
    if task.model is None:
        return []
    tokenizer = task.model.tokenizer
    end = [] if tokenizer.eos_token_id is None or reply.truncated else [tokenizer.eos_token_id]
    return tokenizer.encode(reply.text, add_special_tokens=False, verbose=False) + end
