"""What every reading shares: finding the question, the gold answer and the source among a record's columns.

Released readings depend on it. To read something differently, override it in the live reader, `rows.RowReader`.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from crt_lightning.base.errors import CRTError, require
from crt_lightning.data.readers import escapes, golds
from crt_lightning.data.readers.columns import cell_text, find_column
from crt_lightning.data.readers.delimited import RunOnRecord
from crt_lightning.data.readers.json_text import to_json
from crt_lightning.data.readers.options import Choice, ChoiceReader
from crt_lightning.data.readers.text import Messages, Record, Records, UnusableRow
from crt_lightning.data.readers.workbook import UncalculatedCell
from crt_lightning.grading import ChoiceGrader, Grader, ReferenceVote
from crt_lightning.grading.answers import gold_answer

MAX_ANSWER_CHARACTERS = 100_000
REQUEST_COLUMNS = ("messages", "request", "request_body", "body")
_SOURCE_COLUMNS = ("data_source", "source")
MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](?:role|content)["']\s*:""")


@dataclass(frozen=True)
class Row:
    """`where` lets a user find it. An empty `question` or `gold` means that it has none.

    `flaw` says why it has none, and `remark` why a usable row deserves a look. `identity` stands in for the
    question in hashes where that would not do, as for a chat of several messages. `is_kept` keeps a row whatever
    the grader makes of its gold answer. Only a row that `is_logged` has `tools`, and one that `is_adaptable`
    may have its messages put into the form that a template shows. A row with an `error` could not be read at all.
    `request` has the fields that it sets for itself, such as its temperature.
    """

    source: str
    where: str
    question: str
    gold: str
    columns: Record = field(default_factory=dict)
    messages: Messages | None = None
    flaw: str = ""
    remark: str = ""
    identity: str = ""
    is_kept: bool = False
    is_logged: bool = False
    tools: list[dict[str, Any]] = field(default_factory=list)
    is_adaptable: bool = False
    error: UnusableRow | None = None
    request: dict[str, Any] = field(default_factory=dict)

    @property
    def asked(self) -> str:
        """What makes two rows the same question."""
        return self.identity or self.question


@dataclass(frozen=True)
class Exchange:
    """`messages` are all that came before a log's last turn, and `reply` is that turn's text. `flaw` says why not."""

    messages: Messages = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    reply: str = ""
    flaw: str = ""
    remark: str = ""


@dataclass(frozen=True)
class TableReader(ABC):
    """`question` and `answer` name columns in place of the usual ones. `grader` says what a gold answer may be."""

    question: str | None = None
    answer: str | None = None
    grader: Grader | None = None
    needs_question: bool = True

    version: ClassVar[int]
    skips_unusable: ClassVar[bool] = False  # or else one record that cannot be read refuses its file
    drops_repeats: ClassVar[bool] = True
    keeps_units_apart: ClassVar[bool] = False  # or else a conversation may lie on both sides of a split
    question_columns: ClassVar[tuple[str, ...]] = ("question", "problem", "prompt", "query")
    answer_columns: ClassVar[tuple[str, ...]] = (
        "reward_model.ground_truth", "answer", "final_answer", "solution", "ground_truth",
        "answerkey", "answer_index", "gold",
    )  # fmt: skip

    @property
    def expected(self) -> list[str]:
        return [*self._question_names, *self._answer_names, *([] if self.question else REQUEST_COLUMNS[:-1])]

    @staticmethod
    def final_answer(text: str) -> str:
        return gold_answer(text)

    @abstractmethod
    def rows(self, records: Records, source: str) -> Iterator[Row]:
        """`source` is for records that name none."""

    @staticmethod
    def _source(record: Record, where: str, default: str) -> str:
        own = find_column(record, _SOURCE_COLUMNS, where)[1]
        return own.strip() if isinstance(own, str) and own.strip() else default

    @staticmethod
    def _require_short_gold(row: Row) -> None:
        if len(row.gold) > MAX_ANSWER_CHARACTERS:
            limit = f"{MAX_ANSWER_CHARACTERS:,} characters"
            raise UnusableRow(f"{row.where}: an answer may have at most {limit}", f"an answer of over {limit}")

    @property
    def _question_names(self) -> tuple[str, ...]:
        return (self.question.lower(),) if self.question else self.question_columns

    @property
    def _answer_names(self) -> tuple[str, ...]:
        return (self.answer.lower(),) if self.answer else self.answer_columns

    def _gold_form(self, source: str) -> str:
        return self.grader.for_source(source).gold_form if self.grader else "final_answer"

    def _require_columns(self, record: Record, where: str, source: str, is_logged: bool) -> None:
        if self.needs_question and not is_logged and not self._question_cell(record, where)[0]:
            logs = () if self.question else REQUEST_COLUMNS[:2]
            raise _no_column("question", [*self._question_names, *logs], record, where)
        if (self.answer or self._gold_form(source) != "any") and not self._answer_cell(record, where)[0]:
            advice = ". With no gold answers, make the grader ReferenceVote or PairwiseJudge" * (not self.answer)
            raise CRTError(f"{_no_column('answer', self._answer_names, record, where)}{advice}")

    def _logged(self, row: Row, exchange: Exchange, record: Record, choices: ChoiceReader) -> Row:
        """The prompt stays exactly as it was sent, so none of the checks on a typed question apply."""
        row = self.completed(row, record, choices)
        if exchange.flaw:
            return replace(row, flaw=exchange.flaw)
        asked = [text for turn in exchange.messages if turn["role"] == "user" and (text := turn["content"].strip())]
        identity = json.dumps([exchange.messages, exchange.tools], sort_keys=True)
        row = replace(row, question=asked[-1], messages=exchange.messages, tools=exchange.tools)
        row, shown = replace(row, identity=identity, is_logged=True), "\n".join(asked)
        answer, needs_letter = self._answer_cell(record, row.where)[1], self._gold_form(row.source) == "final_answer"
        choice = choices.read(record, answer, row.gold, shown, needs_letter, row.where) if row.gold else None
        return _with_choice(row, choice) if choice else row

    def _question_cell(self, record: Record, where: str) -> tuple[str, Any]:
        has_chat = not self.question and isinstance(find_column(record, ["prompt"], where)[1], list)
        return find_column(record, ["prompt"] if has_chat else self._question_names, where)

    def _answer_cell(self, record: Record, where: str) -> tuple[str, Any]:
        column, value = find_column(record, self._answer_names, where)
        # Beside a ground_truth, a final_answer is most often a model's own.
        if not self.answer and column.lower() == "final_answer":
            other = find_column(record, ["solution", "ground_truth"], where)
            if find_column(record, ["ground_truth"], where)[0] or (value in (None, "") and isinstance(other[1], str)):
                return other
        return column, value

    def _text(self, value: Any, column: str, where: str) -> str:
        require(
            not isinstance(value, UncalculatedCell),
            f"{where}: `{column}` is a formula whose result is not in the file. Save it from a spreadsheet program",
        )
        return cell_text(value, column, where)

    def _question(self, record: Record, where: str) -> tuple[str, Messages | None]:
        column, value = self._question_cell(record, where)
        if isinstance(value, list):
            messages = _messages(value, f"{where}: `{column}`")
            return messages[last_user_turn(messages)]["content"].strip(), messages
        text = self._text(value, column, where).strip()
        require(not MESSAGES_AS_TEXT.match(text), f"{where}: `{column}` holds chat messages as text, not as a list")
        return text, None

    def completed(self, row: Row, record: Record, choices: ChoiceReader) -> Row:
        """The row with its gold answer, and with whatever else of the record belongs to its question."""
        where, form = row.where, self._gold_form(row.source)
        require(
            not isinstance(record, RunOnRecord),
            f"{where}: a cell begins with a quote that closes only on a later line, and so takes in the rows between. "
            "Put such a cell in quotes and double those inside it, or save the table as JSON Lines",
        )
        column, value = self._answer_cell(record, where)
        is_whole = form in ("any", "json") and isinstance(value, list | dict)
        if not is_whole and isinstance(value, list) and len(value) == 1:
            value = value[0]
        text = to_json(value) if is_whole else self._text(value, column, where)
        question_column, unstripped = self._question_cell(record, where)
        turns = [turn["content"] for turn in row.messages] if row.messages else [str(unstripped)]
        unescaped = [turn for turn in turns if "\\" not in turn]
        flaw = golds.flaw_of_question(record, row.question, text)
        if flaw := flaw or escapes.flaw_of(unescaped, record, f"{where}: `{question_column}`"):
            return replace(row, question="", flaw=flaw)
        is_final, gold, remark = form == "final_answer", text.strip(), ""
        # A slip in the working before the box does not touch the answer.
        ending = text[max(text.find(r"\boxed"), 0) :] if is_final else text
        flaw = escapes.flaw_of([ending], record, f"{where}: `{column}`", is_maths=is_final and "####" not in text)
        if flaw := flaw or golds.placeholder_kind(record, gold, is_final, where):
            gold = ""
        elif is_final:
            gold = self._result_of(gold, column)
            remark = golds.require_plain_number(record, value, gold, f"{where}: `{column}`")
        question, remark = _with_body(row, record), remark or escapes.remark_on(turns)
        is_chat = row.messages and len(row.messages) > 1
        identity = json.dumps(row.messages, sort_keys=True, default=str) if is_chat else ""
        shown = "\n".join(turns) if row.messages else question
        row = replace(row, question=question, gold=gold, flaw=flaw, remark=remark, identity=identity)
        own = self.grader and self.grader.for_source(row.source)
        if question and not gold and isinstance(own, ReferenceVote) and isinstance(own.grader, ChoiceGrader):
            # A letter as the answer is what shows that a row has options. Here the grader does.
            choice = choices.read(record, "A", "A", shown, True, where)
            return replace(_with_choice(row, choice), gold="") if choice else row
        choice = choices.read(record, value, gold, shown, is_final, where) if question else None
        return _with_choice(row, choice) if choice else row

    def _result_of(self, text: str, column: str) -> str:
        gold = gold_answer(text)
        # A worked solution without a marked result has no gold answer; it is not one itself.
        is_unmarked = not self.answer and column.lower() == "solution" and gold == text and " " in text
        return "" if is_unmarked and not golds.is_bare_answer(text) else gold


def _with_body(row: Row, record: Record) -> str:
    """SVAMP and ASDiv keep the story apart from the question that ends it."""
    body = find_column(record, ["body"], row.where)[1]
    if row.messages or not (row.question and isinstance(body, str)) or body.strip() in row.question:
        return row.question
    return f"{body.strip()} {row.question}"


def _with_choice(row: Row, choice: Choice) -> Row:
    row = replace(row, gold=choice.gold, flaw=row.flaw or choice.flaw)
    if not choice.listing:
        return row
    question = "\n\n".join(filter(None, [row.question, choice.listing, choice.instruction]))
    messages = list(row.messages) if row.messages else None
    if messages:
        place = last_user_turn(messages)
        messages[place] = messages[place] | {"content": question}
    # The instruction goes by the grader, and the held-out split must not.
    return replace(row, question=question, messages=messages, identity=f"{row.asked}\n\n{choice.listing}")


def last_user_turn(messages: Messages) -> int:
    return max(place for place, turn in enumerate(messages) if turn["role"] == "user")


def _no_column(role: str, names: Iterable[str], record: Record, where: str) -> CRTError:
    return CRTError(
        f"{where}: no {role} column. Expected one of {', '.join(names)}; found {', '.join(record) or 'none'}. "
        f"The setting {role}_column names another"
    )


def _messages(turns: list[Any], what: str) -> Messages:
    keys = ("role", "content")
    if not all(isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in keys) for turn in turns):
        expected = "must be text, or messages that each have a role and text as their content"
        raise UnusableRow(f"{what} {expected}", "messages that lack a role or text")
    if not any(turn["role"] == "user" for turn in turns):
        raise UnusableRow(f"{what} has no message from the user", "no message from the user")
    if turns[-1]["role"] == "assistant":
        ending = "ends with the assistant's message, which the model is to write"
        raise UnusableRow(f"{what} {ending}", f"a prompt that {ending}")
    # Parquet gives every message the keys that any has.
    return [{key: value for key, value in turn.items() if value is not None} for turn in turns]
