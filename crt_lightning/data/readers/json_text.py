"""JSON and JSON Lines. Numbers keep their text: `1.50` stays "1.50"."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from crt_lightning.base.errors import CRTError, require
from crt_lightning.data.readers.text import Record, Records, lines_of, open_text, require_row_fits

_SURROGATE = re.compile("[\ud800-\udfff]")
_DEEPEST = 100


class Number(str):
    """The text of a JSON number, marked so that it can be written back without quotes."""


class JsonRecord(Record):
    """An object from JSON text, in which a backslash may have been taken for an escape."""


def jsonl_records(path: Path) -> Records:
    for number, line in enumerate(lines_of(path), 1):
        # Joining files leaves their byte-order marks at the start of lines.
        if line := line.removeprefix("\N{BYTE ORDER MARK}").strip():
            where = f"{path}, line {number}"
            try:
                record = _parse(line, where)
            except json.JSONDecodeError as error:
                raise CRTError(f"{where}: {_cause(error)}; expected JSON Lines, one object a line") from error
            require(isinstance(record, dict), f"{where}: expected JSON Lines, one object a line")
            yield where, record


def json_records(path: Path) -> Records:
    """A list of objects, which is read whole, or JSON Lines, which `datasets` saves under this ending too."""
    try:
        with open_text(path) as file:
            contents = _parse(file.read(), str(path))
    except json.JSONDecodeError as error:
        require(error.msg == "Extra data", f"{path}, line {error.lineno}: {_cause(error)}")
        yield from jsonl_records(path)
        return
    for number, record in enumerate(contents if isinstance(contents, list) else [contents], 1):
        where = f"{path}, item {number}"
        require(isinstance(record, dict), f"{where}: expected a list of objects")
        require_row_fits(len(to_json(record)), where)
        yield where, record


def to_json(value: Any) -> str:
    """One line of JSON, in which the numbers that were read here are as they were written."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(to_json, value)) + "]"
    return value if isinstance(value, Number) else json.dumps(value, default=str)


def typed(record: Record, where: str) -> Record:
    """The record as plain JSON data, with its numbers as numbers."""
    try:
        return json.loads(to_json(record) if isinstance(record, JsonRecord) else json.dumps(record, default=str))
    except (ValueError, RecursionError) as error:
        raise CRTError(f"{where}: {error}") from error


def _cause(error: json.JSONDecodeError) -> str:
    return f"{error.msg} (a backslash in JSON must be written as two)" if "escape" in error.msg else error.msg


def _parse(text: str, where: str) -> Any:
    def checked(pairs: list[tuple[str, Any]]) -> Record:
        if len(record := JsonRecord(pairs)) < len(pairs):
            raise CRTError(f"{where}: the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} comes twice")
        for key, value in pairs:
            if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
                raise CRTError(f"{where}: {key!r} holds half of an escaped character, as if the text had been cut")
        return record

    try:
        parsed = json.loads(text, parse_int=Number, parse_float=Number, object_pairs_hook=checked)
    except RecursionError as error:
        raise CRTError(f"{where}: nested too deeply") from error
    require(text.count("[") + text.count("{") <= _DEEPEST or is_shallow(parsed), f"{where}: nested too deeply")
    return parsed


def is_shallow(value: Any) -> bool:
    """The parser takes more levels than the code that walks, pickles or prints a row can."""
    level = [value]
    for _ in range(_DEEPEST):
        groups = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [inner for group in groups for inner in group]):
            return True
    return False
