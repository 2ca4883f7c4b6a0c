"""The reply that a log holds. In any doubt there is none, which only costs one more response from the original."""

import re
from collections.abc import Mapping
from typing import Any

from crt_lightning.base.text import SURROGATE
from crt_lightning.data.readers import chats, cuts
from crt_lightning.data.readers.columns import find_column
from crt_lightning.data.readers.json_text import decoded, unwrapped
from crt_lightning.data.readers.text import UnusableRow

_COLUMNS = ("response", "response_body", "completion", "output")
_FAILED = re.compile(r"[45]\d\d(?:\.0)?|error|fail\w*|incomplete|cancell?ed|timeout|in_progress|queued")
_STATUS_FIELDS = ("status", "status_code", "level")
_ENDING_FIELDS = ("finish_reason", "stop_reason", "done_reason")
_UNFINISHED = {"length", "max_tokens", "content_filter", "refusal", "abort", "error", "repetition", "tool_calls"}
# An object with any of these came from a server. One with none is the model's own answer in JSON.
_ENVELOPE_FIELDS = {
    "choices", "output", "role", "message", "content", "candidates", "usage", "object", "detail", "body", "headers",
    "status_code",
}  # fmt: skip
# Broken JSON, a stream of events, a gateway's error page, a client's object as Python prints it, or a sign for none.
_NO_REPLY = re.compile(
    r"""\A\s*(?:"?\{\s*\\*["']|"?\[\s*\{|\{\\x22|(?:data|event):|<(?i:html|!doctype)|\w+\(id=|(?:-|\{|null)\s*\Z)"""
    r"|^data: ?\{",
    re.MULTILINE,
)


def has_response(record: Mapping[str, Any], where: str) -> bool:
    return find_column(record, _COLUMNS, where)[1] not in (None, "")


def response_of(record: Mapping[str, Any], where: str) -> Any:
    return unwrapped(find_column(record, _COLUMNS, where)[1])


def logged_reply(record: Mapping[str, Any], where: str) -> str:
    """From the response's own column. It is empty unless that holds a whole final answer."""
    given = find_column(record, _COLUMNS, where)[1]
    outer, body = decoded(given), unwrapped(given)
    if not all(is_whole(each) for each in (record, outer, body) if isinstance(each, dict)):
        return ""
    objects = outer if isinstance(outer, list) else [outer]
    if not any(isinstance(each, dict) and each.keys() & _ENVELOPE_FIELDS for each in objects):
        is_answer = isinstance(given, str) and not (isinstance(outer, str) and _NO_REPLY.search(given))
        return text_of({"content": given}) if is_answer else ""
    try:
        return text_of(_last_turn(body))
    except (LookupError, TypeError, AttributeError, UnusableRow):
        return ""


def text_of(turn: Mapping[str, Any]) -> str:
    """Empty for a turn that calls a tool, or that the logger has cut."""
    try:
        text = "" if turn.get("tool_calls") or turn.get("function_call") else chats.text_of(turn.get("content"))
    except UnusableRow:
        return ""
    return "" if cuts.may_be_cut(text) or SURROGATE.search(text) else text


def is_whole(part: Mapping[str, Any]) -> bool:
    statuses = (str(part.get(name) or "").lower() for name in _STATUS_FIELDS)
    has_failed = part.get("error") or part.get("object") == "error" or any(map(_FAILED.fullmatch, statuses))
    return not has_failed and not any(str(part.get(name)).lower() in _UNFINISHED for name in _ENDING_FIELDS)


def _last_turn(body: Any) -> Mapping[str, Any]:
    if isinstance(body, list):
        items = body
    elif "choices" in body:
        items = [{"role": "assistant"} | body["choices"][0]["message"]] * is_whole(body["choices"][0])
    else:
        items = body.get("output") or [body.get("message") or body]
    # A hosted tool's call has had its result by the time that the reply is written.
    own = [item for item in items if "role" in item or item["type"] in ("function_call", "custom_tool_call")]
    turn = chats.turns_of(own)[-1]
    return turn if turn["role"] == "assistant" and is_whole(own[-1]) else {}
