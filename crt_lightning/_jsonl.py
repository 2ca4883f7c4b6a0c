"""Reads and writes JSON Lines without retyping answers."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crt_lightning._errors import CRTError


class _Number(str):
    """The text of a JSON number, marked so that it can be written back without quotes."""


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line's number, from 1, and its object. Numbers keep their text: `1.50` stays "1.50"."""
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield number, _parse(line, f"{path}, line {number}")
    except OSError as error:
        raise CRTError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CRTError(f"{path} is not UTF-8 text; save it as UTF-8 JSON Lines") from error


def to_json(value: Any) -> str:
    """One line of JSON, in which the numbers from `read_rows` are as they were written."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(to_json, value)) + "]"
    return value if isinstance(value, _Number) else json.dumps(value)


def _parse(line: str, where: str) -> dict[str, Any]:
    try:
        row = json.loads(line, parse_int=_Number, parse_float=_Number)
    except json.JSONDecodeError as error:
        raise CRTError(f"{where}: {error.msg}; expected JSON Lines, one object a line") from error
    except RecursionError as error:
        raise CRTError(f"{where}: nested too deeply") from error
    if not isinstance(row, dict):
        raise CRTError(f"{where}: expected JSON Lines, one object a line")
    return row
