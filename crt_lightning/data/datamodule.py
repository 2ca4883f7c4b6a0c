"""The LightningDataModule."""

import inspect
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from crt_lightning.base.arguments import Remembered
from crt_lightning.base.console import say, warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import write_text
from crt_lightning.base.ranks import on_every_rank
from crt_lightning.base.seeds import digest
from crt_lightning.core.problem import Problem
from crt_lightning.data.order import ProblemTable, StepBatches
from crt_lightning.data.prompts import DEFAULT_SYSTEM_PROMPT, DEFAULT_USER_PROMPT, QUESTION, PromptFormat, parse_date
from crt_lightning.data.readers.repeats import Repeats
from crt_lightning.data.readers.sources import left_out_of, require_source
from crt_lightning.data.readers.table import Row
from crt_lightning.data.readers.versions import reader_class
from crt_lightning.data.screening import Screening, question_hash, split_rows
from crt_lightning.data.sources import (
    GENERATED_DATASETS,
    HUB_DATASETS,
    Sources,
    dataset_file,
    entries_of,
    holds_rows,
    named_rows,
    own_rows,
)
from crt_lightning.data.trained import TrainedQuestions
from crt_lightning.data.units import Outline
from crt_lightning.grading import Grader
from crt_lightning.models.source import ModelSource

_DEFAULT_VAL_FRACTION = 0.05


class ProblemDataModule(Remembered, LightningDataModule):
    """Streams problems or logged chats, and keeps some aside.

    Args:
        datasets: Any of gsm8k, math, word_problems, digit_sums, chains and race. Their test splits are held out.
        root: Read gsm8k and math from ROOT/NAME/SPLIT.jsonl in place of the Hub.
        train_files: JSON Lines, JSON, CSV, TSV, Parquet or Excel files, folders or globs of them, or Hub ids as
            OWNER/NAME[:CONFIG][@SPLIT]. They are used in place of the datasets. From Python, a list of dicts or a
            datasets.Dataset will do too.
        val_files: Held-out problems, in any form that train_files takes.
        question_column: The question's column, if not question, problem or prompt. A dot reaches inside a column.
        answer_column: The gold answer's column, if not answer, final_answer, solution or ground_truth.
        val_fraction: Hold out this share of the training rows. With train_files and no val_files, null is 0.05.
        val_size: The most held-out problems to score before and after training. 0 scores none.
        batch_size: Problems in each step.
        max_prompt_tokens: A row with a longer prompt is skipped and reported.
        system_prompt: The system message. The default asks for reasoning and <answer> tags, and null sends none.
        budget_prompt: Added to the system message in training alone. {budget} stands for the training cap.
        user_prompt: The user's message, in which {question} stands for the question.
        chat_template_kwargs: Passed to the chat template, such as enable_thinking.
        date: The day that a chat template prints, as 2025-01-31. null is the day on which the run began.
        reading_version: How rows become problems, 1 to 3. null is the checkpoint's on resuming, or else the newest.
        adapt_prompts: Suit the default system prompt and logged tool calls to the model's chat template. null is the
            checkpoint's on resuming, or else true.
    """

    def __init__(
        self,
        datasets: list[str] = ["gsm8k", "math"],  # noqa: B006  (the command line shows it; nothing changes it)
        root: str | None = None,
        train_files: Sources | None = None,
        val_files: Sources | None = None,
        question_column: str | None = None,
        answer_column: str | None = None,
        val_fraction: float | None = None,
        val_size: int = 256,
        batch_size: int = 128,
        max_prompt_tokens: int = 2048,
        system_prompt: str | None = DEFAULT_SYSTEM_PROMPT,
        budget_prompt: str | None = None,
        user_prompt: str = DEFAULT_USER_PROMPT,
        chat_template_kwargs: dict[str, Any] | None = None,
        date: str | None = None,
        reading_version: int | None = None,
        adapt_prompts: bool | None = None,
    ) -> None:
        super().__init__()
        self._remember_all(locals())
        require(batch_size >= 1, "data.batch_size must be at least 1")
        require(val_size >= 0, "data.val_size must be 0 or more")
        require(val_fraction is None or 0 < val_fraction < 1, "data.val_fraction must be above 0 and below 1")
        require(QUESTION in user_prompt, f"data.user_prompt must hold {QUESTION}, where the question goes")
        if holds_rows(datasets):  # it is the first argument, and its name invites a Dataset
            require(train_files is None, "give the rows to train on as train_files alone")
            datasets, train_files = [], datasets
            self._remember(datasets=[])
        self._train_files, self._val_files = (
            self._files(train_files, "train_files"),
            self._files(val_files, "val_files"),
        )
        require(not (self._val_files and val_fraction), "give data.val_files or data.val_fraction, not both")
        self._datasets = [] if self._train_files else list(datasets)
        self._root = Path(root).expanduser() if root else None
        needs_default = self._train_files and val_size and not self._val_files
        self._val_fraction = val_fraction or (_DEFAULT_VAL_FRACTION if needs_default else None)
        self._val_size, self.batch_size, self._max_prompt_tokens = val_size, batch_size, max_prompt_tokens
        day, adapts = parse_date(date, "data.date"), adapt_prompts is not False
        self._prompts = PromptFormat(system_prompt, user_prompt, chat_template_kwargs or {}, day, adapts)
        self._given_prompts = self._prompts
        self.budget_prompt = budget_prompt
        self._reader = reader_class(reading_version)(question_column, answer_column)
        self._check_datasets()
        self.held_out: list[Problem] = []
        self.held_out_in_all = 0  # `evaluate` takes them all, where a run takes val_size
        self._held_out_questions: list[int] = []  # their hashes, where they are split from the training rows
        self.trained = TrainedQuestions()
        self.longest_prompt = 0  # in tokens

    def read_as(self, date: str | None, reading_version: int | None, adapt_prompts: bool, model: ModelSource) -> None:
        """Before `setup`, for the Trainer: the run's own values of the settings that a resume inherits."""
        prompts = replace(self._given_prompts, date=parse_date(date, "data.date"), adapts=adapt_prompts)
        self._prompts = prompts.suited_to(model.tokenizer)
        self._reader = reader_class(reading_version)(self._reader.question, self._reader.answer)

    def held_out_rows(
        self, grader: Grader, repeats: Repeats, record: Path, model: ModelSource, scored: Callable[[], list[str] | None]
    ) -> Iterator[Row]:
        """All of them, for an evaluation. Rows that were split from the training data are those of the run's `record`.

        The first release kept none. `scored` then gives the ids of the held-out problems in one of its checkpoints.
        """
        has_any = self._val_fraction or self._val_files or self._datasets
        require(has_any, "nothing is held out: the run has no val_files or val_fraction")
        self._reader = replace(self._reader, grader=grader)
        with self._splits(repeats) as (trained, rows):
            if self._val_fraction and (questions := _recorded_questions(record)):
                rows = self._recorded(chain(trained, rows), questions)
            elif self._val_fraction:
                rows = self._confirmed(list(trained), list(rows), scored(), model)
            yield from rows if self._val_fraction and self._train_files else repeats.filter(rows)

    def trained_questions(self, grader: Grader) -> TrainedQuestions:
        """From the rows as they are now, for a run that kept no record."""
        self._reader = replace(self._reader, grader=grader)
        with self._splits(Repeats(grader, self._reader.drops_repeats)) as (rows, _):
            return TrainedQuestions.of([Outline.of(row) for row in rows if row.question], is_exact=True)

    @classmethod
    def of_settings(cls, settings: Mapping[str, Any]) -> "ProblemDataModule":
        """Those of a run, in which a subclass may have recorded more."""
        known = inspect.signature(cls).parameters
        return cls(**{key: value for key, value in settings.items() if key in known})

    @property
    def prompts(self) -> PromptFormat:
        return self._prompts

    def record_split(self, record: Path) -> None:
        """Editing the training rows moves the split, and an evaluation must not follow it onto trained questions."""
        if self._val_fraction:
            questions = [f"{each:016x}" for each in self._held_out_questions]
            write_text(record, json.dumps({"format_version": 1, "questions": questions}) + "\n")

    def columns(self) -> Iterator[dict[str, Any]]:
        """Those of each training problem, and then of each held-out one."""
        return chain(self._table.columns(), (problem.columns for problem in self.held_out))

    def _recorded(self, rows: Iterable[Row], questions: set[int]) -> Iterator[Row]:
        found = [row for row in rows if question_hash(row) in questions]
        if questions != set(self._held_out_questions):
            left = len(set(map(question_hash, found)))
            warn(f"the training data has changed. {left:,} of the run's {len(questions):,} held-out questions are left")
        return iter(found)

    def _confirmed(
        self, trained: list[Row], rows: list[Row], ids: list[str] | None, model: ModelSource
    ) -> Iterator[Row]:
        """The split stands if it leads to the problems that the run scored."""
        if not ids:
            warn("the run kept no record of its held-out questions, so they are right only if its data is unchanged")
            return iter(rows)
        grader = self._reader.grader
        assert grader
        distinct = Repeats(grader, self._reader.drops_repeats, by_columns=False).filter(rows)
        pool = list(Screening(self._prompts, model.tokenizer, grader, self._max_prompt_tokens).problems(distinct))
        if [pool[index].id for index in self._chosen(len(pool))] == ids:
            return iter(rows)
        warn(f"the training data has changed, so only the {len(ids):,} problems that the run scored count as held out")
        known = set(ids)
        return (row for row in (*trained, *rows) if digest(row.asked, row.gold) in known)

    def _chosen(self, pool: int) -> list[int]:
        """The choice ignores the run's seed, so that runs can be compared on the same problems."""
        return np.random.default_rng(0).permutation(pool)[: self._val_size].tolist()

    def setup(self, stage: str) -> None:
        self._reader = replace(self._reader, grader=self._module.grader)
        self._training_prompts().warn_of_unused_parts(self._module.source.tokenizer)
        self._training_prompts().describe_conventions(self._module.source.tokenizer)
        states = on_every_rank(self._read_all)
        require(all(state == states[0] for state in states), "the ranks have read different data")

    @property
    def _module(self) -> Any:
        return self.trainer and self.trainer.lightning_module

    def _read_all(self) -> dict[str, Any]:
        grader, drop = self._module.grader, self._reader.drops_repeats
        for files, split in ((self._train_files, "train"), (self._val_files if self._val_size else [], "test")):
            for notice in filter(None, (left_out_of(entry, split) for entry in files)):
                say(notice)
        repeats, held_out_repeats = Repeats(grader, drop), Repeats(grader, drop, by_columns=False)
        with self._splits(repeats) as (train_rows, held_out_rows):
            self._table, outlines = self._read("Training data", train_rows, self._training_prompts(), repeats)
            self.trained = TrainedQuestions.of(outlines)
            if self._val_size:
                rows = self._unseen(
                    held_out_repeats.filter(held_out_rows), TrainedQuestions.of(outlines, is_exact=True)
                )
                pool, _ = self._read("Held-out data", rows, self._prompts, held_out_repeats)
        if self._val_size:
            require(len(pool), "no held-out problem is usable; to train without any, set data.val_size to 0")
            self.held_out, self.held_out_in_all = pool.take(self._chosen(len(pool))), len(pool)
        require(
            self.batch_size <= len(self._table),
            f"data.batch_size is {self.batch_size}, but there are only {len(self._table)} problems to train on",
        )
        return self.state_dict()

    def _unseen(self, rows: Iterable[Row], trained: TrainedQuestions) -> Iterator[Row]:
        """A run with an earlier reading must find the problems that its checkpoints have scores for."""
        overlap, is_left_out = 0, self._reader.keeps_units_apart
        for row in rows:
            overlap += (is_trained := bool(row.question) and Outline.of(row) in trained)
            if not (is_trained and is_left_out):
                yield row
        if overlap:
            fate = "are left out" if is_left_out else "flatter the run's own scores"
            warn(f"{overlap:,} of the held-out problems are also in the training data, and {fate}")

    def train_dataloader(self) -> StepBatches:
        trainer: Any = self.trainer
        return StepBatches(self._table, self.batch_size, lambda: trainer.global_step)

    def val_dataloader(self) -> DataLoader[Any]:
        """One batch, so that the sampler gets all the problems at once."""
        require(self.held_out, "there is nothing to validate on: data.val_size is 0")
        return DataLoader(cast(Any, [self.held_out]), batch_size=None, collate_fn=list)

    def state_dict(self) -> dict[str, Any]:
        return {"train": self._table.fingerprint, "held_out": [problem.id for problem in self.held_out]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict != self.state_dict():
            is_dated = self._prompts.prints_date(self._module.source.tokenizer)
            hint = ". The chat template prints the date: data.date must be the day the run began" if is_dated else ""
            raise CRTError(f"cannot resume: the data has changed since the checkpoint was saved{hint}")

    def _training_prompts(self) -> PromptFormat:
        if not self.budget_prompt:
            return self._prompts
        sentence = self.budget_prompt.replace("{budget}", str(self._module.training_sampling.max_tokens))
        return replace(self._prompts, system_prompt=" ".join(filter(None, [self._prompts.system_prompt, sentence])))

    @contextmanager
    def _splits(self, repeats: Repeats) -> Iterator[tuple[Iterator[Row], Iterator[Row]]]:
        """The rows to train on and those held out. `repeats` sees the training files before they are split."""
        rows = self._rows(self._train_files, "train")
        # The named datasets are trained on whole: the generated ones draw their rows with replacement.
        rows = repeats.filter(rows) if self._train_files else rows
        if self._val_fraction:
            with split_rows(rows, self._val_fraction, self._reader.keeps_units_apart) as sides:
                trained, held_out, self._held_out_questions = sides
                yield trained, held_out
        else:
            yield rows, self._rows(self._val_files, "test")

    def _rows(self, files: Sequence[str], split: str) -> Iterator[Row]:
        if files:
            return chain.from_iterable(own_rows(entry, split, self._reader) for entry in files)
        reader = replace(self._reader, question=None, answer=None)
        return chain.from_iterable(named_rows(name, split, self._root, reader) for name in self._datasets)

    def _read(
        self, title: str, rows: Iterable[Row], prompts: PromptFormat, repeats: Repeats
    ) -> tuple[ProblemTable, list[Outline]]:
        model, max_tokens = self._module.source, self._module.sampling.max_tokens
        screening = Screening(prompts, model.tokenizer, self._module.grader, self._max_prompt_tokens)
        table = ProblemTable(screening.problems(rows))
        say(f"{title}: {screening.report()}{repeats.report()}")
        prompts.warn_if_ignored(screening.chats)
        require(
            screening.longest_prompt + max_tokens <= (model.context_length or math.inf),
            f"the longest prompt ({screening.longest_prompt} tokens) and model.sampling.max_tokens ({max_tokens}) "
            f"exceed the model's context of {model.context_length}; lower max_tokens or data.max_prompt_tokens",
        )
        self.longest_prompt = max(self.longest_prompt, screening.longest_prompt)
        return table, screening.outlines

    def _files(self, given: Sources | None, key: str) -> list[str]:
        entries = entries_of(given, key)
        if holds_rows(given):
            self._remember(**{key: entries})
        for entry in entries:
            require_source(entry, f"data.{key}")
        return entries

    def _check_datasets(self) -> None:
        known = [*HUB_DATASETS, *GENERATED_DATASETS]
        require(self._datasets or self._train_files, "there is no data: give data.datasets or data.train_files")
        for name in self._datasets:
            require(name in known, f"data.datasets: there is no {name!r}; choose from {', '.join(known)}")
        if self._root is None:
            return
        stored = [name for name in self._datasets if name in HUB_DATASETS]
        require(stored, f"data.root has no effect: it serves {' and '.join(HUB_DATASETS)}, and this run reads neither")
        needs_test_split = self._val_size and not (self._val_files or self._val_fraction)
        for name in stored:
            train, test = (dataset_file(self._root, name, split) for split in ("train", "test"))
            require(train.is_file(), f"data.root: there is no file {train}")
            require(
                test.is_file() or not needs_test_split,
                f"data.root: there is no file {test}; to hold out training rows instead, set data.val_fraction",
            )


def _recorded_questions(record: Path) -> set[int]:
    try:
        contents = json.loads(record.read_bytes())
        require(contents["format_version"] == 1, f"{record} is in a format that this release does not read")
        return {int(each, 16) for each in contents["questions"]}
    except FileNotFoundError:
        return set()
    except (ValueError, LookupError, TypeError):
        warn(f"{record} is damaged, so the held-out questions are checked against the last checkpoint")
        return set()
