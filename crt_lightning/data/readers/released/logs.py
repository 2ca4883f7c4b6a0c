"""How readings 1 and 2 take one exchange of a log."""

import json
import re
from collections.abc import Mapping
from typing import Any

from crt_lightning.data.readers.columns import find_column
from crt_lightning.data.readers.table import REQUEST_COLUMNS, Exchange
from crt_lightning.data.readers.text import Messages

_RESPONSE_COLUMNS = ("response", "response_body", "completion", "output")
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_FAILED = re.compile(r"[45]\d\d|error|fail\w*|incomplete|cancelled")
_MALFORMED = "messages that are not in OpenAI's form"


class _Unusable(Exception):
    """A log holds whatever was sent, so one odd row is no reason to refuse the file."""


def request_of(record: Mapping[str, Any], where: str, takes_text: bool) -> Any:
    """The first of its columns that holds a request, or None. Only `request` may be plain text."""
    for name in REQUEST_COLUMNS:
        column, value = find_column(record, [name], where)
        if isinstance(_decoded(value), dict | list) or (column and takes_text and name != "body"):
            return value or []
    return None


def exchange_of(request: Any, record: Mapping[str, Any], where: str) -> Exchange:
    """`request` is one of the record's values: messages, a request's body, a question, or any of those as JSON text."""
    try:
        body = _body(request)
        turns = _turns_of(body)
        system = _part("system", body, record, where)
        if system and turns and turns[0]["role"] not in ("system", "developer") and isinstance(system, str | list):
            turns.insert(0, {"role": "system", "content": system})
        replies = []
        while turns and turns[-1]["role"] == "assistant":
            replies.append(turns.pop())
        messages = [_message(turn) for turn in turns]
        if not any(turn["role"] == "user" and turn["content"].strip() for turn in messages):
            raise _Unusable("no message from the user")
        tools = _decoded(_part("tools", body, record, where))
        # Beside a response of its own, a last message from the assistant was only the beginning of one.
        has_response = find_column(record, _RESPONSE_COLUMNS, where)[1] is not None
        reply = logged_reply(record, where) if has_response or not replies else _reply(replies[0]) * _is_whole(record)
        return Exchange(messages, [_tool(each) for each in tools or []], reply)
    except _Unusable as error:
        return Exchange(flaw=str(error))
    except (LookupError, TypeError, AttributeError):
        return Exchange(flaw=_MALFORMED)


def logged_reply(record: Mapping[str, Any], where: str) -> str:
    """From the response's own column. It is empty if the request failed, or the reply was cut off or streamed."""
    given = find_column(record, _RESPONSE_COLUMNS, where)[1]
    body = _body(given)
    if not all(_is_whole(each) for each in (record, _decoded(given), body) if isinstance(each, dict)):
        return ""
    if not (isinstance(body, dict) and body.keys() & {"choices", "output", "role"}):
        return given if isinstance(given, str) and not given.startswith(("data: ", "event: ")) else ""
    try:
        if "choices" in body:
            return _reply(body["choices"][0]["message"]) * _is_whole(body["choices"][0])
        if "output" in body:
            return _reply(next(item for item in reversed(body["output"]) if item.get("type") == "message"))
        return _reply(body)
    except (LookupError, TypeError, AttributeError, StopIteration):
        return ""


def _is_whole(part: Mapping[str, Any]) -> bool:
    statuses = (str(part.get(name) or "").lower() for name in ("status", "status_code"))
    has_failed = part.get("error") or part.get("object") == "error" or any(map(_FAILED.fullmatch, statuses))
    return not has_failed and part.get("finish_reason") not in ("length", "content_filter")


def _part(name: str, body: Any, record: Mapping[str, Any], where: str) -> Any:
    """One that goes beside the messages, in the request or in the row."""
    if isinstance(body, dict):
        return body.get(name)
    return find_column(record, [f"{outer}{name}" for outer in ("", "request.", "body.", "model_parameters.")], where)[1]


def _decoded(value: Any) -> Any:
    """A table or a database keeps nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("{", "[")) else value
    except (ValueError, RecursionError):
        return value


def _body(value: Any) -> Any:
    """The Batch API and many proxies wrap it."""
    value = _decoded(value)
    return _decoded(value["body"]) if isinstance(value, dict) and value.get("body") else value


def _turns_of(body: Any) -> Messages:
    if not body:
        raise _Unusable("no request")
    if isinstance(body, str):
        if body.lstrip().startswith(("{", "[")) and ("role" in body or "messages" in body):
            raise _Unusable("a request that is not whole JSON")
        return [{"role": "user", "content": body}]
    if not isinstance(body, dict):
        return list(body)
    if body.get("messages") is not None:
        return list(body["messages"])
    # The Responses API.
    if body.get("previous_response_id"):
        raise _Unusable("earlier turns that only the server has")
    if "embed" in str(body.get("model")).lower() or "encoding_format" in body or "dimensions" in body:
        raise _Unusable("a request for embeddings")
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    return system + [_turn_of(item) for item in _turns_of(body["input"]) if item.get("type") != "reasoning"]


def _turn_of(item: dict[str, Any]) -> dict[str, Any]:
    """The Responses API has a tool call and its result as items of their own."""
    if item.get("type") == "function_call":
        return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "function": item}]}
    if item.get("type") == "function_call_output":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item["output"]}
    return item


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Earlier reasoning is left out, as chat templates leave it out."""
    message = {"role": _ROLES[turn["role"]], "content": _text(turn.get("content"))}
    message |= {name: turn[name] for name in ("name", "tool_call_id") if turn.get(name)}
    calls = turn.get("tool_calls") or ([{"function": turn["function_call"]}] if turn.get("function_call") else [])
    return message | ({"tool_calls": [*map(_tool_call, calls)]} if calls else {})


def _text(content: Any) -> str:
    """Parts are joined as vLLM joins them."""
    if content is None or isinstance(content, str):
        return content or ""
    if any(not isinstance(part, str) and part["type"] not in _TEXT_PARTS for part in content):
        raise _Unusable("an image or another part that is not text")
    if not isinstance(content, list):
        raise _Unusable(_MALFORMED)
    return "\n".join(part if isinstance(part, str) else part["text"] for part in content)


def _reply(turn: Mapping[str, Any]) -> str:
    """One that calls a tool is no final answer."""
    try:
        return "" if turn.get("tool_calls") else _text(turn.get("content"))
    except _Unusable:
        return ""


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = _decoded(call["function"].get("arguments") or {})
    if not isinstance(arguments, dict):
        raise _Unusable("a tool call whose arguments are not JSON")
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": call["function"]["name"], "arguments": arguments}}


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """The Responses API has the function's fields at the top."""
    function = tool.get("function") or {name: value for name, value in tool.items() if name != "type"}
    if not function.get("name"):
        raise _Unusable("a tool that only the server can run")
    return {"type": "function", "function": _without_nulls(function)}


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys that any has."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return value
