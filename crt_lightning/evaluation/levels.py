"""Renders the prompts of a model that has levels of effort."""

from dataclasses import replace

from crt_lightning.base.errors import require
from crt_lightning.core.effort import LEVELS_FILE, VARIABLE
from crt_lightning.evaluation.source import Subject
from crt_lightning.evaluation.tasks import Task
from crt_lightning.models.source import ModelSource


def with_own_template(task: Task, subject: Subject, model: ModelSource) -> Task:
    """An export with levels has its own chat template, which takes the place of any that training was given."""
    if model.has_file(LEVELS_FILE):
        kept = {name: value for name, value in task.prompts.chat_template_kwargs.items() if name != "chat_template"}
        prompts = replace(task.prompts, chat_template_kwargs=kept)
        problems = prompts.rendered_with({}, task.problems, model.tokenizer)
        task = replace(task, model=model, prompts=prompts, problems=problems)
    is_ignored = subject.condition.effort and VARIABLE not in task.prompts.template(model.tokenizer)
    require(not is_ignored, f"--effort: the chat template of {subject.name} never reads {VARIABLE}")
    return task
