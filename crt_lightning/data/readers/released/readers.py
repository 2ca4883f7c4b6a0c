"""Readings 1 and 2."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from crt_lightning.base.errors import CRTError
from crt_lightning.data.readers.arrow import NarrowFloat
from crt_lightning.data.readers.columns import cell_text
from crt_lightning.data.readers.escapes import require_whole_box
from crt_lightning.data.readers.json_text import to_json, typed
from crt_lightning.data.readers.options import ChoiceReader
from crt_lightning.data.readers.released.logs import exchange_of, logged_reply, request_of
from crt_lightning.data.readers.table import MESSAGES_AS_TEXT, Exchange, Row, TableReader
from crt_lightning.data.readers.text import Record, Records
from crt_lightning.grading import CodeGrader, MathGrader
from crt_lightning.grading.answers import last_box
from crt_lightning.grading.comparing import LOGGED_REPLY, Comparing

_ROWS_SEARCHED = 20
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])")


class SecondReader(TableReader):
    """Reads a table as the live reader does. Of a log it drops reasoning, and takes shortened texts as they stand."""

    version = 2

    def rows(self, records: Records, source: str) -> Iterator[Row]:
        choices, first = ChoiceReader(), list(islice(records, _ROWS_SEARCHED))
        is_log = bool(first) and not self._question_cell(first[0][1], first[0][0])[0]
        for index, (where, record) in enumerate(chain(first, records)):
            named = self._source(record, where, source)
            row, own = Row(named, where, "", "", typed(record, where)), self.grader and self.grader.for_source(named)
            exchange = self._exchange(row.columns, where, is_log, has_no_gold=isinstance(own, Comparing))
            if index == 0:  # a log may begin with events of other kinds
                is_logged = is_log and any(self._exchange(each, at, is_log, False) for at, each in first)
                self._require_columns(record, where, named, is_logged)
            if exchange:
                row = self._logged(row, exchange, record, choices)
            else:
                question, messages = self._question(record, where)
                row = self.completed(replace(row, question=question, messages=messages), record, choices)
            if isinstance(own, Comparing) and own.use_logged_reply and LOGGED_REPLY not in row.columns:
                row.columns[LOGGED_REPLY] = exchange.reply if exchange else logged_reply(row.columns, where)
            self._require_short_gold(row)
            yield row

    def _exchange(self, columns: Record, where: str, is_log: bool, has_no_gold: bool) -> Exchange | None:
        """None for a row that is to be read by its question. With no gold answers, any request comes before that."""
        column, value = self._question_cell(columns, where)
        is_text_of_log = (is_log or has_no_gold) and isinstance(value, str) and MESSAGES_AS_TEXT.match(value.strip())
        # In a `prompt` beside a gold answer, a last message from the assistant may be meant to be continued.
        is_logged = _is_from_log(value, may_end_in_reply=column.lower() != "prompt")
        if is_text_of_log or is_logged or (has_no_gold and isinstance(value, list)):
            return exchange_of(value, columns, where)
        if self.question or not (has_no_gold or (is_log and not column)):
            return None
        request = request_of(columns, where, takes_text=not (isinstance(value, str) and value))
        return None if request is None else exchange_of(request, columns, where)


class FirstReader(SecondReader):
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
            second = SecondReader(self.question, self.answer, self.grader).completed(row, record, choices)
            agrees = (second.asked, second.gold) == (row.question, text)
        except CRTError:
            agrees = False
        # The maths grader now finds no answer in some golds that these runs hold, such as a list of two.
        check = self.grader and type(self.grader.for_source(row.source)).check_golds
        is_kept = check is MathGrader.check_golds and bool(self.final_answer(text))
        # The code grader now refuses tests that an empty program passes. In these runs they stay, and pass nothing.
        is_kept = is_kept or (check is CodeGrader.check_golds and bool(re.search(r"\bassert", text)))
        remark = "" if agrees else "but reading_version 2 would read it differently"
        return replace(row, gold=text, remark=remark, is_kept=is_kept)


def _is_from_log(value: Any, may_end_in_reply: bool) -> bool:
    """A request's body, or a chat that has the reply, content in parts, or a tool call with no content."""
    if isinstance(value, dict):
        return "messages" in value
    if not (isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value)):
        return False
    is_rich = (
        isinstance(turn.get("content"), list) or (turn.get("tool_calls") and turn.get("content") is None)
        for turn in value
    )
    return may_end_in_reply if value[-1]["role"] == "assistant" else any(is_rich)


def _widened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _widened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_widened(item) for item in value]
    return value.widened if isinstance(value, NarrowFloat) else value
