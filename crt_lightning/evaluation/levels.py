"""Evaluates a model at its levels of effort."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from crt_lightning.base.errors import require
from crt_lightning.core.condition import Condition
from crt_lightning.core.effort import API_NAMES, LEVELS_FILE, VARIABLE, Level, from_file, nearest_levels
from crt_lightning.evaluation.source import Subject
from crt_lightning.evaluation.tasks import Task
from crt_lightning.models.source import ModelSource
from crt_lightning.results.store import LEVELS, ModelFolder
from crt_lightning.run.folder import RunFolder
from crt_lightning.settings.evaluation import EvaluationSettings
from crt_lightning.settings.fields import as_list


def at_levels(subjects: Sequence[Subject], settings: EvaluationSettings, run: RunFolder | None) -> list[Subject]:
    """Each subject at each level that was asked for, if any was. A run's base stays as it is."""
    if not (names := as_list(settings.effort)):
        return list(subjects)
    found = [subject for subject in subjects if subject.is_base]
    require(found or not settings.free_baselines, "with --effort, only a run has a base for --free_baselines")
    # A served model has the levels of the folder that MODEL names, and a run those of its last export.
    served = next(reversed(run.saved("exports").values()), run.path) if run else Path(settings.model)
    for subject in (each for each in subjects if not each.is_base):
        levels = _levels_in((served if settings.url else Path(subject.model)).expanduser())
        require(levels or "all" not in names, f"--effort all: {subject.name} lists no levels. Name them")
        known = nearest_levels(levels) if levels else {}
        for name in dict.fromkeys([level.name for level in levels] if "all" in names else names):
            require(name in (known or API_NAMES), f"--effort: choose from {', '.join(known or API_NAMES)}")
            place = levels.index(known[name]) if known else API_NAMES.index(name)
            folder = ModelFolder(
                settings.folder / LEVELS / (name if subject.step is None else f"step-{subject.step}-{name}")
            )
            found.append(
                replace(subject, folder=folder, condition=Condition(effort=name), place=place, level=known.get(name))
            )
    return found


def _levels_in(folder: Path) -> list[Level]:
    file = folder / LEVELS_FILE
    return from_file(file.read_bytes()) if file.is_file() else []


def with_own_template(task: Task, subject: Subject, model: ModelSource) -> Task:
    """An export with levels has its own chat template, which takes the place of any that training was given."""
    if model.has_file(LEVELS_FILE):
        kept = {name: value for name, value in task.prompts.chat_template_kwargs.items() if name != "chat_template"}
        prompts = replace(task.prompts, chat_template_kwargs=kept)
        problems = prompts.rendered(task.problems, model.tokenizer)
        task = replace(task, model=model, prompts=prompts, problems=problems)
    is_ignored = subject.condition.effort and VARIABLE not in task.prompts.template(model.tokenizer)
    require(not is_ignored, f"--effort: the chat template of {subject.name} never reads {VARIABLE}")
    return task
