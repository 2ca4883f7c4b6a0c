"""Checks, resumes, grades and saves an evaluation, wherever its replies come from. What is saved is not drawn again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from crt_lightning.base.console import say, warn
from crt_lightning.base.ranks import in_shares, on_first_rank
from crt_lightning.evaluation.graded import Drawn, graded_rows
from crt_lightning.evaluation.regrade import has_same_questions, regrade, require_same_grading
from crt_lightning.evaluation.source import Identity, ReplySource, Subject
from crt_lightning.evaluation.tasks import Task
from crt_lightning.grading import Verdict
from crt_lightning.grading.outages import Grading, Patience
from crt_lightning.results.outcomes import Outcomes
from crt_lightning.results.rows import ModelDescription, ResponseRow
from crt_lightning.results.store import BenchmarkFolder, model_folders, stored_settings


@dataclass(frozen=True)
class Score:
    """One model's means on one benchmark. `step` is None for the base, and the shares are fractions.

    `shortcut` is the name of any condition that it was evaluated under. `measure` says what `accuracy` is.
    """

    model: str
    step: int | None
    benchmark: str
    questions: int
    accuracy: float
    length: float
    truncated: float
    shortcut: str | None = None
    measure: str = "accuracy"


@dataclass(frozen=True)
class Evaluator:
    """`max_loss` and `production_cap` go into each model's description, where a report finds them."""

    source: ReplySource
    patience: Patience
    max_loss: float | None = None
    production_cap: int | None = None

    def check(self, subjects: Sequence[Subject], tasks: Sequence[Task], regrades: bool) -> None:
        """Find any clash with saved results before hours are spent on others."""
        for subject, task in product(subjects, tasks):
            if subject.condition:  # this raises if the model cannot be asked in that way
                self.source.task_for(subject, replace(task, problems=task.problems[:1]))
            subject.folder.benchmark(task.name).check(self._settings(task), any_grader=regrades)

    def check_grading(self, tasks: Sequence[Task], out: Path, regrades: bool) -> None:
        """The grader must fit every model in `out`, since a report compares them all, whichever steps are asked for."""
        stored = model_folders(out) if stored_settings(out) else []
        for model, task in product(stored, tasks):
            if has_same_questions(folder := model.benchmark(task.name), task):
                # A condition, or an export's own template, may have changed the prompts.
                pairs = zip(task.problems, folder.questions, strict=True)
                own = replace(task, problems=[replace(problem, prompt=row.prompt) for problem, row in pairs])
                (regrade if regrades else require_same_grading)(folder, own, self.patience)

    def evaluate(self, subject: Subject, tasks: Sequence[Task]) -> list[Score]:
        tasks, scores = [self.source.task_for(subject, task) for task in tasks], []
        for task, done in zip(tasks, self._begin(subject, tasks), strict=True):
            reused = len(task.problems) - self._draw(subject, task, done, Grading(task.grader, self.patience))
            scores.append(on_first_rank(partial(_announce, subject, task, reused)))
        return scores

    def draw_ungraded(self, subject: Subject, task: Task) -> None:
        """Save responses that get no verdict and no score."""
        on_first_rank(lambda: self.check([subject], [task], regrades=False))
        task = self.source.task_for(subject, task)
        (done,) = self._begin(subject, [task])
        self._draw(subject, task, done, grading=None)

    def _settings(self, task: Task) -> dict[str, Any]:
        return task.settings() | self.source.provenance

    def _begin(self, subject: Subject, tasks: Sequence[Task]) -> list[int]:
        """The number of questions of each task that are done."""
        identity = self.source.identify(subject, tasks)
        done = on_first_rank(lambda: self._claim(subject, identity, tasks))
        self.source.prepare(subject, identity, is_complete=done == [len(task.problems) for task in tasks])
        return done

    def _claim(self, subject: Subject, identity: Identity, tasks: Sequence[Task]) -> list[int]:
        description = ModelDescription(
            name=subject.name,
            step=subject.step,
            is_base=subject.is_base,
            condition=subject.condition,
            place=subject.place,
            level=subject.level,
            max_loss=self.max_loss,
            production_cap=self.production_cap,
            **vars(identity),
        )
        subject.folder.claim(description)
        return [
            subject.folder.benchmark(task.name).begin(self._settings(task), task.questions(subject.trained))
            for task in tasks
        ]

    def _draw(self, subject: Subject, task: Task, done: int, grading: Grading | None) -> int:
        def save(drawn: Sequence[Drawn]) -> None:
            rows = in_shares(partial(graded_rows, task, grading), drawn)
            on_first_rank(lambda: _store(subject.folder.benchmark(task.name), rows, done))

        return self.source.draw(subject, task, done, save)


def _store(folder: BenchmarkFolder, rows: Sequence[ResponseRow], done: int) -> None:
    """Rows for the first `done` questions take the place of stored ones, whose requests had failed."""
    if mended := {row.place: row for row in rows if row.question < done}:
        folder.replace_responses(mended.get(row.place, row) for row in folder.responses())
    folder.add(row for row in rows if row.question >= done)


def _announce(subject: Subject, task: Task, reused: int) -> Score:
    outcomes = Outcomes.load(folder := subject.folder.benchmark(task.name))
    accuracy, length, cut = (float(each.mean()) for each in (outcomes.correct, outcomes.lengths, outcomes.truncated))
    say(
        f"{subject.label} on {task.name}: {task.measure} {accuracy:.1%}, length {length:.1f}, "
        f"cut off {cut:.0%}{f' ({reused:,} questions reused)' if reused else ''}"
    )
    _warn_of_failures(folder)
    if trained := sum(row.was_trained_on for row in folder.questions):
        say(f"  {trained:,} of those questions match its training data. A report leaves them out.")
    if uncounted := int(outcomes.uncounted.sum()):
        warn(
            f"the server's count of tokens is missing or too low for {uncounted:,} of those, so their length is a guess"
        )
    if subject.condition.thinking_budget and not outcomes.reasoning_lengths.any():
        warn("none of those responses has reasoning between the model's tags, so the budget did nothing")
    condition = subject.condition.name if subject.condition else None
    return Score(
        subject.name,
        subject.step,
        task.name,
        len(outcomes.correct),
        accuracy,
        length,
        cut,
        condition,
        str(task.measure),
    )


def _warn_of_failures(folder: BenchmarkFolder) -> None:
    replies = [row.reply for row in folder.responses() if row.verdict in (Verdict.TIMEOUT, Verdict.ERROR)]
    if ungraded := sum(reply.is_answered for reply in replies):
        warn(f"grading timed out or failed on {ungraded:,} of those responses. They count as wrong")
    if refusals := [reply.refusal for reply in replies if reply.is_refused]:
        warn(f"the server refused {len(refusals):,} of those requests, which count as wrong. The first: {refusals[0]}")
    if failures := [reply.failure for reply in replies if reply.has_failed]:
        warn(
            f"{len(failures):,} of those requests failed each time, and count as wrong here. A verdict takes the worst "
            f"reading of them, and the same command asks for them again. The first: {failures[0]}"
        )
