"""One model's saved responses to one benchmark, as arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from crt_lightning.core.measure import ACCURACY, Measure
from crt_lightning.data.readers.repeats import COLUMN_BLIND_GRADERS, without_indexes
from crt_lightning.data.units import Outline, Units, first_linked
from crt_lightning.evaluation.replies import is_the_models, is_uncounted
from crt_lightning.results.request_fields import as_sent
from crt_lightning.results.statistics import Scores
from crt_lightning.results.store import BenchmarkFolder

Row = Mapping[str, Any]


def _is_unanswered(row: Row) -> bool:
    is_empty = row.get("only_reasons") or not row["response"].strip() or row["verdict"] == "no_answer"
    return bool(is_empty) and not (row["truncated"] or row["correct"] or "failure" in row)


_FLAGS: dict[str, Callable[[Row], Any]] = {
    "correct": lambda row: row["correct"],
    "truncated": lambda row: row["truncated"],
    "looped": lambda row: row.get("looped"),
    "unanswered": _is_unanswered,
    "refused": lambda row: "refusal" in row,
    "failed": lambda row: "failure" in row,
    "ungraded": lambda row: row["verdict"] == "error" and is_the_models(row),
    "uncounted": lambda row: is_the_models(row) and is_uncounted(row["length"], row["response"]),
    "reasoning_is_estimated": lambda row: row.get("reasoning_is_estimated"),
}
_FIGURES: dict[str, Callable[[Row], float | None]] = {
    "lengths": lambda row: row["length"],
    "retried_lengths": lambda row: row.get("retried_tokens", 0),
    "text_bytes": lambda row: len(row["response"].encode(errors="replace")),
    "gzip_ratios": lambda row: row.get("gzip_ratio"),
    "prompt_lengths": lambda row: row.get("prompt_tokens") or None,
    "reasoning_lengths": lambda row: row.get("reasoning_tokens"),
    "seconds": lambda row: row.get("seconds"),
    "concurrency": lambda row: row.get("concurrency"),
}
_BYTES_A_TOKEN = 4


@dataclass(frozen=True)
class Questions:
    """What the models that are compared share. Each array has a value for each question.

    `originals` and `units` are those of `Units`. One that is not `unseen` was in a model's training data.
    """

    originals: np.ndarray
    units: np.ndarray
    unseen: np.ndarray

    @classmethod
    def of(cls, folder: BenchmarkFolder) -> "Questions":
        rows = folder.questions
        unseen = np.ones(len(rows), dtype=bool)
        if all("unit" in row for row in rows):
            return cls(np.array([row["original"] for row in rows]), np.array([row["unit"] for row in rows]), unseen)
        # The first two releases stored no messages, so these go by the last one and by the columns.
        found = Units.of([Outline.of(_StoredQuestion(row["question"], row["columns"])) for row in rows])
        return cls(_repeated(folder), found.units, unseen)


@dataclass(frozen=True)
class _StoredQuestion:
    question: str
    columns: Row
    messages: None = None


@dataclass(frozen=True)
class Outcomes:
    """The arrays are [questions, samples], with NaN for what was not recorded.

    A response that was refused, failed or has no credible count is no saving, so its length is an estimate.
    """

    folder: BenchmarkFolder
    questions: Questions
    correct: np.ndarray
    truncated: np.ndarray
    looped: np.ndarray
    unanswered: np.ndarray
    refused: np.ndarray
    failed: np.ndarray
    ungraded: np.ndarray
    uncounted: np.ndarray
    reasoning_is_estimated: np.ndarray
    lengths: np.ndarray
    retried_lengths: np.ndarray
    text_bytes: np.ndarray
    gzip_ratios: np.ndarray
    prompt_lengths: np.ndarray
    reasoning_lengths: np.ndarray
    seconds: np.ndarray
    concurrency: np.ndarray

    @classmethod
    def load(cls, folder: BenchmarkFolder, questions: Questions | None = None) -> "Outcomes":
        # Only a server's counts are in doubt, and checking one means splitting the response into words.
        flags = _FLAGS if folder.settings.get("sampler") == "endpoint" else _FLAGS | {"uncounted": lambda row: False}
        rows = (
            [*(bool(read(row)) for read in flags.values()), *(read(row) for read in _FIGURES.values())]
            for row in folder.responses()
        )
        table: np.ndarray = np.fromiter(rows, np.dtype((float, len(_FLAGS) + len(_FIGURES))))
        folder.require_complete(len(table))
        columns = table.T.reshape(table.shape[1], -1, folder.settings["samples"])
        named = dict(zip([*_FLAGS, *_FIGURES], columns, strict=True))
        named |= {name: named[name] > 0 for name in _FLAGS}
        loaded = cls(folder, questions or Questions.of(folder), **named)
        usual = loaded.lengths[loaded.has_count].mean() if loaded.has_count.any() else 0
        np.copyto(loaded.lengths, np.maximum(loaded.text_bytes / _BYTES_A_TOKEN, usual), where=~loaded.has_count)
        return loaded

    @cached_property
    def settings(self) -> dict[str, Any]:
        return as_sent(self.folder.settings)

    @cached_property
    def has_count(self) -> np.ndarray:
        return ~(self.refused | self.failed | self.uncounted)

    @property
    def measure(self) -> Measure:
        return Measure(self.folder.settings.get("grader", {}).get("measure", ACCURACY))

    def merged(self, values: np.ndarray, members: np.ndarray) -> np.ndarray:
        """From a value for each question to one for each distinct member. A question and its repeats count as one."""
        _, groups, sizes = np.unique(self.questions.originals[members], return_inverse=True, return_counts=True)
        return np.bincount(groups, values[members]) / sizes

    def units_of(self, members: np.ndarray) -> np.ndarray:
        """In the order of `merged`."""
        return self.questions.units[np.unique(self.questions.originals[members])]

    def scores(self, members: np.ndarray | None = None) -> Scores:
        members = self.questions.unseen if members is None else members
        accuracy, length, truncated = (
            self.merged(table.mean(1), members).tolist() for table in (self.correct, self.lengths, self.truncated)
        )
        units = self.units_of(members).tolist()
        return Scores(samples=self.correct.shape[1], accuracy=accuracy, length=length, truncated=truncated, units=units)


def was_trained_on(folder: BenchmarkFolder) -> np.ndarray:
    return np.array([bool(row.get("was_trained_on")) for row in folder.questions])


def _repeated(folder: BenchmarkFolder) -> np.ndarray:
    """The prompt counts as well as the id, which in the first reading is the same for chats that end alike."""
    reads_columns = folder.settings.get("grader", {}).get("class") not in COLUMN_BLIND_GRADERS
    if reads_columns and "reading_version" in folder.settings:
        # `evaluate` has left out the repeats, and it saw the long columns that are not stored.
        return np.arange(len(folder.questions))
    return first_linked(
        [repr((row["id"], row.get("prompt"), without_indexes(row["columns"]) if reads_columns else None))]
        for row in folder.questions
    )
