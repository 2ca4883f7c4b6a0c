"""Reads the rows that a run's settings name, and tells those that it trains on from those that it holds out."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crt_lightning.base.console import say, warn
from crt_lightning.base.errors import require
from crt_lightning.base.files import write_text
from crt_lightning.base.seeds import digest
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.data.readers.repeats import Repeats
from crt_lightning.data.readers.sources import left_out_of, require_source
from crt_lightning.data.readers.table import Row
from crt_lightning.data.readers.versions import reader_class
from crt_lightning.data.screening import Screening, question_hash, split_rows
from crt_lightning.data.sources import GENERATED_DATASETS, HUB_DATASETS, dataset_file, entries_of, named_rows, own_rows
from crt_lightning.data.trained import TrainedQuestions
from crt_lightning.data.units import Outline
from crt_lightning.grading import Grader
from crt_lightning.models.source import ModelSource
from crt_lightning.settings.fields import Sources
from crt_lightning.settings.run import DataSettings

_DEFAULT_VAL_FRACTION = 0.05


class Sides(NamedTuple):
    """Read `trained` first. `questions` are the hashes of the held-out ones, where they were split from the rest."""

    trained: Iterator[Row]
    held_out: Iterator[Row]
    questions: list[int]


class Splits:
    """`val_fraction` is the share that is split from the training rows, or None if held-out rows come separately."""

    def __init__(self, settings: DataSettings, grader: Grader | None = None) -> None:
        self._settings, self._grader = settings, grader
        self._train_files, self._val_files = (
            _files(settings.train_files, "train_files"),
            _files(settings.val_files, "val_files"),
        )
        require(not (self._val_files and settings.val_fraction), "give data.val_files or data.val_fraction, not both")
        self._datasets = [] if self._train_files else list(settings.datasets)
        self._root = Path(settings.root).expanduser() if settings.root else None
        needs_default = self._train_files and settings.val_size and not self._val_files
        self.val_fraction = settings.val_fraction or (_DEFAULT_VAL_FRACTION if needs_default else None)
        self.reader = reader_class(settings.reading_version)(settings.question_column, settings.answer_column, grader)
        self._check_datasets()

    def repeats(self, by_columns: bool = True) -> Repeats:
        assert self._grader
        return Repeats(self._grader, self.reader.drops_repeats, by_columns=by_columns)

    @contextmanager
    def sides(self, repeats: Repeats) -> Iterator[Sides]:
        """`repeats` sees the training files before they are split."""
        rows = self._rows(self._train_files, "train")
        # The named datasets are trained on whole: the generated ones draw their rows with replacement.
        rows = repeats.filter(rows) if self._train_files else rows
        if self.val_fraction:
            with split_rows(rows, self.val_fraction, self.reader.keeps_units_apart) as sides:
                yield Sides(*sides)
        else:
            yield Sides(rows, self._rows(self._val_files, "test"), [])

    def say_what_is_left_out(self) -> None:
        val_files = self._val_files if self._settings.val_size else []
        for files, split in ((self._train_files, "train"), (val_files, "test")):
            for notice in filter(None, (left_out_of(entry, split) for entry in files)):
                say(notice)

    def scored_in_training(self, pool: int) -> list[int]:
        """Places among the held-out problems. The run's seed has no say, so that runs meet the same problems."""
        return np.random.default_rng(0).permutation(pool)[: self._settings.val_size].tolist()

    def trained_questions(self) -> TrainedQuestions:
        """From the rows as they are now, for a run that kept no record."""
        with self.sides(self.repeats()) as sides:
            return TrainedQuestions.of([Outline.of(row) for row in sides.trained if row.question], is_exact=True)

    def held_out_rows(
        self,
        repeats: Repeats,
        record: Path,
        prompts: PromptFormat,
        model: ModelSource,
        scored: Callable[[], list[str] | None],
    ) -> Iterator[Row]:
        """All of them, for an evaluation. Rows that were split from the training data are those of the run's `record`.

        The first release kept none. `scored` then gives the ids of the held-out problems in one of its checkpoints.
        """
        has_any = self.val_fraction or self._val_files or self._datasets
        require(has_any, "nothing is held out: the run has no val_files or val_fraction")
        with self.sides(repeats) as sides:
            rows: Iterable[Row] = sides.held_out
            if self.val_fraction and (questions := _recorded_questions(record)):
                rows = _recorded(sides, questions)
            elif self.val_fraction:
                rows = self._confirmed(list(sides.trained), list(rows), scored(), prompts, model)
            yield from rows if self.val_fraction and self._train_files else repeats.filter(rows)

    def _confirmed(
        self, trained: list[Row], rows: list[Row], ids: list[str] | None, prompts: PromptFormat, model: ModelSource
    ) -> list[Row]:
        """The split stands if it leads to the problems that the run scored."""
        if not ids:
            warn("the run kept no record of its held-out questions, so they are right only if its data is unchanged")
            return rows
        assert self._grader
        screening = Screening(prompts, model.tokenizer, self._grader, self._settings.max_prompt_tokens)
        pool = list(screening.problems(self.repeats(by_columns=False).filter(rows)))
        if [pool[index].id for index in self.scored_in_training(len(pool))] == ids:
            return rows
        warn(f"the training data has changed, so only the {len(ids):,} problems that the run scored count as held out")
        known = set(ids)
        return [row for row in (*trained, *rows) if digest(row.asked, row.gold) in known]

    def _rows(self, files: Sequence[str], split: str) -> Iterator[Row]:
        if files:
            return chain.from_iterable(own_rows(entry, split, self.reader) for entry in files)
        reader = replace(self.reader, question=None, answer=None)
        return chain.from_iterable(named_rows(name, split, self._root, reader) for name in self._datasets)

    def _check_datasets(self) -> None:
        known = [*HUB_DATASETS, *GENERATED_DATASETS]
        require(self._datasets or self._train_files, "there is no data: give data.datasets or data.train_files")
        for name in self._datasets:
            require(name in known, f"data.datasets: there is no {name!r}; choose from {', '.join(known)}")
        if self._root is None:
            return
        stored = [name for name in self._datasets if name in HUB_DATASETS]
        require(stored, f"data.root has no effect: it serves {' and '.join(HUB_DATASETS)}, and this run reads neither")
        needs_test_split = self._settings.val_size and not (self._val_files or self.val_fraction)
        for name in stored:
            train, test = (dataset_file(self._root, name, split) for split in ("train", "test"))
            require(train.is_file(), f"data.root: there is no file {train}")
            require(
                test.is_file() or not needs_test_split,
                f"data.root: there is no file {test}; to hold out training rows instead, set data.val_fraction",
            )


def record_questions(record: Path, questions: Iterable[int]) -> None:
    """Editing the training rows moves the split, and an evaluation must not follow it onto trained questions."""
    write_text(record, json.dumps({"format_version": 1, "questions": [f"{each:016x}" for each in questions]}) + "\n")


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


def _recorded(sides: Sides, questions: set[int]) -> list[Row]:
    found = [row for row in chain(sides.trained, sides.held_out) if question_hash(row) in questions]
    if questions != set(sides.questions):
        left = len(set(map(question_hash, found)))
        warn(f"the training data has changed. {left:,} of the run's {len(questions):,} held-out questions are left")
    return found


def _files(given: Sources | None, key: str) -> list[str]:
    entries = entries_of(given, key)
    for entry in entries:
        require_source(entry, f"data.{key}")
    return entries
