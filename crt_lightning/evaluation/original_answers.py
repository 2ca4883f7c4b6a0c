"""Where there are no gold answers, draws the original model's and stores them, or takes those of earlier results."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from crt_lightning.base.console import say, warn
from crt_lightning.base.errors import require
from crt_lightning.base.ranks import on_first_rank
from crt_lightning.base.seeds import digest
from crt_lightning.collect.pseudo_labels import for_a_vote, with_pseudo_labels
from crt_lightning.core.condition import Condition
from crt_lightning.core.problem import Problem
from crt_lightning.evaluation.evaluator import Evaluator
from crt_lightning.evaluation.source import Subject
from crt_lightning.evaluation.tasks import Task
from crt_lightning.grading.by_source import comparing_graders
from crt_lightning.grading.comparing import Comparing
from crt_lightning.results.store import FINGERPRINTS, ORIGINAL_ANSWERS, PSEUDO_LABELS, BenchmarkFolder, ModelFolder
from crt_lightning.settings.decoding import IN_PLACE_OF_GREEDY


@dataclass(frozen=True)
class OriginalAnswers:
    """They are kept in `results`. `original` draws any that are missing there, unless it is None."""

    evaluator: Evaluator
    results: Path
    original: Subject | None

    def added_to(self, task: Task) -> Task:
        if task.measure.has_gold:
            return task
        if labelled := sum(bool(each.gold) and task.has_no_gold(each) for each in task.problems):
            warn(
                f"{labelled:,} questions of {task.name} have gold answers, which are ignored. --grader can name "
                "one that uses them"
            )
        problems = with_pseudo_labels(task.problems, task.grader, partial(self._responses, task))
        judged = [each for each in problems if task.has_no_gold(each)]
        unclear = sum(each.has_no_majority for each in judged)
        say(f"{task.name}: the original has no clear answer to {unclear:,} of {len(judged):,} questions.")
        fingerprints = task.recipe.get(FINGERPRINTS, {}) | {PSEUDO_LABELS: digest(*(each.gold for each in judged))}
        return replace(task, problems=problems, recipe=task.recipe | {FINGERPRINTS: fingerprints})

    def _responses(self, task: Task, grader: Comparing, problems: list[Problem], counts: list[int]) -> list[list[str]]:
        place = next(place for place, each in enumerate(comparing_graders(task.grader), 1) if each is grader)
        model = ModelFolder(self.results / ORIGINAL_ANSWERS / str(place))
        # A greedy pseudo-label would be the base's own response, so the base would always pass.
        temperature = grader.temperature or (IN_PLACE_OF_GREEDY if task.decoding["temperature"] == 0 else None)
        panel = replace(
            task,
            # An id seeds the draws, and these must be independent of the responses that are graded against them.
            problems=[for_a_vote(replace(each, id=digest(ORIGINAL_ANSWERS, each.id)), grader) for each in problems],
            samples=max(counts),
            decoding=task.decoding | ({"temperature": temperature} if temperature else {}),
            # These responses are not graded, so a change of grader must not make the stored ones unusable.
            recipe={key: value for key, value in task.recipe.items() if key != FINGERPRINTS} | {"grader": {}},
        )
        if self.original:
            plain = replace(self.original, folder=model, condition=Condition(), place=None, level=None)
            self.evaluator.draw_ungraded(plain, panel)
        return on_first_rank(partial(_stored, model, panel))


def _stored(model: ModelFolder, panel: Task) -> list[list[str]]:
    folder: BenchmarkFolder = model.benchmark(panel.name)
    require(
        folder.exists,
        f"this grader takes no gold answers, so {panel.name} is graded against the original model's, and "
        f"{folder.path} has none. "
        "Evaluate the original with this grader, and name its results as --original. If this is the original, "
        "name --out there",
    )
    own = panel.settings()
    require(
        all(folder.settings[key] == own[key] for key in ("questions_hash", "samples")),
        f"--original: {folder.path} holds answers to other questions, or another number of them",
    )
    texts = ["" if row.reply.truncated else row.reply.text for row in folder.responses()]
    folder.require_complete(len(texts))
    say(f"{panel.name} is graded against the answers of {model.description.name}.")
    return [texts[start : start + panel.samples] for start in range(0, len(texts), panel.samples)]
