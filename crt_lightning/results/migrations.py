"""Works out what the first two releases did not store about their questions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from crt_lightning.data.labels import PROMPT_LENGTH, length_band
from crt_lightning.data.readers.repeats import COLUMN_BLIND_GRADERS, without_indexes
from crt_lightning.data.units import Outline, Units, first_linked
from crt_lightning.results.rows import Stored


@dataclass(frozen=True)
class _WithoutMessages:
    question: str
    columns: Stored
    messages: None = None


def has_units(questions: Sequence[Stored]) -> bool:
    return all("unit" in row for row in questions)


def migrated_questions(questions: Sequence[Stored], settings: Stored) -> list[dict[str, Any]]:
    """Adds each question's `original`, its `unit` and the band of its prompt's length, where they are missing."""
    if not has_units(questions):
        # No messages were stored, so the units go by the last one and by the columns.
        units = Units.of([Outline.of(_WithoutMessages(row["question"], row["columns"])) for row in questions]).units
        questions = [
            {**row, "original": int(original), "unit": int(unit)}
            for row, original, unit in zip(questions, _originals(questions, settings), units, strict=True)
        ]
    return [
        {**row, "columns": {PROMPT_LENGTH: length_band(len(row["question"]))} | row["columns"]} for row in questions
    ]


def _originals(questions: Sequence[Stored], settings: Stored) -> np.ndarray:
    """The prompt counts as well as the id, since the first reading gave one id to all chats that end alike."""
    reads_columns = settings.get("grader", {}).get("class") not in COLUMN_BLIND_GRADERS
    if reads_columns and "reading_version" in settings:
        # `evaluate` left out the repeats itself, and it saw long columns that are not stored.
        return np.arange(len(questions))
    return first_linked(
        [repr((row["id"], row["prompt"], without_indexes(row["columns"]) if reads_columns else None))]
        for row in questions
    )
