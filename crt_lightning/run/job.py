"""What one call of `fit`, `check` or `validate` works on. The module and the callbacks read it as `trainer.job`."""

import datetime
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from crt_lightning.collect.regimen import Regimen
from crt_lightning.core.measure import Measure
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.data.readers.versions import NEWEST_READING
from crt_lightning.episodes.environment import Environment, environment_for
from crt_lightning.episodes.toolset import ToolSet
from crt_lightning.grading.by_source import measure_of
from crt_lightning.grading.outages import Patience
from crt_lightning.models.source import Additions, ModelSource
from crt_lightning.run.config import RunConfig
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.resume import Resumption
from crt_lightning.run.warm_start import WarmStart
from crt_lightning.settings.decoding import settled
from crt_lightning.settings.fields import AUTO, from_plain, inheriting, updated
from crt_lightning.settings.production import Production
from crt_lightning.settings.run import RunSettings


@dataclass(frozen=True)
class Job:
    """`settings` leave nothing to the model or to a checkpoint, and `config` is their stored form.

    Those that are auto have their values once the data has been read, which is before any callback's `setup`.

    `max_loss` is the accuracy that the method may give up. `regrade` accepts a grader that has changed since the
    checkpoint.
    """

    settings: RunSettings
    config: RunConfig
    source: ModelSource
    prompts: PromptFormat
    regimen: Regimen
    max_loss: float
    warm_start: WarmStart | None
    tools: ToolSet = field(default_factory=ToolSet)
    resumption: Resumption | None = None
    regrade: bool = False

    @property
    def folder(self) -> RunFolder:
        return self.config.folder

    @cached_property
    def measure(self) -> Measure:
        return measure_of(self.settings.model.grader)

    def environment(self) -> Environment:
        model, has_run = self.settings.model, self.resumption is not None
        patience = Patience(model.grader_patience, has_worked=has_run)
        return environment_for(self.tools, model.episodes, model.grader, patience, self.source, self.prompts)

    @property
    def additions(self) -> Additions:
        """A served model must see its earlier calls as it did in training, even if its own template drops them."""
        additions, conventions = self.regimen.additions, self.prompts.conventions(self.source.tokenizer)
        if not (self.tools and conventions.tool_form.rewrites_turns):
            return additions
        return replace(additions, chat_template=conventions.tool_form.prelude() + conventions.template.text)

    @property
    def production(self) -> Production:
        """As it is stored, with an entry for the grader."""
        tags = self.prompts.conventions(self.source.tokenizer).reasoning_tags
        stated = from_plain(RunSettings, self.config.settings).production
        return replace(stated, reasoning_tags=tags, max_loss=self.max_loss, own_decoding=self.source.own_decoding)


def job_of(trainer: Any) -> Job:
    return trainer.job


def source_of(settings: RunSettings) -> ModelSource:
    return ModelSource(os.fspath(settings.model.name), settings.model.trust_remote_code)


def settle(given: RunSettings, source: ModelSource, saved: RunSettings | None) -> RunSettings:
    """Fills in what was left null: from a checkpoint's `saved` settings, or else from the model and the defaults."""
    if given.trainer.max_steps == AUTO and given.trainer.max_epochs is not None:
        given = updated(given, {"trainer": {"max_steps": -1}})
    given = inheriting(given, saved) if saved else given
    sampling, serving = settled(given.model.sampling, given.model.serving, source.own_decoding)
    data = {
        "date": str(given.data.date or datetime.date.today()),
        "reading_version": given.data.reading_version or NEWEST_READING,
        "adapt_prompts": given.data.adapt_prompts is not False,
        # As it is sent, so that an evaluation and the model card have the same one.
        "system_prompt": PromptFormat.of(given.production).suited_to(source.tokenizer).system_prompt,
    }
    return updated(given, {"model": {"sampling": sampling, "serving": serving}, "data": data})
