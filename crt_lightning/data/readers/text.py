"""What the text formats have in common."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from crt_lightning.base.errors import CRTError

MAX_ROW_CHARACTERS = 4_000_000
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}

Record = dict[str, Any]
# Each record, after words that let a user find it in its file.
Records = Iterator[tuple[str, Record]]
Messages = list[dict[str, Any]]


class UnusableRow(CRTError):
    """A fault of one row, which casts no doubt on the others. `flaw` names its kind, to follow "skipped, with"."""

    def __init__(self, message: str, flaw: str = "") -> None:
        super().__init__(message)
        self.flaw = flaw


class OtherEvent(UnusableRow):
    """A row of a log that never was a chat."""


class Unreadable(Record):
    """Stands in for a record that could not be parsed."""

    def __init__(self, error: UnusableRow) -> None:
        self.error = error


class LongLine(str):
    """Stands in for a line that is too long to hold. It is blank, or a quote if the line had an odd number of those."""


def uncompressed(path: Path) -> Path:
    """The name that the file would have once it is unpacked."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """Every kind of line ending is read as a line feed."""
    if compression := COMPRESSIONS.get(path.suffix.lower()):
        import pyarrow as pa

        return io.TextIOWrapper(pa.input_stream(path, compression), encoding="utf-8-sig", errors=errors)
    return path.open(encoding="utf-8-sig", errors=errors)


def lines_of(path: Path, errors: str = "strict") -> Iterator[str]:
    with open_text(path, errors) as file:
        pieces = iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), "")
        for line in pieces:
            if len(line) <= MAX_ROW_CHARACTERS:
                yield line
                continue
            quotes = line.count('"')
            while not line.endswith("\n"):
                line = next(pieces, "\n")
                quotes += line.count('"')
            yield LongLine('"' * (quotes % 2) + "\n")


def too_long(where: str) -> UnusableRow:
    limit = f"{MAX_ROW_CHARACTERS:,} characters"
    return UnusableRow(f"{where}: a row may have at most {limit}", f"over {limit}, as a row with an image may have")


def strictly(records: Records) -> Records:
    """For a file in which every record must be read."""
    for where, record in records:
        if isinstance(record, Unreadable):
            raise record.error
        yield where, record
