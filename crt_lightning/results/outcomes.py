"""One model's saved responses to one benchmark, as arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from crt_lightning.core.measure import Measure
from crt_lightning.core.transcript import Transcript
from crt_lightning.core.usage import Usage
from crt_lightning.grading.interface import Verdict
from crt_lightning.results.request_fields import as_sent
from crt_lightning.results.rows import QuestionRow, ResponseRow
from crt_lightning.results.statistics import Scores
from crt_lightning.results.store import BenchmarkFolder


def _of_episode(read: Callable[[Transcript], int]) -> Callable[[ResponseRow], int | None]:
    return lambda row: read(row.reply.transcript) if row.reply.transcript else None


_FLAGS: dict[str, Callable[[ResponseRow], bool]] = {
    "correct": lambda row: row.correct,
    "truncated": lambda row: row.reply.truncated,
    "looped": lambda row: row.reply.looped,
    "unanswered": lambda row: row.is_unanswered,
    "refused": lambda row: row.reply.is_refused,
    "failed": lambda row: row.reply.has_failed,
    "ungraded": lambda row: row.verdict is Verdict.ERROR and row.reply.is_answered,
    "troubled": lambda row: row.reply.transcript is not None and row.reply.transcript.is_troubled and not row.correct,
    "uncounted": lambda row: row.reply.is_uncounted,
    "reasoning_is_estimated": lambda row: row.reply.reasoning_is_estimated,
}
_FIGURES: dict[str, Callable[[ResponseRow], float | None]] = {
    "lengths": lambda row: row.reply.length,
    "retried_lengths": lambda row: row.reply.retried_tokens or 0,
    "text_bytes": lambda row: len(row.reply.own_text.encode(errors="replace")),
    "gzip_ratios": lambda row: row.gzip_ratio,
    "prompt_lengths": lambda row: row.reply.prompt_tokens or None,
    "reasoning_lengths": lambda row: row.reply.reasoning_tokens,
    "seconds": lambda row: row.reply.seconds,
    "concurrency": lambda row: row.reply.concurrency,
    "turns": _of_episode(lambda episode: len(episode.turns)),
    "calls": _of_episode(lambda episode: len(episode.uses)),
    "failed_calls": _of_episode(lambda episode: episode.failed_calls),
    "later_inputs": _of_episode(lambda episode: sum(turn.input_tokens for turn in episode.turns[1:])),
    "spans": lambda row: row.reply.transcript.span if row.reply.transcript else row.reply.length,
}
_BYTES_A_TOKEN = 4


@dataclass(frozen=True)
class Questions:
    """What the models that are compared share. Each array has a value for each question.

    `originals` and `units` are as in `QuestionRow`. One that is not `unseen` was in a model's training data.
    """

    originals: np.ndarray
    units: np.ndarray
    unseen: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[QuestionRow]) -> "Questions":
        originals, units = np.array([row.original for row in rows]), np.array([row.unit for row in rows])
        return cls(originals, units, unseen=np.ones(len(rows), dtype=bool))


@dataclass(frozen=True)
class Outcomes:
    """The arrays are [questions, samples], with NaN for what was not recorded.

    A response that was refused, failed or has no credible count is no saving, so its length is an estimate.
    A cap limits `spans`, which are the lengths plus any tools' results. `later_inputs` are what an episode read after
    its first turn. A `troubled` one went wrong after a tool was out of reach.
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
    troubled: np.ndarray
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
    turns: np.ndarray
    calls: np.ndarray
    failed_calls: np.ndarray
    later_inputs: np.ndarray
    spans: np.ndarray

    @classmethod
    def load(cls, folder: BenchmarkFolder, questions: Questions | None = None) -> "Outcomes":
        # Only a server's counts are in doubt, and checking one means splitting the response into words.
        flags = _FLAGS if folder.was_served else _FLAGS | {"uncounted": lambda row: False}
        rows = (
            [*(bool(read(row)) for read in flags.values()), *(read(row) for read in _FIGURES.values())]
            for row in folder.responses()
        )
        table: np.ndarray = np.fromiter(rows, np.dtype((float, len(_FLAGS) + len(_FIGURES))))
        folder.require_complete(len(table))
        columns = table.T.reshape(table.shape[1], -1, folder.settings["samples"])
        named = dict(zip([*_FLAGS, *_FIGURES], columns, strict=True))
        named |= {name: named[name] > 0 for name in _FLAGS}
        loaded = cls(folder, questions or Questions.of(folder.questions), **named)
        usual = loaded.lengths[loaded.has_count].mean() if loaded.has_count.any() else 0
        np.copyto(loaded.lengths, np.maximum(loaded.text_bytes / _BYTES_A_TOKEN, usual), where=~loaded.has_count)
        if cap := loaded.settings["max_tokens"]:  # an episode's span leaves out the result that did not fit
            np.copyto(loaded.spans, cap, where=loaded.truncated & np.isfinite(loaded.turns))
        return loaded

    @cached_property
    def settings(self) -> dict[str, Any]:
        return as_sent(self.folder.settings)

    @cached_property
    def has_count(self) -> np.ndarray:
        return ~(self.refused | self.failed | self.uncounted)

    @property
    def usage(self) -> Usage:
        prompts, later, calls = map(np.nan_to_num, (self.prompt_lengths, self.later_inputs, self.calls))
        return Usage(self.lengths, prompts + later, calls)

    @property
    def measure(self) -> Measure:
        return self.folder.measure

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
