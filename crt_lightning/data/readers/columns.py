"""Looks up a record's columns in any letter case, and gives their values as text."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from crt_lightning.base.errors import CRTError
from crt_lightning.data.readers.json_text import to_json
from crt_lightning.data.readers.text import UnusableRow

NO_VALUE = "(none)"  # the group of the rows that lack a column
_LONGEST_LABEL = 100


def find_column(record: Mapping[str, Any], names: Iterable[str], where: str) -> tuple[str, Any]:
    """The first of these lower-case names that the record has in any case, and its value. A dot reaches inside."""
    spellings = _spellings(tuple(record))
    for name in names:
        if columns := spellings.get(name):
            if len(columns) > 1:
                raise CRTError(f"{where}: the columns {' and '.join(map(repr, columns))} could each be meant")
            return columns[0], record[columns[0]]
        if "." in name:
            outer, _, rest = name.partition(".")
            inner = find_column(record, [outer], where)[1]
            if isinstance(inner, dict) and (found := find_column(inner, [rest], where))[0]:
                return name, found[1]
    return "", None


def cell_text(value: Any, column: str, where: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        message = f"{where}: `{column}` must be text or a number, not {to_json(value):.60}"
        raise UnusableRow(message, f"something other than text or a number in `{column}`")
    return str(value).lower() if isinstance(value, bool) else str(value)


def short_columns(columns: Mapping[str, Any]) -> dict[str, str]:
    """Those that problems can be grouped by, as text. A nested one is named as in `extra_info.level`."""
    found: dict[str, str] = {}
    for name, value in columns.items():
        if isinstance(value, Mapping):
            found |= {f"{name}.{inner}": text for inner, text in short_columns(value).items()}
        elif isinstance(value, str | int | float) and len(str(value)) <= _LONGEST_LABEL:
            found[name] = str(value)
    return found


@lru_cache(maxsize=256)
def _spellings(columns: tuple[str, ...]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for column in columns:
        found.setdefault(column.strip().lower(), []).append(column)
    return found
