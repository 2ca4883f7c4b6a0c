"""JSON Lines files of our own that are appended to, and whose last line a crash may tear."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from crt_lightning._errors import CRTError


def read_log(path: Path, start: int = 0) -> Iterator[dict[str, Any]]:
    """A last line with no end is still being written, or was torn."""
    try:
        with path.open("rb") as lines:
            yield from (json.loads(line) for line in islice(lines, start, None) if line.endswith(b"\n"))
    except (OSError, ValueError) as error:
        raise CRTError(f"cannot read {path}: {error}") from error


def append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(as_lines(rows))
        file.flush()
        os.fsync(file.fileno())


def keep_whole_groups(path: Path, lines_in_group: int) -> int:
    groups = end = position = 0
    with path.open("a+b") as file:
        file.seek(0)
        for number, line in enumerate(file, 1):
            position += len(line)
            if number % lines_in_group == 0 and line.endswith(b"\n"):
                groups, end = groups + 1, position
        if end < position:
            file.truncate(end)
    return groups


def as_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
