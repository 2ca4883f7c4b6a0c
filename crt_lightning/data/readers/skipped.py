"""Leaves out the rows that cannot be read or used, counts them by cause, and refuses a source that has many."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from crt_lightning.base.errors import CRTError
from crt_lightning.data.readers.table import Row
from crt_lightning.data.readers.text import OtherEvent

_FEW_ROWS, _SMALL_SHARE = 5, 0.1
_EXAMPLES_SHOWN = 3


def are_many(lost: int, usable: int) -> bool:
    """Lost rows are seldom like the rest: a logger cuts the longest. So the others no longer stand for the traffic."""
    return lost > max(_FEW_ROWS, _SMALL_SHARE * (lost + usable))


class Tally:
    """Counts rows by kind, and keeps the places of the first few."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: defaultdict[str, list[str]] = defaultdict(list)

    def note(self, kind: str, row: Row) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= _EXAMPLES_SHOWN:
            self._examples[kind].append(row.where)

    def lines(self) -> str:
        """An indented line for each kind, each after a line break."""
        return "".join(
            f"\n  {count:,} {kind}: {'; '.join(self._examples[kind])}{'; ...' * (count > _EXAMPLES_SHOWN)}"
            for kind, count in self._counts.items()
        )


class Skipped:
    """One serves one source. Read `report` once `filter` is exhausted."""

    def __init__(self, name: str) -> None:
        self._name, self._tally, self._all, self._usable = name, Tally(), 0, 0

    def filter(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Events that are no chat, such as health checks, are no loss however many they are."""
        lost, first = 0, ""
        for row in rows:
            self._all += 1
            if row.error is None:
                self._usable += 1
                yield row
                continue
            self._tally.note(f"skipped, with {row.flaw}", row)
            if not isinstance(row.error, OtherEvent):
                lost, first = lost + 1, first or f"{row.error}\n"
        if not (self._usable or lost):
            raise CRTError(f"{self.report()}\nThe setting question_column names the column that holds the request")
        if not self._usable or are_many(lost, self._usable):
            advice = "The rest would not stand for the whole. Mend those rows, or take them out if that is intended"
            raise CRTError(first + self.report() + f"\n{advice}" * bool(self._usable))

    def report(self) -> str:
        """Empty if every row was usable."""
        count = self._all - self._usable
        return f"{self._name}: {count:,} of {self._all:,} rows cannot be used{self._tally.lines()}" if count else ""
