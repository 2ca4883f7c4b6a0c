"""What the text formats have in common."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from crt_lightning._errors import require

MAX_ROW_CHARACTERS = 4_000_000

Record = dict[str, Any]
# Each record, after words that let a user find it in its file.
Records = Iterator[tuple[str, Record]]


def lines_of(path: Path) -> Iterator[str]:
    """Every kind of line ending is read as a line feed."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
            require_row_fits(len(line), f"{path}, line {number}")
            yield line


def require_row_fits(characters: int, where: str) -> None:
    require(characters <= MAX_ROW_CHARACTERS, f"{where}: a row may have at most {MAX_ROW_CHARACTERS:,} characters")
