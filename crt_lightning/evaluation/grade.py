"""Grades files of responses as training would. It loads no torch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from crt_lightning.base.errors import require
from crt_lightning.data.readers.columns import cell_text, find_column
from crt_lightning.data.readers.escapes import require_whole_box
from crt_lightning.data.readers.rows import Row, RowReader
from crt_lightning.data.readers.sources import left_out_of, tables_of
from crt_lightning.data.readers.text import Record
from crt_lightning.grading import Attempt, GoldStatus, Grader, Verdict
from crt_lightning.grading.by_source import gold_statuses
from crt_lightning.grading.comparing import Comparing


@dataclass(frozen=True)
class Graded:
    """Each record with its `correct`, `verdict` and `extracted`, and what a user should know about the files.

    `verdicts` are those of the rows that have a usable gold answer, since training leaves out the others.
    """

    records: list[Record]
    verdicts: list[Verdict]
    notices: list[str]
    warnings: list[str]


def grade_files(
    files: Sequence[str],
    grader: Grader,
    question_column: str | None,
    answer_column: str | None,
    response_column: str,
    reasoning_tags: tuple[str, str] | None = None,
) -> Graded:
    """`reasoning_tags` are those of the model that gave the responses."""
    reader = RowReader(question_column, answer_column, grader, needs_question=False)
    rows = [row for entry in files for row in _read(entry, reader, response_column.lower())]
    attempts = [replace(attempt, reasoning_tags=reasoning_tags) for *_, attempt in rows]
    require(
        any(each.gold or not isinstance(grader.for_source(each.source), Comparing) for each in attempts),
        "`grade` runs no model, so this grader needs the original's answers in the answer column, as a run's "
        "samples/ have it",
    )
    statuses = gold_statuses(grader, [(attempt.source, attempt.gold) for attempt in attempts])
    verdicts = grader.grade(attempts)
    records = [
        record | {"correct": verdict is Verdict.CORRECT, "verdict": verdict, "extracted": grader.extract(attempt)}
        for (_, record, _), attempt, verdict in zip(rows, attempts, verdicts, strict=True)
    ]
    notices = [notice for entry in files if (notice := left_out_of(entry, "test"))]
    counted = [each for each, gold in zip(verdicts, statuses, strict=True) if gold is not GoldStatus.UNUSABLE]
    return Graded(records, counted, notices, _warnings([row for row, *_ in rows], statuses))


def _read(entry: str, reader: RowReader, response_column: str) -> Iterator[tuple[Row, Record, Attempt]]:
    for name, table in tables_of(entry, "test", [*reader.expected, response_column]):
        records = list(table)
        for (_, record), row in zip(records, reader.rows(iter(records), name), strict=True):
            yield row, record, _attempt(row, record, response_column)


def _attempt(row: Row, record: Record, response_column: str) -> Attempt:
    column, response = find_column(record, [response_column], row.where)
    require(column, f"{row.where}: no `{response_column}` column; found {', '.join(map(repr, record)) or 'none'}")
    require_whole_box(text := cell_text(response, column, row.where), column, row.where)
    prompt = find_column(record, ["prompt"], row.where)[1]
    return Attempt(row.gold, text, prompt if isinstance(prompt, str) else "", row.question, row.source, row.columns)


def _warnings(rows: list[Row], statuses: list[GoldStatus]) -> list[str]:
    places = defaultdict(list)
    for row, status in zip(rows, statuses, strict=True):
        if status is GoldStatus.UNUSABLE:
            places[f"have no usable gold answer{f' (each has {row.flaw})' if row.flaw else ''}"].append(row.where)
        elif row.remark:
            places[f"are graded {row.remark}"].append(row.where)
    return [f"{len(found)} row(s) {kind}, first {found[0]}" for kind, found in places.items()]
