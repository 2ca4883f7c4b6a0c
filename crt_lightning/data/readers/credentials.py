"""Takes a request's headers and keys out of a row's columns, which go on to verifiers, samples and results."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from crt_lightning.data.readers.json_text import decoded
from crt_lightning.data.readers.text import Record

# These match a name once it is in snake case.
_KEY_COLUMN = re.compile(r"(?:^|_)(?:authorization|api_?key)$")
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:headers?|cookies?|authorization|api_?key|secrets?|password|credentials?)(?:_|$)"
    r"|(?:^|_)(?:auth|token|jwt|(?:access|private|subscription|virtual|master|auth)_key)$"
)
_CONVERSATION_ID = re.compile(r"(?:^|_)(conversation|session|thread)_?id$")
_SECRET_VALUE = re.compile(
    r"(?i)\A(?:bearer|basic) \S{8,}\Z|\bsk-[\w-]{8,}|(?:\A|[?&])(?:api[-_]?key|key|(?:access_)?token)=\S"
    r"""|://[^/\s:]+:[^/\s@]+@|\b(?:authorization|api[-_]?key)[\\"']*\s*:|["']headers[\\"']*\s*:"""
)
# What the model was sent and what a verifier compares with. They may well speak of passwords or headers.
_CONTENT = {"messages", "prompt", "question", "problem", "tools", "reward_model", "extra_info"}


def without_key_columns(columns: Record) -> Record:
    """For any table. Other names, such as `headers` or `token`, may be a task's own there."""
    return {name: value for name, value in columns.items() if not _KEY_COLUMN.search(_snake_case(name))}


def without_credentials(columns: Record, kept: str) -> Record:
    """For a log, in which JSON text is decoded to be searched. The column `kept` stays as it is.

    A conversation's id may be among the headers, so it becomes a column of its own, such as `session_id`.
    """
    own = {name: value for name, value in columns.items() if name == kept or name.lower() in _CONTENT}
    others = {name: value for name, value in columns.items() if name not in own}
    ids: dict[str, str] = {}
    found = _cleaned(others, ids) | own
    return {name: found[name] for name in columns if name in found} | {
        name: value for name, value in ids.items() if found.get(name) is None
    }


def _cleaned(value: Any, ids: dict[str, str]) -> Any:
    if isinstance(value, list):
        return [_cleaned(each, ids) for each in value if not _is_secret(each)]
    if not isinstance(value, dict) or ("role" in value and "content" in value):
        return value
    found = {}
    for name, given in value.items():
        each = decoded(given)
        if isinstance(each, str | dict | list) and _SECRET_NAME.search(_snake_case(name)):
            ids |= dict(_conversation_ids({name: each}))
        elif not _is_secret(each):
            found[name] = _cleaned(each, ids)
    return found


def _is_secret(value: Any) -> bool:
    return isinstance(value, str) and bool(_SECRET_VALUE.search(value))


def _conversation_ids(headers: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in headers.items():
        value = value[0] if isinstance(value, list) and value else value  # Go's servers list each header's values
        if isinstance(value, dict):
            yield from _conversation_ids(value)
        elif isinstance(value, str) and (found := _CONVERSATION_ID.search(_snake_case(name))):
            yield f"{found[1]}_id", value


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
