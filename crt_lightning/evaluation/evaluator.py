"""Checks, resumes and saves an evaluation, wherever its responses come from. What is saved is not drawn again."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from crt_lightning.base.console import say, warn
from crt_lightning.base.errors import require
from crt_lightning.base.ranks import on_first_rank
from crt_lightning.core.condition import RECHECK, Condition
from crt_lightning.data.trained import TrainedQuestions
from crt_lightning.evaluation.free_baselines import typical_budgets
from crt_lightning.evaluation.regrade import has_same_questions, regrade, require_same_grading
from crt_lightning.evaluation.replies import is_the_models
from crt_lightning.evaluation.tasks import Task
from crt_lightning.grading import Verdict
from crt_lightning.grading.outages import Patience
from crt_lightning.results.measures import gzip_ratio
from crt_lightning.results.outcomes import Outcomes, was_trained_on
from crt_lightning.results.store import FREE_BASELINES, BenchmarkFolder, ModelFolder, model_folders, stored_settings


@dataclass(frozen=True)
class Subject:
    """A model to evaluate, under the name by which it is loaded or served. `step` is None if no run exported it.

    `details` go into its description. `trained` recognises the questions that it was trained on.
    """

    model: str
    folder: ModelFolder
    name: str
    step: int | None = None
    is_base: bool = False
    shortcut: Condition = Condition()
    details: Mapping[str, Any] = field(default_factory=dict)
    trained: TrainedQuestions = field(default_factory=TrainedQuestions)

    @property
    def label(self) -> str:
        return self.shortcut.label(self.name, self.step)


@dataclass(frozen=True)
class Score:
    """One model's means on one benchmark. `step` is None for the base, and the shares are fractions.

    `shortcut` names any thinking budget, free baseline or level of effort. `measure` says what `accuracy` is: with
    no gold answers, it is only agreement or judged preference.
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


class Evaluator(ABC):
    """`provenance` goes into each benchmark's settings."""

    def __init__(self, provenance: dict[str, Any], patience: Patience) -> None:
        self._provenance, self._patience = provenance, patience

    @abstractmethod
    def obstacle_to(self, shortcut: Condition, task: Task) -> str | None:
        """Why this shortcut cannot be tried here, if it cannot."""

    @abstractmethod
    def _begin(self, subject: Subject, tasks: Sequence[Task]) -> list[int]:
        """Get ready to draw, and return what `_claim` does."""

    @abstractmethod
    def _draw(self, subject: Subject, task: Task, done: int) -> int:
        """Save the responses to all but the first `done` questions. Return how many questions needed new ones."""

    def try_out(self, subject: Subject, task: Task) -> None:
        """Raise for what would stop this model, before anything is written."""
        obstacle = subject.shortcut.cuts_thinking and self.obstacle_to(subject.shortcut, task)
        require(not obstacle, f"--thinking_budget: {obstacle}")

    def check(self, subjects: Sequence[Subject], tasks: Sequence[Task], regrades: bool) -> None:
        """Find any clash with saved results before hours are spent on others."""
        for subject, task in product(subjects, tasks):
            if subject.shortcut.effort:
                self._task_for(subject, replace(task, problems=task.problems[:1]))
            subject.folder.benchmark(task.name).check(task.settings() | self._provenance, any_grader=regrades)

    def check_grading(self, tasks: Sequence[Task], out: Path, regrades: bool) -> None:
        """The grader must fit every model in `out`, since a report compares them all, whichever steps are asked for."""
        stored = model_folders(out) if stored_settings(out) else []
        for model, task in product(stored, tasks):
            if has_same_questions(folder := model.benchmark(task.name), task):
                # A shortcut, or an export's own template, may have changed the prompts.
                pairs = zip(task.problems, folder.questions, strict=True)
                own = replace(
                    task, problems=[replace(each, prompt=row.get("prompt", each.prompt)) for each, row in pairs]
                )
                (regrade if regrades else require_same_grading)(folder, own, self._patience)

    def evaluate(self, subject: Subject, tasks: Sequence[Task]) -> list[Score]:
        tasks, scores = [self._task_for(subject, task) for task in tasks], []
        for task, done in zip(tasks, self._begin(subject, tasks), strict=True):
            reused = len(task.problems) - self._draw(subject, task, done)
            scores.append(on_first_rank(partial(_announce, subject, task, reused)))
        return scores

    def draw_only(self, subject: Subject, task: Task) -> None:
        """Save responses that get no score."""
        on_first_rank(lambda: self.check([subject], [task], regrades=False))
        task = self._task_for(subject, task)
        self._draw(subject, task, *self._begin(subject, [task]))

    def free_baselines(
        self, base: Subject, tasks: Sequence[Task], out: Path, instruction: str, budgets: Sequence[int], end: str | None
    ) -> list[Subject]:
        """Those that could change this model's responses, which must be saved already."""
        lengths, rechecks = [], False
        for task in tasks:
            for row in base.folder.benchmark(task.name).responses():
                closing = task.tags_of(row["question"])[1]
                thought, closed, _ = row["response"].rpartition(closing)
                # The first release did not count them.
                lengths.append(row.get("reasoning_tokens", row["length"] * bool(closed)))
                rechecks = rechecks or bool(lengths[-1] and RECHECK.search(thought if closed else row["response"]))
        shortcuts = [Condition(instruction)]
        if any(lengths):
            budgets = budgets or typical_budgets(lengths, out / FREE_BASELINES / "budgets.json")
            shortcuts += self._limits_on_thinking(tasks[0], budgets, rechecks, end)
        else:
            say(f"No response has reasoning between {' and '.join(tasks[0].tags_of(0))}, so none can be cut short.")
        folders = (ModelFolder(out / FREE_BASELINES / each.name.replace(" ", "-")) for each in shortcuts)
        return [replace(base, folder=folder, shortcut=each) for folder, each in zip(folders, shortcuts, strict=True)]

    def _limits_on_thinking(
        self, task: Task, budgets: Sequence[int], rechecks: bool, end: str | None
    ) -> Iterator[Condition]:
        conventions = task.model and task.prompts.conventions(task.model.tokenizer)
        switch = Condition.no_thinking(conventions.thinking_switch if conventions else None)
        if has_switch := not self.obstacle_to(switch, task):
            yield switch
        if obstacle := self.obstacle_to(Condition(thinking_budget=0), task):
            say(f"No thinking budget is tried: {obstacle}")
        else:
            sizes = sorted({*budgets} - {0} if has_switch else {0, *budgets})
            yield from (Condition(thinking_budget=size, thinking_end=end) for size in sizes)
        stop = Condition(stops_at_recheck=True, thinking_end=end)
        if obstacle := self.obstacle_to(stop, task) if rechecks else "the model makes none":
            say(f"Stopping at the first re-check is not tried: {obstacle}")
        else:
            yield stop

    def _task_for(self, subject: Subject, task: Task) -> Task:
        return task.under(subject.shortcut)

    def _claim(self, subject: Subject, identity: dict[str, Any], tasks: Sequence[Task]) -> list[int]:
        """The number of questions of each task that are done. `identity` has the weights, location and dtype."""
        description = {"name": subject.name, "step": subject.step, "is_base": subject.is_base, **subject.details}
        subject.folder.claim(description | identity | subject.shortcut.description)
        return [
            subject.folder.benchmark(task.name).begin(
                task.settings() | self._provenance, task.questions(subject.trained)
            )
            for task in tasks
        ]


def stored_row(place: tuple[int, int], task: Task, text: str, verdict: Verdict, **counts: Any) -> dict[str, Any]:
    """`place` is the question and the sample."""
    problem, closing = task.problems[place[0]], task.tags_of(place[0])[1]
    return {
        "question": place[0],
        "sample": place[1],
        "correct": verdict is Verdict.CORRECT,
        "verdict": verdict.value,
        **counts,
        **({"only_reasons": True} if text.rstrip().endswith(closing) else {}),
        "gzip_ratio": gzip_ratio(text),
        "answer": problem.gold,
        "response": text,
        **task.extracted(problem, text),
    }


def _announce(subject: Subject, task: Task, reused: int) -> Score:
    outcomes = Outcomes.load(folder := subject.folder.benchmark(task.name))
    accuracy, length, cut = (float(each.mean()) for each in (outcomes.correct, outcomes.lengths, outcomes.truncated))
    say(
        f"{subject.label} on {task.name}: {task.measure} {accuracy:.1%}, length {length:.1f}, "
        f"cut off {cut:.0%}{f' ({reused:,} questions reused)' if reused else ''}"
    )
    _warn_of_failures(folder)
    if trained := int(was_trained_on(folder).sum()):
        say(f"  {trained:,} of those questions match its training data. A report leaves them out.")
    if uncounted := int(outcomes.uncounted.sum()):
        warn(
            f"the server's count of tokens is missing or too low for {uncounted:,} of those, so their length is a guess"
        )
    if subject.shortcut.thinking_budget and not outcomes.reasoning_lengths.any():
        warn("none of those responses has reasoning between the model's tags, so the budget did nothing")
    shortcut = subject.shortcut.name if subject.shortcut else None
    return Score(
        subject.name, subject.step, task.name, len(outcomes.correct), accuracy, length, cut, shortcut, str(task.measure)
    )


def _warn_of_failures(folder: BenchmarkFolder) -> None:
    rows = [row for row in folder.responses() if row["verdict"] in (Verdict.TIMEOUT, Verdict.ERROR)]
    if ungraded := sum(map(is_the_models, rows)):
        warn(f"grading timed out or failed on {ungraded:,} of those responses. They count as wrong")
    if refusals := [row["refusal"] for row in rows if "refusal" in row]:
        warn(f"the server refused {len(refusals):,} of those requests, which count as wrong. The first: {refusals[0]}")
    if failures := [row["failure"] for row in rows if "failure" in row]:
        warn(
            f"{len(failures):,} of those requests failed each time, and count as wrong here. A verdict takes the worst "
            f"reading of them, and the same command asks for them again. The first: {failures[0]}"
        )
