"""Reads one exchange of a log: OpenAI-style messages, or a request with its response."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from crt_lightning.data.readers.columns import find_column

Messages = list[dict[str, Any]]

REQUEST_COLUMNS = ("messages", "request", "request_body", "body")
_RESPONSE_COLUMNS = ("response", "response_body", "completion", "output")
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MALFORMED = "messages that are not in OpenAI's form"


@dataclass(frozen=True)
class Exchange:
    """`messages` are all that came before the last turn, and `reply` is that turn's text. `flaw` says why not."""

    messages: Messages = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    reply: str = ""
    flaw: str = ""


class _Unusable(Exception):
    """A log holds whatever was sent, so one odd row is no reason to refuse the file."""


def exchange_of(request: Any, record: Mapping[str, Any], where: str) -> Exchange:
    """`request` is one of the record's values: messages, a request's body, a question, or any of those as JSON text."""
    try:
        body = _body(request)
        turns = _turns_of(body)
        replies = []
        while turns and turns[-1]["role"] == "assistant":
            replies.append(turns.pop())
        messages = [_message(turn) for turn in turns]
        if not any(turn["role"] == "user" and turn["content"].strip() for turn in messages):
            raise _Unusable("no message from the user")
        tools = _decoded(body.get("tools") if isinstance(body, dict) else find_column(record, ["tools"], where)[1])
        reply = _reply(replies[0]) if replies else logged_reply(record, where)
        return Exchange(messages, [_tool(each) for each in tools or []], reply)
    except _Unusable as error:
        return Exchange(flaw=str(error))
    except (LookupError, TypeError, AttributeError):
        return Exchange(flaw=_MALFORMED)


def logged_reply(record: Mapping[str, Any], where: str) -> str:
    """From the response's own column. It is empty if the request failed, or the reply was cut off."""
    given = find_column(record, _RESPONSE_COLUMNS, where)[1]
    body = _body(given)
    if not (isinstance(body, dict) and body.keys() & {"choices", "output", "role", "error"}):
        return given if isinstance(given, str) else ""
    try:
        if "choices" in body:
            return "" if body["choices"][0].get("finish_reason") == "length" else _reply(body["choices"][0]["message"])
        if "output" in body and body.get("status") != "incomplete":
            return _reply(next(item for item in reversed(body["output"]) if item.get("type") == "message"))
        return _reply(body)
    except (LookupError, TypeError, AttributeError, StopIteration):
        return ""


def for_endpoint(messages: Messages) -> Messages:
    """The API takes a tool call's arguments as JSON text, and chat templates take them as an object."""

    def call(each: dict[str, Any]) -> dict[str, Any]:
        arguments = each.get("function", {}).get("arguments", "")
        if isinstance(arguments, str):
            return each
        return each | {"function": each["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}}

    return [
        turn | ({"tool_calls": [*map(call, turn["tool_calls"])]} if turn.get("tool_calls") else {}) for turn in messages
    ]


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
    if body is None:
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
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    return system + _turns_of(body["input"])


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Earlier reasoning is left out, as chat templates leave it out."""
    message = {"role": _ROLES[turn["role"]], "content": _text(turn.get("content"))}
    message |= {name: turn[name] for name in ("name", "tool_call_id") if turn.get(name)}
    return message | ({"tool_calls": [*map(_tool_call, turn["tool_calls"])]} if turn.get("tool_calls") else {})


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
