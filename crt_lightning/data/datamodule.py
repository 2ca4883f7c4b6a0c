"""The LightningDataModule."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from crt_lightning.base.console import say, warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.ranks import on_every_rank
from crt_lightning.core.problem import Problem
from crt_lightning.data.guard_rows import GuardRows
from crt_lightning.data.order import ProblemTable, StepBatches
from crt_lightning.data.prompts import PromptFormat, parse_date
from crt_lightning.data.readers.repeats import Repeats
from crt_lightning.data.readers.table import Row
from crt_lightning.data.screening import Screening, at_most
from crt_lightning.data.sources import entries_of, holds_rows
from crt_lightning.data.splits import Splits, record_questions
from crt_lightning.data.trained import TrainedQuestions
from crt_lightning.data.units import Outline, repeated_share
from crt_lightning.models.source import ModelSource
from crt_lightning.settings.fields import built_from
from crt_lightning.settings.run import DataSettings, RunSettings


class _Job(Protocol):
    """The part of the trainer's job that reading needs."""

    settings: RunSettings
    source: ModelSource
    prompts: PromptFormat


class ProblemDataModule(LightningDataModule):
    """Streams problems or logged chats, and keeps some aside.

    `settings` are as they were given. `setup` reads by those of the trainer's job, in which nothing is left null.
    """

    @built_from(DataSettings)
    def __init__(self, settings: DataSettings) -> None:
        super().__init__()
        # Rows in memory become files, so that they are read, kept and resumed like any others.
        given = {"train_files": settings.train_files, "val_files": settings.val_files}
        files: dict[str, Any] = {key: entries_of(rows, key) for key, rows in given.items() if holds_rows(rows)}
        self.settings = replace(settings, **files)
        parse_date(settings.date, "data.date")
        self._splits = Splits(self.settings)
        self.held_out: list[Problem] = []
        self.held_out_in_all = 0  # `evaluate` takes them all, where a run takes val_size
        self.trained = TrainedQuestions()  # the guard's rows too, since they steer training
        self.guard_rows = GuardRows()
        self.longest_prompt = 0  # in tokens
        self._outlines: list[Outline] = []  # of the problems that were read, until the plan is known

    @property
    def _job(self) -> _Job:
        return cast(Any, self.trainer).job

    @property
    def problems_read(self) -> int:
        """Those to train on and those for the guard."""
        return len(self._table)

    @property
    def repeated_share(self) -> float:
        return repeated_share(self._outlines)

    def keep_for_guard(self, share: float | None) -> None:
        """Call it once after `setup`, when the plan is known."""
        self.guard_rows, self._outlines = GuardRows.among(self._outlines, share) if share else GuardRows(), []

    def steps_an_epoch(self, batch_size: int) -> int:
        problems = len(self._table) - len(self.guard_rows)
        kept = f", beside the {len(self.guard_rows)} that data.guard_fraction keeps" if self.guard_rows else ""
        require(
            batch_size <= problems,
            f"data.batch_size is {batch_size}, but there are only {problems} problems to train on{kept}",
        )
        return problems // batch_size

    @property
    def held_out_limit(self) -> str:
        """The setting that would give the run more held-out problems to score."""
        if len(self.held_out) < self.held_out_in_all or not self.held_out:
            return "data.val_size"
        return "data.val_fraction" if self._splits.val_fraction else "the number of rows in data.val_files"

    def setup(self, stage: str) -> None:
        self.guard_rows = GuardRows()
        self._splits = Splits(self._job.settings.data, self._job.settings.model.grader)
        self._training_prompts().warn_of_unused_parts(self._job.source.tokenizer)
        self._training_prompts().describe_conventions(self._job.source.tokenizer)
        states = on_every_rank(self._read_all)
        require(all(state == states[0] for state in states), "the ranks have read different data")

    def train_dataloader(self) -> StepBatches:
        self.steps_an_epoch(batch_size := self._job.settings.data.batch_size)
        return self._batches(np.delete(np.arange(len(self._table)), self.guard_rows.places), batch_size)

    def guard_batches(self) -> StepBatches | None:
        batch_size = min(self._job.settings.data.batch_size, len(self.guard_rows))
        return self._batches(self.guard_rows.places, batch_size) if self.guard_rows else None

    def val_dataloader(self) -> DataLoader[Any]:
        """One batch, so that the sampler gets all the problems at once."""
        require(self.held_out, "there is nothing to validate on: data.val_size is 0")
        return DataLoader(cast(Any, [self.held_out]), batch_size=None, collate_fn=list)

    def state_dict(self) -> dict[str, Any]:
        state = {"train": self._table.fingerprint, "held_out": [problem.id for problem in self.held_out]}
        return state | ({"guard_rows": len(self.guard_rows)} if self.guard_rows else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require(
            state_dict["train"] != self._table.fingerprint or state_dict.get("guard_rows", 0) == len(self.guard_rows),
            "cannot resume: data.guard_fraction must keep the rows that it did, since the others have been trained on",
        )
        if state_dict != self.state_dict():
            is_dated = self._job.prompts.prints_date(self._job.source.tokenizer)
            hint = ". The chat template prints the date: data.date must be the day the run began" if is_dated else ""
            raise CRTError(f"cannot resume: the data has changed since the checkpoint was saved{hint}")

    def record_split(self, record: Path) -> None:
        if self._splits.val_fraction:
            record_questions(record, self._held_out_questions)

    def columns(self) -> Iterator[dict[str, Any]]:
        """Those of each training problem, and then of each held-out one."""
        return chain(self._table.columns(), (problem.columns for problem in self.held_out))

    def _batches(self, rows: np.ndarray, batch_size: int) -> StepBatches:
        trainer: Any = self.trainer
        return StepBatches(self._table, rows, batch_size, lambda: trainer.global_step)

    def _read_all(self) -> dict[str, Any]:
        splits, settings = self._splits, self._job.settings.data
        splits.say_what_is_left_out()
        self.longest_prompt, repeats = 0, splits.repeats()
        with splits.sides(repeats) as sides:
            taken = at_most(settings.max_rows, sides.trained)
            self._table, outlines = self._read("Training data", taken, self._training_prompts(), repeats)
            self.trained, self._held_out_questions = TrainedQuestions.of(outlines), sides.questions
            self._outlines = outlines
            if settings.val_size:
                repeats = splits.repeats(by_columns=False)
                rows = self._unseen(repeats.filter(sides.held_out), TrainedQuestions.of(outlines, is_exact=True))
                pool, _ = self._read("Held-out data", rows, self._job.prompts, repeats)
                require(len(pool), "no held-out problem is usable; to train without any, set data.val_size to 0")
                self.held_out, self.held_out_in_all = pool.take(splits.scored_in_training(len(pool))), len(pool)
        require(len(self._table), "there is no usable problem to train on")
        return self.state_dict()

    def _unseen(self, rows: Iterable[Row], trained: TrainedQuestions) -> Iterator[Row]:
        """A run with an earlier reading must find the problems that its checkpoints have scores for."""
        overlap, is_left_out = 0, self._splits.reader.keeps_units_apart
        for row in rows:
            overlap += (is_trained := bool(row.question) and Outline.of(row) in trained)
            if not (is_trained and is_left_out):
                yield row
        if overlap:
            fate = "are left out" if is_left_out else "flatter the run's own scores"
            warn(f"{overlap:,} of the held-out problems are also in the training data, and {fate}")

    def _training_prompts(self) -> PromptFormat:
        settings, prompts = self._job.settings, self._job.prompts
        if not settings.data.budget_prompt:
            return prompts
        sentence = settings.data.budget_prompt.replace("{budget}", str(settings.model.training_decoding.max_tokens))
        return replace(prompts, system_prompt=" ".join(filter(None, [prompts.system_prompt, sentence])))

    def _read(
        self, title: str, rows: Iterable[Row], prompts: PromptFormat, repeats: Repeats
    ) -> tuple[ProblemTable, list[Outline]]:
        model, settings = self._job.source, self._job.settings
        max_tokens = settings.model.served_decoding.max_tokens
        screening = Screening(prompts, model.tokenizer, settings.model.grader, settings.data.max_prompt_tokens)
        table = ProblemTable(screening.problems(rows))
        say(f"{title}: {screening.report()}{repeats.report()}")
        prompts.warn_if_ignored(screening.chats)
        require(
            screening.longest_prompt + max_tokens <= (model.context_length or math.inf),
            f"the longest prompt ({screening.longest_prompt} tokens) and {settings.model.cap_setting} ({max_tokens}) "
            f"exceed the model's context of {model.context_length}; lower max_tokens or data.max_prompt_tokens",
        )
        self.longest_prompt = max(self.longest_prompt, screening.longest_prompt)
        return table, screening.outlines
