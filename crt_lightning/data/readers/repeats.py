"""Finds rows that repeat an earlier one. A copy is no further evidence, and would narrow an interval."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from crt_lightning.data.readers.table import Row
from crt_lightning.grading import (
    ChoiceGrader,
    CodeGrader,
    ExactGrader,
    Grader,
    JsonGrader,
    MathGrader,
    PairwiseJudge,
    ReferenceVote,
)

# Any other grader may judge by a row's columns.
COLUMN_BLIND_GRADERS = {
    grader.__name__
    for grader in (MathGrader, ChoiceGrader, ExactGrader, JsonGrader, CodeGrader, ReferenceVote, PairwiseJudge)
}
_INDEX = re.compile(r"(?i)(?:.*\.)?(?:(?:row|sample|copy|repeat)_?)?(?:index|idx|row|__index_level_\d+__|unnamed: 0)")
# A verifier may look something up by one of these.
_INDEX_OR_ID = re.compile(rf"{_INDEX.pattern}|(?:.*[._])?(?:id|uid|uuid)")


class Repeats:
    """Counts as it goes. Without `by_columns`, a column tells rows apart only where their grader may read it."""

    def __init__(self, grader: Grader, drop: bool = True, by_columns: bool = True) -> None:
        self._grader, self._drop, self._by_columns = grader, drop, by_columns
        self._count, self._first = 0, ""

    def filter(self, rows: Iterable[Row]) -> Iterator[Row]:
        seen: set[bytes] = set()
        for row in rows:
            key = self._key(row)
            # A row with no question is skipped later, for a reason of its own.
            is_repeat = key in seen and bool(row.question)
            seen.add(key)
            if is_repeat:
                self._count, self._first = self._count + 1, self._first or row.where
            if not (is_repeat and self._drop):
                yield row

    def report(self) -> str:
        """A further line for the count of problems, or nothing."""
        fate = "left out, as" if self._drop else "kept, though they are"
        more = "; ..." if self._count > 1 else ""
        return f"\n  {self._count:,} {fate} repeats of an earlier row: {self._first}{more}" if self._count else ""

    def _key(self, row: Row) -> bytes:
        grader = self._grader.for_source(row.source)
        if type(grader).__name__ not in COLUMN_BLIND_GRADERS:
            columns = without_indexes(row.columns)
        else:
            columns = without_indexes(row.columns, _INDEX_OR_ID) if self._by_columns else []
        parts = (row.asked, row.messages, row.gold, row.flaw, id(grader), columns)
        return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


def without_indexes(columns: Mapping[str, Any], index: re.Pattern[str] = _INDEX) -> list[tuple[str, Any]]:
    """In the order of their names, and less those that only number the rows."""
    return [
        (name, without_indexes(value, index) if isinstance(value, dict) else value)
        for name, value in sorted(columns.items())
        if not index.fullmatch(name)
    ]
