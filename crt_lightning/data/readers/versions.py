"""The readings that `data.reading_version` chooses between.

Checkpoints and evaluation results hold hashes of their problems, so what an old version reads must never change.
"""

import re
from dataclasses import replace
from typing import Any

from crt_lightning.base.errors import CRTError, require
from crt_lightning.data.readers.arrow import NarrowFloat
from crt_lightning.data.readers.columns import cell_text
from crt_lightning.data.readers.escapes import require_whole_box
from crt_lightning.data.readers.json_text import to_json
from crt_lightning.data.readers.options import ChoiceReader
from crt_lightning.data.readers.rows import Row, RowReader
from crt_lightning.data.readers.text import Record
from crt_lightning.grading import CodeGrader, MathGrader
from crt_lightning.grading.answers import last_box

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])")


class FirstReader(RowReader):
    """Takes the question and the answer as they stand, knows a chat by its last question, and keeps repeats."""

    version = 1
    drops_repeats = False
    question_columns = ("question", "problem", "prompt")
    answer_columns = ("reward_model.ground_truth", "answer", "solution", "ground_truth")

    @staticmethod
    def final_answer(text: str) -> str:
        if "####" in text:
            return text.rpartition("####")[2].strip()
        return (last_box(text) or "") if _BOX.search(text) else text.strip()

    def _text(self, value: Any, column: str, where: str) -> str:
        require_whole_box(text := cell_text(_widened(value), column, where), column, where)
        return text

    def completed(self, row: Row, record: Record, choices: ChoiceReader) -> Row:
        form, (column, value) = self._gold_form(row.source), self._answer_cell(record, row.where)
        is_json = form == "any" and isinstance(value, list | dict)
        text = (to_json(_widened(value)) if is_json else self._text(value, column, row.where)).strip()
        if form == "final_answer":
            unmarked = column.lower() == "solution" and "####" not in text and last_box(text) is None and " " in text
            text = "" if unmarked and not self.answer else self.final_answer(text)
        try:
            newest = RowReader(self.question, self.answer, self.grader).completed(row, record, choices)
            agrees = (newest.asked, newest.gold) == (row.question, text)
        except CRTError:
            agrees = False
        # The maths grader now finds no answer in some golds that these runs hold, such as a list of two.
        check = self.grader and type(self.grader.for_source(row.source)).check_golds
        is_kept = check is MathGrader.check_golds and bool(self.final_answer(text))
        # The code grader now refuses tests that an empty program passes. In these runs they stay, and pass nothing.
        is_kept = is_kept or (check is CodeGrader.check_golds and bool(re.search(r"\bassert", text)))
        remark = "" if agrees else "but reading_version 2 would read it differently"
        return replace(row, gold=text, remark=remark, is_kept=is_kept)


_READERS = {reader.version: reader for reader in (FirstReader, RowReader)}
FIRST_READING, NEWEST_READING = min(_READERS), max(_READERS)


def reader_class(version: int | None, setting: str = "data.reading_version") -> type[RowReader]:
    """None is the newest."""
    require(version is None or version in _READERS, f"{setting} must be {' or '.join(map(str, _READERS))}, or null")
    return _READERS[version or NEWEST_READING]


def _widened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _widened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_widened(item) for item in value]
    return value.widened if isinstance(value, NarrowFloat) else value
