"""The live reading. It takes each record for a logged request or for a question, and marks those that are unusable."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from crt_lightning.base.errors import require
from crt_lightning.data.readers import cuts, golds, logs, own_fields
from crt_lightning.data.readers.arrow import ArrowRecord
from crt_lightning.data.readers.chats import without_nulls
from crt_lightning.data.readers.columns import find_column
from crt_lightning.data.readers.credentials import without_credentials, without_key_columns
from crt_lightning.data.readers.json_text import JsonRecord, decoded, typed, unwrapped
from crt_lightning.data.readers.options import ChoiceReader
from crt_lightning.data.readers.replies import logged_reply
from crt_lightning.data.readers.table import Exchange, Row, TableReader
from crt_lightning.data.readers.text import Messages, Record, Records, Unreadable, UnusableRow
from crt_lightning.grading.comparing import LOGGED_REPLY, Comparing

# A log may begin with events of other kinds, such as health checks.
_ROWS_SEARCHED = 100


class RowReader(TableReader):
    """Gives one row for each record. Once this version is released, a change in what it reads needs a new one."""

    version = 3
    skips_unusable = True
    keeps_units_apart = True

    def rows(self, records: Records, source: str) -> Iterator[Row]:
        choices, first = ChoiceReader(), list(islice(records, _ROWS_SEARCHED))
        readable = [(where, record) for where, record in first if not isinstance(record, Unreadable)]
        is_log = any(self._is_from_log(record, where, source) for where, record in readable)
        for where, record in readable[:1]:
            self._require_columns(record, where, self._source(record, where, source), is_log)
        for where, record in chain(first, records):
            try:
                yield self._row(record, where, self._source(record, where, source), is_log, choices)
            except UnusableRow as error:
                if not self.needs_question:  # `grade` gives a verdict on every record, so it can skip none
                    raise
                yield Row(source, where, "", "", flaw=error.flaw, error=error)

    def _row(self, record: Record, where: str, source: str, is_log: bool, choices: ChoiceReader) -> Row:
        if isinstance(record, Unreadable):
            raise record.error
        columns, grader = typed(record, where), self._comparing(source)
        # Arrow gives every object the keys that any has, as nulls.
        given = without_nulls(columns) if isinstance(record, ArrowRecord) else columns
        row, request = Row(source, where, "", "", columns), self._request(given, where, source, is_log)
        if grader and isinstance(record, JsonRecord):
            record = dict(record)  # a program wrote this JSON, so a lost backslash casts no doubt on the other rows
        if request is None:
            row, reply = self._typed(row, record, choices), logged_reply(given, where) if grader else ""
            row = replace(row, request=own_fields.of_request(None, given) if row.messages else own_fields.of_row(given))
        else:
            exchange = self._exchange(request, given, where)
            # The checks on a typed question do not apply to the column that one would be in.
            asked = self._question_cell(record, where)[0]
            others = type(record)({name: value for name, value in record.items() if name != asked})
            row, reply = self._logged(row, exchange, others, choices), exchange.reply
            row = replace(row, remark=exchange.remark or row.remark, is_adaptable=True)
            row = replace(row, request=own_fields.of_request(unwrapped(request), given))
        self._require_short_gold(row)
        if isinstance(record, ArrowRecord) and self._gold_form(source) == "json":
            column, gold = self._answer_cell(record, where)
            problem = f"{where}: `{column}` has a null, which in Parquet may stand for an absent key"
            require(
                not isinstance(gold, list | dict) or without_nulls(gold) == gold, f"{problem}. Store it as JSON text"
            )
        if row.remark == golds.DOUBTFUL_COMMA:
            row = replace(row, gold="", remark="", flaw="an answer such as 1,500, which may mean 1500 or 1.5")
        if grader or row.is_logged:
            columns = without_credentials(columns, kept=self._answer_cell(record, where)[0])
        if grader and grader.use_logged_reply:
            columns.setdefault(LOGGED_REPLY, reply)
        return replace(row, columns=without_key_columns(columns))

    def _exchange(self, request: Any, record: Record, where: str) -> Exchange:
        try:
            return logs.exchange_of(request, record, where)
        except UnusableRow as error:
            if self.needs_question:
                raise
            return Exchange(flaw=error.flaw)

    def _typed(self, row: Row, record: Record, choices: ChoiceReader) -> Row:
        question, messages = self._question(record, row.where)
        if self.needs_question:
            cuts.require_whole(question, row.where)
        return self.completed(replace(row, question=question, messages=messages), record, choices)

    def _question(self, record: Record, where: str) -> tuple[str, Messages | None]:
        """Text that only begins as messages do is a question, since any request has been found by now."""
        column, value = self._question_cell(record, where)
        if isinstance(value, list):
            return super()._question(record, where)
        return self._text(value, column, where).strip(), None

    def _comparing(self, source: str) -> Comparing | None:
        """The source's grader, if it needs no gold answers."""
        grader = self.grader and self.grader.for_source(source)
        return grader if isinstance(grader, Comparing) else None

    def _is_from_log(self, record: Record, where: str, source: str) -> bool:
        if self._request(record, where, self._source(record, where, source), is_log=False) is not None:
            return True
        return not (self.question or self._question_cell(record, where)[0]) and logs.has_request_column(record, where)

    def _request(self, record: Record, where: str, source: str, is_log: bool) -> Any:
        """None for a row that is to be read by its question. With no gold answers, any request comes before that."""
        has_gold, (column, value) = not self._comparing(source), self._question_cell(record, where)
        if isinstance(value, list) and has_gold and not _needs_log_reading(value, column, record, where):
            return None
        if logs.holds_request(value):
            return value
        # Beside a request, a `query` is the end of its URL.
        is_query_string = (
            column.lower() == "query" and not (has_gold or self.question) and logs.is_from_proxy(record, where)
        )
        has_question = value not in (None, "") and not is_query_string
        is_settled = self.question or (has_question and has_gold)
        if not is_settled and (request := logs.request_of(record, where, takes_text=not has_question)) is not None:
            return request
        is_other_event = is_query_string or (is_log and (not has_question or isinstance(decoded(value), dict)))
        return logs.NO_REQUEST if is_other_event else None


def _needs_log_reading(chat: list[Any], column: str, record: Record, where: str) -> bool:
    """Whether a chat beside a gold answer has more than turns of text, or has the reply at its end."""
    if not (chat and all(isinstance(turn, dict) for turn in chat)):
        return False
    if chat[-1].get("role") == "assistant":
        return column.lower() != "prompt"  # there it may be meant to be continued, so the row is not used
    tools = decoded(find_column(record, ["tools"], where)[1])
    return (isinstance(tools, list) and any(isinstance(tool, dict) for tool in tools)) or any(
        isinstance(turn.get("content"), list)
        or turn.get("tool_calls")
        or turn.get("role") not in ("system", "user", "assistant")
        or (turn.get("content") is None and len(chat) > 1)
        for turn in chat
    )
