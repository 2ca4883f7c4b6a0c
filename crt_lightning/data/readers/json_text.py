"""JSON and JSON Lines. Numbers keep their text: `1.50` stays "1.50"."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from crt_lightning.base.errors import require
from crt_lightning.base.text import SURROGATE
from crt_lightning.data.readers.text import (
    MAX_ROW_CHARACTERS,
    LongLine,
    Record,
    Records,
    Unreadable,
    UnusableRow,
    lines_of,
    open_text,
    too_long,
)

_DEEPEST = 100
# Bytes that are not UTF-8 then spoil only their own row. A log can be torn inside a character.
_KEEP_BAD_BYTES = "surrogateescape"
_NOT_JSON = "a line that is not a whole JSON object"
_OPENS_JSON = re.compile(r'\s*"?[\[{]')
_SPACE, _AFTER_ITEM = re.compile(r"\s*"), re.compile(r"\s*([,\]])")
_SCANNER = json.JSONDecoder(parse_int=str)


class Number(str):
    """The text of a JSON number, marked so that it can be written back without quotes."""


class JsonRecord(Record):
    """An object from JSON text, in which a backslash may have been taken for an escape."""


def jsonl_records(path: Path) -> Records:
    for number, line in enumerate(lines_of(path, _KEEP_BAD_BYTES), 1):
        where = f"{path}, line {number}"
        if isinstance(line, LongLine):
            yield where, Unreadable(too_long(where))
        # Joining files leaves their byte-order marks at the start of lines.
        elif line := line.removeprefix("\N{BYTE ORDER MARK}").strip():
            yield where, _record(line, where, "JSON Lines, one object a line")


def json_records(path: Path) -> Records:
    """A list of objects, one object, or JSON Lines, which `datasets` saves under this ending too."""
    with open_text(path, _KEEP_BAD_BYTES) as file:
        start = file.read(MAX_ROW_CHARACTERS)
        is_list = start.lstrip().startswith("[")
        if not (is_list or (_is_one_value(start) and not file.read(1))):
            yield from jsonl_records(path)
            return
        for number, text in enumerate(_item_texts(file, start, path) if is_list else [start], 1):
            record = _record(text, where := f"{path}, item {number}", "a list of objects")
            yield where, record if len(to_json(record)) <= MAX_ROW_CHARACTERS else Unreadable(too_long(where))


def decoded(value: Any) -> Any:
    """A table or a database keeps nested values as JSON text, at times twice over. Other text stays as it is."""
    if not (isinstance(value, str) and _OPENS_JSON.match(value)):
        return value
    try:
        found = decoded(json.loads(value))
    except (ValueError, RecursionError):
        return value
    is_nested = isinstance(found, dict | list)
    return found if is_nested and (value.count("[") + value.count("{") <= _DEEPEST or is_shallow(found)) else value


def unwrapped(value: Any) -> Any:
    """The body of a request or a response, which the Batch API and many proxies wrap."""
    value = decoded(value)
    return decoded(value["body"]) if isinstance(value, dict) and value.get("body") else value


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
        raise UnusableRow(f"{where}: {error}", "a value that cannot be read") from error


def _cause(error: json.JSONDecodeError) -> str:
    return f"{error.msg} (a backslash in JSON must be written as two)" if "escape" in error.msg else error.msg


def _is_one_value(text: str) -> bool:
    try:
        _SCANNER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _item_texts(file: TextIO, text: str, path: Path) -> Iterator[str]:
    """The items of a list, one at a time, so that it is never held whole. `text` has been read from `file` already."""
    start, lines_before = text.index("[") + 1, 0
    if text[start:].strip() == "]":
        return
    while True:
        try:
            end = _SCANNER.raw_decode(text, _SPACE.match(text, start).end())[1]  # type: ignore[union-attr]
            if not (after := _AFTER_ITEM.match(text, end)):
                raise json.JSONDecodeError("Expecting ',' delimiter", text, end)
        except json.JSONDecodeError as error:
            more = file.read(max(len(text) - start, MAX_ROW_CHARACTERS))
            require(more, f"{path}, line {lines_before + error.lineno}: {_cause(error)}")
            lines_before, text, start = lines_before + text.count("\n", 0, start), text[start:] + more, 0
            continue
        except RecursionError as error:
            raise _too_deep(str(path)) from error
        yield text[start:end]
        start = after.end()
        if after[1] == "]":
            require(not (text[start:] + file.read()).strip(), f"{path}: expected one list of objects, or JSON Lines")
            return


def _record(text: str, where: str, expected: str) -> Record:
    try:
        record = _parse(text, where)
    except json.JSONDecodeError as error:
        return Unreadable(UnusableRow(f"{where}: {_cause(error)}; expected {expected}", _NOT_JSON))
    except UnusableRow as error:
        return Unreadable(error)
    return record if isinstance(record, dict) else Unreadable(UnusableRow(f"{where}: expected {expected}", _NOT_JSON))


def _parse(text: str, where: str) -> Any:
    def checked(pairs: list[tuple[str, Any]]) -> Record:
        if len(record := JsonRecord(pairs)) < len(pairs):
            repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise UnusableRow(f"{where}: the key {repeated!r} comes twice", "a key that comes twice")
        for key, value in pairs:
            if isinstance(value, str) and not value.isascii() and SURROGATE.search(value):
                half = "half of an escaped character"
                raise UnusableRow(f"{where}: {key!r} holds {half}, as if the text had been cut", half)
        return record

    if not text.isascii() and SURROGATE.search(text):
        raise UnusableRow(f"{where} is not UTF-8 text; save the file as UTF-8", "bytes that are not UTF-8")
    try:
        parsed = json.loads(text, parse_int=Number, parse_float=Number, object_pairs_hook=checked)
    except RecursionError as error:
        raise _too_deep(where) from error
    if text.count("[") + text.count("{") > _DEEPEST and not is_shallow(parsed):
        raise _too_deep(where)
    return parsed


def _too_deep(where: str) -> UnusableRow:
    return UnusableRow(f"{where}: nested too deeply", "values that are nested too deeply")


def is_shallow(value: Any) -> bool:
    """The parser takes more levels than the code that walks, pickles or prints a row can."""
    level = [value]
    for _ in range(_DEEPEST):
        groups = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [inner for group in groups for inner in group]):
            return True
    return False
