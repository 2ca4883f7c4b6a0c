"""Finds the question, the gold answer and the source among a record's columns."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from crt_lightning._errors import CRTError, require
from crt_lightning._records.json_text import to_json, typed
from crt_lightning._records.text import Record, Records
from crt_lightning.grading import Grader
from crt_lightning.grading._extract import gold_answer, last_box

MAX_ANSWER_CHARACTERS = 100_000
_QUESTION_COLUMNS = ("question", "problem", "prompt")
_ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "solution", "ground_truth")
_SOURCE_COLUMNS = ("data_source", "source")
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](?:role|content)["']\s*:""")
_LONGEST_LABEL = 100

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Row:
    """`where` lets a user find it. An empty `question` or `gold` means that it has none."""

    source: str
    where: str
    question: str
    gold: str
    columns: Record = field(default_factory=dict)
    messages: Messages | None = None


@dataclass(frozen=True)
class RowReader:
    """`question` and `answer` name columns in place of the usual ones. `grader` says what a gold answer may be."""

    question: str | None = None
    answer: str | None = None
    grader: Grader | None = None
    needs_question: bool = True

    @property
    def expected(self) -> list[str]:
        return [*self._question_names, *self._answer_names]

    def rows(self, records: Records, source: str) -> Iterator[Row]:
        """`source` is for records that name none."""
        for index, (where, record) in enumerate(records):
            own_source = find_column(record, _SOURCE_COLUMNS, where)[1]
            named = own_source.strip() if isinstance(own_source, str) and own_source.strip() else source
            question, messages = self._question(record, where, is_first=index == 0)
            gold = self._gold(record, where, named, is_first=index == 0)
            yield Row(named, where, question, gold, typed(record, where), messages)

    @property
    def _question_names(self) -> tuple[str, ...]:
        return (self.question.lower(),) if self.question else _QUESTION_COLUMNS

    @property
    def _answer_names(self) -> tuple[str, ...]:
        return (self.answer.lower(),) if self.answer else _ANSWER_COLUMNS

    def _question(self, record: Record, where: str, is_first: bool) -> tuple[str, Messages | None]:
        has_chat = not self.question and isinstance(find_column(record, ["prompt"], where)[1], list)
        column, value = find_column(record, ["prompt"] if has_chat else self._question_names, where)
        if is_first and self.needs_question and not column:
            raise _no_column("question", self._question_names, record, where)
        if isinstance(value, list):
            messages = _messages(value, f"{where}: `{column}`")
            return next(turn["content"] for turn in reversed(messages) if turn["role"] == "user").strip(), messages
        text = cell_text(value, column, where).strip()
        require(not _MESSAGES_AS_TEXT.match(text), f"{where}: `{column}` holds chat messages as text, not as a list")
        return text, None

    def _gold(self, record: Record, where: str, source: str, is_first: bool) -> str:
        form = self.grader.for_source(source).gold_form if self.grader else "final_answer"
        column, value = find_column(record, self._answer_names, where)
        if is_first and not column and (self.answer or form != "any"):
            raise _no_column("answer", self._answer_names, record, where)
        text = to_json(value) if form == "any" and isinstance(value, list | dict) else cell_text(value, column, where)
        text = text.strip()
        if form == "final_answer":
            # A worked solution without a marked result has no gold answer; it is not one itself.
            unmarked = column.lower() == "solution" and "####" not in text and last_box(text) is None and " " in text
            text = "" if unmarked and not self.answer else gold_answer(text)
        limit = MAX_ANSWER_CHARACTERS
        require(len(text) <= limit, f"{where}: an answer may have at most {limit:,} characters")
        return text


def find_column(record: Mapping[str, Any], names: Iterable[str], where: str) -> tuple[str, Any]:
    """The first of these lower-case names that the record has in any case, and its value. A dot reaches inside."""
    for name in names:
        columns = [column for column in record if column.strip().lower() == name]
        require(len(columns) <= 1, f"{where}: the columns {' and '.join(map(repr, columns))} could each be meant")
        if columns:
            return columns[0], record[columns[0]]
        outer, dot, rest = name.partition(".")
        inner = find_column(record, [outer], where)[1] if dot else None
        if isinstance(inner, Mapping) and (found := find_column(inner, [rest], where))[0]:
            return name, found[1]
    return "", None


def cell_text(value: Any, column: str, where: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        raise CRTError(f"{where}: `{column}` must be text or a number, not {to_json(value):.60}")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    # JSON reads a lone \b or \f as a control character, which would make a right answer wrong in silence.
    if "\boxed{" in text or "\frac{" in text:
        raise CRTError(rf"{where}: `{column}` holds \boxed or \frac with one backslash; JSON needs two")
    return text


def short_columns(columns: Mapping[str, Any]) -> dict[str, str]:
    """Those that problems can be grouped by, as text. A nested one is named as in `extra_info.level`."""
    found: dict[str, str] = {}
    for name, value in columns.items():
        if isinstance(value, Mapping):
            found |= {f"{name}.{inner}": text for inner, text in short_columns(value).items()}
        elif isinstance(value, str | int | float) and len(str(value)) <= _LONGEST_LABEL:
            found[name] = str(value)
    return found


def _no_column(role: str, names: Iterable[str], record: Record, where: str) -> CRTError:
    return CRTError(
        f"{where}: no {role} column. Expected one of {', '.join(names)}; found {', '.join(record) or 'none'}. "
        f"The setting {role}_column names another"
    )


def _messages(turns: list[Any], what: str) -> Messages:
    require(
        all(
            isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))
            for turn in turns
        ),
        f"{what} must be text, or messages that each have a role and text as their content",
    )
    require(any(turn["role"] == "user" for turn in turns), f"{what} has no message from the user")
    require(turns[-1]["role"] != "assistant", f"{what} ends with the assistant's message, which the model is to write")
    # Parquet gives every message the keys that any has.
    return [{key: value for key, value in turn.items() if value is not None} for turn in turns]
