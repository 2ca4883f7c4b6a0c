"""CSV and TSV. Every cell is text."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from crt_lightning.base.errors import CRTError, require
from crt_lightning.data.readers.text import (
    MAX_ROW_CHARACTERS,
    LongLine,
    Record,
    Records,
    Unreadable,
    UnusableRow,
    lines_of,
    too_long,
)

_DELIMITERS = ",;\t|"
LINES_SEARCHED = 50
_TORN = "a last line that stops short"


class LocalisedRecord(Record):
    """A row of a workbook or of a CSV with semicolons, where a comma may well be the decimal sign."""


class RunOnRecord(Record):
    """A row of a TSV in which a cell in quotes holds what looks like further rows."""


def delimited_records(path: Path, expected: Collection[str]) -> Records:
    """`expected` are lower-case column names. They tell the header from a title, and the delimiter from text."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    skipped, delimiter = _find_header(path, expected)
    taken: list[str] = []  # the lines of the row that is being read

    def lines() -> Iterator[str]:
        for line in islice(lines_of(path), skipped, None):
            taken.append(line)
            yield line

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    where, header = f"{path}, line {skipped + 1}", None
    try:
        for cells in reader:
            trimmed = [cell.strip().removeprefix("\N{BYTE ORDER MARK}") for cell in cells]
            if header is None:
                require_distinct_names(header := trimmed, where)
            elif any(isinstance(line, LongLine) for line in taken):
                yield where, Unreadable(too_long(where))
            elif any(trimmed) and trimmed != header:
                yield where, _record(header, cells, delimiter, where, may_be_torn=not taken[-1].endswith("\n"))
            where = f"{path}, line {skipped + reader.line_num + 1}"
            taken.clear()
    except csv.Error as error:
        message = f"{where}: {error}. A cell in quotes must end with one, and double those inside"
        # A quote that stays open for several lines may have taken in other rows.
        require(len(taken) == 1 and not taken[0].endswith("\n"), message)
        yield where, Unreadable(UnusableRow(message, _TORN))


def require_distinct_names(header: list[str], where: str) -> None:
    name, count = Counter(filter(None, header)).most_common(1)[0]
    require(count == 1, f"{where}: two columns are named {name!r}")


def no_header(path: Path, expected: Collection[str]) -> CRTError:
    return CRTError(
        f"{path}: none of its first lines is a header. Expected columns among {', '.join(expected)}; "
        "question_column and answer_column name others"
    )


def _kind_of_record(cells: list[str], delimiter: str) -> type[Record]:
    if delimiter == "\t":
        # Most TSV is written with no quoting, so a text that opens a quote runs on until another text has one.
        first, *later = "\t".join(cells).split("\n")
        tabs = first.count("\t")
        if tabs >= len(cells) - 1 and any(line.count("\t") == tabs > 0 and not line.startswith("\t") for line in later):
            return RunOnRecord
    return LocalisedRecord if delimiter == ";" else dict


def _find_header(path: Path, expected: Collection[str]) -> tuple[int, str]:
    """The index and the delimiter of the first line that has the most of the expected names."""
    found = {
        (index, delimiter): len({cell.strip().strip('"').lower() for cell in line.split(delimiter)} & {*expected})
        for index, line in enumerate(islice(lines_of(path), LINES_SEARCHED))
        for delimiter in _DELIMITERS
    }
    if not any(found.values()):
        raise no_header(path, expected)
    return max(found, key=found.__getitem__)


def _record(header: list[str], cells: list[str], delimiter: str, where: str, may_be_torn: bool) -> Record:
    """A short row elsewhere than at a torn end may be half of one whose other half looks whole, so it is refused."""
    named = max(index for index, name in enumerate(header, 1) if name)
    if len(cells) < named:
        message = f"{where}: the header has {named} columns, and this row only {len(cells)}"
        require(may_be_torn, message)
        return Unreadable(UnusableRow(message, _TORN))
    require(
        not any(cell.strip() for cell in cells[named:]),
        f"{where}: this row has more cells than the header's {named}. A cell that holds {delimiter!r} needs quotes",
    )
    return _kind_of_record(cells, delimiter)((name, cell) for name, cell in zip(header, cells, strict=False) if name)
