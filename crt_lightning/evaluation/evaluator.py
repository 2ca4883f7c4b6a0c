"""Samples, grades and saves. Whatever is saved already is not sampled again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from crt_lightning.base.console import say, warn
from crt_lightning.base.ranks import on_first_rank, world_size
from crt_lightning.base.seeds import derive_seed
from crt_lightning.collector import Collector
from crt_lightning.evaluation.measures import gzip_ratio
from crt_lightning.evaluation.regrade import has_same_questions, regrade, require_same_grading
from crt_lightning.evaluation.results import Outcomes
from crt_lightning.evaluation.store import BenchmarkFolder, ModelFolder, model_folders, stored_settings
from crt_lightning.evaluation.tasks import Task
from crt_lightning.grading import Verdict
from crt_lightning.grading.outages import Patience
from crt_lightning.models.architecture import fingerprint, untied_state
from crt_lightning.models.source import ModelSource
from crt_lightning.rollouts import Rollouts
from crt_lightning.sampling import Request, Sampler
from crt_lightning.sampling.cache import SampleCache
from crt_lightning.sampling.memory_budget import plan_memory

# A batch's last long responses leave a GPU nearly idle, so its batches are large. A CPU takes long over even a few.
_RESPONSES_BETWEEN_SAVES = {"cuda": 4096, "cpu": 256}


@dataclass(frozen=True)
class Subject:
    """A model to evaluate. `step` is None for one that no run exported."""

    source: ModelSource
    folder: ModelFolder
    name: str
    step: int | None = None
    is_base: bool = False


@dataclass(frozen=True)
class Score:
    """One model's means on one benchmark. `step` is None for the base, and the shares are fractions."""

    model: str
    step: int | None
    benchmark: str
    questions: int
    accuracy: float
    length: float
    truncated: float


class Evaluator:
    """One sampler serves models of one architecture in turn. `provenance` goes into each benchmark's settings."""

    def __init__(
        self,
        sampler: Sampler,
        dtype: torch.dtype,
        device: torch.device,
        cache: bool | str,
        provenance: dict[str, Any],
        patience: Patience,
    ) -> None:
        self._sampler, self._dtype, self._device, self._cache_setting = sampler, dtype, device, cache
        self._provenance = provenance | {"dtype": str(dtype).removeprefix("torch.")}
        self._patience, self._has_started = patience, False

    def check(self, subjects: Sequence[Subject], tasks: Sequence[Task], out: Path, regrades: bool) -> None:
        """Find any clash with saved results before hours are spent on others.

        The grader must fit every model in `out`, since a report compares them all, whichever steps are asked for now.
        """
        for subject, task in product(subjects, tasks):
            subject.folder.benchmark(task.name).check(task.settings() | self._provenance, any_grader=regrades)
        stored = model_folders(out) if stored_settings(out) else []
        for model, task in product(stored, tasks):
            if has_same_questions(folder := model.benchmark(task.name), task):
                (regrade if regrades else require_same_grading)(folder, task, self._collector(subjects[0], task))

    def _collector(self, subject: Subject, task: Task) -> Collector:
        return Collector(self._sampler, subject.source.tokenizer, task.grader, self._patience)

    def evaluate(self, subject: Subject, tasks: Sequence[Task]) -> list[Score]:
        model = subject.source.load(self._dtype)
        weights = fingerprint(model)
        description = {"name": subject.name, "step": subject.step, "is_base": subject.is_base, "weights": weights}
        description |= {"location": subject.source.name, "dtype": self._provenance["dtype"]}
        done = on_first_rank(lambda: self._begin(subject.folder, description, tasks))
        cache = None
        if any(count < len(task.problems) for count, task in zip(done, tasks, strict=True)):
            if not self._has_started:
                longest = max(
                    len(each.prompt_ids) + task.sampling.max_tokens for task in tasks for each in task.problems
                )
                plan_memory(subject.source, self._dtype, self._device, [self._sampler], longest)
                self._sampler.start(subject.source, self._dtype, self._device)
                self._has_started = True
            self._sampler.load_weights(untied_state(model).items())
            if subject.step is None:  # no other evaluation will meet a run's export
                origin = (weights, self._dtype)
                cache = SampleCache.for_setting(
                    self._cache_setting, subject.source, origin, self._sampler, self._device
                )
        del model
        return [self._finish(subject, task, count, cache) for count, task in zip(done, tasks, strict=True)]

    def _begin(self, folder: ModelFolder, description: dict[str, Any], tasks: Sequence[Task]) -> list[int]:
        folder.claim(description)
        return [
            folder.benchmark(task.name).begin(task.settings() | self._provenance, task.questions()) for task in tasks
        ]

    def _finish(self, subject: Subject, task: Task, done: int, cache: SampleCache | None) -> Score:
        folder = subject.folder.benchmark(task.name)
        title = f"{subject.name}{'' if subject.step is None else f' step {subject.step}'} on {task.name}"
        size = max(_RESPONSES_BETWEEN_SAVES[self._device.type] // task.samples, 1) * world_size()
        collector, drawn = self._collector(subject, task), 0
        for start in range(done, len(task.problems), size):
            problems = task.problems[start : start + size]
            requests = [
                Request(problem.prompt_ids, task.samples, derive_seed("evaluation", problem.id, place))
                for place, problem in enumerate(problems, start)
            ]
            stage = f"sampling {title}, from question {start + 1} of {len(task.problems)}"
            rollouts, was_cached = collector.collect(problems, requests, task.sampling, stage, cache=cache)
            drawn += 0 if was_cached else len(problems)
            on_first_rank(partial(folder.add, _rows(rollouts, start)))
        return on_first_rank(lambda: _announce(title, subject, folder, reused=len(task.problems) - drawn))


def _rows(rollouts: Rollouts, start: int) -> Iterator[dict[str, Any]]:
    for index, (problem, group) in enumerate(zip(rollouts.problems, rollouts.responses, strict=True), start):
        for sample, response in enumerate(group):
            yield {
                "question": index,
                "sample": sample,
                "correct": response.verdict is Verdict.CORRECT,
                "verdict": response.verdict.value,
                "length": len(response.token_ids),
                "truncated": response.truncated,
                "gzip_ratio": gzip_ratio(response.text),
                "answer": problem.gold,
                "response": response.text,
            }


def _announce(title: str, subject: Subject, folder: BenchmarkFolder, reused: int) -> Score:
    outcomes = Outcomes.load(folder)
    means = (float(table.mean()) for table in (outcomes.correct, outcomes.lengths, outcomes.truncated))
    score = Score(subject.name, subject.step, folder.path.name, len(outcomes.correct), *means)
    say(
        f"{title}: accuracy {score.accuracy:.1%}, length {score.length:.1f}, "
        f"cut off {score.truncated:.0%}{f' ({reused:,} questions reused)' if reused else ''}"
    )
    if failures := sum(row["verdict"] in (Verdict.TIMEOUT, Verdict.ERROR) for row in folder.responses()):
        warn(f"grading timed out or failed on {failures:,} of those responses. They count as wrong")
    return score
